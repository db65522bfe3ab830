// Runs a kernel: one block at a time, and in it one thread at a time from barrier to barrier.
// Every access is checked for its bounds, its alignment and its device.
#include <cstdio>
#include <cstdlib>

#include "../simulator.h"
#include "numbers.h"
#include "program.h"

namespace sim::ptx {
namespace {

constexpr int kWarpSize = 32;
// A generic address holds its space in its top bits, unless that is the global one.
constexpr int kSpaceShift = 60;

Space space_of(uint64_t generic) {
  return generic >> kSpaceShift ? Space(generic >> kSpaceShift) : Space::kGlobal;
}

uint64_t to_generic(Space space, uint64_t address) {
  return space == Space::kGlobal ? address : uint32_t(address) | uint64_t(space) << kSpaceShift;
}

struct Thread {
  enum State { kRunning, kWaitingForWarp, kWaitingForBlock, kDone };

  uint64_t* registers;
  char* local;
  int next;  // instruction
  State state = kRunning;
  std::vector<int> calls;

  uint64_t read(const Operand& operand) const {
    if (operand.reg < 0) return operand.constant;
    return (registers[operand.reg] + operand.constant) ^ operand.negated;
  }
  void write(const Operand& operand, uint64_t value) { registers[operand.reg] = value; }
  void copy_local(const Operand* copy) {
    memcpy(local + copy[kTo].constant, local + copy[kFrom].constant, copy[kBytes].constant);
  }
};

// Also packs several operands into one register, or unpacks one into several.
void move(Thread& thread, const Instruction& in) {
  const Operand* operands = in.operands.data();
  const int parts = in.operands.size() - 1;
  if (parts == 1)
    return thread.write(operands[0], low_bits(thread.read(operands[1]), in.type.bits));
  const int width = in.type.bits / parts;
  if (in.outputs > 1) {
    const uint64_t whole = thread.read(operands[parts]);
    for (int i = 0; i < parts; ++i) thread.write(operands[i], low_bits(whole >> i * width, width));
    return;
  }
  uint64_t whole = 0;
  for (int i = 0; i < parts; ++i)
    whole |= low_bits(thread.read(operands[1 + i]), width) << i * width;
  thread.write(operands[0], whole);
}

// The first output of an instruction that touches only registers.
[[gnu::always_inline]] inline uint64_t compute(Thread& thread, const Instruction& in) {
  const Operand* inputs = in.operands.data() + in.outputs;
  const Operand* end = in.operands.data() + in.operands.size();
  const auto input = [&](int i) { return inputs + i < end ? thread.read(inputs[i]) : 0; };
  const uint64_t a = input(0), b = input(1), c = input(2);
  switch (in.op) {
    case Op::kSelect:
      return c & 1 ? a : b;
    case Op::kToGeneric:
      return to_generic(in.space, a);
    case Op::kFromGeneric:
      return low_bits(a, kSpaceShift);
    case Op::kIsInSpace:
      return space_of(a) == in.space;
    case Op::kCachePolicy:
      return 0;
    case Op::kConvert:
      return in.type.pair ? convert(in, a) << 16 | convert(in, b) : convert(in, a);
    case Op::kIsFinite:
      return std::isfinite(decode(a, in.type, false));
    case Op::kIsInfinite:
      return std::isinf(decode(a, in.type, false));
    case Op::kCompare: {
      const bool first = compare(in, a, b);
      if (in.outputs == 2) {
        const bool second = in.type.pair ? compare(in, a >> 16, b >> 16) : !first;
        thread.write(in.operands[1], combine(in.logic, second, c & 1));
      }
      return combine(in.logic, first, c & 1);
    }
    default:
      if (in.type.is_real()) return real_arithmetic(in, a, b, c);
      return low_bits(integer_arithmetic(in, a, b, c, input(3)),
                      in.type.bits << (in.op == Op::kMulWide));
  }
}

// The lane that a shuffle reads, or -1 if that is out of its range.
int source_lane(const Thread& thread, const Instruction& in, int lane) {
  const Operand* inputs = in.operands.data() + in.outputs;
  const int by = thread.read(inputs[1]) & 31, limits = thread.read(inputs[2]);
  const int segment = limits >> 8 & 31, bound = (lane & segment) | (limits & 31 & ~segment);
  if (in.lanes == Lanes::kUp) return lane - by >= bound ? lane - by : -1;
  const int source = in.lanes == Lanes::kDown        ? lane + by
                     : in.lanes == Lanes::kButterfly ? lane ^ by
                                                     : (lane & segment) | (by & ~segment);
  return source <= bound ? source : -1;
}

class Launch {
 public:
  Launch(const Module& module, int entry, const Grid& grid, const std::vector<char>& arguments)
      : module_(module),
        entry_(entry),
        grid_(grid),
        arguments_(arguments),
        threads_(grid.threads[0] * grid.threads[1] * grid.threads[2]),
        local_(threads_.size() * module.local_bytes) {}

  void run_grid() {
    const uint64_t blocks = uint64_t(grid_.blocks[0]) * grid_.blocks[1] * grid_.blocks[2];
    for (uint64_t i = 0; i < blocks; ++i) run_block(in_order(i, blocks));
  }

 private:
  static uint64_t in_order(uint64_t i, uint64_t count) {
    static const bool reverse = getenv("SIM_REVERSE");
    return reverse ? count - 1 - i : i;
  }

  static void set_position(uint64_t* position, uint64_t* extent, uint64_t index,
                           const unsigned* sizes) {
    for (int axis = 0; axis < 3; ++axis) {
      extent[axis] = sizes[axis];
      position[axis] = index % sizes[axis];
      index /= sizes[axis];
    }
  }

  void start_block(uint64_t block) {
    static std::vector<uint64_t> registers;       // tens of megabytes, so kept between launches
    const size_t stride = module_.registers | 8;  // no power of two, which would thrash the cache
    registers.resize(std::max(registers.size(), threads_.size() * stride));
    shared_.assign(module_.shared_bytes + grid_.shared_bytes, char(0xFF));
    for (size_t i = 0; i < threads_.size(); ++i) {
      uint64_t* own = &registers[i * stride];
      threads_[i] = {own, local_.data() + i * module_.local_bytes, entry_};
      set_position(own + kTid, own + kNtid, i, grid_.threads);
      set_position(own + kCtaid, own + kNctaid, block, grid_.blocks);
      own[kLaneid] = i % kWarpSize;
    }
  }

  void run_block(uint64_t block) {
    start_block(block);
    do {
      for (size_t i = 0; i < threads_.size(); ++i) {
        Thread& thread = threads_[in_order(i, threads_.size())];
        if (thread.state == Thread::kRunning) thread.state = run_thread(thread);
      }
      for (size_t first = 0; first < threads_.size(); first += kWarpSize) shuffle(first);
    } while (release(Thread::kWaitingForWarp) || release(Thread::kWaitingForBlock));
  }

  bool release(Thread::State waiting) {
    bool any = false;
    for (Thread& thread : threads_) {
      if (thread.state != waiting) continue;
      thread.state = Thread::kRunning;
      any = true;
    }
    return any;
  }

  // Finishes the shuffles at which the warp that begins at thread `first` has stopped.
  void shuffle(size_t first) {
    const int lanes = std::min<size_t>(kWarpSize, threads_.size() - first);
    const auto each_shuffle = [&](auto action) {
      for (int lane = 0; lane < lanes; ++lane) {
        Thread& thread = threads_[first + lane];
        const Instruction& in = module_.code[thread.next - 1];
        if (thread.state == Thread::kWaitingForWarp && in.op == Op::kShuffle)
          action(thread, in, lane);
      }
    };
    uint64_t offered[kWarpSize] = {};
    each_shuffle([&](Thread& thread, const Instruction& in, int lane) {
      offered[lane] = thread.read(in.operands[in.outputs]);
    });
    each_shuffle([&](Thread& thread, const Instruction& in, int lane) {
      const int source = source_lane(thread, in, lane);
      thread.write(in.operands[0], offered[source < 0 ? lane : source]);
      if (in.outputs == 2) thread.write(in.operands[1], source >= 0);
    });
  }

  // Runs until the thread waits or ends.
  Thread::State run_thread(Thread& thread) {
    const Instruction* code = module_.code.data();
    for (;;) {
      const Instruction& in = code[thread.next++];
      if (in.guard.reg >= 0 && !(thread.read(in.guard) & 1)) continue;
      const Operand* operands = in.operands.data();
      switch (in.op) {
        case Op::kUnknown:
          throw std::runtime_error("PTX not simulated: " + in.text);
        case Op::kBranch:
          thread.next = operands[0].constant;
          break;
        case Op::kIndexedBranch:
          thread.next = in.operands.at(1 + uint32_t(thread.read(operands[0]))).constant;
          break;
        case Op::kCall:
          for (size_t i = kArgumentCopies; i < in.operands.size(); i += kCopyOperands) {
            thread.copy_local(operands + i);
          }
          thread.calls.push_back(thread.next - 1);
          thread.next = operands[0].constant;
          break;
        case Op::kReturn:
          if (thread.calls.empty()) return Thread::kDone;
          thread.copy_local(&code[thread.calls.back()].operands[kResultCopy]);
          thread.next = thread.calls.back() + 1;
          thread.calls.pop_back();
          break;
        case Op::kExit:
          return Thread::kDone;
        case Op::kBarrier:
          return Thread::kWaitingForBlock;
        case Op::kWarpBarrier:
        case Op::kShuffle:
          return Thread::kWaitingForWarp;
        case Op::kLoad:
          load(thread, in);
          break;
        case Op::kStore:
          store(thread, in);
          break;
        case Op::kMove:
          move(thread, in);
          break;
        default:
          thread.write(operands[0], compute(thread, in));
      }
    }
  }

  void load(Thread& thread, const Instruction& in) {
    const char* from = locate(thread, in, thread.read(in.operands[in.outputs]));
    for (int i = 0, bytes = in.type.bits / 8; i < in.outputs; ++i) {
      uint64_t value = 0;
      memcpy(&value, from + i * bytes, bytes);
      thread.write(in.operands[i], widen(value, in.type));
    }
  }

  void store(Thread& thread, const Instruction& in) {
    char* to = locate(thread, in, thread.read(in.operands[0]));
    for (int i = 0, bytes = in.type.bits / 8; i < in.outputs; ++i) {
      const uint64_t value = thread.read(in.operands[1 + i]);
      memcpy(to + i * bytes, &value, bytes);
    }
  }

  // Where the host keeps the bytes that a load or a store touches.
  char* locate(const Thread& thread, const Instruction& in, uint64_t address) {
    const auto fault = [&](const char* why) {
      char message[300];
      snprintf(message, sizeof message, "%s: %s at %#lx, block %lu thread %lu", why,
               in.text.c_str(), address, thread.registers[kCtaid], thread.registers[kTid]);
      return std::runtime_error(message);
    };
    const size_t bytes = in.outputs * in.type.bits / 8;
    const Space space = in.space == Space::kGeneric ? space_of(address) : in.space;
    if (address & (bytes - 1)) throw fault("misaligned address");
    const auto within = [&](char* memory, size_t size) {
      if (uint32_t(address) + bytes > size) throw fault("an access out of bounds");
      return memory + uint32_t(address);
    };
    if (space == Space::kShared) return within(shared_.data(), shared_.size());
    if (space == Space::kLocal) return within(thread.local, module_.local_bytes);
    if (space == Space::kParam) return within(arguments_.data(), arguments_.size());

    for (const Allocation& known : recent_) {
      if (known.holds(address, bytes)) return known.on_host(address);
    }
    const Allocation found = find_allocation(address);
    if (!found.holds(address, bytes)) throw fault("an illegal memory access was encountered");
    if (found.device != kPinned && found.device != grid_.device) {
      throw fault("an access to another device's memory");
    }
    recent_[oldest_++ % std::size(recent_)] = found;
    return found.on_host(address);
  }

  const Module& module_;
  const int entry_;
  const Grid& grid_;
  std::vector<char> arguments_;
  std::vector<Thread> threads_;
  std::vector<char> local_, shared_;
  Allocation recent_[8];  // spares most accesses the search
  size_t oldest_ = 0;
};

const Function& find_kernel(const Module& module, const std::string& name) {
  const auto found = module.functions.find(name);
  if (found == module.functions.end()) throw std::runtime_error("the PTX has no kernel " + name);
  return found->second;
}

}  // namespace

bool admits(const Module& module, const std::string& kernel, unsigned threads) {
  const Function& function = find_kernel(module, kernel);
  return function.min_threads <= threads && threads <= function.max_threads;
}

std::vector<char> pack_arguments(const Module& module, const std::string& kernel,
                                 void** arguments) {
  const Function& function = find_kernel(module, kernel);
  std::vector<char> packed(function.parameter_bytes);
  for (const Variable& parameter : function.parameters) {
    memcpy(packed.data() + parameter.offset, *arguments++, parameter.size);
  }
  return packed;
}

void run(const Module& module, const std::string& kernel, const Grid& grid,
         const std::vector<char>& arguments) {
  Launch(module, find_kernel(module, kernel).entry, grid, arguments).run_grid();
}

}  // namespace sim::ptx
