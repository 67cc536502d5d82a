// Computes the sums that a softmax needs, with vector exp and log.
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

// Holds the coefficients of 2^f on [-1/2, 1/2], lowest first. For float they are a minimax fit with
// a relative error of 9e-8; for double, the Taylor series, whose first dropped term is 2e-16.
template <class T>
struct Exp2Terms {
  static constexpr int kDegree = sizeof(T) == 4 ? 5 : 12;
  T of[13] = {1, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f};
  constexpr Exp2Terms() {
    if (sizeof(T) == 8)
      for (int i = 1; i <= kDegree; ++i) of[i] = T(of[i - 1] * kLn2 / i);
  }
};

// Computes 2^y for y in [-kBias, 0]: exactly 1 and 0 at the ends, and NaN for NaN. One exp is a
// chain of some 40 cycles, too long for the processor to overlap by itself, so kCount of them are
// interleaved.
template <class T, int kCount>
UCL_INLINE void exp2(const Vec<T> (&y)[kCount], Vec<T> (&result)[kCount]) {
  constexpr T shifter = kRounder<T> + kBias<T>;
  constexpr Exp2Terms<T> terms;
  Vec<T> fraction[kCount], p[kCount];
  UCL_UNROLL for (int u = 0; u < kCount; ++u) result[u] = y[u] + shifter;
  UCL_UNROLL for (int u = 0; u < kCount; ++u) fraction[u] = y[u] - (result[u] - shifter);
  UCL_UNROLL for (int u = 0; u < kCount; ++u) p[u] = splat(terms.of[terms.kDegree]);
  UCL_UNROLL for (int i = terms.kDegree - 1; i >= 0; --i) {
    UCL_UNROLL for (int u = 0; u < kCount; ++u) p[u] = p[u] * fraction[u] + terms.of[i], keep_in_order(p[u]);
  }
  UCL_UNROLL for (int u = 0; u < kCount; ++u) result[u] = p[u] * (Vec<T>)((Bits<T>)result[u] << kMantissa<T>);
}

// Returns the series of 2 atanh(s) / s up to the power kLast - 1 of s, given the square of s.
template <class T, int kLast>
UCL_INLINE Vec<T> atanh_series(Vec<T> square) {
  Vec<T> series = splat(T(2.0 / kLast));
  UCL_UNROLL for (int odd = kLast - 2; odd > 0; odd -= 2) series = series * square + T(2.0 / odd);
  return series;
}

// Returns ln x for a finite x >= 1. With x = 2^e m, it is e ln 2 + 2 atanh((m - 1) / (m + 1)).
template <class T>
UCL_INLINE Vec<T> log(Vec<T> x) {
  const Bits<T> e = ((Bits<T>)x - (Bits<T>)splat(T(0.7071067811865476))) >> kMantissa<T>;
  const Vec<T> m = (Vec<T>)((Bits<T>)x - (e << kMantissa<T>));
  const Vec<T> s = (m - 1) / (m + 1), series = atanh_series<T, sizeof(T) == 4 ? 9 : 21>(s * s);
  return ((Vec<T>)((Bits<T>)splat(kRounder<T>) + e) - kRounder<T>) * T(kLn2) + series * s;
}

// Returns a vector whose largest lane is the row's maximum. With kWatchNaN, a row that holds a NaN
// gives NaN in all lanes.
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

// Does what max_by_lane does for kWidth<T> rows at once, without looking for NaN.
template <class T>
UCL_INLINE void max_by_lane_of_rows(const T* const* rows, int64_t count, Vec<T>* lanes) {
  constexpr int W = kWidth<T>, kRows = W < 8 ? W : 8;  // as many pointers as the registers hold
  const int64_t whole = count / W * W;
  for (int first = 0; first < W; first += kRows, rows += kRows) {
    Vec<T> tops[kRows];
    UCL_UNROLL for (int r = 0; r < kRows; ++r) tops[r] = load_first(rows[r] + whole, int(count - whole), T(-kInf));
    for (int64_t j = 0; j < whole; j += W) {
      UCL_UNROLL for (int r = 0; r < kRows; ++r) tops[r] = max(tops[r], load(rows[r] + j));
    }
    UCL_UNROLL for (int r = 0; r < kRows; ++r) lanes[first + r] = tops[r];
  }
}

// Holds lanes that add up to the sum of 2^y and to the sum of y 2^y, with y = (z - top) * scale.
template <class T>
struct ExpSums {
  Vec<T> plain{}, weighted{};
};

// Adds the logits z(u), whose maximum is top(u), to sums(u).
template <bool kWeighted, int kCount, class T, class Logits, class Top, class Sums>
UCL_INLINE void add_exps(Logits z, Top top, T scale, Sums sums) {
  Vec<T> y[kCount], e[kCount];
  UCL_UNROLL for (int u = 0; u < kCount; ++u) y[u] = max(splat(T(-kBias<T>)), (top(u) - z(u)) * -scale);
  exp2<T>(y, e);
  UCL_UNROLL for (int u = 0; u < kCount; ++u) {
    sums(u).plain += e[u];
    if constexpr (kWeighted) sums(u).weighted += e[u] * y[u];
  }
}

UCL_INLINE void prefetch_ahead(const void* at, intptr_t ahead) { __builtin_prefetch((const void*)(intptr_t(at) + ahead)); }

// A lane that holds the 1 of the top logit drops up to 6e-8 at each addition, so no accumulator
// takes more terms than this.
constexpr int64_t kTerms = 32;

// Adds up the sums of four rows of at most kTerms vectors each.
template <bool kWeighted, class T>
UCL_INLINE void exp_sums_of_four(const T* const* rows, int64_t count, const T* tops, T scale, intptr_t ahead,
                                 ExpSums<T> (&sums)[4]) {
  const auto top = [&](int u) { return tops[u]; };
  const auto sum = [&](int u) -> auto& { return sums[u]; };
  int64_t j = 0;
  for (; j + kWidth<T> <= count; j += kWidth<T>) {
    // The four rows lie side by side, and the next ones are fetched in the order of memory.
    UCL_UNROLL for (int line = 0; line < 4 * kBytes; line += 64) prefetch_ahead(rows[0], ahead + 4 * j * sizeof(T) + line);
    add_exps<kWeighted, 4>([&](int u) { return load(rows[u] + j); }, top, scale, sum);
  }
  UCL_UNROLL for (int line = 0; line < 4 * kBytes; line += 64) prefetch_ahead(rows[0], ahead + 4 * j * sizeof(T) + line);
  if (j < count)
    add_exps<kWeighted, 4>([&](int u) { return load_first(rows[u] + j, int(count - j), T(-kInf)); }, top, scale, sum);
}

template <bool kWeighted, class T>
UCL_INLINE ExpSums<T> exp_sums_of_run(const T* row, int64_t count, T row_top, T scale, intptr_t ahead) {
  constexpr int W = kWidth<T>;
  ExpSums<T> sums[2];
  const auto top = [&](int) { return row_top; };
  const auto sum = [&](int u) -> auto& { return sums[u % 2]; };
  int64_t j = 0;
  for (; j + 4 * W <= count; j += 4 * W) {
    UCL_UNROLL for (int line = 0; line < 4 * kBytes; line += 64) prefetch_ahead(row + j, ahead + line);
    add_exps<kWeighted, 4>([&](int u) { return load(row + j + u * W); }, top, scale, sum);
  }
  for (; j < count; j += W) {
    prefetch_ahead(row + j, ahead);
    add_exps<kWeighted, 1>([&](int) { return load_first(row + j, int(min<int64_t>(W, count - j)), T(-kInf)); }, top, scale, sum);
  }
  return {sums[0].plain + sums[1].plain, sums[0].weighted + sums[1].weighted};
}

// Returns the sums of one row. The memory `ahead` bytes further on is prefetched meanwhile, so that
// the next rows arrive while this one is computed.
template <bool kWeighted, class T>
UCL_INLINE ExpSums<T> exp_sums(const T* row, int64_t count, T top, T scale, intptr_t ahead = 0) {
  constexpr int64_t kRun = 2 * kTerms * kWidth<T>;  // runs are added with Kahan's compensation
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

// Lane r holds the sums of row r, for the first `count` of a vector's width of rows.
template <bool kWeighted, class T>
__attribute__((noinline)) ExpSums<T> exp_sums_by_row(const T* const* rows, int count, int64_t classes, const T* tops,
                                                     T scale, intptr_t ahead) {
  constexpr int W = kWidth<T>;
  Vec<T> plain[W], weighted[W];
  int r = 0;
  if constexpr (W >= 4) {
    for (; r < count && classes <= kTerms * W; r += 4) {
      ExpSums<T> sums[4];
      exp_sums_of_four<kWeighted>(rows + r, classes, tops + r, scale, ahead, sums);
      UCL_UNROLL for (int u = 0; u < 4; ++u) plain[r + u] = sums[u].plain, weighted[r + u] = sums[u].weighted;
    }
  }
  for (; r < count; ++r) {
    const ExpSums<T> sums = exp_sums<kWeighted>(rows[r], classes, tops[r], scale, ahead);
    plain[r] = sums.plain, weighted[r] = sums.weighted;
  }
  for (; r < W; ++r) plain[r] = plain[0], weighted[r] = weighted[0];
  return {sum_each(plain), kWeighted ? sum_each(weighted) : Vec<T>{}};
}

// Returns the first index that holds `value`, which must be in the row.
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
