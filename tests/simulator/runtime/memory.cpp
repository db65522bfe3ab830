// Device and pinned memory, and copies.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <stdexcept>

#include "runtime.h"

namespace sim {
namespace {

SIM_STATE(allocations, std::map<uintptr_t, Allocation>)
uintptr_t next_device_address = 0x200000000000;  // never reused, so a use after a free is a fault
size_t used_bytes = 0;

constexpr size_t kPage = 2 << 20;
// Larger allocations are left as untouched pages, which cost nothing.
constexpr size_t kLargestPoisoned = 32 << 20;
// Without values, only what may be a table or a count is still copied.
constexpr size_t kLargestNullWrite = 64 << 10;

cudaError_t allocate(void** pointer, size_t bytes, int device) {
  has_context = true;
  *pointer = nullptr;
  if (!bytes) return cudaSuccess;
  void* host = used_bytes + bytes > settings().memory_bytes
                   ? MAP_FAILED
                   : mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (host == MAP_FAILED) return fail(cudaErrorMemoryAllocation, "out of memory");
  if (has_values() && bytes <= kLargestPoisoned) memset(host, 0xFF, bytes);  // NaN until written
  const uintptr_t begin = device == kPinned ? uintptr_t(host) : next_device_address;
  if (device != kPinned) next_device_address += (bytes / kPage + 2) * kPage;  // with a gap after it
  allocations()[begin] = {begin, bytes, static_cast<char*>(host), device};
  used_bytes += bytes;
  *pointer = reinterpret_cast<void*>(begin);
  return cudaSuccess;
}

cudaError_t release(void* pointer) {
  has_context = true;
  if (!pointer) return cudaSuccess;
  const auto found = allocations().find(uintptr_t(pointer));
  if (found == allocations().end())
    return fail(cudaErrorInvalidValue, "free of an unknown pointer");
  for (int device = 0; device < settings().devices; ++device) finish_device(device);
  munmap(found->second.host, found->second.size);
  used_bytes -= found->second.size;
  allocations().erase(found);
  return cudaSuccess;
}

void count_copy(Direction direction, size_t bytes) {
  SIM_COUNT("copy D2D", direction == Direction::kWithinDevices);
  SIM_COUNT("copy D2H", direction == Direction::kToHost);
  SIM_COUNT("copy H2D", direction == Direction::kToDevice);
  SIM_COUNT("bytes H2D", direction == Direction::kToDevice ? bytes : 0);
}

}  // namespace

Allocation find_allocation(uintptr_t address) {
  const std::lock_guard lock(mutex());
  const auto after = allocations().upper_bound(address);
  if (after == allocations().begin() || !std::prev(after)->second.holds(address, 1)) return {};
  return std::prev(after)->second;
}

char* host_address(const void* pointer, size_t bytes) {
  if (!bytes) return nullptr;
  const uintptr_t address = uintptr_t(pointer);
  const Allocation found = find_allocation(address);
  if (!found.holds(address, bytes))
    throw std::runtime_error("an access to memory that is not allocated");
  return found.on_host(address);
}

cudaError_t copy(void* to, const void* from, size_t bytes, Stream& stream) {
  if (!bytes) return cudaSuccess;
  // Pageable memory is what has no allocation.
  const Allocation target = find_allocation(uintptr_t(to)),
                   source = find_allocation(uintptr_t(from));
  if ((target && !target.holds(uintptr_t(to), bytes)) ||
      (source && !source.holds(uintptr_t(from), bytes))) {
    return fail(cudaErrorInvalidValue, "a copy past the end of an allocation");
  }
  const Direction direction = target.device == kPinned   ? Direction::kToHost
                              : source.device == kPinned ? Direction::kToDevice
                                                         : Direction::kWithinDevices;
  count_copy(direction, bytes);
  profile_copy(stream, direction);
  if (stream.capture && !(target && source))
    return refuse_in(*stream.capture, "a copy of pageable memory");

  if (!has_values() && bytes > kLargestNullWrite) return cudaSuccess;
  if (!has_values() && direction == Direction::kToHost && bytes <= sizeof(int)) {
    memset(to, 0, bytes);  // no flag is ever set, so that loops on one end
    return cudaSuccess;
  }
  if (dry_run().active && direction != Direction::kToHost) {
    ++dry_run().skipped;
    return cudaSuccess;
  }
  if (!target) {  // to pageable memory, the call returns when the copy is done
    SIM_TRY(synchronize(stream));
    memcpy(to, source ? host_address(from, bytes) : from, bytes);
    return cudaSuccess;
  }
  if (!source) {  // from pageable memory, it returns when the source has been staged
    std::string staged(static_cast<const char*>(from), bytes);
    return push(stream, [=, staged = std::move(staged)] {
      memcpy(host_address(to, bytes), staged.data(), bytes);
    });
  }
  return push(stream, [=] { memmove(host_address(to, bytes), host_address(from, bytes), bytes); });
}

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  SIM_CALL();
  SIM_TRY(refuse_in_strict_capture(__func__));
  return allocate(pointer, bytes, current_device);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  SIM_CALL();
  SIM_TRY(refuse_in_strict_capture(__func__));
  return allocate(pointer, bytes, kPinned);
}

cudaError_t cudaFree(void* pointer) {
  SIM_CALL();
  if (pointer) SIM_TRY(refuse_in_strict_capture(__func__));
  return release(pointer);
}

cudaError_t cudaFreeHost(void* pointer) {
  SIM_CALL();
  SIM_TRY(refuse_in_strict_capture(__func__));
  return release(pointer);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  SIM_CALL();
  *total = settings().memory_bytes;
  *free = *total - used_bytes;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  SIM_CALL();
  *attributes = {};
  if (const Allocation found = find_allocation(uintptr_t(pointer))) {
    attributes->type = found.device == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(found.device, 0);
    attributes->devicePointer = const_cast<void*>(pointer);
  }
  return cudaSuccess;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr pointer) {
  SIM_CALL();
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
    return CUresult(not_simulated("pointer attribute " + std::to_string(which)));
  }
  if (!find_allocation(pointer)) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<CUdeviceptr*>(value) = pointer;
  return CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  SIM_CALL();
  return copy(to, from, bytes, stream_of(stream));
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  SIM_CALL();
  return copy(to, from, bytes, stream_of(stream));
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  SIM_CALL();
  SIM_TRY(refuse_in_strict_capture(__func__));
  SIM_TRY(copy(to, from, bytes, stream_of(nullptr)));
  return synchronize(stream_of(nullptr));
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t stream) {
  SIM_CALL();
  if (dry_run().active || (!has_values() && bytes > kLargestNullWrite)) {
    ++dry_run().skipped;
    return cudaSuccess;
  }
  return push(stream_of(stream), [=] { memset(host_address(pointer, bytes), value, bytes); });
}

cudaError_t cudaMemset(void* pointer, int value, size_t bytes) {
  return cudaMemsetAsync(pointer, value, bytes, nullptr);
}

}  // extern "C"
}  // namespace sim
