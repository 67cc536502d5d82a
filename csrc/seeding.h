// Seeds K-means by greedy k-means++: each centre is the best of a few rows, drawn in proportion to
// their squared distance from the centres so far.
#pragma once

#include "rows.h"

namespace ucl {
namespace {

// Distances are computed and kept in T.
template <class T>
class Seeder {
  static constexpr int W = kWidth<T>;
  static constexpr int64_t kPart = 256;  // rows in a partial sum

 public:
  Seeder(const Matrix& points, const double* weights, int64_t n_trials, int threads)
      : points_(points),
        weights_(weights),
        n_(points.rows),
        d_(points.cols),
        trials_(n_trials),
        parts_(ceil_div(n_, kPart)),
        threads_(threads),
        candidates_(trials_ * d_),
        costs_((trials_ + 1) * parts_ * kPart),
        totals_((trials_ + 1) * parts_) {}

  // Fills `centroids`, from uniform `draws` (n_clusters, n_trials).
  template <class Out>
  void seed(const double* draws, int64_t n_clusters, Out* centroids) {
    Buffer<int64_t> rows(trials_);
    current_ = 0;
    for (int64_t p = 0; p < parts_; ++p) {
      for (int64_t i = p * kPart; i < (p + 1) * kPart; ++i) costs(0)[i] = i < n_;
      totals(0)[p] = total_of_part(costs(0), p);
    }
    for (int64_t c = 0; c < n_clusters; ++c) {
      const int64_t trials = c == 0 ? 1 : trials_;
      for (int64_t t = 0; t < trials; ++t) {
        rows[t] = draw_row(draws[c * trials_ + t]);
        convert_row(points_, rows[t], candidates_ + t * d_);
      }
      if (c == 0) fill<T>(costs(current_), n_, T(kInf));
      try_candidates(trials);
      int64_t best = 0;
      for (int64_t t = 1; t < trials; ++t)
        if (total(slot(t)) < total(slot(best))) best = t;
      convert_row(points_, rows[best], centroids + c * d_);
      current_ = slot(best);
    }
  }

 private:
  // A slot holds each row's squared distance to its nearest centre: one for the centres so far, and
  // one for each candidate added to them.
  int64_t slot(int64_t trial) const { return trial + (trial >= current_); }
  T* costs(int64_t slot) const { return costs_ + slot * parts_ * kPart; }
  double* totals(int64_t slot) const { return totals_ + slot * parts_; }

  double total(int64_t slot) const {
    double sum = 0;
    for (int64_t p = 0; p < parts_; ++p) sum += totals(slot)[p];
    return sum;
  }

  double total_of_part(const T* cost, int64_t part) const {
    const int64_t end = min(n_, (part + 1) * kPart);
    Doubles sums{};
    int64_t i = part * kPart;
    for (; i + kWidth<double> <= end; i += kWidth<double>)
      sums += load_doubles(cost + i) * (weights_ ? load(weights_ + i) : splat(1.0));
    double sum = sum_lanes(sums);
    for (; i < end; ++i) sum += cost[i] * (weights_ ? weights_[i] : 1);
    return sum;
  }

  // Draws a row in proportion to its weighted cost, or row 0 if every row sits on a centre.
  int64_t draw_row(double uniform) const {
    const double* parts = totals(current_);
    double left = uniform * total(current_);
    int64_t part = 0, row = 0;
    for (int64_t p = 0; p < parts_ && left >= 0; ++p)
      if (parts[p] > 0) left -= parts[part = p];
    left += parts[part];
    for (int64_t i = part * kPart; i < min(n_, (part + 1) * kPart) && left >= 0; ++i) {
      const double mass = costs(current_)[i] * (weights_ ? weights_[i] : 1);
      if (mass > 0) left -= mass, row = i;
    }
    return row;
  }

  void try_candidates(int64_t trials) {
    parallel(threads_for(double(n_) * trials * (d_ + 8) * 2 / W, threads_), parts_, [&](Items items) {
      RowReader<T> read(points_, W);
      const T* x[W];
      for (int64_t p; items.next(p);) {
        for (int64_t first = p * kPart; first < min(n_, (p + 1) * kPart); first += W) {
          for (int r = 0; r < W; ++r) x[r] = read(min(first + r, n_ - 1), r);
          const Vec<T> before = load(costs(current_) + first);
          for (int64_t t = 0; t < trials; ++t)
            store(costs(slot(t)) + first, min(before, distances(x, candidates_ + t * d_)));
        }
        for (int64_t t = 0; t < trials; ++t) totals(slot(t))[p] = total_of_part(costs(slot(t)), p);
      }
    });
  }

  UCL_INLINE Vec<T> distances(const T* const* x, const T* candidate) const {
    const auto square = [](Vec<T> v) { return v * v; };
    Vec<T> sums[W] = {};
    int64_t j = 0;
    for (; j + W <= d_; j += W) {
      const Vec<T> c = load(candidate + j);
      UCL_UNROLL for (int r = 0; r < W; ++r) sums[r] += square(c - load(x[r] + j));
    }
    if (const int rest = int(d_ - j)) {
      const Vec<T> c = load_first(candidate + j, rest);
      UCL_UNROLL for (int r = 0; r < W; ++r) sums[r] += square(c - load_first(x[r] + j, rest));
    }
    return sum_each(sums);
  }

  const Matrix& points_;
  const double* const weights_;
  const int64_t n_, d_, trials_, parts_;
  const int threads_;
  Buffer<T> candidates_, costs_;
  Buffer<double> totals_;
  int64_t current_ = 0;
};

}  // namespace
}  // namespace ucl
