// What the runtime offers the PTX interpreter and the operators.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace sim {

constexpr int kPinned = -1;  // in place of a device

// Device addresses are not mapped on the host, so the host dereferencing one is a segfault.
struct Allocation {
  uintptr_t begin = 0;
  size_t size = 0;
  char* host = nullptr;
  int device = kPinned;

  explicit operator bool() const { return size; }
  bool holds(uintptr_t address, size_t bytes) const {
    return address - begin < size && address - begin + bytes <= size;
  }
  char* on_host(uintptr_t address) const { return host + (address - begin); }
};

// An empty allocation unless the address is in device or pinned memory.
Allocation find_allocation(uintptr_t address);
// Throws unless all the bytes are in device or pinned memory.
char* host_address(const void* pointer, size_t bytes);

// While torch's own CUDA code for an operator runs, its launches and device writes are only
// counted.
struct DryRun {
  bool active = false;
  long skipped = 0;
};
DryRun& dry_run();  // this thread's

using Work = std::function<void()>;
// Takes a cudaStream_t, and returns a cudaError_t.
int enqueue(void* stream, Work work);

}  // namespace sim
