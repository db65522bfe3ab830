// The CPU's loop over a range of one row. The compiler vectorises it for each instruction set.
#pragma once

#include "cpu_float16.h"

namespace tadema {

// An array at any address: a tensor mapped from a file need not be aligned even to its dtype.
template <class T>
struct Array {
  using Element = std::remove_const_t<T>;
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  Byte* bytes;

  TADEMA_INLINE Array from(int64_t i) const { return {bytes + i * sizeof(T)}; }
  TADEMA_INLINE Element get(int64_t i) const {
    Element value;
    memcpy(&value, from(i).bytes, sizeof value);
    return value;
  }
  TADEMA_INLINE void set(int64_t i, Element value) const {
    if constexpr (!std::is_const_v<T>) memcpy(from(i).bytes, &value, sizeof value);
  }
};

// The table builder has checked that nothing written overlaps another array.
#if defined(__clang__)
#define TADEMA_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#elif defined(__GNUC__)
#define TADEMA_INDEPENDENT _Pragma("GCC ivdep")
#else
#define TADEMA_INDEPENDENT __pragma(loop(ivdep))
#endif

// The arrays begin at `element` of the row.
template <class Operation, class... T>
TADEMA_INLINE void sweep_arrays(const Operation& operation, uint32_t element, int64_t count,
                                Array<T>... arrays) {
  TADEMA_INDEPENDENT
  for (int64_t i = 0; i < count; ++i, ++element) {
    [&](auto... values) TADEMA_LAMBDA {
      operation(element, values...);
      (arrays.set(i, values), ...);
    }(arrays.get(i)...);
  }
}

template <class T>
constexpr bool kIsFloat16 = std::is_same_v<std::remove_const_t<T>, Float16>;

// Short enough that the processor overlaps one pack's loads with the arithmetic of the last.
constexpr int kPackElements = 128;

// Room for a pack of an array as fp32. Only fp16 needs it; other arrays are used where they are.
template <class Float16Isa, class T>
struct Pack {
  using Wide = std::conditional_t<std::is_const_v<T>, const WideFloat16, WideFloat16>;
  float wide[kPackElements];

  TADEMA_INLINE Pack() {}

  template <bool kReadsOutputs>
  TADEMA_INLINE auto load(Array<T> array, int count) {
    if constexpr (kIsFloat16<T>) {
      if constexpr (kReadsOutputs || std::is_const_v<T>) {
        for (int i = 0; i < count; i += Float16Isa::kLanes) {
          Float16Isa::widen(wide + i, array.from(i).bytes);
        }
      }
      return Array<Wide>{reinterpret_cast<char*>(wide)};
    } else {
      return array;
    }
  }

  TADEMA_INLINE void store(Array<T> array, int count) const {
    if constexpr (std::is_same_v<T, Float16>) {
      for (int i = 0; i < count; i += Float16Isa::kLanes) {
        Float16Isa::narrow(array.from(i).bytes, wide + i);
      }
    }
  }
};

// Copies a long range within one dtype, and says whether it did. A loop reads each cache line
// before it overwrites it, which the string instruction does not. glibc's memcpy is no faster.
template <class Operation, class... T>
TADEMA_INLINE bool copy_bytes(const Operation&, int64_t, Array<T>...) {
  return false;
}

#ifdef TADEMA_X86_VECTORS
template <class T>
TADEMA_INLINE bool copy_bytes(const Copy<T, T>&, int64_t count, Array<T> to, Array<const T> from) {
  constexpr size_t kLeastBytes = 32 << 10;  // it is slow to start
  size_t size = count * sizeof(T);
  if (size < kLeastBytes) return false;
  asm volatile("rep movsb" : "+D"(to.bytes), "+S"(from.bytes), "+c"(size) : : "memory");
  return true;
}
#endif

// Applies `operation` to the elements of the row in [begin, end).
template <class Float16Isa, class Operation, class... T>
TADEMA_INLINE void sweep_range(const Operation operation, int64_t begin, int64_t end,
                               Array<T>... arrays) {
  if (copy_bytes(operation, end - begin, arrays.from(begin)...)) return;
  // A copy within fp16 converts nothing, and so keeps even the bits of a NaN.
  constexpr bool kConverts =
      (kIsFloat16<T> || ...) && !std::is_same_v<Operation, Copy<Float16, Float16>>;
  constexpr bool kCommonAverage = std::is_same_v<Operation, Average<Float16, Float16>> ||
                                  std::is_same_v<Operation, Average<Float16, float>>;
  if constexpr (Float16Isa::kAverages && kCommonAverage) {
    begin = Float16Isa::average(operation, begin, end, arrays.bytes...);
  }
  if constexpr (Float16Isa::kLanes > 0 && kConverts) {
    const auto sweep_pack = [&](int count, Pack<Float16Isa, T>&&... packs) TADEMA_LAMBDA {
      sweep_arrays(operation, uint32_t(begin), count,
                   packs.template load<Operation::kReadsOutputs>(arrays.from(begin), count)...);
      (packs.store(arrays.from(begin), count), ...);
      begin += count;
    };
    // Whole packs have a loop of their own, which the compiler unrolls.
    while (end - begin >= kPackElements) sweep_pack(kPackElements, Pack<Float16Isa, T>()...);
    sweep_pack(int(end - begin) & -Float16Isa::kLanes, Pack<Float16Isa, T>()...);
  }
  sweep_arrays(operation, uint32_t(begin), end - begin, arrays.from(begin)...);
}

// The `sweep` of average_row and step_row.
template <class Float16Isa>
struct Sweep {
  int64_t begin, end;

  template <class Operation, class... T>
  TADEMA_INLINE void operator()(const Operation& operation, T*... arrays) const {
    sweep_range<Float16Isa>(operation, begin, end,
                            Array<T>{reinterpret_cast<typename Array<T>::Byte*>(arrays)}...);
  }
};

}  // namespace tadema
