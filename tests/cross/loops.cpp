// Each of the CPU kernel's loops as a function of its own, so that a test can read its machine
// code.
#include "cpu_sweep.h"
#include "step.h"

using namespace tadema;
using Range = Sweep<BaselineFloat16>;
using Float64 = double;
using Float32 = float;

template <class Rule, class T, class... States>
TADEMA_INLINE void step_with(Row row, const Step& step, Range range, States*... states) {
  for (void*& further : row.states) further = nullptr;
  RowStep<Rule>::of(row, step).template with_states<T>(row, range, states...);
}

#define AVERAGE(S, P)                                                                             \
  extern "C" void Average_##S##_##P(const Blend& blend, Range range, S* shadow, const P* param) { \
    range(Average<S, P>(blend, 0), shadow, param);                                                \
  }

#define STEP(Rule, states, T, ...)                                                  \
  extern "C" void Rule##states##_##T(const Row& row, const Step& step, Range range, \
                                     State<T>** s) {                                \
    step_with<Rule, T>(row, step, range, __VA_ARGS__);                              \
  }

// clang-format off
#define LOOPS(T)                         \
  AVERAGE(T, Float64)                    \
  AVERAGE(T, Float32)                    \
  AVERAGE(T, BFloat16)                   \
  AVERAGE(T, Float16)                    \
  STEP(Sgd, 1, T, s[0])                  \
  STEP(RmsProp, 1, T, s[0])              \
  STEP(RmsProp, 2, T, s[0], s[1])        \
  STEP(RmsProp, 3, T, s[0], s[1], s[2])  \
  STEP(Adam, 2, T, s[0], s[1])           \
  STEP(Adam, 3, T, s[0], s[1], s[2])

LOOPS(Float64)
LOOPS(Float32)
LOOPS(BFloat16)
LOOPS(Float16)
