#include "guard.h"

#include "compiler.h"

namespace tadema {
namespace {

constexpr PyObject* kAnyValue = nullptr;
constexpr size_t kPrefetchAhead = 12;

}  // namespace

bool Guard::add(PyObject* container, bool keys_only, PyObject* kept) {
  bool ok = true;
  const auto remember = [&](PyObject* item) {
    items_.push_back(item);
    ok = ok && (item == kAnyValue || PyList_Append(kept, item) == 0);
  };
  const bool is_list = PyList_Check(container);
  const Py_ssize_t size = is_list ? PyList_Size(container) : PyDict_Size(container);
  if (size < 0) return false;
  containers_.push_back({container, int32_t(size), is_list});
  if (is_list) {
    for (Py_ssize_t i = 0; i < size; ++i) remember(PyList_GetItem(container, i));
    return ok;
  }
  PyObject *key, *value;
  for (Py_ssize_t at = 0; PyDict_Next(container, &at, &key, &value);) {
    remember(key);
    remember(keys_only && value != Py_None ? kAnyValue : value);
  }
  return ok;
}

bool Guard::holds() const {
  const PyObject* const* item = items_.data();
  for (size_t c = 0; c < containers_.size(); ++c) {
    // A training step has usually pushed all of them out of the cache.
    if (c + kPrefetchAhead < containers_.size()) {
      TADEMA_PREFETCH(containers_[c + kPrefetchAhead].object);
    }
    const auto [object, size, is_list] = containers_[c];
    if ((is_list ? PyList_Size(object) : PyDict_Size(object)) != size) return false;
    Py_ssize_t at = 0;
    for (int32_t i = 0; i < size; ++i) {
      if (is_list) {
        if (PyList_GetItem(object, i) != *item++) return false;
        continue;
      }
      PyObject *key, *value;
      PyDict_Next(object, &at, &key, &value);
      if (key != item[0]) return false;
      if (item[1] == kAnyValue ? value == Py_None : value != item[1]) return false;
      item += 2;
    }
  }
  return true;
}

}  // namespace tadema
