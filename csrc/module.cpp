// tadema_kernels._native: the table builder and the CPU kernel. _native.pyi describes the calls.
#include <new>

#include "cpu_kernel.h"
#include "table.h"

namespace tadema {
namespace {

constexpr const char* kTableName = "tadema_kernels.Table";

const Table* table_in(PyObject* capsule) {
  return static_cast<const Table*>(PyCapsule_GetPointer(capsule, kTableName));
}

// The items of all the columns, one after the other. False unless they fit `shape`.
bool gather(PyObject* columns, const Shape& shape, std::vector<PyObject*>& objects) {
  const Py_ssize_t entries = shape.entries();
  if (shape.shadows < 0 || shape.shadows > kMaxShadows ||
      PyTuple_Size(columns) != shape.columns() ||
      (shape.steps() && shape.owners.size() != 2 * sizeof(int64_t) * entries)) {
    return false;
  }
  objects.reserve(shape.columns() * entries);
  for (int c = 0; c < shape.columns(); ++c) {
    PyObject* column = PyTuple_GetItem(columns, c);
    if (!PyTuple_Check(column) || PyTuple_Size(column) != entries) return false;
    for (Py_ssize_t i = 0; i < entries; ++i) objects.push_back(PyTuple_GetItem(column, i));
  }
  return true;
}

PyObject* read_table(PyObject*, PyObject* args) {
  PyObject *columns, *capsule;
  int shadows, alive_columns;
  const char *copied, *owners;
  Py_ssize_t entries, owners_size;
  if (!PyArg_ParseTuple(args, "O!iy#y#Oi", &PyTuple_Type, &columns, &shadows, &copied, &entries,
                        &owners, &owners_size, &capsule, &alive_columns)) {
    return nullptr;
  }
  const Table* previous = capsule == Py_None ? nullptr : table_in(capsule);
  if (PyErr_Occurred()) return nullptr;
  try {
    Shape shape{shadows, std::string(copied, entries), std::string(owners, owners_size)};
    std::vector<PyObject*> objects;
    if (!gather(columns, shape, objects))
      return PyErr_Format(PyExc_ValueError, "malformed columns");
    const size_t alive = alive_columns * entries;
    if (previous && shape == previous->shape && previous->snapshot.holds(objects, alive)) {
      return Py_NewRef(capsule);
    }
    Snapshot snapshot(objects, previous ? &previous->snapshot : nullptr, alive);
    return PyCapsule_New(new Table(std::move(snapshot), std::move(shape), previous), kTableName,
                         [](PyObject* owner) { delete table_in(owner); });
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

PyObject* holds(PyObject*, PyObject* args) {
  PyObject *capsule, *columns;
  int alive_columns;
  if (!PyArg_ParseTuple(args, "OO!i", &capsule, &PyTuple_Type, &columns, &alive_columns)) {
    return nullptr;
  }
  const Table* table = table_in(capsule);
  if (!table) return nullptr;
  try {
    std::vector<PyObject*> objects;
    return PyBool_FromLong(gather(columns, table->shape, objects) &&
                           table->snapshot.holds(objects, alive_columns * table->shape.entries()));
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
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

PyObject* contents(PyObject*, PyObject* capsule) {
  const Table* table = table_in(capsule);
  if (!table) return nullptr;
  const auto describe = [&](const DeviceRows& part) {
    return Py_BuildValue("iy#LiLLL", part.device.type == dlpack::kCuda ? part.device.index : -1,
                         part.words.data(), Py_ssize_t(part.words.size()), (long long)part.count,
                         table->shape.shadows, (long long)part.blocks, (long long)part.bytes,
                         (long long)part.kinds);
  };
  return Py_BuildValue("NN", to_list(table->devices, describe),
                       to_list(table->leftovers, PyLong_FromLongLong));
}

PyObject* run(PyObject*, PyObject* args) {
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
  run_on_cpu({words, count, shadows}, bytes, job, threads, Isa(isa));
  PyEval_RestoreThread(python);
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {{"read_table", read_table, METH_VARARGS, nullptr},
                         {"holds", holds, METH_VARARGS, nullptr},
                         {"contents", contents, METH_O, nullptr},
                         {"run", run, METH_VARARGS, nullptr},
                         {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods};

#ifdef _OPENMP
constexpr int kThreaded = 1;
#else
constexpr int kThreaded = 0;
#endif

}  // namespace
}  // namespace tadema

PyMODINIT_FUNC PyInit__native() {
  using namespace tadema;
  PyObject* module = Snapshot::connect() ? PyModule_Create(&definition) : nullptr;
  if (module && (PyModule_AddIntConstant(module, "INTERFACE", kInterfaceVersion) < 0 ||
                 PyModule_AddIntConstant(module, "BEST_ISA", int(best_isa())) < 0 ||
                 PyModule_AddIntConstant(module, "THREADED", kThreaded) < 0)) {
    Py_CLEAR(module);
  }
  return module;
}
