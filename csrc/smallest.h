// Provides the bounded heap in which a search keeps its nearest rows.
#pragma once

#include "simd.h"

namespace ucl {
namespace {

struct Neighbour {
  double distance;
  int64_t id;
  bool operator<(const Neighbour& other) const {
    return distance < other.distance || (distance == other.distance && id < other.id);
  }
};

// Keeps the k smallest of the values added to it, as a max-heap.
template <class T>
struct Smallest {
  T* values;
  int64_t k, size;

  bool full() const { return size == k; }
  const T& top() const { return values[0]; }

  UCL_INLINE void add(T value) {
    if (!full()) {
      int64_t at = size++;
      for (; at > 0 && values[(at - 1) / 2] < value; at = (at - 1) / 2) values[at] = values[(at - 1) / 2];
      values[at] = value;
    } else if (value < top()) {
      sink(value);
    }
  }

  UCL_INLINE T pop() {
    const T largest = top();
    sink(values[--size]);
    return largest;
  }

 private:
  UCL_INLINE void sink(T value) {
    int64_t at = 0;
    for (int64_t child; (child = 2 * at + 1) < size; at = child) {
      child += child + 1 < size && values[child] < values[child + 1];
      if (!(value < values[child])) break;
      values[at] = values[child];
    }
    values[at] = value;
  }
};

}  // namespace
}  // namespace ucl
