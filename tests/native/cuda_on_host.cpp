// Runs the CUDA kernel's per-thread function over its whole grid on the CPU, for the sanitizers.
#include "cuda_thread.h"

using namespace tadema;

extern "C" void run_grid(const char* table, int64_t count, int64_t shadows, int64_t tiles,
                         int64_t tiles_per_block, const char* packed, int64_t packed_size) {
  const Rows rows{table, count, shadows};
  const Grid grid{tiles, int(tiles_per_block)};
  const Job job = Job::unpack(packed, packed_size);
  with_rule(job.step.rule, [&](auto rule) {
    for (int64_t index = 0; index < grid.blocks(); ++index) {
      Block<decltype(rule)> block;
      // The end of each loop over the threads stands for a barrier.
      for (int thread = 0; thread < kBlockThreads; ++thread) {
        block.prepare(rows, job, grid, index, thread);
      }
      for (int i = 0; i < grid.tiles_of(index); ++i) {
        for (int thread = 0; thread < kBlockThreads; ++thread) block.tiles[i].optimize(thread);
        for (int thread = 0; thread < kBlockThreads; ++thread) {
          block.tiles[i].average(block.blends, int(shadows), thread);
        }
      }
    }
  });
}
