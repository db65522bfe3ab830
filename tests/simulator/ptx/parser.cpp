// Turns PTX text into a Module. The text is a compiler's, so it is taken to be well formed.
#include <set>
#include <unordered_map>
#include <utility>

#include "numbers.h"
#include "program.h"

namespace sim::ptx {
namespace {

using std::string;

std::vector<string> tokenize(const string& text) {
  const auto in_word = [](char c) {
    return isalnum(c) || c == '_' || c == '$' || c == '%' || c == '.';
  };
  const auto has = [&](size_t at, const char* s) { return !text.compare(at, strlen(s), s); };
  std::vector<string> tokens;
  for (size_t begin = 0, end; begin < text.size(); begin = end) {
    end = begin + 1;
    if (in_word(text[begin])) {
      while (in_word(text[end]) || has(end, "::")) end += text[end] == ':' ? 2 : 1;
      tokens.push_back(text.substr(begin, end - begin));
      if (tokens.back() == ".loc" || tokens.back() == ".file") {  // these end with their line
        tokens.pop_back();
        end = text.find('\n', begin);
      }
    } else if (has(begin, "//")) {
      end = text.find('\n', begin);
    } else if (text[begin] == '"') {
      end = text.find('"', end) + 1;
    } else if (!isspace(text[begin])) {
      tokens.emplace_back(1, text[begin]);
    }
  }
  return tokens;
}

void refuse(Instruction& in, const string& detail) {
  in.op = Op::kUnknown;
  in.text += " " + detail;
}

class Parser {
 public:
  Parser(const string& text, Module& module) : tokens_(tokenize(text)), module_(module) {}

  void parse_module() {
    while (at_ < tokens_.size() && peek() != ".section") {  // only debugging data follows
      const string& word = next();
      if (word == ".entry" || word == ".func") parse_function(word == ".entry");
      if (word == ".shared") declare_variable(Space::kShared, module_.shared_bytes);
    }
    for (const Reference& call : calls_) link_call(module_.code[call.instruction], call.name);
    if (has_dynamic_shared_ && module_.shared_bytes) {
      throw std::runtime_error("PTX not simulated: static and dynamic shared memory in one module");
    }
  }

 private:
  // To a label or a function, which may come later.
  struct Reference {
    size_t instruction, operand;
    string name;
  };

  const string& peek(int ahead = 0) const {
    if (at_ + ahead >= tokens_.size()) throw std::runtime_error("the PTX ends early");
    return tokens_[at_ + ahead];
  }
  const string& next() {
    const string& token = peek();
    ++at_;
    return token;
  }
  bool accept(const char* token) { return peek() == token && ++at_; }
  void skip_past(const char* token) {
    while (next() != token) continue;
  }

  // Places the variable after the `used` bytes of its space.
  Variable declare_variable(Space space, uint64_t& used) {
    uint64_t alignment = 0, size = 1;
    while (peek()[0] == '.') {
      const string& word = next();
      if (word == ".align") alignment = stoi(next());
      if (const auto type = parse_type(word.substr(1))) size = type->bits / 8;
    }
    const string& name = next();
    alignment = std::max(alignment, size);
    if (accept("[")) {
      has_dynamic_shared_ |= peek() == "]";
      size *= peek() == "]" ? 0 : stoi(peek());
      skip_past("]");
    }
    const uint64_t offset = (used + alignment - 1) / alignment * alignment;
    used = offset + size;
    return variables_[name] = {space, offset, size};
  }

  void declare_registers() {
    while (peek()[0] == '.') next();
    do {
      declared_.insert(next());
      if (accept("<")) skip_past(">");  // %r<9> declares %r0 to %r8
    } while (next() != ";");
  }

  // Numbered at first use, so that registers which are used together lie together. -1 if unknown.
  int find_register(const string& name) {
    if (const auto found = registers_.find(name); found != registers_.end()) return found->second;
    const string family = name.substr(0, name.find_last_not_of("0123456789") + 1);
    if (declared_.count(name) || declared_.count(family)) {
      return registers_[name] = module_.registers++;
    }
    static const std::map<string, int> vectors = {
        {"%tid", kTid}, {"%ntid", kNtid}, {"%ctaid", kCtaid}, {"%nctaid", kNctaid}};
    const auto vector = vectors.find(name.substr(0, name.find('.')));
    if (vector != vectors.end()) return vector->second + name.back() - 'x';
    return name == "%laneid" ? kLaneid : name == "_" ? kSink : -1;
  }

  static uint64_t parse_number(const string& word, bool negative, const Instruction& in) {
    if (word.find('.') != string::npos) {
      const Type type = in.op == Op::kConvert ? in.source_type : in.type;
      return encode(negative ? -stod(word) : stod(word), type, false);
    }
    const bool float_bits = word.size() > 2 && strchr("fFdD", word[1]);  // as in 0f3F800000
    const uint64_t value =
        float_bits ? stoull(word.substr(2), nullptr, 16) : stoull(word, nullptr, 0);
    return negative ? -value : value;
  }

  Operand parse_operand(Instruction& in) {
    Operand operand;
    operand.negated = accept("!");
    const bool negative = accept("-");
    const string& word = next();
    if (isdigit(word[0])) {
      operand.constant = parse_number(word, negative, in);
    } else if (const auto found = variables_.find(word); found != variables_.end()) {
      operand.constant = found->second.offset;
      // The parameters of a call, unlike a kernel's, are kept in local memory.
      if (in.op == Op::kLoad || in.op == Op::kStore) in.space = found->second.space;
    } else if ((operand.reg = find_register(word)) < 0) {
      refuse(in, "of " + word);
    }
    if (accept("+")) operand.constant += parse_operand(in).constant;
    return operand;
  }

  void parse_operands(Instruction& in) {
    while (!accept(";")) {
      if (accept(",") || accept("[") || accept("]") || accept("(") || accept(")")) continue;
      if (accept("|")) {
        ++in.outputs;
      } else if (accept("{")) {
        const size_t before = in.operands.size();
        for (; !accept("}"); accept(",")) in.operands.push_back(parse_operand(in));
        if (before == 0 || in.op == Op::kStore) in.outputs = in.operands.size() - before;
      } else {
        in.operands.push_back(parse_operand(in));
      }
    }
  }

  void add_jump(Instruction& in, const string& label) {
    jumps_.push_back({module_.code.size(), in.operands.size(), label});
    in.operands.emplace_back();
  }

  // Fills in the caller's end of each copy; `link_call` fills in the callee's.
  void parse_call(Instruction& in) {
    in.operands.resize(kArgumentCopies);
    if (accept("(")) {
      in.operands[kResultCopy + kTo].constant = variables_.at(next()).offset;
      skip_past(",");
    }
    calls_.push_back({module_.code.size(), 0, next()});
    while (peek() != ";") {
      const auto argument = variables_.find(next());
      if (argument == variables_.end()) continue;
      const Variable& from = argument->second;
      in.operands.insert(in.operands.end(), {{}, {from.offset}, {from.size}});
    }
  }

  void link_call(Instruction& in, const string& name) {
    const auto found = module_.functions.find(name);
    if (found == module_.functions.end()) return refuse(in, "of " + name);
    const Function& callee = found->second;
    in.operands[0].constant = callee.entry;
    for (const Variable& result : callee.results) {
      in.operands[kResultCopy + kFrom].constant = result.offset;
      in.operands[kResultCopy + kBytes].constant = result.size;
    }
    for (size_t i = 0; i < callee.parameters.size(); ++i) {
      in.operands.at(kArgumentCopies + i * kCopyOperands + kTo).constant =
          callee.parameters[i].offset;
    }
  }

  void parse_instruction() {
    Instruction in;
    if (accept("@")) in.guard = parse_operand(in);
    in.text = next();
    const auto [known, is_new] = opcodes_.try_emplace(in.text);
    if (is_new) known->second = parse_opcode(in.text);
    static_cast<Opcode&>(in) = known->second;

    if (in.op == Op::kBranch) add_jump(in, next());
    if (in.op == Op::kCall) parse_call(in);
    if (in.op == Op::kIndexedBranch) {
      in.operands.push_back(parse_operand(in));
      skip_past(",");
      for (const string& label : branch_tables_.at(next())) add_jump(in, label);
    }
    in.op == Op::kUnknown ? skip_past(";") : parse_operands(in);
    if (in.op == Op::kBarrier && in.operands.size() > 1) refuse(in, "for part of a block");
    module_.code.push_back(std::move(in));
  }

  void parse_label() {
    const string& label = next();
    skip_past(":");
    if (!labels_.emplace(label, module_.code.size()).second) {
      throw std::runtime_error("PTX not simulated: two labels named " + label);
    }
    if (!accept(".branchtargets")) return;
    do branch_tables_[label].push_back(next());
    while (next() != ";");
  }

  void parse_statement() {
    if (accept(".reg")) return declare_registers();
    if (peek()[0] != '.') return peek(1) == ":" ? parse_label() : parse_instruction();
    if (accept(".local") || accept(".param")) declare_variable(Space::kLocal, module_.local_bytes);
    if (accept(".shared")) declare_variable(Space::kShared, module_.shared_bytes);
    skip_past(";");
  }

  std::vector<Variable> parse_parameters(Space space, uint64_t& used) {
    std::vector<Variable> parameters;
    if (!accept("(")) return parameters;
    for (; !accept(")"); accept(",")) parameters.push_back(declare_variable(space, used));
    return parameters;
  }

  unsigned parse_thread_count() {
    const unsigned threads = stoi(next());
    return accept(",") ? threads * parse_thread_count() : threads;
  }

  void parse_function(bool is_kernel) {
    Function function;
    const Space space = is_kernel ? Space::kParam : Space::kLocal;
    uint64_t& used = is_kernel ? function.parameter_bytes : module_.local_bytes;
    function.results = parse_parameters(space, used);
    const string& name = next();
    function.parameters = parse_parameters(space, used);
    while (!accept("{")) {
      const string& word = next();
      if (word == ";") return;  // only a declaration
      if (word == ".maxntid") function.max_threads = parse_thread_count();
      if (word == ".reqntid") function.min_threads = function.max_threads = parse_thread_count();
    }
    function.entry = module_.code.size();
    for (int depth = 1; depth;) {
      if (accept("{")) {
        ++depth;
      } else if (accept("}")) {
        --depth;
      } else {
        parse_statement();
      }
    }
    module_.code.push_back({{Op::kReturn}});
    for (const Reference& jump : std::exchange(jumps_, {})) {
      module_.code[jump.instruction].operands[jump.operand].constant = labels_.at(jump.name);
    }
    module_.functions[name] = function;
    declared_.clear();
    registers_.clear();
    labels_.clear();
    branch_tables_.clear();
  }

  const std::vector<string> tokens_;
  size_t at_ = 0;
  Module& module_;
  std::unordered_map<string, Opcode> opcodes_;  // a cache
  std::map<string, Variable> variables_;
  std::vector<Reference> calls_;
  bool has_dynamic_shared_ = false;

  // Of the function that is being parsed.
  std::set<string> declared_;
  std::unordered_map<string, int> registers_, labels_;
  std::map<string, std::vector<string>> branch_tables_;
  std::vector<Reference> jumps_;
};

}  // namespace

std::shared_ptr<Module> parse(const string& text) {
  auto module = std::make_shared<Module>();
  Parser(text, *module).parse_module();
  return module;
}

}  // namespace sim::ptx
