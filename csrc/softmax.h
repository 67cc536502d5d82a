// The sums behind a softmax, with vector exp and log.
#pragma once

#include "simd.h"

namespace ucl {
namespace {

constexpr double kLn2 = 0.6931471805599453;

template <class T>
constexpr int kMantissa = sizeof(T) == 4 ? 23 : 52;
template <class T>
constexpr int kBias = sizeof(T) == 4 ? 127 : 1023;
// Adding this to a small number rounds it, and leaves the integer in the low bits.
template <class T>
constexpr T kRounder = T(uint64_t(3) << (kMantissa<T> - 1));

// 2^f on [-1/2, 1/2]: a minimax fit with a relative error of 9e-8, and exactly 1 at 0.
UCL_INLINE Floats exp2_fraction(Floats f) {
  Floats p = f * 0.00132647273f + 0.00967151299f;
  p = p * f + 0.0555073358f;
  p = p * f + 0.240222424f;
  p = p * f + 0.693147004f;
  return p * f + 1.0f;
}

// The Taylor series, whose first dropped term is 2e-16.
UCL_INLINE Doubles exp2_fraction(Doubles f) {
  constexpr struct Terms {
    double of[13];
    constexpr Terms() : of{1} {
      for (int i = 1; i < 13; ++i) of[i] = of[i - 1] * kLn2 / i;
    }
  } terms;
  Doubles p = splat(terms.of[12]);
  UCL_UNROLL for (int i = 11; i >= 0; --i) p = p * f + terms.of[i];
  return p;
}

// 2^y for y in [-kBias, 0]. It is exactly 0 at the lower end, and NaN for NaN.
template <class T>
UCL_INLINE Vec<T> exp2(Vec<T> y) {
  constexpr T shifter = kRounder<T> + kBias<T>;
  const Vec<T> shifted = y + shifter;
  return exp2_fraction(y - (shifted - shifter)) * (Vec<T>)((Bits<T>)shifted << kMantissa<T>);
}

// ln x for a finite x of at least 1. With x = 2^e m, it is e ln 2 + 2 atanh((m - 1) / (m + 1)).
template <class T>
UCL_INLINE Vec<T> log(Vec<T> x) {
  const Bits<T> e = ((Bits<T>)x - (Bits<T>)splat(T(0.7071067811865476))) >> kMantissa<T>;
  const Vec<T> m = (Vec<T>)((Bits<T>)x - (e << kMantissa<T>));
  const Vec<T> s = (m - 1) / (m + 1), square = s * s;
  Vec<T> series{};
  UCL_UNROLL for (int odd = sizeof(T) == 4 ? 9 : 21; odd > 0; odd -= 2) series = series * square + T(2.0 / odd);
  return ((Vec<T>)((Bits<T>)splat(kRounder<T>) + e) - kRounder<T>) * T(kLn2) + series * s;
}

// Lanes whose maximum is the row's. With kWatchNaN, a row that holds a NaN gives NaN in all lanes.
template <bool kWatchNaN, class T>
UCL_INLINE Vec<T> max_by_lane(const T* row, int64_t count) {
  constexpr int W = kWidth<T>;
  const int64_t whole = count / W * W;
  Vec<T> a = load_first(row + whole, int(count - whole), T(-kInf)), b = splat(T(-kInf));
  auto has_nan = a != a;
  const auto take = [&](Vec<T> v) {
    if constexpr (kWatchNaN) has_nan |= v != v;
    return v;
  };
  int64_t j = 0;
  for (; j + 4 * W <= whole; j += 4 * W) {
    a = max(a, max(take(load(row + j)), take(load(row + j + W))));
    b = max(b, max(take(load(row + j + 2 * W)), take(load(row + j + 3 * W))));
  }
  for (; j < whole; j += W) b = max(b, take(load(row + j)));
  if (kWatchNaN && true_lanes((Ints)has_nan)) return splat(T(kNaN));
  return max(a, b);
}

// With y = (z - top) * scale: lanes that add up to the sum of 2^y, and to the sum of y 2^y.
template <class T>
struct ExpSums {
  Vec<T> plain{}, weighted{};
};

template <bool kWeighted, class T>
UCL_INLINE ExpSums<T> exp_sums_of_run(const T* row, int64_t count, T top, T scale, intptr_t ahead) {
  constexpr int W = kWidth<T>;
  ExpSums<T> a, b;
  const auto add = [&](ExpSums<T>& sums, Vec<T> z) {
    const Vec<T> y = max(splat(T(-kBias<T>)), (z - top) * scale);
    const Vec<T> e = exp2<T>(y);
    sums.plain += e;
    if constexpr (kWeighted) sums.weighted += e * y;
  };
  int64_t j = 0;
  for (; j + 2 * W <= count; j += 2 * W) {
    UCL_UNROLL for (int line = 0; line < 2 * kBytes; line += 64)
      __builtin_prefetch((const void*)(intptr_t(row + j) + ahead + line));
    add(a, load(row + j));
    add(b, load(row + j + W));
  }
  __builtin_prefetch((const void*)(intptr_t(row + j) + ahead));
  if (j + W <= count) add(a, load(row + j)), j += W;
  if (j < count) add(b, load_first(row + j, int(count - j), T(-kInf)));
  return {a.plain + b.plain, a.weighted + b.weighted};
}

// The memory `ahead` bytes further on is prefetched meanwhile, so that the next rows arrive while
// these are computed.
template <bool kWeighted, class T>
UCL_INLINE ExpSums<T> exp_sums(const T* row, int64_t count, T top, T scale, intptr_t ahead = 0) {
  // A lane that holds the 1 of the top logit drops up to 6e-8 at each addition. So a run gives an
  // accumulator 32 terms, and runs are added with Kahan's compensation.
  constexpr int64_t kRun = 64 * kWidth<T>;
  if (count <= kRun) return exp_sums_of_run<kWeighted>(row, count, top, scale, ahead);
  ExpSums<T> total, lost;
  const auto add = [](Vec<T>& sum, Vec<T>& error, Vec<T> term) {
    const Vec<T> next = sum + (term -= error);
    error = (next - sum) - term;
    sum = next;
  };
  for (int64_t j = 0; j < count; j += kRun) {
    const ExpSums<T> run = exp_sums_of_run<kWeighted>(row + j, min(kRun, count - j), top, scale, ahead);
    add(total.plain, lost.plain, run.plain);
    if constexpr (kWeighted) add(total.weighted, lost.weighted, run.weighted);
  }
  return total;
}

// The first index that holds `value`, which must be in the row.
template <class T>
UCL_INLINE int64_t find_first(const T* row, int64_t count, T value) {
  for (int64_t j = 0; j < count; j += kWidth<T>) {
    const Vec<T> v = j + kWidth<T> <= count ? load(row + j) : load_first(row + j, int(count - j), T(kNaN));
    if (const unsigned hits = true_lanes((Ints)(v == value))) return j + __builtin_ctz(hits) * 4 / sizeof(T);
  }
  return 0;
}

}  // namespace
}  // namespace ucl
