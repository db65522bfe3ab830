// Where some tensors are and how they are laid out, as read through DLPack.
#pragma once

#include <string>
#include <vector>

#include "dlpack.h"
#include "pyref.h"

namespace tadema {

struct View {
  PyObject* cell;          // in a held column: a tensor, None, or the (dict, key) of a tensor
  const PyObject* tensor;  // what that stood for, or a DTensor's shard; only compared
  char* data;
  dlpack::Device device;
  dlpack::DataType dtype;
  int32_t ndim = -1;  // -1 for anything but an ordinary tensor
  uint32_t dims_at;
  int32_t dims_room;
  bool plain;  // `data` holds the tensor's values, and a kernel may use it
  int64_t numel;
  uintptr_t metadata;  // where torch kept the shape, which tells one tensor from another

  bool absent() const { return tensor == Py_None; }
};

// Tuples of equal length. Python keeps the `held` ones alive, with the tensors that they stand for.
// The `loose` ones come after them, and are handed over again at every check.
struct Columns {
  PyObject *held, *loose;
  size_t length;

  size_t held_cells() const { return PyTuple_Size(held) * length; }
  size_t cells() const { return held_cells() + PyTuple_Size(loose) * length; }
};

class Views {
 public:
  // Looks up torch's types and its DLPack functions. False with a Python error set.
  static bool connect();

  // The tensors that held cells stand for are appended to the list `kept`. `sealed` flags the
  // leading cells that nobody else can reach, which need no second look.
  Views(const Columns& columns, const std::string& sealed, PyObject* kept);
  Views(const Columns& columns, const Views& previous, PyObject* kept);

  // Whether every cell has the same place and layout as when it was read.
  bool hold(const Columns& columns) const;

  const View& operator[](size_t cell) const { return views_[cell]; }
  const int64_t* shape(const View& view) const { return dims_.data() + view.dims_at; }
  const int64_t* strides(const View& view) const { return shape(view) + view.ndim; }
  // The address past the last element. Devices share one address space.
  uintptr_t end(const View& view) const;

  bool sharded = false;          // whether any cell is a DTensor or another wrapper
  std::vector<uint32_t> relaid;  // the cells that differ from `previous` in more than an address

 private:
  bool has_layout(const View& view, const dlpack::Tensor& now) const;
  bool is_plain(const View& view, PyObject* tensor, bool had_memory) const;
  void read(const Columns& columns, size_t at, bool sealed, PyObject* kept);
  bool still_describes(const View& view, PyObject* cell) const;
  bool has_memory(const View& view, PyObject* tensor) const;

  std::vector<View> views_;
  std::vector<int64_t> dims_;
  std::vector<uint32_t> watched_;  // the held cells that are neither sealed nor None
};

}  // namespace tadema
