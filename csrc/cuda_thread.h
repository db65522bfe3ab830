// The work of one CUDA thread. It also compiles for the host, where the tests run it over the whole
// grid under the sanitizers.
#pragma once

#include "average.h"
#include "step.h"

#ifdef __CUDA_ARCH__
#define TADEMA_UNROLL _Pragma("unroll")
#define TADEMA_NO_UNROLL _Pragma("unroll 1")
// Or nvcc would work out every loop's offsets ahead of them all, and run out of registers.
#define TADEMA_OPAQUE(integer) asm volatile("" : "+r"(integer))
#else
#define TADEMA_OPAQUE(integer)
#define TADEMA_UNROLL
#define TADEMA_NO_UNROLL
#endif

namespace tadema {

constexpr int kBlockThreads = 256;
constexpr int kWarpThreads = 32;
constexpr int kMaxTiles = 16;  // to a block

// What one 128-bit access moves.
struct alignas(16) Quad {
  uint32_t words[4];
};

// What one 64-bit access moves.
using Pair __attribute__((may_alias)) = uint64_t;

// nvcc splits plain assignments of a Quad into words, for some architectures or for all.
TADEMA_INLINE Quad load_quad(const Quad* from) {
#ifdef __CUDA_ARCH__
  Quad quad;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(quad.words[0]), "=r"(quad.words[1]), "=r"(quad.words[2]), "=r"(quad.words[3])
               : "l"(__cvta_generic_to_global(from)));
  return quad;
#else
  return *from;
#endif
}

TADEMA_INLINE void store_quad(Quad* to, const Quad& quad) {
#ifdef __CUDA_ARCH__
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
               "r"(quad.words[0]), "r"(quad.words[1]), "r"(quad.words[2]), "r"(quad.words[3])
               : "memory");
#else
  *to = quad;
#endif
}

// One thread's elements of one array: `kInFlight` packs of N, a block's width apart.
// A pack is a single element, or else fills one 64-bit access or whole 128-bit ones.
template <class T, int N, int kInFlight>
struct Packs {
  static constexpr int kQuads = N * sizeof(T) / sizeof(Quad);
  T* array;
  std::remove_const_t<T> items[kInFlight][N];

  TADEMA_INLINE void load(int k, int at) {
    if constexpr (N == 1) {
      items[k][0] = array[at];
    } else if constexpr (kQuads == 0) {
      const Pair pair = *reinterpret_cast<const Pair*>(array + at);
      memcpy(items[k], &pair, sizeof pair);
    } else {
      TADEMA_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        const Quad quad = load_quad(reinterpret_cast<const Quad*>(array + at) + q);
        memcpy(items[k] + q * (N / kQuads), &quad, sizeof quad);
      }
    }
  }

  TADEMA_INLINE void store(int k, int at) const {
    if constexpr (std::is_const_v<T>) {
      return;
    } else if constexpr (N == 1) {
      array[at] = items[k][0];
    } else if constexpr (kQuads == 0) {
      Pair pair;
      memcpy(&pair, items[k], sizeof pair);
      *reinterpret_cast<Pair*>(array + at) = pair;
    } else {
      TADEMA_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        Quad quad;
        memcpy(&quad, items[k] + q * (N / kQuads), sizeof quad);
        store_quad(reinterpret_cast<Quad*>(array + at) + q, quad);
      }
    }
  }
};

// Every load is issued before the first store, so that they overlap. The packs begin at element
// `first` of the row, and `left` elements remain from there.
template <class Operation, int N, int kInFlight, class... T>
TADEMA_INLINE void update_packs(const Operation& operation, uint32_t first, int left,
                                Packs<T, N, kInFlight>... packs) {
  TADEMA_UNROLL
  for (int k = 0; k < kInFlight; ++k) {
    int at = k * kBlockThreads * N;
    if (k > 0 && at >= left) {
      if constexpr (N > 1) continue;
      // Loaded again and ignored. In a branch nvcc would also widen it, and hold up the next load.
      at = 0;
    }
    ((Operation::kReadsOutputs || std::is_const_v<T> ? packs.load(k, at) : void()), ...);
  }
  TADEMA_UNROLL
  for (int k = 0; k < kInFlight; ++k) {
    const int at = k * kBlockThreads * N;
    if (k > 0 && at >= left) continue;
    TADEMA_UNROLL
    for (int i = 0; i < N; ++i) operation(first + at + i, packs.items[k][i]...);
    (packs.store(k, at), ...);
  }
}

// Hiding where a pointer came from keeps nvcc from holding its parts in registers. Saying where it
// points spares it the slower generic loads and stores.
template <class T>
TADEMA_INLINE T* in_global_memory(T* pointer) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

// One thread's part of `count` elements, which are those of the row from `first` on.
template <class Operation, class... T>
TADEMA_INLINE void sweep_tile(const Operation& operation, uint32_t first, int count, int thread,
                              T*... arrays) {
  // Sizes are powers of two, so the lowest bit of their union is the smallest of them.
  constexpr int kSizes = (sizeof(T) | ...), kSmallest = kSizes & -kSizes;
  // Eight fp16 weights with their fp32 states would spill.
  constexpr bool kHasWideStates = sizeof...(T) > 2 && kSizes != kSmallest;
  constexpr int kPack = kHasWideStates ? 4 : sizeof(Quad) / kSmallest;
  // About 128 bytes are in flight: enough to fill the bus, and more would cost registers. fp64
  // arithmetic needs so many of those that it gets half.
  // A step of 16-bit weights needs some for its noise.
  constexpr bool kIsRoundedStep = sizeof...(T) > 2 && kSmallest == 2;
  constexpr int kBytes = (sizeof(T) + ...);
  constexpr int kBudget = kSizes & sizeof(double) ? 64 : kIsRoundedStep ? 96 : 128;
  constexpr int kFit = kBudget / (kPack * kBytes);
  constexpr int kMost = kBlockElements / kBlockThreads / kPack;
  constexpr int kInFlight = kFit >= 4 && kMost >= 4 ? 4 : kFit >= 2 && kMost >= 2 ? 2 : 1;

  TADEMA_OPAQUE(thread);
  int packed = 0;
  if constexpr (kBytes < 5 * sizeof(double)) {  // packs of five fp64 arrays would spill
    if ((uintptr_t(arrays) | ...) % sizeof(Quad) == 0) packed = count / kPack * kPack;
    TADEMA_NO_UNROLL
    for (int base = thread * kPack; base < packed; base += kInFlight * kBlockThreads * kPack) {
      update_packs(operation, first + base, packed - base,
                   Packs<T, kPack, kInFlight>{in_global_memory(arrays + base)}...);
    }
  }
  // The last few elements, or the whole of an unaligned row, such as a gradient in a DDP bucket.
  constexpr int kSingles = kBudget / kBytes >= 4 ? 4 : kBudget / kBytes;
  TADEMA_NO_UNROLL
  for (int base = packed + thread; base < count; base += kSingles * kBlockThreads) {
    update_packs(operation, first + base, count - base,
                 Packs<T, 1, kSingles>{in_global_memory(arrays + base)}...);
  }
}

// Up to kBlockElements elements of one row, which take every stage while they are in the cache.
template <class Rule>
struct Tile {
  const Row* row;
  int64_t first;
  int count;
  RowStep<Rule> step;

  TADEMA_INLINE void prepare(Rows rows, const Step& job_step, int64_t tile) {
    rows.data = in_global_memory(rows.data);
    row = &rows[rows.find<&Row::first_block>(tile)];
    first = (tile - row->first_block) * kBlockElements;
    count = int(row->length - first < kBlockElements ? row->length - first : kBlockElements);
    step = RowStep<Rule>::of(*row, job_step);
  }

  struct Sweep {
    int64_t first;
    int count, thread;

    template <class Operation, class... T>
    TADEMA_INLINE void operator()(const Operation& operation, T*... arrays) const {
      sweep_tile(operation, uint32_t(first), count, thread, in_global_memory(arrays + first)...);
    }
  };

  TADEMA_INLINE void optimize(int thread) const {
    step.step_row(*in_global_memory(row), Sweep{first, count, thread});
  }

  // After a barrier, since another thread may have stepped the weights that this one reads.
  TADEMA_INLINE void average(const Blend* blends, int shadows, int thread) const {
    const Sweep sweep{first, count, thread};
    TADEMA_NO_UNROLL
    for (int k = 0; k < shadows; ++k) average_row(*in_global_memory(row), k, blends[k], sweep);
    step.unscale_row(*in_global_memory(row), sweep);
  }
};

// How the table's tiles are shared out: each block takes a run of them, across rows.
struct Grid {
  int64_t tiles;
  int tiles_per_block;  // at most kMaxTiles

  TADEMA_INLINE int64_t blocks() const { return (tiles + tiles_per_block - 1) / tiles_per_block; }
  TADEMA_INLINE int tiles_of(int64_t block) const {
    const int64_t left = tiles - block * tiles_per_block;
    return int(left < tiles_per_block ? left : tiles_per_block);
  }
};

// What a block works out before it moves any data, and keeps in shared memory.
template <class Rule>
struct Block {
  Tile<Rule> tiles[kMaxTiles];
  Blend blends[kMaxShadows];

  // Each lane of the first warp takes a tile, and each of the second a shadow. So the block pays
  // once for the search and for the fp64 arithmetic, however many tiles it has.
  TADEMA_INLINE void prepare(const Rows& rows, const Job& job, Grid grid, int64_t block,
                             int thread) {
    if (thread < grid.tiles_of(block)) {
      tiles[thread].prepare(rows, job.step, block * grid.tiles_per_block + thread);
    }
    const int k = thread - kWarpThreads;
    if (k >= 0 && k < rows.shadows) blends[k] = job.rate.resolve(k);
  }
};

}  // namespace tadema
