// Number formats and rounding, shared by the CPU and CUDA kernels. Everything is branch-free so
// that the CPU loops vectorise, and nothing depends on the flush-to-zero mode.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "compiler.h"

namespace tadema {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};
// An fp16 element between a CPU's vector conversions, the second of which rounds it to nearest.
struct WideFloat16 {
  float value;
};

// The type in which arithmetic on a stored T is done.
template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

// The type of an optimizer's states for a parameter of T. A squared gradient is out of fp16's
// range.
template <class T>
using State = std::conditional_t<std::is_same_v<T, Float16>, float, T>;

// A setting, worked out in fp64 and kept in both precisions. Most cards are slow at fp64, its
// conversions included, so the loops over fp32 and 16-bit elements must not need any.
struct Constant {
  double as_double;
  float as_float;

  Constant() = default;
  TADEMA_INLINE Constant(double value) : as_double(value), as_float(float(value)) {}
  TADEMA_INLINE explicit operator double() const { return as_double; }
  TADEMA_INLINE explicit operator float() const { return as_float; }
};

template <class To, class From>
TADEMA_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

constexpr uint32_t kMagnitude = 0x7fffffff;
constexpr uint32_t kInfinity = 0x7f800000;
constexpr uint32_t kSignAndExponent = 0xff800000;
// Bounds of the 16-bit formats, as fp32 bits.
constexpr uint32_t kBFloat16Max = 0x7f7f0000, kBFloat16Overflow = 0x7f7f8000;
constexpr uint32_t kFloat16Max = 0x477fe000, kFloat16Overflow = 0x477ff000;
constexpr uint32_t kFloat16MinNormal = 0x38800000;
constexpr uint32_t kFloat16Rebias = (127 - 15) << 23;

// In one comparison: only zeros and infinities equal their double, and NaN is unordered.
template <class R>
TADEMA_INLINE bool is_finite_nonzero(R x) {
#if defined(__CUDA_ARCH__) || !defined(TADEMA_GNU_EXTENSIONS)
  return x < x + x || x > x + x;
#else
  return __builtin_islessgreater(x, x + x);
#endif
}

// nvcc would compile a loop twice over to spare it this one instruction.
template <class R>
TADEMA_INLINE R choose(bool condition, R chosen, R other) {
#ifdef __CUDA_ARCH__
  R result;
  if constexpr (sizeof(R) == 8) {
    asm("{.reg .pred p; setp.ne.s32 p, %3, 0; selp.f64 %0, %1, %2, p;}"
        : "=d"(result)
        : "d"(chosen), "d"(other), "r"(int(condition)));
  } else {
    asm("{.reg .pred p; setp.ne.s32 p, %3, 0; selp.f32 %0, %1, %2, p;}"
        : "=f"(result)
        : "f"(chosen), "f"(other), "r"(int(condition)));
  }
  return result;
#else
  return condition ? chosen : other;
#endif
}

TADEMA_INLINE double widen(double x) { return x; }
TADEMA_INLINE float widen(float x) { return x; }
TADEMA_INLINE float widen(WideFloat16 x) { return x.value; }
TADEMA_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
TADEMA_INLINE float widen(Float16 x) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  const uint32_t bits = x.bits, shifted = (bits & 0x7fff) << 13;
  const uint32_t normal = shifted + (shifted >= 0x7c00u << 13 ? 2 : 1) * kFloat16Rebias;
  const float subnormal = bit_cast<float>(shifted + kFloat16MinNormal) - 0x1p-14f;
  const uint32_t magnitude = shifted < 1u << 23 ? bit_cast<uint32_t>(subnormal) : normal;
  return bit_cast<float>(magnitude | (bits & 0x8000) << 16);
#endif
}

// Rounds up where `noise`, 16 bits, carries out of the bits that are dropped. Overflow and NaN are
// as in a cast, whatever the noise.
TADEMA_INLINE BFloat16 round_with(BFloat16, float x, uint32_t noise) {
  const uint32_t bits = bit_cast<uint32_t>(x), magnitude = bits & kMagnitude;
  const uint32_t edge = magnitude > kInfinity ? kMagnitude : bits + (kInfinity - kBFloat16Overflow);
  return {uint16_t((magnitude > kBFloat16Max ? edge : bits + noise) >> 16)};
}

TADEMA_INLINE Float16 round_with(Float16, float x, uint32_t noise) {
  const uint32_t bits = bit_cast<uint32_t>(x), magnitude = bits & kMagnitude;
  // Adding the smallest normal number lines a subnormal's bits up with those of a normal one.
  const uint32_t subnormal = bit_cast<uint32_t>(::fabsf(x) + 0x1p-14f) - kFloat16MinNormal;
  const uint32_t aligned = magnitude < kFloat16MinNormal ? subnormal : magnitude - kFloat16Rebias;
  const uint32_t edge = magnitude > kInfinity ? 0x7e00 : 0x7bff + (magnitude >= kFloat16Overflow);
  const uint32_t rounded = magnitude > kFloat16Max ? edge : (aligned + (noise >> 3)) >> 13;
  return {uint16_t(rounded | (bits >> 16 & 0x8000))};
}

// The same result, for an `x` that is within fp16's range or is one of its values.
TADEMA_INLINE WideFloat16 round_in_range(float x, uint32_t noise) {
  const float magnitude = ::fabsf(x), lift = magnitude < 0x1p-14f ? 0x1p-14f : 0;
  const uint32_t rounded = (bit_cast<uint32_t>(magnitude + lift) + (noise >> 3)) & ~0x1fffu;
  return {::copysignf(bit_cast<float>(rounded) - lift, x)};
}

TADEMA_INLINE WideFloat16 round_with(WideFloat16, float x, uint32_t noise) {
  const float rounded = round_in_range(x, noise).value;
  return {::fabsf(x) <= bit_cast<float>(kFloat16Max) ? rounded : x};
}

// Rounds to nearest, ties to even.
template <class T>
TADEMA_INLINE T narrow(Real<T> x) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 2) {
    T rounded;
    if constexpr (std::is_same_v<T, BFloat16>) {
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
    } else {
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
    }
    return rounded;
  }
#endif
  if constexpr (std::is_same_v<T, BFloat16>) {
    return round_with(T{}, x, 0x7fff + (bit_cast<uint32_t>(x) >> 16 & 1));
  } else if constexpr (std::is_same_v<T, Float16>) {
    // Floats near 0.5 are spaced as fp16's subnormals are, so this sum rounds those, and only once.
    const float subnormal = ::copysignf((::fabsf(x) + 0.5f) - 0.5f, x);
    const float value = ::fabsf(x) < 0x1p-14f ? subnormal : x;
    return round_with(T{}, value, 0x7ff8 + (bit_cast<uint32_t>(value) >> 10 & 8));
  } else {
    return T{x};
  }
}

// Rounds stochastically, if T has 16 bits.
template <class T>
TADEMA_INLINE T narrow(Real<T> x, uint32_t noise) {
  if constexpr (!std::is_floating_point_v<T>) {
    return round_with(T{}, x, noise);
  } else {
    return x;
  }
}

template <class To, class From>
TADEMA_INLINE To convert(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else {
    return narrow<To>(Real<To>(widen(x)));
  }
}

// A fraction of an ulp to add to an fp32 increment, so that one too small to survive rounding still
// moves the sum at the right share of the steps. It is the same for every element of an update.
struct Dither {
  float to_ulp, fraction;

  // Successive turns step by the golden ratio, which covers (-1/2, 1/2) more evenly than chance.
  static TADEMA_INLINE float fraction_at(uint32_t turn) {
    return float(int32_t(turn * 0x9e3779b1u) >> 9 | 1) * 0x1p-23f;
  }

  // Towards zero from a power of two, numbers lie half as far apart.
  TADEMA_INLINE explicit Dither(float fraction)
      : to_ulp(fraction < 0 ? 0x1.fffffcp-24f : 0x1p-23f), fraction(fraction) {}

  // Less than half the way to the neighbour of `x` on that side.
  TADEMA_INLINE float of(float x) const {
    return fraction * bit_cast<float>(bit_cast<uint32_t>(x * to_ulp) & kSignAndExponent);
  }
};

// A bijection that spreads each input bit over the word (MurmurHash3's finalising constants).
TADEMA_INLINE uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

constexpr uint32_t kNoiseStride = 0x9e3779b1u, kNoiseMixer = 0x85ebca6bu;

// 16 rounding bits for one element. The key is already scrambled and is new at every step, which
// is what makes the rounding unbiased; one more round is enough to decorrelate neighbours.
TADEMA_INLINE uint32_t rounding_noise(uint32_t key, uint32_t element) {
  const uint32_t x = key + element * kNoiseStride;
  return ((x ^ x >> 15) * kNoiseMixer) >> 16;
}

}  // namespace tadema
