// The instructions that the interpreter knows, each with the types and modifiers that it honours.
// Anything else is Op::kUnknown. To add one, add a form here and its case in interpreter.cpp.
#include <sstream>

#include "program.h"

namespace sim::ptx {
namespace {

using std::string;

// The lists hold words, each followed by a space.
struct Form {
  string name;  // with the modifiers that must come first
  Op op;
  string types = "", modifiers = "", source_types = "";
};

const string kBits = "b16 b32 b64 ", kLogical = kBits + "pred ";
const string kIntegers = "u16 u32 u64 s16 s32 s64 ", kAnyInteger = kIntegers + "u8 s8 ";
const string kWideReals = "f32 f64 ", kHalves = "f16 bf16 ", kPairs = "f16x2 bf16x2 ";
const string kReals = kWideReals + kHalves + kPairs;
const string kAnyType = kLogical + kAnyInteger + kWideReals + "b8 ";
const string kRoundings = "rn rz rm rp ftz sat ", kToInteger = "rni rzi rmi rpi ftz sat ";
const string kSpaces = "global local shared shared::cta param ";
// These change no value while threads run one at a time.
const string kCacheHints =
    "nc weak volatile ca cg cs lu cv wb wt L1::evict_normal L1::evict_first L1::evict_last "
    "L1::no_allocate L2::evict_first L2::evict_last L2::cache_hint L2::64B L2::128B L2::256B ";
const string kOrders = "eq ne lt le gt ge and or xor ";

const std::vector<Form> kForms = {
    {"bra", Op::kBranch, "", "uni "},
    {"brx.idx", Op::kIndexedBranch, "", "uni "},
    {"call", Op::kCall, "", "uni "},
    {"ret", Op::kReturn, "", "uni "},
    {"exit", Op::kExit},
    {"bar", Op::kBarrier, "", "cta sync "},
    {"barrier", Op::kBarrier, "", "cta sync aligned "},
    {"bar.warp.sync", Op::kWarpBarrier},
    {"shfl.sync", Op::kShuffle, "b32 ", "idx up down bfly "},

    {"ld", Op::kLoad, kAnyType, kSpaces + kCacheHints + "v2 v4 "},
    {"st", Op::kStore, kAnyType, kSpaces + kCacheHints + "v2 v4 "},
    {"mov", Op::kMove, kAnyType},
    {"selp", Op::kSelect, kAnyType},
    {"cvta", Op::kToGeneric, "u64 ", kSpaces},
    {"cvta.to", Op::kFromGeneric, "u64 ", kSpaces},
    {"isspacep", Op::kIsInSpace, "", kSpaces},
    {"createpolicy.fractional", Op::kCachePolicy, "b64 ", kCacheHints},

    {"cvt", Op::kConvert, kAnyInteger, "", kAnyInteger},
    {"cvt", Op::kConvert, kAnyInteger, kToInteger, kWideReals + kHalves},
    {"cvt", Op::kConvert, kWideReals + kHalves, "rn ", kAnyInteger},
    {"cvt", Op::kConvert, kReals, kToInteger + "rn ", kWideReals + kHalves},
    {"setp", Op::kCompare, kBits + kIntegers, kOrders + "lo ls hi hs "},
    {"setp", Op::kCompare, kReals, kOrders + "equ neu ltu leu gtu geu num nan ftz "},
    {"testp.finite", Op::kIsFinite, kWideReals},
    {"testp.infinite", Op::kIsInfinite, kWideReals},

    {"add", Op::kAdd, kIntegers},
    {"sub", Op::kSub, kIntegers},
    {"mul.lo", Op::kMulLow, kIntegers},
    {"mad.lo", Op::kMulLow, kIntegers},
    {"mul.hi", Op::kMulHigh, kIntegers},
    {"mad.hi", Op::kMulHigh, kIntegers},
    {"mul.wide", Op::kMulWide, kIntegers},
    {"mad.wide", Op::kMulWide, kIntegers},
    {"div", Op::kDiv, kIntegers},
    {"rem", Op::kRem, kIntegers},
    {"abs", Op::kAbs, kIntegers},
    {"neg", Op::kNeg, kIntegers},
    {"min", Op::kMin, kIntegers},
    {"max", Op::kMax, kIntegers},
    {"and", Op::kAnd, kLogical},
    {"or", Op::kOr, kLogical},
    {"xor", Op::kXor, kLogical},
    {"not", Op::kNot, kLogical},
    {"lop3", Op::kLookUp, "b32 "},
    {"shl", Op::kShiftLeft, kBits},
    {"shr", Op::kShiftRight, kBits + kIntegers},
    {"shf.l", Op::kFunnelLeft, "b32 ", "wrap clamp "},
    {"shf.r", Op::kFunnelRight, "b32 ", "wrap clamp "},
    {"prmt", Op::kPermute, "b32 "},
    {"bfe", Op::kExtractField, kIntegers},
    {"bfi", Op::kInsertField, kBits},
    {"clz", Op::kLeadingZeros, kBits},
    {"popc", Op::kPopCount, kBits},

    // An approximation is given the correctly rounded result, which is within its error bound.
    {"add", Op::kRealAdd, kReals, kRoundings},
    {"sub", Op::kRealSub, kReals, kRoundings},
    {"mul", Op::kRealMul, kReals, kRoundings},
    {"div", Op::kRealDiv, kWideReals, kRoundings + "approx full "},
    {"fma", Op::kFma, kReals, kRoundings},
    {"mad", Op::kFma, kWideReals, kRoundings},
    {"abs", Op::kRealAbs, kReals, "ftz "},
    {"neg", Op::kRealNeg, kReals, "ftz "},
    {"min", Op::kRealMin, kReals, "ftz NaN "},
    {"max", Op::kRealMax, kReals, "ftz NaN "},
    {"sqrt", Op::kSqrt, kWideReals, kRoundings + "approx "},
    {"rcp", Op::kReciprocal, kWideReals, kRoundings + "approx "},
    {"rsqrt.approx", Op::kRsqrt, kWideReals, "ftz "},
    {"ex2.approx", Op::kExp2, kReals, "ftz "},
    {"lg2.approx", Op::kLog2, "f32 ", "ftz "},
    {"tanh.approx", Op::kTanh, kReals},
    {"copysign", Op::kCopySign, kWideReals},
};

bool lists(const string& words, const string& word) {
  return (" " + words).find(" " + word + " ") != string::npos;
}

template <class Value>
void look_up(const std::map<string, Value>& table, const string& word, Value* value) {
  if (const auto found = table.find(word); found != table.end()) *value = found->second;
}

void apply_modifier(const string& word, Opcode* code) {
  static const std::map<string, Space> spaces = {{"global", Space::kGlobal},
                                                 {"local", Space::kLocal},
                                                 {"shared", Space::kShared},
                                                 {"shared::cta", Space::kShared},
                                                 {"param", Space::kParam}};
  static const std::map<string, Rounding> roundings = {
      {"rz", Rounding::kZero},  {"rm", Rounding::kDown},  {"rp", Rounding::kUp},
      {"rzi", Rounding::kZero}, {"rmi", Rounding::kDown}, {"rpi", Rounding::kUp}};
  static const std::map<string, Logic> logics = {
      {"and", Logic::kAnd}, {"or", Logic::kOr}, {"xor", Logic::kXor}};
  static const std::map<string, Lanes> lanes = {
      {"up", Lanes::kUp}, {"down", Lanes::kDown}, {"bfly", Lanes::kButterfly}};
  // Sums of `Order`.
  static const std::map<string, uint8_t> orders = {
      {"lt", 1},   {"eq", 2},   {"le", 3},  {"gt", 4},   {"ne", 5},   {"ge", 6},
      {"num", 7},  {"nan", 8},  {"ltu", 9}, {"equ", 10}, {"leu", 11}, {"gtu", 12},
      {"neu", 13}, {"geu", 14}, {"lo", 1},  {"ls", 3},   {"hi", 4},   {"hs", 6}};
  look_up(spaces, word, &code->space);
  look_up(roundings, word, &code->rounding);
  look_up(logics, word, &code->logic);
  look_up(lanes, word, &code->lanes);
  look_up(orders, word, &code->orders);
  code->to_integer |= lists("rni rzi rmi rpi ", word);
  code->flush_subnormals |= word == "ftz";
  code->saturate |= word == "sat";
  code->keep_nan |= word == "NaN";
  code->wrap_shift |= word == "wrap";
}

std::optional<Opcode> match(const Form& form, const string& text) {
  if ((text + ".").rfind(form.name + ".", 0) != 0) return {};
  Opcode code{form.op};
  std::istringstream words(text.substr(form.name.size()));
  words.ignore();  // the dot
  for (string word; getline(words, word, '.');) {
    const bool typed = code.type.kind != Kind::kNone;
    if (lists(typed ? form.source_types : form.types, word)) {
      (typed ? code.source_type : code.type) = *parse_type(word);
    } else if (lists(form.modifiers, word)) {
      apply_modifier(word, &code);
    } else {
      return {};
    }
  }
  return code;
}

}  // namespace

std::optional<Type> parse_type(const string& name) {
  if (name == "pred") return Type{Kind::kUnsigned, 1};
  static const std::map<string, Kind> kinds = {{"b", Kind::kUnsigned},
                                               {"u", Kind::kUnsigned},
                                               {"s", Kind::kSigned},
                                               {"f", Kind::kFloat},
                                               {"bf", Kind::kBfloat}};
  const size_t digits = name.find_first_of("0123456789");
  const auto kind = kinds.find(name.substr(0, digits));
  if (digits == string::npos || kind == kinds.end()) return {};
  return Type{kind->second, uint8_t(stoi(name.substr(digits))), name.find("x2") != string::npos};
}

Opcode parse_opcode(const string& text) {
  for (const Form& form : kForms) {
    if (const auto code = match(form, text)) return *code;
  }
  return {};
}

}  // namespace sim::ptx
