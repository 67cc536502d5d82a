// Finds the k-th largest of some finite values, with no sort.
// A count of the values above a guess takes one instruction a vector, so bisection on the guess's
// bits beats a partition while the values are in the cache. Longer runs are first cut down to those
// between two bounds from a sample.
#pragma once

#include "parallel.h"
#include "simd.h"

namespace ucl {
namespace {

constexpr int64_t kMostBisected = 1 << 14;

// Calls visit(v) on all values, with NaN in the lanes past the end: no comparison counts those.
template <class T, class Visit>
UCL_INLINE void for_each_vector(const T* x, int64_t n, Visit visit) {
  int64_t j = 0;
  _Pragma("GCC unroll 4") for (; j + kWidth<T> <= n; j += kWidth<T>) visit(load(x + j));
  if (j < n) visit(load_first(x + j, int(n - j), T(kNaN)));
}

template <class T>
int64_t count_at_least(const T* x, int64_t n, T bound) {
  constexpr int W = kWidth<T>;
  constexpr int64_t kRun = 1 << 30;  // so that no lane overflows
  int64_t count = 0;
  for (int64_t j = 0, end; j < n; j = end) {
    end = min(n, j + kRun);
    Bits<T> counts[4] = {};
    for (; j + 4 * W <= end; j += 4 * W)
      UCL_UNROLL for (int u = 0; u < 4; ++u) counts[u] = load(x + j + u * W) >= bound ? counts[u] + 1 : counts[u];
    for_each_vector(x + j, end - j, [&](Vec<T> v) { counts[0] -= (Bits<T>)(v >= bound); });
    count += sum_lanes(counts[0] + counts[1] + counts[2] + counts[3]);
  }
  return count;
}

// Returns the largest value below `bound`, or minus infinity.
template <class T>
T largest_below(const T* x, int64_t n, T bound) {
  Vec<T> best = splat(T(-kInf));
  for_each_vector(x, n, [&](Vec<T> v) { best = max(v < bound ? v : splat(T(-kInf)), best); });
  return max_lanes(best);
}

template <class T>
T smallest_from(const T* x, int64_t n, T bound) {
  Vec<T> best = splat(T(kInf));
  for_each_vector(x, n, [&](Vec<T> v) { best = min(v >= bound ? v : splat(T(kInf)), best); });
  return -max_lanes(-best);
}

// Returns the k-th largest value, by bisection on integer keys that sort as the values do.
template <class T>
T bisect(const T* x, int64_t n, int64_t k) {
  using Key = Lane<Bits<T>>;  // unsigned, and in the order of the values
  constexpr Key kSign = Key(1) << (8 * sizeof(T) - 1);
  const auto key_of = [](T value) {
    const Key bits = __builtin_bit_cast(Key, value);
    return bits & kSign ? ~bits : bits | kSign;
  };
  const auto value_of = [](Key key) { return __builtin_bit_cast(T, key & kSign ? key ^ kSign : ~key); };
  Key low = key_of(smallest_from(x, n, T(-kInf))), high = key_of(largest_below(x, n, T(kInf)));
  while (low < high) {
    const Key middle = high - (high - low) / 2;
    const int64_t count = count_at_least(x, n, value_of(middle));
    if (count == k) return smallest_from(x, n, value_of(middle));
    low = count > k ? middle : low;
    high = count > k ? high : middle - 1;
  }
  return value_of(low);
}

// Returns the k-th largest value, with k from 1. The sample affects the time, never the result.
template <class T>
T kth_largest(const T* x, int64_t n, int64_t k) {
  if (n <= kMostBisected) return bisect(x, n, k);
  const int64_t m = min(kMostBisected, n / 16), step = n / m;
  const int64_t margin = int64_t(1.5 * __builtin_sqrt(double(m))) + 1;  // three deviations or more
  const int64_t place = int64_t(double(k) / double(n) * double(m)), room = 4 * margin * step;
  Buffer<T> kept(room + m);
  for (int64_t i = 0; i < m; ++i) kept[i] = x[i * step + (uint64_t(i) * 0x9e3779b97f4a7c15u >> 32) % step];
  const T high = place - margin < 1 ? T(kInf) : bisect(kept.get(), m, place - margin);
  const T low = place + margin > m ? T(-kInf) : bisect(kept.get(), m, place + margin);

  constexpr unsigned kFirstWords = sizeof(T) == 4 ? 0xffff : 0x5555;
  int64_t above = 0, from_high = 0, from_low = 0, between = 0;
  const auto lanes = [](auto mask) { return true_lanes((Ints)mask) & kFirstWords; };
  for (int64_t j = 0; j < n && between <= room; j += 1024) {  // `kept` has that much to spare
    const T* run = x + j;
    Bits<T> counts[3] = {};
    for_each_vector(run, min<int64_t>(1024, n - j), [&](Vec<T> v) {
      counts[0] -= (Bits<T>)(v > high), counts[1] -= (Bits<T>)(v >= high), counts[2] -= (Bits<T>)(v >= low);
      for_each_bit(lanes(v > low) & lanes(v < high), [&](int word) { kept[between++] = run[word * 4 / sizeof(T)]; });
      run += kWidth<T>;
    });
    above += sum_lanes(counts[0]), from_high += sum_lanes(counts[1]), from_low += sum_lanes(counts[2]);
  }
  if (between > room || k <= above || k > from_low) return bisect(x, n, k);
  if (k <= from_high) return high;
  return k > from_high + between ? low : kth_largest(kept.get(), between, k - from_high);
}

}  // namespace
}  // namespace ucl
