#include "torch_threads.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>

#include "pyref.h"
#endif

namespace tadema {

constexpr const char* kSymbol = "torch_parallel_for";

#ifdef _WIN32
ParallelFor find_torch_parallel_for() {
  const HMODULE library = GetModuleHandleA("torch_cpu.dll");
  return library ? reinterpret_cast<ParallelFor>(GetProcAddress(library, kSymbol)) : nullptr;
}
#else
// dlsym also searches the libraries that torch's extension module depends on.
ParallelFor find_torch_parallel_for() {
  const Ref module(PyImport_ImportModule("torch._C"));
  const Ref file(module ? PyObject_GetAttrString(module.get(), "__file__") : nullptr);
  const Ref path(file ? PyUnicode_EncodeFSDefault(file.get()) : nullptr);
  if (!path) PyErr_Clear();  // torch is part of the executable, which a null path stands for
  void* library = dlopen(path ? PyBytes_AsString(path.get()) : nullptr, RTLD_LAZY | RTLD_NOLOAD);
  return library ? reinterpret_cast<ParallelFor>(dlsym(library, kSymbol)) : nullptr;
}
#endif

}  // namespace tadema
