// The CPU kernel as a program, for a platform that has no Python here. other_build.py sends it each
// launch with a copy of the memory that it uses, and gets that memory back.
#include <cstdio>
#include <thread>
#include <vector>

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "cpu_kernel.h"

using namespace tadema;

struct Launch {
  int64_t size, rows_at, count, shadows, traffic, job_at, job_size, threads, isa;
};

alignas(64) char memory[1 << 26];

int32_t on_new_threads(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*),
                       void* context) {
  std::vector<std::thread> threads;
  for (int64_t i = begin; i < end; ++i) threads.emplace_back(body, i, i + 1, context);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

void reply(const void* data, size_t size) {
  fwrite(data, 1, size, stdout);
  fflush(stdout);
}

int main() {
#ifdef _WIN32
  _setmode(_fileno(stdin), _O_BINARY);
  _setmode(_fileno(stdout), _O_BINARY);
#endif
  const int64_t base = int64_t(memory);
  reply(&base, sizeof base);
  for (Launch launch; fread(&launch, sizeof launch, 1, stdin) == 1;) {
    if (size_t(launch.size) > sizeof memory || fread(memory, launch.size, 1, stdin) != 1) return 1;
    const Rows rows{memory + launch.rows_at, launch.count, launch.shadows};
    const Job job = Job::unpack(memory + launch.job_at, launch.job_size);
    run_on_cpu(rows, launch.traffic, job, on_new_threads, int(launch.threads), Isa(launch.isa));
    reply(memory, launch.size);
  }
}
