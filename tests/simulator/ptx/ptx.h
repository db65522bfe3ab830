// A PTX interpreter, for what nvcc, Triton and Inductor emit for elementwise kernels.
#pragma once

#include <memory>
#include <string>
#include <vector>

namespace sim::ptx {

struct Module;

struct Grid {
  unsigned blocks[3], threads[3];
  unsigned shared_bytes;  // dynamic
  int device;
};

// An instruction that the interpreter lacks is no error until a thread reaches it.
std::shared_ptr<Module> parse(const std::string& text);

// Whether the kernel's launch bounds admit a block of this many threads.
bool admits(const Module& module, const std::string& kernel, unsigned threads);

// A copy of the arguments, which a launch takes by value.
std::vector<char> pack_arguments(const Module& module, const std::string& kernel, void** arguments);

// Throws at the first fault.
void run(const Module& module, const std::string& kernel, const Grid& grid,
         const std::vector<char>& arguments);

}  // namespace sim::ptx
