// The cards, their properties and their contexts. Each has one context, numbered from 1.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <optional>

#include "runtime.h"

namespace sim {
namespace {

constexpr int kVersion = 13000;

int device_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible ? 0 : settings().devices;
}

// An H100's, but for a small cache, which benchmarks would spend their time in flushing.
cudaDeviceProp properties() {
  cudaDeviceProp card{};
  strcpy(card.name, "SIMULATED sm_90 (not a card)");
  card.major = 9;
  card.multiProcessorCount = 132;
  card.warpSize = 32;
  card.totalGlobalMem = settings().memory_bytes;
  card.l2CacheSize = 1 << 20;
  card.memoryBusWidth = 5120;
  card.unifiedAddressing = 1;
  card.maxThreadsPerBlock = card.maxThreadsDim[0] = card.maxThreadsDim[1] = 1024;
  card.maxThreadsDim[2] = 64;
  card.maxGridSize[0] = 0x7FFFFFFF;
  card.maxGridSize[1] = card.maxGridSize[2] = 65535;
  card.maxThreadsPerMultiProcessor = 2048;
  card.maxBlocksPerMultiProcessor = 32;
  card.regsPerBlock = card.regsPerMultiprocessor = 65536;
  card.sharedMemPerBlock = 49152;
  card.sharedMemPerBlockOptin = card.sharedMemPerMultiprocessor = 232448;
  return card;
}

std::optional<int> attribute(cudaDeviceAttr which) {
  static const cudaDeviceProp card = properties();
  // clang-format off
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return card.major;
    case cudaDevAttrComputeCapabilityMinor: return card.minor;
    case cudaDevAttrMultiProcessorCount: return card.multiProcessorCount;
    case cudaDevAttrWarpSize: return card.warpSize;
    case cudaDevAttrL2CacheSize: return card.l2CacheSize;
    case cudaDevAttrGlobalMemoryBusWidth: return card.memoryBusWidth;
    case cudaDevAttrMaxThreadsPerBlock: return card.maxThreadsPerBlock;
    case cudaDevAttrMaxBlockDimX: return card.maxThreadsDim[0];
    case cudaDevAttrMaxBlockDimY: return card.maxThreadsDim[1];
    case cudaDevAttrMaxBlockDimZ: return card.maxThreadsDim[2];
    case cudaDevAttrMaxGridDimX: return card.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return card.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return card.maxGridSize[2];
    case cudaDevAttrMaxThreadsPerMultiProcessor: return card.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return card.maxBlocksPerMultiProcessor;
    case cudaDevAttrMaxRegistersPerBlock: return card.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return card.regsPerMultiprocessor;
    case cudaDevAttrMaxSharedMemoryPerBlock: return card.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card.sharedMemPerMultiprocessor;
    case cudaDevAttrClockRate: case cudaDevAttrMemoryClockRate: return 2000000;
    default: return {};
  }
  // clang-format on
}

cudaError_t get_attribute(int* value, int which) {
  const auto found = attribute(cudaDeviceAttr(which));
  if (!found) return not_simulated("device attribute " + std::to_string(which));
  *value = *found;
  return cudaSuccess;
}

CUcontext context_of(int device) { return CUcontext(uintptr_t(device + 1)); }

}  // namespace

extern "C" {

cudaError_t cudaDriverGetVersion(int* version) {
  *version = kVersion;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  SIM_CALL();
  *count = device_count();
  return *count ? cudaSuccess : fail(cudaErrorNoDevice, "no device");
}

cudaError_t cudaGetDevice(int* device) {
  SIM_CALL();
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  SIM_CALL();
  static const int count = device_count();
  if (device < 0 || device >= count) return fail(cudaErrorInvalidDevice, "invalid device ordinal");
  current_device = device;
  has_context = true;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  SIM_CALL();
  *card = properties();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  SIM_CALL();
  return get_attribute(value, which);
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = false;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  snprintf(id, size, "0000:%02x:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result)
    *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

SIM_ACCEPT(cuInit)
SIM_ACCEPT(cuCtxSetLimit)

CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }

// NVRTC looks for the driver's private tables, and reads their size, the first word, unchecked.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  static const size_t empty[64] = {};
  *table = empty;
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuDeviceGetCount(int* count) {
  *count = device_count();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return CUresult(get_attribute(value, which));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = true;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = context_of(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  SIM_CALL();
  *context = has_context ? context_of(current_device) : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  SIM_CALL();
  has_context = context;
  if (context) current_device = uintptr_t(context) - 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current_device;
  return has_context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetLimit(size_t* limit, CUlimit) {
  *limit = 1 << 20;
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace sim
