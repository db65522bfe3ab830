// The work table as kernels read it. tadema_kernels/backends/triton/kernel.py reads the same words.
#pragma once

#include "element.h"

namespace tadema {

// Python refuses a binary with another number. Raise it with any change to what the two share.
constexpr int kInterfaceVersion = 6;

// Complex tensors appear as twice as many reals; integer and bool tensors as their bytes.
enum Dtype : int { kFloat64, kFloat32, kBFloat16, kFloat16, kByte, kDtypeCount };

// The elements of a GPU tile: 256 threads with four 128-bit fp32 loads a tensor in flight.
constexpr int64_t kBlockElements = 4096;

constexpr int kMaxStates = 3;
constexpr int kMaxShadows = 16;

// One tensor and all that goes with it, as flat arrays, never empty. The table's number of shadow
// pointers follows each row; they are null where the tensor is not averaged.
struct Row {
  int64_t first_block;  // GPU tiles in the rows before this one
  int64_t first_byte;   // bytes in the rows before this one, by which CPU threads split the work
  int64_t length;
  int64_t index;   // position in the caller's list, which keys the rounding noise
  int64_t kind;    // shadow dtype * kDtypeCount + parameter dtype
  int64_t copied;  // whether to copy rather than average
  int64_t group;   // which of the optimizer's settings apply
  int64_t slot;    // which of its step counts
  void* param;
  void* grad;                // null where there is no optimizer step; else of the parameter's dtype
  void* states[kMaxStates];  // each a State of that dtype; those in use come first

  TADEMA_INLINE int shadow_dtype() const { return int(kind) / kDtypeCount; }
  TADEMA_INLINE int param_dtype() const { return int(kind) % kDtypeCount; }
  TADEMA_INLINE void* shadow(int k) const { return reinterpret_cast<void* const*>(this + 1)[k]; }
};

struct Rows {
  const char* data;
  int64_t count;
  int64_t shadows;  // to a row

  TADEMA_INLINE const Row& operator[](int64_t i) const {
    return *reinterpret_cast<const Row*>(data + i * (sizeof(Row) + shadows * sizeof(void*)));
  }

  // The last row whose `start` field is at most `position`.
  template <int64_t Row::* start>
  TADEMA_INLINE int64_t find(int64_t position) const {
    int64_t low = 0, high = count;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      ((*this)[middle].*start <= position ? low : high) = middle;
    }
    return low;
  }
};

// Calls visit(T{}) with the storage type of a floating-point dtype.
template <class Visit>
TADEMA_INLINE void with_float_type(int dtype, const Visit& visit) {
  switch (dtype) {
    case kFloat64:
      return visit(double{});
    case kFloat32:
      return visit(float{});
    case kBFloat16:
      return visit(BFloat16{});
    default:
      return visit(Float16{});
  }
}

}  // namespace tadema
