// With its generic tuning GCC loads a vector again for each use, which leaves fewer cache misses in
// flight. This comes before the headers, since GCC inlines only among functions of one tuning.
#if defined(__x86_64__) && !defined(__clang__)
#pragma GCC target("tune=skylake-avx512,prefer-vector-width=512")
#endif

#include "cpu_kernel.h"

#include <algorithm>
#include <cfenv>

#ifndef _WIN32
#include <pthread.h>
#endif
#ifdef TADEMA_X86_VECTORS
#include <cpuid.h>
#endif

#include "cpu_sweep.h"

namespace tadema {
namespace {

// Below this share, waking a thread costs more than it saves.
constexpr int64_t kMinBytesPerThread = 64 << 10;
// Threads part a row at multiples of this many elements, so as not to share a cache line.
constexpr int64_t kSplitElements = 64;
// Where a row has several stages, each tile goes through all of them while it is in the L1 cache.
constexpr int64_t kTileElements = 256;
constexpr int64_t kPrefetchRows = 6, kPrefetchBytes = 1024, kCacheLine = 64;

// torch's threads do not survive a fork, and a parallel region would wait for them for ever.
bool forked = false;
#ifndef _WIN32
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });
#endif

#ifdef TADEMA_X86_VECTORS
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

// `Path` is one instruction set's code; see TADEMA_PATH.
template <class Rule, class Path>
TADEMA_INLINE void run_row(const Work& work, const Row& row, int64_t begin, int64_t end) {
  const auto step = RowStep<Rule>::of(row, work.step);
  const int64_t tile = step.active + work.rows.shadows > 1 ? kTileElements : end - begin;
  for (int64_t first = begin; first < end; first += tile) {
    const typename Path::Range range{first, std::min(first + tile, end)};
    step.step_row(row, range);
    for (int k = 0; k < work.rows.shadows; ++k) Path::average(row, k, work.blends[k], range);
  }
  step.unscale_row(row, typename Path::Range{begin, end});
}

// The processor cannot guess where the next of many small parameters lies. Shadows are in order.
TADEMA_INLINE void prefetch_start(const Row& row) {
  const int64_t bytes = std::min(row.length * int64_t(sizeof(float)), kPrefetchBytes);
  for (int64_t at = 0; at < bytes; at += kCacheLine) {
    TADEMA_PREFETCH(reinterpret_cast<const void*>(uintptr_t(row.param) + at));
  }
}

// Updates the elements that lie in [from, to) of the table's bytes.
template <class Rule, class Path>
TADEMA_INLINE void run_share(const Work& work, int64_t from, int64_t to) {
  const Rows& rows = work.rows;
  for (int64_t r = rows.find<&Row::first_byte>(from); r < rows.count && rows[r].first_byte < to;
       ++r) {
    const Row& row = rows[r];
    if (r + kPrefetchRows < rows.count) prefetch_start(rows[r + kPrefetchRows]);
    const int64_t row_end = r + 1 < rows.count ? rows[r + 1].first_byte : work.bytes;
    const auto element_at = [&](int64_t byte) -> int64_t {
      if (byte <= row.first_byte) return 0;
      if (byte >= row_end) return row.length;
      const int64_t element_bytes = (row_end - row.first_byte) / row.length;
      return (byte - row.first_byte) / element_bytes / kSplitElements * kSplitElements;
    };
    run_row<Rule, Path>(work, row, element_at(from), element_at(to));
  }
}

using Runner = void (*)(const Work&, int64_t, int64_t);

// Compiles the kernel for one instruction set. The rules share one copy of the averages' loops,
// which are most of the code.
#define TADEMA_PATH(Name, Float16Isa, attributes)                                             \
  struct Name {                                                                               \
    using Range = Sweep<Float16Isa>;                                                          \
    attributes TADEMA_NOINLINE static void average(const Row& row, int k, const Blend& blend, \
                                                   Range range) {                             \
      average_row(row, k, blend, range);                                                      \
    }                                                                                         \
    template <class Rule>                                                                     \
    attributes static void run(const Work& work, int64_t from, int64_t to) {                  \
      run_share<Rule, Name>(work, from, to);                                                  \
    }                                                                                         \
  }

#ifdef TADEMA_X86_VECTORS
// `flatten` takes the whole call tree into the function's instruction set.
TADEMA_PATH(PortablePath, BaselineFloat16, __attribute__((flatten)));
TADEMA_PATH(Avx2Path, Avx2Float16, TADEMA_AVX2 __attribute__((flatten)));
TADEMA_PATH(Avx512Path, Avx512Float16, TADEMA_AVX512 __attribute__((flatten)));

template <class Rule>
constexpr Runner kRunners[] = {PortablePath::run<Rule>, Avx2Path::run<Rule>, Avx512Path::run<Rule>};

// __builtin_cpu_supports needs a library that clang-cl does not link, and older Clangs lack F16C.
Isa detect_isa() {
  const auto has = [](unsigned word, unsigned bits) { return (word & bits) == bits; };
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has(ecx, bit_OSXSAVE | bit_F16C) ||
      !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) {
    return Isa::kPortable;
  }
  // The registers that the operating system saves when it switches threads.
  constexpr unsigned kYmm = 0x06, kZmm = 0xe6;
  unsigned saved;
  asm volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
  if (!has(ebx, bit_AVX2) || !has(saved, kYmm)) return Isa::kPortable;
  constexpr unsigned kAvx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  return has(ebx, kAvx512) && has(saved, kZmm) ? Isa::kAvx512 : Isa::kAvx2;
}
#else
TADEMA_PATH(PortablePath, BaselineFloat16, inline);

template <class Rule>
constexpr Runner kRunners[] = {PortablePath::run<Rule>};

Isa detect_isa() { return Isa::kPortable; }
#endif

struct Team {
  Runner run;
  const Work& work;
  int64_t shares;
  // torch.set_flush_denormal reaches only the calling thread; the others must round as it does.
  FloatMode callers;
};

void run_shares(int64_t first, int64_t end, void* context) {
  const Team& team = *static_cast<const Team*>(context);
  const FloatMode own = float_mode();
  set_float_mode(team.callers);
  team.run(team.work, team.work.bytes * first / team.shares, team.work.bytes * end / team.shares);
  set_float_mode(own);
}

}  // namespace

Isa best_isa() {
  static const Isa best = detect_isa();
  return best;
}

void run_on_cpu(const Rows& rows, int64_t bytes, const Job& job, ParallelFor parallel_for,
                int threads, Isa isa) {
  Work work{rows, bytes, job.step};
  for (int k = 0; k < rows.shadows; ++k) work.blends[k] = job.rate.resolve(k);
  Runner run;
  with_rule(job.step.rule,
            [&](auto rule) { run = kRunners<decltype(rule)>[int(std::min(isa, best_isa()))]; });
  const int64_t shares = std::min<int64_t>(threads, bytes / kMinBytesPerThread);
  if (shares <= 1 || forked || !parallel_for) return run(work, 0, bytes);
  Team team{run, work, shares, float_mode()};
  parallel_for(0, shares, 1, run_shares, &team);
}

}  // namespace tadema
