#include "views.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "compiler.h"

namespace tadema {
namespace {

constexpr size_t kPrefetchAhead = 6;

// Held for the life of the process.
const dlpack::ExchangeApi* api;
PyObject *tensor_type, *parameter_type, *local_tensor, *local;
PyObject *is_conj, *is_neg, *untyped_storage, *data_ptr, *nbytes;

// The integer or bool that a method returns, or -1 where it raises.
long long ask(PyObject* method, PyObject* self) {
  const Ref result(self ? PyObject_CallFunctionObjArgs(method, self, nullptr) : nullptr);
  const long long value = result ? PyLong_AsLongLong(result.get()) : -1;
  if (value < 0) PyErr_Clear();
  return value;
}

// DLPack drops the flag of a negated or conjugated view.
bool is_lazy_view(const View& view, PyObject* tensor) {
  return ask(is_neg, tensor) != 0 ||
         (view.dtype.code == dlpack::kComplex && ask(is_conj, tensor) != 0);
}

// Only an object that was kept alive is surely the one last seen. And `p.data = p.data.conj()`
// changes nothing else, so complex tensors are always asked.
bool is_known(const View& view, const PyObject* tensor) {
  return view.cell && tensor == view.tensor && view.dtype.code != dlpack::kComplex;
}

bool is_ordinary(PyObject* object) {
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  return type == parameter_type || type == tensor_type;
}

// What a cell stands for now. Where that is no ordinary tensor, Python says what is wrong with it.
Ref tensor_in(PyObject* cell, bool held, bool* sharded = nullptr) {
  Ref object = share(cell);
  if (held && PyTuple_CheckExact(cell)) {
    object.reset(PyObject_GetItem(PyTuple_GetItem(cell, 0), PyTuple_GetItem(cell, 1)));
    if (!object) return PyErr_Clear(), share(cell);
  }
  if (is_ordinary(object.get()) || object.get() == Py_None) return object;
  Ref shard(PyObject_GetAttr(object.get(), local_tensor));
  if (!shard || !is_ordinary(shard.get())) {  // Python knows the other wrappers
    PyErr_Clear();
    shard.reset(PyObject_CallFunctionObjArgs(local, object.get(), nullptr));
  }
  if (!shard) return PyErr_Clear(), std::move(object);
  if (sharded && shard != object) *sharded = true;
  return shard;
}

bool describe(PyObject* object, dlpack::Tensor& tensor) {
  if (!is_ordinary(object)) return false;
  if (api->describe(object, &tensor) == 0) return true;
  PyErr_Clear();
  return false;
}

char* address_of(const dlpack::Tensor& tensor) {
  return static_cast<char*>(tensor.data) + tensor.byte_offset;
}

PyObject* import_from(const char* module_name, const char* name) {
  const Ref module(PyImport_ImportModule(module_name));
  return module ? PyObject_GetAttrString(module.get(), name) : nullptr;
}

}  // namespace

bool Views::connect() {
  PyObject *storage_type, *capsule;
  if (!(tensor_type = import_from("torch", "Tensor")) ||
      !(parameter_type = import_from("torch.nn", "Parameter")) ||
      !(storage_type = import_from("torch", "UntypedStorage")) ||
      !(local_tensor = PyUnicode_InternFromString("_local_tensor")) ||
      !(local = import_from("tadema_kernels.dtensor", "local")) ||
      !(is_conj = PyObject_GetAttrString(tensor_type, "is_conj")) ||
      !(is_neg = PyObject_GetAttrString(tensor_type, "is_neg")) ||
      !(untyped_storage = PyObject_GetAttrString(tensor_type, "untyped_storage")) ||
      !(data_ptr = PyObject_GetAttrString(storage_type, "data_ptr")) ||
      !(nbytes = PyObject_GetAttrString(storage_type, "nbytes")) ||
      !(capsule = PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__")) ||
      !(api = static_cast<dlpack::ExchangeApi*>(
            PyCapsule_GetPointer(capsule, dlpack::kCapsuleName)))) {
    return false;
  }
  if (api->major == dlpack::kMajorVersion && api->describe) return true;
  PyErr_Format(PyExc_ImportError, "torch's DLPack %u.%u is not supported", api->major, api->minor);
  return false;
}

uintptr_t Views::end(const View& view) const {
  int64_t last = 0;
  for (int d = 0; d < view.ndim; ++d) last += (shape(view)[d] - 1) * strides(view)[d];
  return uintptr_t(view.data) + (last + 1) * (view.dtype.bits / 8);
}

// DLPack describes a tensor whose storage was freed or shrunk like any other.
bool Views::has_memory(const View& view, PyObject* tensor) const {
  if (view.numel == 0) return true;
  const Ref storage(PyObject_CallFunctionObjArgs(untyped_storage, tensor, nullptr));
  const long long begin = ask(data_ptr, storage.get()), size = ask(nbytes, storage.get());
  return begin > 0 && size > 0 && end(view) <= uintptr_t(begin + size);
}

bool Views::has_layout(const View& view, const dlpack::Tensor& now) const {
  if (now.ndim != view.ndim || memcmp(&now.device, &view.device, sizeof now.device) != 0 ||
      memcmp(&now.dtype, &view.dtype, sizeof now.dtype) != 0) {
    return false;
  }
  for (int d = 0; d < view.ndim; ++d) {
    if (now.shape[d] != shape(view)[d] || now.strides[d] != strides(view)[d]) return false;
  }
  return true;
}

bool Views::is_plain(const View& view, PyObject* tensor, bool had_memory) const {
  return (had_memory || has_memory(view, tensor)) && !is_lazy_view(view, tensor);
}

bool Views::still_describes(const View& view, PyObject* cell) const {
  const Ref tensor = tensor_in(cell, view.cell);
  if (view.cell && tensor.get() != view.tensor) return false;
  dlpack::Tensor now;
  if (!describe(tensor.get(), now)) {
    return view.ndim < 0 && view.absent() == (tensor.get() == Py_None);
  }
  if (address_of(now) != view.data || !has_layout(view, now)) return false;
  if (is_known(view, tensor.get())) return true;
  const bool same_object = tensor.get() == view.tensor && uintptr_t(now.shape) == view.metadata;
  return view.plain == is_plain(view, tensor.get(), same_object && view.plain);
}

bool Views::hold(const Columns& columns) const {
  // The loose ones first, as they are the likeliest to have moved.
  const View* view = views_.data() + columns.held_cells();
  for (Py_ssize_t c = 0; c < PyTuple_Size(columns.loose); ++c) {
    PyObject* column = PyTuple_GetItem(columns.loose, c);
    for (size_t i = 0; i < columns.length; ++i) {
      if (!still_describes(*view++, PyTuple_GetItem(column, i))) return false;
    }
  }
  for (size_t i = 0; i < watched_.size(); ++i) {
    // A training step has usually pushed all of this out of the cache.
    if (i + kPrefetchAhead < watched_.size()) {
      const View& ahead = views_[watched_[i + kPrefetchAhead]];
      TADEMA_PREFETCH(ahead.cell);
      TADEMA_PREFETCH(ahead.tensor);
      for (int line = -1; line <= 2; ++line) {
        TADEMA_PREFETCH(reinterpret_cast<const void*>(ahead.metadata + 64 * line));
      }
    }
    if (const View& held = views_[watched_[i]]; !still_describes(held, held.cell)) return false;
  }
  return true;
}

void Views::read(const Columns& columns, size_t at, bool sealed, PyObject* kept) {
  View& view = views_[at];
  PyObject* cell = view.cell;
  if (!cell) {
    const size_t place = at - columns.held_cells();
    PyObject* column = PyTuple_GetItem(columns.loose, place / columns.length);
    cell = PyTuple_GetItem(column, place % columns.length);
  }
  const Ref tensor = tensor_in(cell, view.cell, &sharded);
  if (view.cell && tensor.get() != cell && PyList_Append(kept, tensor.get()) < 0) {
    throw std::bad_alloc();
  }
  const View old = view;
  dlpack::Tensor now;
  const bool described = describe(tensor.get(), now);
  view.tensor = tensor.get();
  if (!described) {
    view.data = nullptr, view.ndim = -1, view.numel = 0, view.plain = false;
    if (old.ndim >= 0 || old.absent() != view.absent()) relaid.push_back(at);
    return;
  }
  view.data = address_of(now);
  view.metadata = uintptr_t(now.shape);
  const bool same_layout = has_layout(old, now);
  if (!same_layout) {
    view.device = now.device;
    view.dtype = now.dtype;
    view.ndim = now.ndim;
    view.numel = 1;
    for (int d = 0; d < now.ndim; ++d) view.numel *= now.shape[d];
    if (view.dims_room < 2 * now.ndim) {
      view.dims_at = uint32_t(dims_.size());
      view.dims_room = 2 * now.ndim;
      dims_.resize(dims_.size() + view.dims_room);
    }
    int64_t* dims = dims_.data() + view.dims_at;
    std::copy_n(now.strides, now.ndim, std::copy_n(now.shape, now.ndim, dims));
  }
  if (!same_layout || view.data != old.data || !is_known(old, view.tensor)) {
    view.plain = sealed || is_plain(view, tensor.get(), false);
  }
  // On a GPU an address can decide the route too, by its alignment.
  const bool realigned = (uintptr_t(view.data) ^ uintptr_t(old.data)) % sizeof(double) != 0;
  if (!same_layout || realigned || view.plain != old.plain) relaid.push_back(at);
}

Views::Views(const Columns& columns, const std::string& sealed, PyObject* kept)
    : views_(columns.cells()) {
  dims_.reserve(4 * views_.size());
  const size_t held_cells = columns.held_cells();
  for (size_t at = 0; at < views_.size(); ++at) {
    const bool is_sealed = at < sealed.size() && sealed[at];
    if (at < held_cells) {
      PyObject* column = PyTuple_GetItem(columns.held, at / columns.length);
      views_[at].cell = PyTuple_GetItem(column, at % columns.length);
      if (!is_sealed && views_[at].cell != Py_None) watched_.push_back(at);
    }
    read(columns, at, is_sealed, kept);
  }
  relaid = {};
}

Views::Views(const Columns& columns, const Views& previous, PyObject* kept)
    : views_(previous.views_), dims_(previous.dims_), watched_(previous.watched_) {
  for (const uint32_t at : watched_) read(columns, at, false, kept);
  for (size_t at = columns.held_cells(); at < views_.size(); ++at) read(columns, at, false, kept);
}

}  // namespace tadema
