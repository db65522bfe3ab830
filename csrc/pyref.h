// Python's C API, and a reference that releases itself.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>

namespace tadema {

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Ref = std::unique_ptr<PyObject, Release>;

inline Ref share(PyObject* borrowed) { return Ref(Py_NewRef(borrowed)); }

}  // namespace tadema
