// What PTX's arithmetic, conversions and comparisons make of the bits in registers.
#pragma once

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "program.h"

namespace sim::ptx {

template <class To, class From>
To bit_cast(From value) {
  To out{};
  memcpy(&out, &value, std::min(sizeof out, sizeof value));
  return out;
}

inline uint64_t low_bits(uint64_t value, int bits) {
  return bits >= 64 ? value : value & ((uint64_t(1) << bits) - 1);
}

// Extends an integer of this type to 64 bits.
inline uint64_t widen(uint64_t value, Type type) {
  const int spare = 64 - type.bits;
  return type.is_signed() ? int64_t(value << spare) >> spare : value << spare >> spare;
}

inline float flushed(float value) {
  return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0f, value) : value;
}

inline double decode(uint64_t bits, Type type, bool flush) {
  if (type.bits == 64) return bit_cast<double>(bits);
  const float value = type.bits == 32              ? bit_cast<float>(bits)
                      : type.kind == Kind::kBfloat ? bit_cast<float>(uint32_t(bits) << 16)
                                                   : float(bit_cast<_Float16>(bits));
  return flush ? flushed(value) : value;
}

// NaNs narrower than a double are canonical, as on a card.
inline uint64_t encode(double value, Type type, bool flush) {
  if (type.bits == 64) return bit_cast<uint64_t>(value);
  if (std::isnan(value)) return type.bits == 32 ? 0x7FFFFFFF : 0x7FFF;
  if (type.bits == 16 && type.kind == Kind::kFloat) return bit_cast<uint16_t>(_Float16(value));
  const float single = flush ? flushed(value) : float(value);
  const uint32_t bits = bit_cast<uint32_t>(single);
  if (type.bits == 32) return bits;
  // A tie that only the rounding to a float has made is not broken towards even.
  const bool tie_goes_up = single == value ? bits >> 16 & 1 : std::abs(single) < std::abs(value);
  return (bits + 0x7FFF + tie_goes_up) >> 16;
}

inline double saturated(double value) { return value > 0 ? std::min(value, 1.0) : 0; }

// A double is wide enough that rounding twice gives every narrower +, -, *, / and sqrt correctly.
inline double real_result(const Opcode& code, double x, double y, double z) {
  const bool gives_nan = code.keep_nan && std::isunordered(x, y);
  // clang-format off
  switch (code.op) {
    case Op::kRealAdd: return x + y;
    case Op::kRealSub: return x - y;
    case Op::kRealMul: return x * y;
    case Op::kRealDiv: return x / y;
    case Op::kFma: return code.type.bits == 32 ? std::fmaf(x, y, z) : std::fma(x, y, z);
    case Op::kRealAbs: return std::abs(x);
    case Op::kRealNeg: return -x;
    case Op::kRealMin: return gives_nan ? NAN : std::fmin(x, y);
    case Op::kRealMax: return gives_nan ? NAN : std::fmax(x, y);
    case Op::kSqrt: return std::sqrt(x);
    case Op::kRsqrt: return 1 / std::sqrt(x);
    case Op::kReciprocal: return 1 / x;
    case Op::kExp2: return std::exp2(x);
    case Op::kLog2: return std::log2(x);
    case Op::kTanh: return std::tanh(x);
    case Op::kCopySign: return std::copysign(y, x);
    default: throw std::logic_error("a floating-point opcode has a form but no case");
  }
  // clang-format on
}

inline uint64_t round_real_result(const Opcode& code, uint64_t a, uint64_t b, uint64_t c) {
  const auto read = [&](uint64_t bits) { return decode(bits, code.type, code.flush_subnormals); };
  const double result = real_result(code, read(a), read(b), read(c));
  return encode(code.saturate ? saturated(result) : result, code.type, code.flush_subnormals);
}

inline uint64_t real_arithmetic(const Opcode& code, uint64_t a, uint64_t b, uint64_t c) {
  if (code.type.pair) {
    return round_real_result(code, a, b, c) | round_real_result(code, a >> 16, b >> 16, c >> 16)
                                                  << 16;
  }
  if (code.rounding == Rounding::kNearest) return round_real_result(code, a, b, c);
  constexpr int kModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  // Volatile, or the compiler could move the arithmetic past either change of mode.
  fesetround(kModes[int(code.rounding)]);
  const volatile uint64_t inputs[] = {a, b, c};
  const volatile uint64_t result = round_real_result(code, inputs[0], inputs[1], inputs[2]);
  fesetround(FE_TONEAREST);
  return result;
}

inline double to_integer(double value, Rounding rounding) {
  return rounding == Rounding::kZero   ? std::trunc(value)
         : rounding == Rounding::kDown ? std::floor(value)
         : rounding == Rounding::kUp   ? std::ceil(value)
                                       : std::nearbyint(value);
}

inline uint64_t convert(const Opcode& code, uint64_t bits) {
  const Type to = code.type, from = code.source_type;
  if (!from.is_real()) {
    const uint64_t integer = widen(bits, from);
    if (!to.is_real()) return widen(integer, to);
    const long double exact = from.is_signed() ? (long double)int64_t(integer) : integer;
    return encode(to.bits == 32 ? float(exact) : double(exact), to, false);
  }
  double value = decode(bits, from, code.flush_subnormals);
  if (code.to_integer) value = to_integer(value, code.rounding);
  if (to.is_real()) {
    return encode(code.saturate ? saturated(value) : value, to, code.flush_subnormals);
  }
  if (std::isnan(value)) return from.bits == 64 || to.bits == 64 ? uint64_t(1) << (to.bits - 1) : 0;
  const int magnitude_bits = to.bits - to.is_signed();
  const double limit = std::ldexp(1, magnitude_bits);
  if (value >= limit) return low_bits(~uint64_t(0), magnitude_bits);
  if (to.is_signed()) return int64_t(std::max(value, -limit));
  return uint64_t(std::max(value, 0.0));
}

inline bool compare(const Opcode& code, uint64_t a, uint64_t b) {
  const auto holds = [&](auto x, auto y) {
    return code.orders & (x < y ? kLess : x == y ? kEqual : x > y ? kGreater : kUnordered);
  };
  const Type type = code.type;
  if (type.is_real()) {
    return holds(decode(a, type, code.flush_subnormals), decode(b, type, code.flush_subnormals));
  }
  const uint64_t x = widen(a, type), y = widen(b, type);
  return type.is_signed() ? holds(int64_t(x), int64_t(y)) : holds(x, y);
}

inline bool combine(Logic logic, bool p, bool q) {
  return logic == Logic::kNone  ? p
         : logic == Logic::kAnd ? p & q
         : logic == Logic::kOr  ? p | q
                                : p ^ q;
}

// Each nibble of `selector` picks one of eight bytes, or that byte's sign.
inline uint64_t permute(uint64_t bytes, uint64_t selector) {
  uint64_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const int8_t byte = bytes >> 8 * (selector & 7);
    result |= uint64_t(uint8_t(selector & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

inline uint64_t look_up_bits(uint64_t a, uint64_t b, uint64_t c, uint64_t truth_table) {
  uint64_t result = 0;
  for (int i = 0; i < 8; ++i) {
    if (truth_table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  }
  return result;
}

// The bits above the result's type are left for the caller to clear.
[[gnu::always_inline]] inline uint64_t integer_arithmetic(const Opcode& code, uint64_t a,
                                                          uint64_t b, uint64_t c, uint64_t d) {
  const Type type = code.type;
  const bool sign = type.is_signed();
  const uint64_t x = widen(a, type), y = widen(b, type);
  const auto exact = [sign](uint64_t v) { return sign ? __int128(int64_t(v)) : __int128(v); };
  const auto shifted_right = [&](uint32_t by) { return uint64_t(exact(x) >> std::min(by, 64u)); };
  const auto funnel_shift = [&] { return code.wrap_shift ? c & 31 : std::min(uint32_t(c), 32u); };
  // clang-format off
  switch (code.op) {
    case Op::kAdd: return x + y;
    case Op::kSub: return x - y;
    case Op::kMulLow: case Op::kMulWide: return x * y + c;
    case Op::kMulHigh: return uint64_t(__uint128_t(exact(x)) * exact(y) >> type.bits) + c;
    case Op::kDiv: return y ? exact(x) / exact(y) : -1;
    case Op::kRem: return y ? exact(x) % exact(y) : x;
    case Op::kAbs: return int64_t(x) < 0 ? -x : x;
    case Op::kNeg: return -x;
    case Op::kMin: return std::min(exact(x), exact(y));
    case Op::kMax: return std::max(exact(x), exact(y));
    case Op::kAnd: return x & y;
    case Op::kOr: return x | y;
    case Op::kXor: return x ^ y;
    case Op::kNot: return ~x;
    case Op::kLookUp: return look_up_bits(a, b, c, d);
    case Op::kShiftLeft: return uint32_t(b) < type.bits ? x << uint32_t(b) : 0;
    case Op::kShiftRight: return shifted_right(b);
    case Op::kFunnelLeft: return (y << 32 | x) << funnel_shift() >> 32;
    case Op::kFunnelRight: return (y << 32 | x) >> funnel_shift();
    case Op::kPermute: return permute(y << 32 | x, c);
    case Op::kLeadingZeros: return x ? __builtin_clzll(x) - (64 - type.bits) : type.bits;
    case Op::kPopCount: return __builtin_popcountll(x);
    // clang-format on
    case Op::kExtractField: {
      const uint8_t length = std::min(uint8_t(c), type.bits);
      return length ? widen(shifted_right(uint8_t(b)), {type.kind, length}) : 0;
    }
    case Op::kInsertField: {
      if (uint8_t(c) >= type.bits) return y;
      const uint64_t field = low_bits(~uint64_t(0), uint8_t(d)) << uint8_t(c);
      return (y & ~field) | (x << uint8_t(c) & field);
    }
    default:
      throw std::logic_error("an integer opcode has a form but no case");
  }
}

}  // namespace sim::ptx
