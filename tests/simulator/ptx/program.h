// Parsed PTX.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ptx.h"

namespace sim::ptx {

// clang-format off
enum class Op : uint8_t {
  kUnknown,
  // Control
  kBranch, kIndexedBranch, kCall, kReturn, kExit, kBarrier, kWarpBarrier, kShuffle,
  // Moves and addresses
  kLoad, kStore, kMove, kSelect, kToGeneric, kFromGeneric, kIsInSpace, kCachePolicy,
  // Conversions and comparisons
  kConvert, kCompare, kIsFinite, kIsInfinite,
  // Integers and bits
  kAdd, kSub, kMulLow, kMulHigh, kMulWide, kDiv, kRem, kAbs, kNeg, kMin, kMax,
  kAnd, kOr, kXor, kNot, kLookUp, kShiftLeft, kShiftRight, kFunnelLeft, kFunnelRight,
  kPermute, kExtractField, kInsertField, kLeadingZeros, kPopCount,
  // Floating point
  kRealAdd, kRealSub, kRealMul, kRealDiv, kFma, kRealAbs, kRealNeg, kRealMin, kRealMax,
  kSqrt, kRsqrt, kReciprocal, kExp2, kLog2, kTanh, kCopySign,
};
// clang-format on

enum class Kind : uint8_t { kNone, kUnsigned, kSigned, kFloat, kBfloat };

struct Type {
  Kind kind = Kind::kNone;
  uint8_t bits = 0;
  bool pair = false;  // two numbers of `bits` each in one register

  bool is_real() const { return kind == Kind::kFloat || kind == Kind::kBfloat; }
  bool is_signed() const { return kind == Kind::kSigned; }
};

enum class Space : uint8_t { kGeneric, kShared, kLocal, kParam, kGlobal };
enum class Rounding : uint8_t { kNearest, kZero, kDown, kUp };
enum class Logic : uint8_t { kNone, kAnd, kOr, kXor };
enum class Lanes : uint8_t { kIndex, kUp, kDown, kButterfly };  // a shuffle's mode
enum Order : uint8_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

// An instruction's name and modifiers, such as "cvt.rn.f16.f32".
struct Opcode {
  Op op = Op::kUnknown;
  Type type, source_type;
  Space space = Space::kGeneric;
  Rounding rounding = Rounding::kNearest;
  Logic logic = Logic::kNone;
  Lanes lanes = Lanes::kIndex;
  uint8_t orders = 0;  // those for which a comparison holds
  bool to_integer = false, flush_subnormals = false, saturate = false, keep_nan = false;
  bool wrap_shift = false;
};

std::optional<Type> parse_type(const std::string& name);
Opcode parse_opcode(const std::string& text);

// The first registers of each thread. The first four have an x, a y and a z.
enum Register { kTid = 0, kNtid = 3, kCtaid = 6, kNctaid = 9, kLaneid = 12, kSink, kFirstDeclared };

struct Operand {
  uint64_t constant = 0;  // added to the register, if there is one
  int reg = -1;
  bool negated = false;
};

// A call's operands are the callee's entry, and then copies in local memory: the result's, and each
// argument's.
enum CallOperand { kTo, kFrom, kBytes, kCopyOperands };
constexpr int kResultCopy = 1, kArgumentCopies = kResultCopy + kCopyOperands;

struct Instruction : Opcode {
  uint8_t outputs = 1;  // or the values of a store
  Operand guard;
  std::vector<Operand> operands;
  std::string text;  // for messages
};

struct Variable {
  Space space;
  uint64_t offset, size;
};

struct Function {
  int entry = -1;
  std::vector<Variable> parameters, results;
  uint64_t parameter_bytes = 0;
  unsigned min_threads = 1, max_threads = 1024;
};

// Nothing recurses, so every function has registers and local memory of its own.
struct Module {
  std::vector<Instruction> code;
  std::map<std::string, Function> functions;
  int registers = kFirstDeclared;
  uint64_t shared_bytes = 0, local_bytes = 0;
};

}  // namespace sim::ptx
