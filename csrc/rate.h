// How far one update moves the average. tadema_kernels/rate.py packs this struct.
#pragma once

#include "row.h"

namespace tadema {

// A small tensor that the kernel reads itself, so that the host need not wait for it.
struct DeviceScalar {
  enum Type : int64_t { kFloat64, kFloat32, kInt64, kInt32 };
  const void* data;  // null where there is none
  Type type;

  TADEMA_INLINE double read(int i = 0) const {
    switch (type) {
      case kFloat64:
        return static_cast<const double*>(data)[i];
      case kFloat32:
        return static_cast<const float*>(data)[i];
      case kInt64:
        return double(static_cast<const int64_t*>(data)[i]);
      default:
        return static_cast<const int32_t*>(data)[i];
    }
  }
};

// From this weight up, rounding to nearest brings an fp32 shadow within 8 ulp of the parameter.
constexpr double kDitherBelow = 1.0 / 16;

// A Rate with its device values read.
struct Blend {
  bool writes;  // false for a decay of 1, and for one that is NaN or out of range
  bool copies;
  bool from_param;  // whether the parameter is nearer the result than the shadow is
  uint32_t key;     // for the rounding noise
  float dither;     // a Dither's fraction
  Constant factor;  // of param - shadow, in the step from the nearer of the two

  // `weight` is 1 - decay.
  static TADEMA_INLINE Blend of(double weight, uint32_t key, uint32_t turn) {
    const bool from_param = weight > 0.5;
    return {weight > 0 && weight <= 1,
            weight == 1,
            from_param,
            key,
            weight < kDitherBelow ? Dither::fraction_at(turn) : 0,
            from_param ? weight - 1 : weight};
  }
};

struct Rate {
  uint32_t seed;       // for the rounding noise
  uint32_t phase;      // of the dither: the seed, without the salt of one launch among several
  int64_t step;        // 32 bits; unless `device_step` is given
  DeviceScalar decay;  // one for each shadow
  DeviceScalar device_step;
  double ceiling, tau, warmup;  // the Tanh schedule, evaluated at `device_step`
  double weights[kMaxShadows];  // unless `decay` is given or `tau` is positive

  TADEMA_INLINE Blend resolve(int shadow) const {
    double w = weights[shadow];
    uint32_t count = uint32_t(step);
    if (decay.data) {
      const double d = decay.read(shadow);
      w = d >= 0 ? 1 - d : 0;
    }
    if (device_step.data) {
      const double t = device_step.read();
      if (!(t >= 0 && t < 0x1p63)) return {};
      count = uint32_t(int64_t(t));
      if (tau > 0) w = t >= 1 ? tanh_weight(t) : 0;
    }
    return Blend::of(w, scramble(scramble(uint32_t(seed)) ^ count), phase + count);
  }

  // 1 - a * tanh(t / tau), as a sum of positive terms so that nothing cancels.
  TADEMA_INLINE double tanh_weight(double t) const {
    const double floor = ::fmax(1 - ceiling, warmup / (1 + warmup + t));
    const double e = ::exp(-2 * t / tau);
    return floor + (1 - floor) * (2 * e / (1 + e));
  }
};

}  // namespace tadema
