// Notices a change in some dicts and lists, for a small part of the cost of walking a model.
#pragma once

#include <vector>

#include "pyref.h"

namespace tadema {

// It only compares addresses. The caller keeps the containers alive, and the list `kept`.
class Guard {
 public:
  // Remembers a dict or a list, and appends what it holds to `kept`. With `keys_only`, a dict's
  // value may be replaced, unless by None or in place of None. False with a Python error set.
  bool add(PyObject* container, bool keys_only, PyObject* kept);

  bool holds() const;

 private:
  struct Container {
    PyObject* object;
    int32_t size;
    bool is_list;
  };
  std::vector<Container> containers_;
  std::vector<const PyObject*> items_;  // a list's, or a dict's keys and values in turn
};

}  // namespace tadema
