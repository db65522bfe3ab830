#include "snapshot.h"

#include <cstring>

namespace tadema {
namespace {

// Held for the life of the process.
const dlpack::ExchangeApi* api;
PyObject *tensor_type, *parameter_type, *storage_offset, *is_conj, *is_neg;

// The integer or bool that a tensor method returns, or -1 where it raises.
long long ask(PyObject* method, PyObject* tensor) {
  PyObject* result = PyObject_CallFunctionObjArgs(method, tensor, nullptr);
  const long long value = result ? PyLong_AsLongLong(result) : -1;
  Py_XDECREF(result);
  if (value < 0) PyErr_Clear();
  return value;
}

// DLPack exports a tensor with no memory as a pointer of just its offset.
bool has_memory(PyObject* object, const View& view) {
  if (view.numel == 0) return true;
  const long long offset = ask(storage_offset, object);
  return offset >= 0 && uintptr_t(view.data) != uintptr_t(offset) * (view.dtype.bits / 8);
}

// DLPack drops the flag of a negated or conjugated view.
bool is_lazy_view(PyObject* object, const View& view) {
  return ask(is_neg, object) != 0 ||
         (view.dtype.code == dlpack::kComplex && ask(is_conj, object) != 0);
}

PyObject* import_from(const char* module_name, const char* name) {
  PyObject* module = PyImport_ImportModule(module_name);
  PyObject* value = module ? PyObject_GetAttrString(module, name) : nullptr;
  Py_XDECREF(module);
  return value;
}

// False for anything but an ordinary tensor. Python then says what is wrong with it.
bool describe(PyObject* object, dlpack::Tensor& tensor) {
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  if (type != tensor_type && type != parameter_type) return false;
  if (api->describe(object, &tensor) == 0) return true;
  PyErr_Clear();
  return false;
}

}  // namespace

bool Snapshot::connect() {
  PyObject* capsule;
  if (!(tensor_type = import_from("torch", "Tensor")) ||
      !(parameter_type = import_from("torch.nn", "Parameter")) ||
      !(storage_offset = PyObject_GetAttrString(tensor_type, "storage_offset")) ||
      !(is_conj = PyObject_GetAttrString(tensor_type, "is_conj")) ||
      !(is_neg = PyObject_GetAttrString(tensor_type, "is_neg")) ||
      !(capsule = PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__")) ||
      !(api = static_cast<dlpack::ExchangeApi*>(
            PyCapsule_GetPointer(capsule, dlpack::kCapsuleName)))) {
    return false;
  }
  if (api->major == dlpack::kMajorVersion && api->describe) return true;
  PyErr_Format(PyExc_ImportError, "torch's DLPack %u.%u is not supported", api->major, api->minor);
  return false;
}

bool Snapshot::still_describes(const View& view, PyObject* object, bool alive) const {
  dlpack::Tensor now;
  if (alive && object != view.object) return false;
  if (!describe(object, now)) return view.ndim < 0 && view.absent() == (object == Py_None);
  if (static_cast<char*>(now.data) + now.byte_offset != view.data || now.ndim != view.ndim ||
      memcmp(&now.device, &view.device, sizeof now.device) != 0 ||
      memcmp(&now.dtype, &view.dtype, sizeof now.dtype) != 0) {
    return false;
  }
  for (int d = 0; d < view.ndim; ++d) {
    if (now.shape[d] != shape(view)[d] || now.strides[d] != strides(view)[d]) return false;
  }
  // Not even an equal address shows that this is the object last seen, unless that was kept alive.
  // `p.data = p.data.conj()` changes nothing else, so complex tensors are always asked.
  return (alive && view.dtype.code != dlpack::kComplex) ||
         view.plain == ((view.plain || has_memory(object, view)) && !is_lazy_view(object, view));
}

bool Snapshot::holds(const std::vector<PyObject*>& objects, size_t alive) const {
  if (objects.size() != views_.size()) return false;
  for (size_t i = 0; i < objects.size(); ++i) {
    // A training step has usually pushed all of this out of the cache.
    if (const size_t ahead = i + 6; ahead < objects.size()) {
      __builtin_prefetch(objects[ahead]);
      for (int line = -1; line <= 2; ++line) {
        __builtin_prefetch(reinterpret_cast<const void*>(views_[ahead].metadata + 64 * line));
      }
    }
    if (!still_describes(views_[i], objects[i], i < alive)) return false;
  }
  return true;
}

Snapshot::Snapshot(const std::vector<PyObject*>& objects, const Snapshot* previous, size_t alive) {
  if (!previous || previous->views_.size() != objects.size()) alive = 0;
  if (previous) dims_.reserve(previous->dims_.size());
  views_.reserve(objects.size());
  for (PyObject* object : objects) {
    const View* old = views_.size() < alive ? &previous->views_[views_.size()] : nullptr;
    View& view = views_.emplace_back(View{object, nullptr, {}, {}, -1, false, 0, dims_.size(), 0});
    dlpack::Tensor tensor;
    if (!describe(object, tensor)) continue;
    view.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
    view.device = tensor.device;
    view.dtype = tensor.dtype;
    view.ndim = tensor.ndim;
    view.metadata = uintptr_t(tensor.shape);
    view.numel = 1;
    for (int d = 0; d < tensor.ndim; ++d) view.numel *= tensor.shape[d];
    dims_.insert(dims_.end(), tensor.shape, tensor.shape + tensor.ndim);
    dims_.insert(dims_.end(), tensor.strides, tensor.strides + tensor.ndim);
    const bool known = old && old->plain && old->object == object && old->data == view.data &&
                       view.dtype.code != dlpack::kComplex;
    view.plain = known || (has_memory(object, view) && !is_lazy_view(object, view));
  }
}

}  // namespace tadema
