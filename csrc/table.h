// Sorts the entries of some columns into rows that a kernel can take, device by device, and the
// rest.
#pragma once

#include <string>
#include <vector>

#include "row.h"
#include "views.h"

namespace tadema {

struct DeviceRows {
  dlpack::Device device;
  std::string words;  // as `Rows` reads them
  int64_t count = 0, blocks = 0, bytes = 0;
  int64_t kinds = 0;  // a bit for each kind present
};

enum Action : char { kAverage, kCopy, kLeaveToPython };

enum Route : char { kNothingToDo, kKernel, kLeftover };

// What the columns stand for: the shadows and the parameters, and for an optimizer step kMaxStates
// of states and the gradients. Only with a step may a cell be None.
struct Schema {
  int shadows;
  std::string actions;  // one for each entry
  std::string owners;   // for a step, each entry's group and slot as two int64; else empty
  std::string sealed;   // as for Views

  bool steps() const { return !owners.empty(); }
  size_t entries() const { return actions.size(); }
  int columns() const { return shadows + 1 + (steps() ? kMaxStates + 1 : 0); }
};

// Never changed once built, so that threads and launches in flight can share it.
struct Table {
  Table(Views views, Schema schema, const Table* previous);

  // Whether it differs from `previous` only in addresses, and in its gradients.
  bool only_moved(const Table& previous) const;

  Views views;
  Schema schema;
  std::vector<DeviceRows> devices;
  // Entries that are malformed, not flat, or share memory with something written. Python checks
  // these, and either raises or gives them to the reference.
  std::vector<int64_t> leftovers;
  // These spare the next table most of its work.
  std::vector<Route> routes;         // before overlaps are looked at
  std::vector<uint32_t> by_address;  // the views in that order
};

}  // namespace tadema
