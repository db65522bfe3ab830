#include "table.h"

#include <algorithm>
#include <numeric>
#include <optional>

namespace tadema {
namespace {

struct Format {
  Dtype dtype;
  int item_bytes;
  int items;  // to an element of the tensor
};

inline std::optional<Format> format_of(dlpack::DataType type) {
  if (type.lanes != 1 || type.bits < 8) return std::nullopt;
  const int parts = type.code == dlpack::kComplex ? 2 : 1, bytes = type.bits / 8 / parts;
  switch (type.code) {
    case dlpack::kInt:
    case dlpack::kUInt:
    case dlpack::kBool:
      return Format{kByte, 1, bytes};
    case dlpack::kBFloat:
      return Format{kBFloat16, 2, 1};
    case dlpack::kFloat:
    case dlpack::kComplex:
      return Format{bytes == 8 ? kFloat64 : bytes == 4 ? kFloat32 : kFloat16, bytes, parts};
    default:
      return std::nullopt;
  }
}

// Whether the elements fill a range of memory, each once, in any order of dimensions.
bool is_dense(const Views& views, const View& view) {
  const int64_t *shape = views.shape(view), *strides = views.strides(view);
  for (int64_t covered = 1; covered < view.numel;) {
    int d = view.ndim - 1;
    while (d >= 0 && (shape[d] == 1 || strides[d] != covered)) --d;
    if (d < 0) return false;
    covered *= shape[d];
  }
  return true;
}

bool same_layout(const Views& views, const View& a, const View& b) {
  if (a.ndim != b.ndim) return false;
  for (int d = 0; d < a.ndim; ++d) {
    const int64_t size = views.shape(a)[d];
    if (size != views.shape(b)[d]) return false;
    if (size > 1 && a.numel > 0 && views.strides(a)[d] != views.strides(b)[d]) return false;
  }
  return true;
}

bool same_dtype(const View& a, const View& b) {
  return a.dtype.code == b.dtype.code && a.dtype.bits == b.dtype.bits;
}

bool same_device(dlpack::Device a, dlpack::Device b) {
  return a.type == b.type && a.index == b.index;
}

// One entry of the lists: a view in each column.
struct Entry {
  const Table& table;
  size_t index;

  const View& in(int column) const { return table.views[column * table.schema.entries() + index]; }
  const View& param() const { return in(table.schema.shadows); }
  const View& state(int i) const { return in(table.schema.shadows + 1 + i); }
  const View& grad() const { return state(kMaxStates); }
  bool stepped() const { return table.schema.steps() && !grad().absent(); }
  bool averaged() const {
    return table.schema.shadows > 0 && !(table.schema.steps() && in(0).absent());
  }

  bool uses(int column) const {
    if (column == table.schema.shadows) return true;
    return column < table.schema.shadows ? averaged() : stepped() && !in(column).absent();
  }
  // A gradient is not written unless it is scaled, and several parameters may share one.
  bool writes(int column) const {
    return column < table.schema.shadows || (stepped() && column + 1 < table.schema.columns());
  }
};

// Whether `view` can be indexed as a flat array, element for element with the dense `param`.
bool runs_beside(const Views& views, const View& view, const View& param) {
  if (!view.plain || !same_device(view.device, param.device)) return false;
  const auto own = format_of(view.dtype), other = format_of(param.dtype);
  if (!own || !other || own->items != other->items) return false;
  if ((own->dtype == kByte || other->dtype == kByte) && !same_dtype(view, param)) return false;
  // The CPU kernel takes any address. On a GPU, an access that is not aligned to its size faults.
  if (view.device.is_gpu() && uintptr_t(view.data) % own->item_bytes != 0) return false;
  return same_layout(views, view, param);
}

// Whether `state` has the dtype State<T>, beside a parameter of T.
bool is_state_of(const View& state, const View& param) {
  if (format_of(param.dtype)->dtype != kFloat16) return same_dtype(state, param);
  return format_of(state.dtype)->dtype == kFloat32;
}

Route route_of(const Entry& entry) {
  const Schema& schema = entry.table.schema;
  const View& param = entry.param();
  if (!entry.stepped() && !entry.averaged()) return kNothingToDo;
  if (schema.actions[entry.index] == kLeaveToPython) return kLeftover;
  if (param.device.type != dlpack::kCpu && !param.device.is_gpu()) return kLeftover;
  for (int column = 0; column < schema.columns(); ++column) {
    if (!entry.uses(column)) continue;
    const View &view = entry.in(column), &peer = column < schema.shadows ? entry.in(0) : param;
    if (!runs_beside(entry.table.views, view, param)) return kLeftover;
    const bool is_state = column > schema.shadows && column + 1 < schema.columns();
    if (!(is_state ? is_state_of(view, param) : same_dtype(view, peer))) return kLeftover;
  }
  if (!is_dense(entry.table.views, param)) return kLeftover;
  if (entry.stepped() && format_of(param.dtype)->dtype == kByte) return kLeftover;
  return param.numel == 0 ? kNothingToDo : kKernel;
}

bool is_own_shadow(const Entry& entry) {
  const Schema& schema = entry.table.schema;
  return !schema.steps() && schema.shadows == 1 && entry.in(0).data == entry.param().data &&
         same_dtype(entry.in(0), entry.param());
}

// Most views are where they were, often all but the gradients, so only the others are sorted.
std::vector<uint32_t> sort_by_address(const Table& table, const Table* previous) {
  const size_t size = table.schema.columns() * table.schema.entries();
  std::vector<uint32_t> order(size);
  auto moved = order.begin();
  if (previous && previous->by_address.size() == size) {
    const auto stayed = [&](uint32_t i) { return table.views[i].data == previous->views[i].data; };
    const auto& old = previous->by_address;
    moved =
        std::partition_copy(old.begin(), old.end(), order.begin(), order.rbegin(), stayed).first;
  } else {
    std::iota(order.begin(), order.end(), 0);
  }
  const auto before = [&](uint32_t a, uint32_t b) {
    return uintptr_t(table.views[a].data) < uintptr_t(table.views[b].data);
  };
  std::sort(moved, order.end(), before);
  std::inplace_merge(order.begin(), moved, order.end(), before);
  return order;
}

// Takes from the kernel every entry in a run of overlapping views of which any is written.
void divert_overlaps(const Table& table, std::vector<Route>& routes) {
  const uint32_t entries = table.schema.entries();
  std::vector<uint32_t> run;
  uintptr_t run_end = 0;
  bool written = false;
  const auto close_run = [&] {
    if (written && run.size() > 1) {
      for (uint32_t index : run) routes[index] = kLeftover;
    }
    run.clear();
    written = false;
  };
  for (uint32_t i : table.by_address) {
    const View& view = table.views[i];
    if (view.numel == 0) continue;
    const Entry entry{table, i % entries};
    if (routes[entry.index] == kNothingToDo || !entry.uses(i / entries)) continue;
    if (uintptr_t(view.data) >= run_end) close_run();
    run.push_back(entry.index);
    run_end = std::max(run_end, table.views.end(view));
    written |= entry.writes(i / entries);
  }
  close_run();
}

DeviceRows& rows_on(std::vector<DeviceRows>& devices, dlpack::Device device) {
  for (DeviceRows& rows : devices) {
    if (same_device(rows.device, device)) return rows;
  }
  return devices.emplace_back(DeviceRows{device});
}

void append_row(DeviceRows& to, const Entry& entry) {
  const Schema& schema = entry.table.schema;
  const Format param = *format_of(entry.param().dtype);
  const Format shadow = entry.averaged() ? *format_of(entry.in(0).dtype) : param;
  Row row{to.blocks,
          to.bytes,
          entry.param().numel * param.items,
          int64_t(entry.index),
          shadow.dtype * kDtypeCount + param.dtype,
          schema.actions[entry.index] == kCopy};
  row.param = entry.param().data;
  int element_bytes = param.item_bytes + entry.averaged() * schema.shadows * 2 * shadow.item_bytes;
  if (entry.stepped()) {
    const char* owner = schema.owners.data() + 2 * sizeof(int64_t) * entry.index;
    memcpy(&row.group, owner, sizeof row.group);
    memcpy(&row.slot, owner + sizeof row.group, sizeof row.slot);
    row.grad = entry.grad().data;
    element_bytes += 2 * param.item_bytes;
    for (int i = 0; i < kMaxStates && !entry.state(i).absent(); ++i) {
      row.states[i] = entry.state(i).data;
      element_bytes += 2 * format_of(entry.state(i).dtype)->item_bytes;
    }
  }
  to.words.append(reinterpret_cast<const char*>(&row), sizeof row);
  for (int k = 0; k < schema.shadows; ++k) {
    const void* data = entry.averaged() ? entry.in(k).data : nullptr;
    to.words.append(reinterpret_cast<const char*>(&data), sizeof data);
  }
  to.count += 1;
  to.blocks += (row.length + kBlockElements - 1) / kBlockElements;
  to.bytes += row.length * element_bytes;
  to.kinds |= int64_t{1} << row.kind;
}

}  // namespace

Table::Table(Views tensors, Schema meaning, const Table* previous)
    : views(std::move(tensors)), schema(std::move(meaning)) {
  const size_t entries = schema.entries();
  if (previous) routes = previous->routes;
  for (size_t i = routes.size(); i < entries; ++i) routes.push_back(route_of({*this, i}));
  for (size_t cell : views.relaid) routes[cell % entries] = route_of({*this, cell % entries});

  std::vector<Route> taken = routes;
  for (size_t i = 0; i < entries; ++i) {
    if (taken[i] == kKernel && is_own_shadow({*this, i})) taken[i] = kNothingToDo;
  }
  by_address = sort_by_address(*this, previous);
  divert_overlaps(*this, taken);
  for (size_t i = 0; i < entries; ++i) {
    const Entry entry{*this, i};
    if (taken[i] == kLeftover) leftovers.push_back(i);
    if (taken[i] == kKernel) append_row(rows_on(devices, entry.param().device), entry);
  }
}

bool Table::only_moved(const Table& previous) const {
  const size_t first_gradient = (schema.columns() - schema.steps()) * schema.entries();
  return (views.relaid.empty() || views.relaid.front() >= first_gradient) &&
         leftovers == previous.leftovers && views.sharded == previous.views.sharded;
}

}  // namespace tadema
