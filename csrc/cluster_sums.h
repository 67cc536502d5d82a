// Keeps each cluster's weighted sum of rows up to date, in double, as rows move.
#pragma once

#include "rows.h"

namespace ucl {
namespace {

template <class T>
class ClusterSums {
 public:
  ClusterSums(int64_t n_clusters, int64_t n_features)
      : d_(n_features), stride_(round_up(n_features, 8)), sums_(n_clusters * stride_), tallies_(n_clusters) {}

  void clear(int64_t c) {
    fill<double>(sums_ + c * stride_, d_, 0);
    tallies_[c] = {0, 0, 0, 0, 0, true};
  }

  // Adds a row to cluster c, or takes it out if the weight is negative. Rows of weight zero are not
  // members.
  UCL_INLINE void add(int64_t c, const T* x, double weight) {
    if (weight == 0) return;
    double* sum = sums_ + c * stride_;
    Doubles sizes{};
    int64_t j = 0;
    for (; j + kWidth<double> <= d_; j += kWidth<double>) {
      const Doubles v = load_doubles(x + j);
      store(sum + j, load(sum + j) + v * weight);
      sizes += (Doubles)((Bits<double>)v & (~uint64_t(0) >> 1));
    }
    double size = sum_lanes(sizes);
    for (; j < d_; ++j) sum[j] += x[j] * weight, size += __builtin_fabs(x[j]);
    Tally& tally = tallies_[c];
    tally.members += weight > 0 ? 1 : -1;
    tally.peak_weight = max(tally.peak_weight, tally.weight += weight);
    tally.peak_size = max(tally.peak_size, tally.size += size * weight);
    tally.changed = true;
  }

  // Returns whether the sum must be computed afresh: when a large row leaves, its rounding error
  // stays behind.
  bool is_stale(int64_t c) const {
    const Tally& tally = tallies_[c];
    return tally.size < tally.peak_size * 1e-3 || tally.weight < tally.peak_weight * 1e-3;
  }

  // Returns whether the cluster changed since the last call.
  bool take_change(int64_t c) {
    const bool changed = tallies_[c].changed;
    tallies_[c].changed = false;
    return changed;
  }

  int64_t members(int64_t c) const { return tallies_[c].members; }

  // Moves the centroid to the mean, or to its direction, and returns the squared shift.
  double move_centroid(int64_t c, T* centroid, bool spherical) const {
    const double* sum = sums_ + c * stride_;
    double divisor = tallies_[c].weight, shift = 0;
    if (spherical) {
      divisor = 0;
      for (int64_t j = 0; j < d_; ++j) divisor += sum[j] * sum[j];
      divisor = __builtin_sqrt(divisor);
    }
    if (members(c) == 0 || !(divisor > 0)) return 0;
#pragma omp simd reduction(+ : shift)
    for (int64_t j = 0; j < d_; ++j) {
      const T mean = T(sum[j] / divisor);
      shift += (double(mean) - centroid[j]) * (double(mean) - centroid[j]);
      centroid[j] = mean;
    }
    return shift;
  }

 private:
  struct alignas(64) Tally {
    int64_t members;
    double weight, peak_weight, size, peak_size;
    bool changed;
  };

  const int64_t d_, stride_;
  Buffer<double> sums_;
  Buffer<Tally> tallies_;
};

}  // namespace
}  // namespace ucl
