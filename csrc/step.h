// What all optimizers do around their rule: unscaling, weight decay, and the 16-bit conversions.
#pragma once

#include "optimizers.h"
#include "rate.h"

namespace tadema {

// One parameter group's.
struct Settings {
  double lr, weight_decay, decoupled, maximize;
  double own[4];
};

// One optimizer step. tadema_kernels/step.py packs this struct.
struct Step {
  int64_t rule;  // 0 where there is no step
  const Settings* groups;
  const float* counts;  // of each slot's earlier steps
  DeviceScalar grad_scale, found_inf;

  TADEMA_INLINE bool skipped() const { return found_inf.data && found_inf.read() != 0; }
};

template <class T>
struct Unscale {
  static constexpr bool kReadsOutputs = true;
  Real<T> factor;

  template <class G>
  TADEMA_INLINE void operator()(uint32_t, G& grad) const {
    grad = narrow<G>(widen(grad) * factor);
  }
};

// A Step as it applies to one row.
template <class Rule>
struct RowStep {
  bool active, unscales;
  Constant lr, grad_factor, penalty, shrink, unscale;
  uint32_t key;  // for the rounding noise, from the count alone, which ranks and checkpoints share
  Rule rule;

  static TADEMA_INLINE RowStep of(const Row& row, const Step& step) {
    if constexpr (!std::is_same_v<Rule, NoRule>) {
      if (row.grad && !step.skipped()) {
        const Settings& group = step.groups[row.group];
        const double unscale = step.grad_scale.data ? 1 / step.grad_scale.read() : 1;
        return {true,
                unscale != 1,
                group.lr,
                group.maximize ? -unscale : unscale,
                group.decoupled ? 0 : group.weight_decay,
                group.decoupled ? 1 - group.lr * group.weight_decay : 1,
                unscale,
                scramble(uint32_t(step.counts[row.slot])),
                Rule::from(group.own, step.counts[row.slot] + 1.0)};
      }
    }
    return {};
  }

  template <class T>
  struct Operation {
    static constexpr bool kReadsOutputs = true;
    RowStep step;

    // The first step, whose key is 0, rounds to nearest. An optimizer that is made anew for every
    // step would otherwise have the same noise each time, and that is a bias.
    TADEMA_INLINE uint32_t noise_for(uint32_t element) const {
      const uint32_t mask = step.key ? 0xffff : 0;
      return (rounding_noise(step.key, element) & mask) | (0x8000 & ~mask);
    }

    template <class P, class... States>
    TADEMA_INLINE void operator()(uint32_t element, P& param, P grad, States&... states) const {
      using R = Real<T>;
      const R p = widen(param), plain = R(step.grad_factor) * widen(grad);
      // Not a product with 0, which would turn a -inf parameter into NaN.
      const R g = R(step.penalty) != 0 ? plain + R(step.penalty) * p : plain;
      R wide[kMaxStates] = {widen(states)...};
      const R direction = step.rule.template direction<sizeof...(States), State<T>>(g, wide);
      const uint32_t noise = noise_for(element);
      param = narrow<P>(R(step.shrink) * p - R(step.lr) * direction, noise);
      [[maybe_unused]] int i = 0;
      ((states = narrow<States>(wide[i++], noise)), ...);
    }
  };

  // `sweep` is as for average_row.
  template <class Sweep>
  TADEMA_INLINE void step_row(const Row& row, const Sweep& sweep) const {
    if constexpr (!std::is_same_v<Rule, NoRule>) {
      if (!active) return;
      with_float_type(row.param_dtype(),
                      [&](auto type) TADEMA_LAMBDA { with_states<decltype(type)>(row, sweep); });
    }
  }

  // Leaves the gradient unscaled, as torch's optimizers do under a GradScaler. After step_row.
  template <class Sweep>
  TADEMA_INLINE void unscale_row(const Row& row, const Sweep& sweep) const {
    if constexpr (!std::is_same_v<Rule, NoRule>) {
      if (!unscales) return;
      with_float_type(row.param_dtype(), [&](auto type) TADEMA_LAMBDA {
        using T = decltype(type);
        sweep(Unscale<T>{Real<T>(unscale)}, static_cast<T*>(row.grad));
      });
    }
  }

  // Gathers the state arrays one by one, so that the loop knows their number at compile time.
  template <class T, class Sweep, class... States>
  TADEMA_INLINE void with_states(const Row& row, const Sweep& sweep, States*... states) const {
    constexpr int kCount = sizeof...(States);
    if constexpr (kCount < Rule::kMaxStates) {
      if (row.states[kCount]) {
        return with_states<T>(row, sweep, states..., static_cast<State<T>*>(row.states[kCount]));
      }
    }
#ifndef __CUDACC__
    // GCC leaves a loop over 16-bit elements scalar if it branches, so each side gets its own.
    if constexpr (kCount == Rule::kStatesWithFlag) {
      const auto sweep_with = [&](bool flag) TADEMA_LAMBDA {
        Operation<T> operation{*this};
        operation.step.rule.*Rule::kFlag = flag;
        sweep(operation, static_cast<T*>(row.param), static_cast<const T*>(row.grad), states...);
      };
      return rule.*Rule::kFlag ? sweep_with(true) : sweep_with(false);
    }
#endif
    if constexpr (kCount >= Rule::kMinStates) {
      sweep(Operation<T>{*this}, static_cast<T*>(row.param), static_cast<const T*>(row.grad),
            states...);
    }
  }
};

// Everything that one launch needs besides the table.
struct Job {
  Step step;
  Rate rate;

  // Python leaves off the weights that are not in use.
  static Job unpack(const char* bytes, size_t size) {
    Job job{};
    memcpy(&job, bytes, size < sizeof job ? size : sizeof job);
    return job;
  }
};

}  // namespace tadema
