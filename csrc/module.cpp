// tadema_kernels._native: the guard, the table and the CPU kernel. _native.pyi describes the calls.
#include <new>

#include "cpu_kernel.h"
#include "guard.h"
#include "table.h"
#include "torch_threads.h"

namespace tadema {
namespace {

ParallelFor parallel_for;  // set once, on import

template <class T>
constexpr const char* kCapsuleName = std::is_same_v<T, Guard> ? "Guard" : "Table";

template <class T>
const T* unwrap(PyObject* capsule) {
  return static_cast<const T*>(capsule ? PyCapsule_GetPointer(capsule, kCapsuleName<T>) : nullptr);
}

template <class T>
PyObject* wrap(std::unique_ptr<T> object) {
  return PyCapsule_New(object.release(), kCapsuleName<T>,
                       [](PyObject* capsule) { delete unwrap<T>(capsule); });
}

template <class Items, class Convert>
PyObject* to_list(const Items& items, Convert convert) {
  PyObject* list = PyList_New(items.size());
  for (size_t i = 0; list && i < items.size(); ++i) {
    PyObject* item = convert(items[i]);
    if (!item || PyList_SetItem(list, i, item) < 0) Py_CLEAR(list);
  }
  return list;
}

PyObject* make_guard(PyObject* args) {
  PyObject* lists[2];
  if (!PyArg_ParseTuple(args, "O!O!", &PyList_Type, &lists[0], &PyList_Type, &lists[1])) {
    return nullptr;
  }
  auto guard = std::make_unique<Guard>();
  const Ref kept(PyList_New(0));
  for (const bool keys_only : {false, true}) {
    for (Py_ssize_t i = 0; i < PyList_Size(lists[keys_only]); ++i) {
      if (!guard->add(PyList_GetItem(lists[keys_only], i), keys_only, kept.get())) return nullptr;
    }
  }
  return Py_BuildValue("NO", wrap(std::move(guard)), kept.get());
}

bool fit(const Columns& columns, const Schema& schema) {
  for (PyObject* part : {columns.held, columns.loose}) {
    if (!PyTuple_Check(part)) return false;
    for (Py_ssize_t c = 0; c < PyTuple_Size(part); ++c) {
      PyObject* column = PyTuple_GetItem(part, c);
      if (!PyTuple_Check(column) || size_t(PyTuple_Size(column)) != columns.length) return false;
    }
  }
  return PyTuple_Size(columns.held) + PyTuple_Size(columns.loose) == schema.columns();
}

// A reading, as in _native.pyi, or False where more than addresses differ from `previous`.
PyObject* read_columns(const Columns& columns, Schema schema, const Table* previous) {
  const Ref kept(PyList_New(0));
  if (!kept) return nullptr;
  Views views = previous ? Views(columns, previous->views, kept.get())
                         : Views(columns, schema.sealed, kept.get());
  auto table = std::make_unique<Table>(std::move(views), std::move(schema), previous);
  if (previous && !table->only_moved(*previous)) Py_RETURN_FALSE;
  PyObject* rows = to_list(table->devices, [&](const DeviceRows& part) {
    return Py_BuildValue("iy#LiLLL", part.device.is_gpu() ? part.device.index : -1,
                         part.words.data(), Py_ssize_t(part.words.size()), (long long)part.count,
                         table->schema.shadows, (long long)part.blocks, (long long)part.bytes,
                         (long long)part.kinds);
  });
  PyObject* leftovers = to_list(table->leftovers, PyLong_FromLongLong);
  PyObject* sharded = table->views.sharded ? Py_True : Py_False;
  return Py_BuildValue("NONNO", wrap(std::move(table)), kept.get(), rows, leftovers, sharded);
}

PyObject* make_table(PyObject* args) {
  PyObject *held, *loose;
  int shadows;
  const char *actions, *owners, *sealed;
  Py_ssize_t entries, owners_size, sealed_size;
  if (!PyArg_ParseTuple(args, "OOiy#y#y#", &held, &loose, &shadows, &actions, &entries, &owners,
                        &owners_size, &sealed, &sealed_size)) {
    return nullptr;
  }
  const Columns columns{held, loose, size_t(entries)};
  Schema schema{shadows, std::string(actions, entries), std::string(owners, owners_size),
                std::string(sealed, sealed_size)};
  if (shadows < 0 || shadows > kMaxShadows || !fit(columns, schema) ||
      (schema.steps() && size_t(owners_size) != 2 * sizeof(int64_t) * entries)) {
    return PyErr_Format(PyExc_ValueError, "malformed columns");
  }
  return read_columns(columns, std::move(schema), nullptr);
}

PyObject* check(PyObject* args) {
  PyObject *guards, *capsule = nullptr, *held = nullptr, *loose = nullptr;
  if (!PyArg_UnpackTuple(args, "check", 1, 4, &guards, &capsule, &held, &loose)) return nullptr;
  for (Py_ssize_t i = 0; i < PyTuple_Size(guards); ++i) {
    const Guard* guard = unwrap<Guard>(PyTuple_GetItem(guards, i));
    if (!guard) return nullptr;
    if (!guard->holds()) Py_RETURN_FALSE;
  }
  if (!loose || capsule == Py_None) Py_RETURN_TRUE;
  const Table* table = unwrap<Table>(capsule);
  if (!table) return nullptr;
  const Columns columns{held, loose, table->schema.entries()};
  if (!fit(columns, table->schema)) Py_RETURN_FALSE;
  if (table->views.hold(columns)) Py_RETURN_TRUE;
  return read_columns(columns, table->schema, table);
}

PyObject* run(PyObject* args) {
  const char *words, *packed;
  Py_ssize_t words_size, packed_size;
  long long count, shadows, bytes;
  int threads, isa;
  if (!PyArg_ParseTuple(args, "y#LLLy#ii", &words, &words_size, &count, &shadows, &bytes, &packed,
                        &packed_size, &threads, &isa)) {
    return nullptr;
  }
  const Job job = Job::unpack(packed, packed_size);
  PyThreadState* python = PyEval_SaveThread();
  run_on_cpu({words, count, shadows}, bytes, job, parallel_for, threads, Isa(isa));
  PyEval_RestoreThread(python);
  Py_RETURN_NONE;
}

template <PyObject* (*function)(PyObject*)>
PyObject* entry(PyObject*, PyObject* args) {
  try {
    return function(args);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

PyMethodDef methods[] = {{"make_guard", entry<make_guard>, METH_VARARGS, nullptr},
                         {"make_table", entry<make_table>, METH_VARARGS, nullptr},
                         {"check", entry<check>, METH_VARARGS, nullptr},
                         {"run", entry<run>, METH_VARARGS, nullptr},
                         {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods};

}  // namespace
}  // namespace tadema

PyMODINIT_FUNC PyInit__native() {
  using namespace tadema;
  if (!Views::connect()) return nullptr;
  parallel_for = find_torch_parallel_for();
  PyObject* module = PyModule_Create(&definition);
  if (module && (PyModule_AddIntConstant(module, "INTERFACE", kInterfaceVersion) < 0 ||
                 PyModule_AddIntConstant(module, "BEST_ISA", int(best_isa())) < 0 ||
                 PyModule_AddIntConstant(module, "THREADED", parallel_for != nullptr) < 0)) {
    Py_CLEAR(module);
  }
  return module;
}
