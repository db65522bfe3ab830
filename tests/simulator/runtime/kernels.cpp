// Finds each kernel's PTX, and launches it: through the runtime as nvcc's code does, or through the
// driver as Triton, Inductor and torch's jiterator do.
#include <elf.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <sstream>
#include <string_view>
#include <unordered_map>

#include "../ptx/ptx.h"
#include "runtime.h"

namespace sim {
namespace {

constexpr int kMaxBlockThreads = 1024;
// Nothing here runs ptxas, so every kernel claims these.
constexpr int kRegisters = 32, kResidentBlocks = 2;

struct Image {
  std::string_view bytes;
  std::string own_bytes;
  std::shared_ptr<ptx::Module> parsed;

  // Null if the PTX is absent or compressed.
  ptx::Module* module() {
    const size_t begin = parsed ? bytes.npos : bytes.find(".version ");
    if (begin != bytes.npos)
      parsed = ptx::parse(std::string(bytes.substr(begin, bytes.find('\0', begin) - begin)));
    return parsed.get();
  }
};

struct Kernel {
  Image* image;
  const char* name;

  bool is_sleep() const { return strstr(name, "spin_kernel"); }  // torch.cuda._sleep
  bool is_torchs() const { return strstr(name, "2at"); }         // the namespace `at`, mangled
};

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;

  uint64_t threads() const { return uint64_t(block.x) * block.y * block.z; }
  bool is_valid() const {
    return grid.x && grid.y && grid.z && grid.x <= 0x7FFFFFFF && grid.y <= 65535 &&
           grid.z <= 65535 && threads() && threads() <= kMaxBlockThreads;
  }
};

SIM_STATE(registered, std::unordered_map<const void*, Kernel>)  // by their stubs on the host
thread_local std::vector<Configuration> pushed_configurations;

// With -lineinfo, ptxas keeps the PTX in a section of the cubin, with a 0 after each line.
std::string ptx_in_cubin(const char* cubin) {
  const auto* header = reinterpret_cast<const Elf64_Ehdr*>(cubin);
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(cubin + header->e_shoff);
  const char* names = cubin + sections[header->e_shstrndx].sh_offset;
  for (int i = 0; i < header->e_shnum; ++i) {
    if (std::string_view(names + sections[i].sh_name).rfind(".nv_debug_ptx_txt", 0) != 0) continue;
    std::string text(cubin + sections[i].sh_offset, sections[i].sh_size);
    std::replace(text.begin(), text.end(), '\0', '\n');
    return text;
  }
  return "";
}

cudaError_t interpret(const Kernel& kernel, const Configuration& with, void** arguments,
                      Stream& stream) {
  const std::string name = kernel.name;
  if (kernel.is_torchs()) return not_simulated("a kernel of torch's outside any operator, " + name);
  const ptx::Module* module = kernel.image->module();
  if (!module) return not_simulated("a kernel with no readable PTX, " + name);
  if (!ptx::admits(*module, name, with.threads()))
    return fail(cudaErrorInvalidValue, "a block outside the launch bounds of " + name);
  const ptx::Grid grid{{with.grid.x, with.grid.y, with.grid.z},
                       {with.block.x, with.block.y, with.block.z},
                       unsigned(with.shared_bytes),
                       stream.device};
  const auto packed = ptx::pack_arguments(*module, name, arguments);
  return push(stream, [=] { ptx::run(*module, name, grid, packed); });
}

cudaError_t launch(const Kernel& kernel, const Configuration& with, void** arguments) {
  Stream& stream = stream_of(with.stream);
  SIM_COUNT("launches", 1);
  if (settings().trace) print(std::string("  ") + kernel.name);
  if (!with.is_valid())
    return fail(cudaErrorInvalidConfiguration, "invalid configuration argument");
  if (stream.device != current_device)
    return fail(cudaErrorInvalidResourceHandle, "a launch on another device's stream");
  profile_launch(stream, kernel.name);
  if (!has_values()) return cudaSuccess;
  if (kernel.is_sleep()) {
    stream.asleep = true;
    return cudaSuccess;
  }
  if (dry_run().active) {
    ++dry_run().skipped;
    return push(stream, [] {});
  }
  try {
    return interpret(kernel, with, arguments, stream);
  } catch (const std::exception& error) {
    return not_simulated(error.what());
  }
}

cudaError_t check_registered(const void* stub) {
  return registered().count(stub) ? cudaSuccess
                                  : fail(cudaErrorInvalidDeviceFunction, "invalid device function");
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void* wrapper) {
  struct Header {
    uint32_t magic;
    uint16_t version, header_bytes;
    uint64_t body_bytes;
  };
  const char* fatbin = static_cast<const char**>(wrapper)[1];
  const auto* header = reinterpret_cast<const Header*>(fatbin);
  return reinterpret_cast<void**>(new Image{{fatbin + header->header_bytes, header->body_bytes}});
}

void __cudaRegisterFunction(void** image, const void* stub, char*, const char* name) {
  const std::lock_guard lock(mutex());
  registered()[stub] = {reinterpret_cast<Image*>(image), name};
}

SIM_ACCEPT(__cudaRegisterVar)  // an instruction that names a global variable is refused
SIM_ACCEPT(__cudaRegisterFatBinaryEnd)
SIM_ACCEPT(__cudaUnregisterFatBinary)
SIM_ACCEPT(cudaFuncSetAttribute)

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  pushed_configurations.push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       cudaStream_t* stream) {
  const Configuration& last = pushed_configurations.back();
  *grid = last.grid;
  *block = last.block;
  *shared_bytes = last.shared_bytes;
  *stream = last.stream;
  pushed_configurations.pop_back();
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  SIM_CALL();
  SIM_TRY(check_registered(stub));
  return launch(registered()[stub], {grid, block, shared_bytes, stream}, arguments);
}

cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(stub, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* with, const void* stub,
                                void** arguments) {
  if (with->numAttrs && has_values() && !dry_run().active)
    return not_simulated("launch attribute " + std::to_string(with->attrs[0].id));
  return cudaLaunchKernel(stub, with->gridDim, with->blockDim, arguments, with->dynamicSmemBytes,
                          with->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* stub) {
  SIM_CALL();
  *attributes = {};
  attributes->maxThreadsPerBlock = kMaxBlockThreads;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->numRegs = kRegisters;
  return check_registered(stub);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = kResidentBlocks;
  return cudaSuccess;
}

SIM_ACCEPT(cuFuncSetAttribute)
SIM_ACCEPT(cuFuncSetCacheConfig)
SIM_ACCEPT(cuModuleUnload)

// Takes a cubin or PTX text.
CUresult cuModuleLoadData(CUmodule* module, const void* data) {
  SIM_CALL();
  SIM_COUNT("module loads in a capture", any_capture());
  const char* bytes = static_cast<const char*>(data);
  auto* image = new Image;
  image->own_bytes = strncmp(bytes, ELFMAG, SELFMAG) ? bytes : ptx_in_cubin(bytes);
  image->bytes = image->own_bytes;
  *module = CUmodule(image);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  std::ostringstream bytes;
  if (!(bytes << std::ifstream(path).rdbuf()))
    return CUresult(fail(cudaErrorFileNotFound, std::string("cannot read ") + path));
  return cuModuleLoadData(module, bytes.str().c_str());
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  SIM_CALL();
  *function = CUfunction(new Kernel{reinterpret_cast<Image*>(module), strdup(name)});
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  switch (which) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      *value = kMaxBlockThreads;
      return CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_NUM_REGS:
      *value = kRegisters;
      return CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES:
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
      *value = 0;
      return CUDA_SUCCESS;
    default:
      return CUresult(not_simulated("function attribute " + std::to_string(which)));
  }
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void** extra) {
  SIM_CALL();
  if (extra) return CUresult(not_simulated("a launch's arguments in one buffer"));
  if (!has_context) return CUresult(fail(cudaErrorDeviceUninitialized, "invalid device context"));
  const Configuration with{
      {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream};
  return CUresult(launch(*reinterpret_cast<Kernel*>(function), with, arguments));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* with, CUfunction function, void** arguments,
                          void** extra) {
  if (with->numAttrs)
    return CUresult(not_simulated("launch attribute " + std::to_string(with->attrs[0].id)));
  return cuLaunchKernel(function, with->gridDimX, with->gridDimY, with->gridDimZ, with->blockDimX,
                        with->blockDimY, with->blockDimZ, with->sharedMemBytes, with->hStream,
                        arguments, extra);
}

}  // extern "C"
}  // namespace sim
