// Computes squared distances from differences, which cannot cancel. These define the right answer.
#pragma once

#include "simd.h"

namespace ucl {
namespace {

// Returns a bound on the relative rounding error of a float sum over `features` squares.
inline float sum_error(int64_t features) { return float(features / kLanes + 16) * 0x1p-23f; }

template <class T>
UCL_INLINE Vec<T> squared_distance_by_lane(const T* a, const T* b, int64_t count) {
  constexpr int W = kWidth<T>;
  const auto square = [](Vec<T> v) { return v * v; };
  Vec<T> sums[4] = {};
  int64_t j = 0;
  for (; j + 4 * W <= count; j += 4 * W) {
    UCL_UNROLL for (int u = 0; u < 4; ++u) sums[u] += square(load(a + j + u * W) - load(b + j + u * W));
  }
  for (; j + W <= count; j += W) sums[0] += square(load(a + j) - load(b + j));
  if (j < count) sums[1] += square(load_first(a + j, int(count - j)) - load_first(b + j, int(count - j)));
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Returns the squared distance. It falls back to double where float32 squares overflow or vanish,
// so that such rows still compare correctly.
template <class T>
UCL_INLINE double squared_distance(const T* a, const T* b, int64_t count) {
  if (sizeof(T) == 8 || count <= 4096 * kLanes) {
    const T fast = sum_lanes(squared_distance_by_lane(a, b, count));
    if (sizeof(T) == 8 || __builtin_expect(fast > T(1e-30) && fast < T(kInf), 1)) return fast;
  }
  double sum = 0;
  for (int64_t j = 0; j < count; ++j) sum += (double(a[j]) - b[j]) * (double(a[j]) - b[j]);
  return sum;
}

}  // namespace
}  // namespace ucl
