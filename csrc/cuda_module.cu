// tadema_kernels._cuda: the kernel and its launch. It is a module of its own so that a missing or
// broken CUDA toolkit leaves the CPU kernel working.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <cuda_runtime.h>

#include "cuda_thread.h"

namespace tadema {

// Threads that a multiprocessor holds at once, which caps their registers at 48 and 80. Fewer would
// leave too few loads in flight to fill the bus. Cards before sm_80 may hold no more than 1,024.
#if __CUDA_ARCH__ >= 800
constexpr int kAveragingThreads = 1280;
#else
constexpr int kAveragingThreads = 1024;
#endif
constexpr int kSteppingThreads = 768;

// A kernel for each rule, so that the plain average keeps few registers and many blocks resident.
template <class Rule>
__global__ void __launch_bounds__(kBlockThreads, (std::is_same_v<Rule, NoRule> ? kAveragingThreads
                                                                               : kSteppingThreads) /
                                                     kBlockThreads)
    tadema_update(const Rows rows, const Grid grid, const __grid_constant__ Job job) {
  __shared__ Block<Rule> block;
  block.prepare(rows, job, grid, blockIdx.x, threadIdx.x);
  __syncthreads();
  TADEMA_NO_UNROLL
  for (int i = 0; i < grid.tiles_of(blockIdx.x); ++i) {
    if constexpr (!std::is_same_v<Rule, NoRule>) {
      block.tiles[i].optimize(threadIdx.x);
      __syncthreads();
    }
    block.tiles[i].average(block.blends, int(rows.shadows), threadIdx.x);
  }
}

// tadema_kernels/tick.py says what these are.
struct Tick {
  double* result;
  DeviceScalar skip;
  int count;
  double* clocks[kMaxShadows];
};

__global__ void tadema_tick(const __grid_constant__ Tick tick) {
  const bool goes = !tick.skip.data || tick.skip.read() == 0;
  double step = 0;
  for (int k = 0; k < tick.count; ++k) {
    double* clock = tick.clocks[k];
    tick.result[k] = goes ? clock[3 + int(clock[0] - clock[1])] : 1;
    clock[0] += goes;
    step = ::fmax(step, clock[0] + clock[2]);
  }
  tick.result[tick.count] = step;
}

namespace {

PyObject* none_or_raise(cudaError_t status) {
  if (status == cudaSuccess) Py_RETURN_NONE;
  cudaGetLastError();  // clears it, or the next call would report it again
  return PyErr_Format(PyExc_RuntimeError, "CUDA error: %s", cudaGetErrorString(status));
}

// The caller makes `device` current through torch, and restores the previous one. Setting it here
// as well gives a context to a thread that has made no CUDA call yet.
PyObject* probe(PyObject*, PyObject* args) {
  int device;
  if (!PyArg_ParseTuple(args, "i", &device)) return nullptr;
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, tadema_update<NoRule>);
  return none_or_raise(status);
}

PyObject* launch(PyObject*, PyObject* args) {
  int device, tiles_per_block;
  unsigned long long stream, table;
  long long count, shadows, tiles, kinds;  // this kernel takes every kind
  const char* packed;
  Py_ssize_t packed_size;
  if (!PyArg_ParseTuple(args, "iKKLLLiy#L", &device, &stream, &table, &count, &shadows, &tiles,
                        &tiles_per_block, &packed, &packed_size, &kinds)) {
    return nullptr;
  }
  if (tiles_per_block < 1 || tiles_per_block > kMaxTiles) {
    return PyErr_Format(PyExc_ValueError, "a block takes 1 to %d tiles, not %d", kMaxTiles,
                        tiles_per_block);
  }
  Grid grid{tiles, tiles_per_block};
  Rows rows{reinterpret_cast<const char*>(table), count, shadows};
  Job job = Job::unpack(packed, packed_size);
  void* arguments[] = {&rows, &grid, &job};
  PyThreadState* python = PyEval_SaveThread();  // a launch blocks while the stream's queue is full
  cudaError_t status = cudaSetDevice(device);
  with_rule(job.step.rule, [&](auto rule) {
    if (status != cudaSuccess) return;
    status =
        cudaLaunchKernel(tadema_update<decltype(rule)>, dim3(unsigned(grid.blocks())),
                         dim3(kBlockThreads), arguments, 0, reinterpret_cast<cudaStream_t>(stream));
  });
  PyEval_RestoreThread(python);
  return none_or_raise(status);
}

PyObject* tick(PyObject*, PyObject* args) {
  constexpr int kFixed = 5;
  unsigned long long words[kFixed + kMaxShadows];
  const Py_ssize_t size = PyTuple_Size(args);
  if (size <= kFixed || size > kFixed + kMaxShadows) {
    return PyErr_Format(PyExc_ValueError, "a tick takes 1 to %d clocks", kMaxShadows);
  }
  for (int i = 0; i < size; ++i) words[i] = PyLong_AsUnsignedLongLong(PyTuple_GetItem(args, i));
  if (PyErr_Occurred()) return nullptr;
  Tick tick{reinterpret_cast<double*>(words[2]),
            {reinterpret_cast<void*>(words[3]), DeviceScalar::Type(words[4])},
            int(size - kFixed)};
  memcpy(tick.clocks, words + kFixed, tick.count * sizeof(double*));
  void* arguments[] = {&tick};
  PyThreadState* python = PyEval_SaveThread();
  cudaError_t status = cudaSetDevice(int(words[0]));
  if (status == cudaSuccess) {
    status = cudaLaunchKernel(tadema_tick, dim3(1), dim3(1), arguments, 0,
                              reinterpret_cast<cudaStream_t>(words[1]));
  }
  PyEval_RestoreThread(python);
  return none_or_raise(status);
}

PyMethodDef methods[] = {
    {"probe", probe, METH_VARARGS, "probe(device): raises unless the kernel can run there."},
    {"launch", launch, METH_VARARGS,
     "launch(device, stream, rows, count, shadows, tiles, tiles_per_block, job, kinds)"},
    {"tick", tick, METH_VARARGS, "tick(device, stream, result, skip, skip_type, *clocks)"},
    {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cuda", nullptr, -1, methods};

}  // namespace
}  // namespace tadema

PyMODINIT_FUNC PyInit__cuda() {
  PyObject* module = PyModule_Create(&tadema::definition);
  if (module && PyModule_AddIntConstant(module, "INTERFACE", tadema::kInterfaceVersion) < 0) {
    Py_CLEAR(module);
  }
  return module;
}
