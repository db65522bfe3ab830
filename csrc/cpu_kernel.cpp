// With its generic tuning GCC loads a vector again for each use, which leaves fewer cache misses in
// flight. This comes before the headers, since GCC inlines only among functions of one tuning.
#if defined(__x86_64__) && !defined(__clang__)
#pragma GCC target("tune=skylake-avx512,prefer-vector-width=512")
#endif

#include "cpu_kernel.h"

#include <pthread.h>

#include <algorithm>
#include <cfenv>

#include "average.h"

namespace tadema {
namespace {

// Below this share, waking a thread costs more than it saves.
constexpr int64_t kMinBytesPerThread = 64 << 10;
// Threads part a row at multiples of this many elements, so as not to share a cache line.
constexpr int64_t kSplitElements = 64;
// Where a row has several stages, each tile goes through all of them while it is in the L1 cache.
constexpr int64_t kTileElements = 256;

// OpenMP's threads do not survive a fork, and a parallel region would wait for them for ever.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

#ifdef __x86_64__
// <cfenv> would also save the x87 unit's state, which takes a microsecond a launch.
using FloatMode = unsigned;
FloatMode float_mode() { return __builtin_ia32_stmxcsr(); }
void set_float_mode(FloatMode mode) { __builtin_ia32_ldmxcsr(mode); }
#else
using FloatMode = std::fenv_t;
FloatMode float_mode() {
  FloatMode mode;
  std::fegetenv(&mode);
  return mode;
}
void set_float_mode(const FloatMode& mode) { std::fesetenv(&mode); }
#endif

struct Work {
  Rows rows;
  int64_t bytes;
  Step step;
  Blend blends[kMaxShadows];
};

template <class Operation, class... T>
TADEMA_INLINE void sweep_range(const Operation operation, int64_t begin, int64_t end,
                               T* __restrict... arrays) {
  uint32_t element = uint32_t(begin);
  for (int64_t i = begin; i < end; ++i, ++element) operation(element, arrays[i]...);
}

template <class Rule>
TADEMA_INLINE void run_row(const Work& work, const Row& row, int64_t begin, int64_t end) {
  const auto step = RowStep<Rule>::of(row, work.step);
  const int64_t tile = step.active + work.rows.shadows > 1 ? kTileElements : end - begin;
  for (int64_t first = begin; first < end; first += tile) {
    const auto sweep = [&](const auto& operation, auto*... arrays) TADEMA_LAMBDA {
      sweep_range(operation, first, std::min(first + tile, end), arrays...);
    };
    step.step_row(row, sweep);
    for (int k = 0; k < work.rows.shadows; ++k) average_row(row, k, work.blends[k], sweep);
  }
  step.unscale_row(row, [&](const auto& operation, auto* grad)
                            TADEMA_LAMBDA { sweep_range(operation, begin, end, grad); });
}

// Updates the elements that lie in [from, to) of the table's bytes.
template <class Rule>
TADEMA_INLINE void run_share(const Work& work, int64_t from, int64_t to) {
  const Rows& rows = work.rows;
  for (int64_t r = rows.find<&Row::first_byte>(from); r < rows.count && rows[r].first_byte < to;
       ++r) {
    const Row& row = rows[r];
    const int64_t row_end = r + 1 < rows.count ? rows[r + 1].first_byte : work.bytes;
    const auto element_at = [&](int64_t byte) -> int64_t {
      if (byte <= row.first_byte) return 0;
      if (byte >= row_end) return row.length;
      const int64_t element_bytes = (row_end - row.first_byte) / row.length;
      return (byte - row.first_byte) / element_bytes / kSplitElements * kSplitElements;
    };
    run_row<Rule>(work, row, element_at(from), element_at(to));
  }
}

using Runner = void (*)(const Work&, int64_t, int64_t);

// `flatten` compiles the whole call tree again for each instruction set.
#define TADEMA_COMPILE_SHARE(name, ...)                                                           \
  template <class Rule>                                                                           \
  __attribute__((flatten, ##__VA_ARGS__)) void name(const Work& work, int64_t from, int64_t to) { \
    run_share<Rule>(work, from, to);                                                              \
  }

TADEMA_COMPILE_SHARE(run_portable)
#ifdef __x86_64__
TADEMA_COMPILE_SHARE(run_avx2, target("avx2"))
TADEMA_COMPILE_SHARE(run_avx512, target("avx512f,avx512bw,avx512dq,avx512vl"))
template <class Rule>
constexpr Runner kRunners[] = {run_portable<Rule>, run_avx2<Rule>, run_avx512<Rule>};
#else
template <class Rule>
constexpr Runner kRunners[] = {run_portable<Rule>};
#endif

}  // namespace

Isa best_isa() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return Isa::kAvx512;
  }
  if (__builtin_cpu_supports("avx2")) return Isa::kAvx2;
#endif
  return Isa::kPortable;
}

void run_on_cpu(const Rows& rows, int64_t bytes, const Job& job, int threads, Isa isa) {
  Work work{rows, bytes, job.step};
  for (int k = 0; k < rows.shadows; ++k) work.blends[k] = job.rate.resolve(k);
  Runner run;
  with_rule(job.step.rule,
            [&](auto rule) { run = kRunners<decltype(rule)>[int(std::min(isa, best_isa()))]; });
  const int64_t shares = forked ? 1 : std::min<int64_t>(threads, bytes / kMinBytesPerThread);
  if (shares <= 1) return run(work, 0, bytes);

  // torch.set_flush_denormal reaches only the calling thread; the others must round as it does.
  const FloatMode callers = float_mode();
  // The team keeps torch's size even where there are fewer shares: resizing it restarts threads.
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int64_t share = 0; share < shares; ++share) {
    const FloatMode own = float_mode();
    set_float_mode(callers);
    run(work, bytes * share / shares, bytes * (share + 1) / shares);
    set_float_mode(own);
  }
}

}  // namespace tadema
