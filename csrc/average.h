// The shadow update of one element, and the choice of its types for a row.
#pragma once

#include "rate.h"
#include "row.h"

namespace tadema {

// An operation takes elements of its own types, or WideFloat16 in place of Float16.
template <class Shadow, class Param>
struct Copy {
  static constexpr bool kReadsOutputs = false;

  template <class S, class P>
  TADEMA_INLINE void operator()(uint32_t, S& shadow, P param) const {
    shadow = convert<S>(param);
  }
};

// Steps from whichever end is nearer the result, which keeps the error within 2 ulp. The build
// forbids fused multiply-adds, so that every back end gives the same bits.
template <class Shadow, class Param>
struct Average {
  static constexpr bool kReadsOutputs = true;
  bool from_param;
  Real<Shadow> factor;
  Dither dither;
  uint32_t key;

  TADEMA_INLINE Average(const Blend& blend, int64_t index)
      : from_param(blend.from_param),
        factor(Real<Shadow>(blend.factor)),
        dither(blend.dither),
        key(scramble(blend.key ^ uint32_t(index))) {}

  template <class S, class P>
  TADEMA_INLINE void operator()(uint32_t element, S& shadow, P param) const {
    const Real<Shadow> s = widen(shadow), p = Real<Shadow>(widen(param));
    const Real<Shadow> gap = p - s;
    Real<Shadow> increment = factor * gap;
    if constexpr (!std::is_same_v<Shadow, double>) increment += dither.of(s);
    const Real<Shadow> moved = choose(from_param, p, s) + increment;
    const Real<Shadow> result = is_finite_nonzero(gap) ? moved : p;
    // Within one dtype the result lies between two of its numbers or is one, so it cannot overflow.
    if constexpr (std::is_same_v<S, BFloat16> && std::is_same_v<P, BFloat16>) {
      shadow = {uint16_t((bit_cast<uint32_t>(result) + rounding_noise(key, element)) >> 16)};
    } else if constexpr (std::is_same_v<S, WideFloat16> && std::is_same_v<P, WideFloat16>) {
      shadow = round_in_range(result, rounding_noise(key, element));
    } else {
      shadow = narrow<S>(result, rounding_noise(key, element));
    }
  }
};

// Updates the row's k-th shadow. `sweep` is the back end's loop over its share of the row:
// sweep(operation, arrays...) calls operation(i, arrays[i]...), and writes those not const.
template <class Sweep>
TADEMA_INLINE void average_row(const Row& row, int k, const Blend& blend, const Sweep& sweep) {
  if (!blend.writes || !row.shadow(k)) return;
  if (row.shadow_dtype() == kByte) {
    return sweep(Copy<uint8_t, uint8_t>{}, static_cast<uint8_t*>(row.shadow(k)),
                 static_cast<const uint8_t*>(row.param));
  }
  with_float_type(row.shadow_dtype(), [&](auto shadow_type) TADEMA_LAMBDA {
    with_float_type(row.param_dtype(), [&](auto param_type) TADEMA_LAMBDA {
      using Shadow = decltype(shadow_type);
      using Param = decltype(param_type);
      auto* shadow = static_cast<Shadow*>(row.shadow(k));
      auto* param = static_cast<const Param*>(row.param);
      if (row.copied || blend.copies) {
        sweep(Copy<Shadow, Param>{}, shadow, param);
      } else {
        sweep(Average<Shadow, Param>(blend, row.index), shadow, param);
      }
    });
  });
}

}  // namespace tadema
