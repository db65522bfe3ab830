// The optimizers' rules for one element, with the results of torch.optim's classes of the same
// name. A rule is built from its own four settings and the count of this step, from 1. Called with
// the gradient and its N states, it updates those, and returns what the learning rate multiplies.
// With kStatesWithFlag states, it branches on its member kFlag.
#pragma once

#include "element.h"

namespace tadema {

// A mean steps from whichever end is nearer the result, as in torch.lerp. From the far end, a decay
// of 0 would lose a small gradient against a large mean.
template <class R>
TADEMA_INLINE R lerp(R mean, R grad, bool from_mean, R factor) {
  return choose(from_mean, mean, grad) + factor * (grad - mean);
}

struct Sgd {
  static constexpr int kMinStates = 0, kMaxStates = 1;
  Constant momentum, gain;
  bool nesterov;

  static constexpr int kStatesWithFlag = 1;
  static constexpr auto kFlag = &Sgd::nesterov;

  // The buffer starts as the first gradient, undamped.
  static TADEMA_INLINE Sgd from(const double* own, double step) {
    return {own[0], step == 1 ? 1 : 1 - own[1], own[2] != 0};
  }

  template <int N, class Stored, class R>
  TADEMA_INLINE R direction(R grad, R* state) const {
    if constexpr (N == 0) return grad;
    state[0] = R(momentum) * state[0] + R(gain) * grad;
    return nesterov ? grad + R(momentum) * state[0] : state[0];
  }
};

struct RmsProp {
  static constexpr int kMinStates = 1, kMaxStates = 3;
  Constant alpha, gain, eps, momentum;
  bool centered;

  static constexpr int kStatesWithFlag = 2;
  static constexpr auto kFlag = &RmsProp::centered;

  static TADEMA_INLINE RmsProp from(const double* own, double) {
    return {own[0], 1 - own[0], own[1], own[2], own[3] != 0};
  }

  // The states are the mean square, then the mean if centered, then the momentum buffer if any.
  template <int N, class Stored, class R>
  TADEMA_INLINE R direction(R grad, R* state) const {
    const bool has_mean = N == 3 || (N == 2 && centered);
    R variance = state[0] = R(alpha) * state[0] + R(gain) * grad * grad;
    if (has_mean) {
      const bool from_mean = R(alpha) > R(0.5);
      state[1] = lerp(state[1], grad, from_mean, from_mean ? R(gain) : -R(alpha));
      variance -= state[1] * state[1];
      if constexpr (std::is_same_v<Stored, BFloat16>) {
        // A smaller difference is the states' rounding error, and may be negative.
        const R least = 0x1p-7f * state[0];
        variance = variance < least ? least : variance;
      }
    }
    const R scaled = grad / (std::sqrt(variance) + R(eps));
    if (N == 1 + has_mean) return scaled;
    return state[N - 1] = R(momentum) * state[N - 1] + scaled;
  }
};

struct Adam {
  static constexpr int kMinStates = 2, kMaxStates = 3, kStatesWithFlag = -1;
  Constant factor1, beta2, gain2, eps, unbias1, unbias2;

  static TADEMA_INLINE Adam from(const double* own, double step) {
    const double bias1 = 1 - ::pow(own[0], step), bias2 = 1 - ::pow(own[1], step);
    const double factor1 = own[0] > 0.5 ? 1 - own[0] : -own[0];
    return {factor1, own[1], 1 - own[1], own[2], 1 / bias1, 1 / ::sqrt(bias2)};
  }

  // The states are the mean, the mean square and, for AMSGrad, its maximum so far.
  template <int N, class Stored, class R>
  TADEMA_INLINE R direction(R grad, R* state) const {
    state[0] = lerp(state[0], grad, R(factor1) > 0, R(factor1));
    state[1] = R(beta2) * state[1] + R(gain2) * grad * grad;
    if constexpr (N == 3) state[2] = state[2] > state[1] ? state[2] : state[1];
    return R(unbias1) * state[0] / (std::sqrt(state[N - 1]) * R(unbias2) + R(eps));
  }
};

struct NoRule {};

// Calls visit(Rule{}) for the number that tadema_kernels/reference/rules.py gives the rule.
template <class Visit>
inline void with_rule(int64_t number, const Visit& visit) {
  switch (number) {
    case 1:
      return visit(Sgd{});
    case 2:
      return visit(RmsProp{});
    case 3:
      return visit(Adam{});
    default:
      return visit(NoRule{});
  }
}

}  // namespace tadema
