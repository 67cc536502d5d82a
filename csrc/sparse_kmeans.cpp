// Runs the steps of K-means on sparse rows, in double. One thread makes each sum, in one order, so
// no bit depends on the number of threads.
#include "isa.h"
#include "parallel.h"

namespace ucl::UCL_ISA {
namespace {

constexpr int W = kWidth<double>;
constexpr int64_t kPart = 128;  // rows that a thread takes at once
constexpr int kRun = 64;        // a centroid's squares are summed one by one in runs of this many

template <class Work>
void for_each_part(const SparseMatrix& x, double work_per_value, int threads, Work work) {
  parallel(threads_for(double(x.starts[x.rows] + x.rows) * work_per_value, threads), ceil_div(x.rows, kPart), work);
}

// Writes a row's products with the centroids from `first` on: kVectors vectors, of which the last
// has `last` lanes.
template <int kVectors>
UCL_INLINE void multiply_row(const SparseDistancesJob& job, int64_t row, int64_t first, int last, double* products) {
  const SparseMatrix& x = job.points;
  Doubles sums[kVectors] = {};
  for (int64_t at = x.starts[row]; at < x.starts[row + 1]; ++at) {
    const double* entries = job.table + x.columns[at] * job.n_clusters + first;
    UCL_UNROLL for (int v = 0; v < kVectors; ++v)
      sums[v] += x.values[at] * (v < kVectors - 1 ? load(entries + v * W) : load_first(entries + v * W, last));
  }
  UCL_UNROLL for (int v = 0; v < kVectors; ++v) store(products + first + v * W, sums[v]);
}

template <int kVectors = 8>
UCL_INLINE void multiply_rest(const SparseDistancesJob& job, int64_t row, int64_t first, double* products) {
  const int64_t last = job.n_clusters - first - (kVectors - 1) * W;
  if constexpr (kVectors > 1)
    if (last <= 0) return multiply_rest<kVectors - 1>(job, row, first, products);
  multiply_row<kVectors>(job, row, first, int(min<int64_t>(last, W)), products);
}

// Returns the sum of term(0), ..., term(count - 1), with about the error of kRun terms.
template <class Term>
UCL_INLINE double sum_in_runs(int64_t count, Term term) {
  double total = 0, lost = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    double run = 0;
#pragma omp simd reduction(+ : run)
    for (int64_t j = first; j < min<int64_t>(count, first + kRun); ++j) run += term(j);
    const double before = total;
    run += lost, total += run, lost = run - (total - before);
  }
  return total;
}

}  // namespace

bool sparse_squares(const SparseMatrix& x, double* squares, int threads) {
  bool repeats = false;
  for_each_part(x, 2, threads, [&](Items items) {
    Buffer<bool> seen(x.cols);
    fill<bool>(seen, x.cols, false);
    for (int64_t part; items.next(part);)
      for (int64_t row = part * kPart; row < min(x.rows, (part + 1) * kPart); ++row) {
        double square = 0;
        bool again = false;
        for (int64_t at = x.starts[row]; at < x.starts[row + 1]; ++at)
          square += x.values[at] * x.values[at], again |= seen[x.columns[at]], seen[x.columns[at]] = true;
        for (int64_t at = x.starts[row]; at < x.starts[row + 1]; ++at) seen[x.columns[at]] = false;
        squares[row] = square;
        if (again) __atomic_store_n(&repeats, true, __ATOMIC_RELAXED);
      }
  });
  return repeats;
}

void sparse_distances(const SparseDistancesJob& job, int threads) {
  const SparseMatrix& x = job.points;
  const int64_t k = job.n_clusters;
  for_each_part(x, double(k / W + 2), threads, [&](Items items) {
    Buffer<double> partial(round_up(k, W));  // |c|^2 - 2 x.c
    for (int64_t part; items.next(part);)
      for (int64_t row = part * kPart; row < min(x.rows, (part + 1) * kPart); ++row) {
        for (int64_t first = 0; first < k; first += 8 * W) multiply_rest(job, row, first, partial);
        double least = kInf;
        for (int64_t c = 0; c < k; ++c) least = min(partial[c] = job.centroid_squares[c] - 2 * partial[c], least);
        const double square = job.row_squares[row], steps = double(x.starts[row + 1] - x.starts[row] + kRun);
        // This bounds the rounding, since |x|^2 + |c|^2 <= 3 |x|^2 + 2 |x - c|^2.
        const double error = steps * 0x1p-52 * (3 * square + 2 * __builtin_fabs(least + square));
        int64_t label = 0;  // What rounding cannot tell apart is a tie, and goes to the lower index.
        while (label < k - 1 && !(partial[label] <= least + 2 * error)) ++label;
        job.labels[row] = label, job.least[row] = least + square, job.errors[row] = error;
        for (int64_t c = 0; job.all && c < k; ++c) job.all[row * k + c] = partial[c] + square;
      }
  });
}

// The sums are made afresh, so that no rounding builds up. A thread takes a few clusters at once,
// since they share the table's cache lines.
void sparse_means(const SparseMeansJob& job, int threads) {
  const SparseMatrix& x = job.points;
  const int64_t k = job.n_clusters, d = x.cols;
  threads = threads_for(double(x.starts[x.rows] + k * d), threads);
  const int64_t group = ceil_div(k, round_up(ceil_div(k, 8), threads));
  parallel(threads, ceil_div(k, group), [&](Items items) {
    Buffer<double> sums(group * d), masses(group);
    for (int64_t g; items.next(g);) {
      const int64_t first = g * group, count = min(group, k - first);
      fill<double>(sums, count * d, 0), fill<double>(masses, count, 0);
      for (int64_t row = 0; row < x.rows; ++row) {
        const int64_t c = job.labels[row] - first;
        if (c < 0 || c >= count) continue;
        double* const sum = sums + c * d;
        const double weight = job.weights[row];
        masses[c] += weight;
        for (int64_t at = x.starts[row], end = x.starts[row + 1]; at < end; ++at) sum[x.columns[at]] += weight * x.values[at];
      }
      for (int64_t c = 0; c < count; ++c) {
        double* const mean = sums + c * d;
        const auto square = [&] { return sum_in_runs(d, [&](int64_t j) { return mean[j] * mean[j]; }); };
        const double divisor = job.spherical ? __builtin_sqrt(square()) : masses[c];
        if (!(divisor > 0))  // With no weight or direction, a centroid stays.
          for (int64_t j = 0; j < d; ++j) mean[j] = job.table[j * k + first + c];
        else if (job.in_float)
          for (int64_t j = 0; j < d; ++j) mean[j] = float(mean[j] / divisor);
        else
          for (int64_t j = 0; j < d; ++j) mean[j] /= divisor;
        job.centroid_squares[first + c] = square();
      }
      constexpr int64_t kColumns = 256;  // so that the table's lines stay in the cache
      fill<double>(job.shifts + first, count, 0);
      for (int64_t begin = 0; begin < d; begin += kColumns)
        for (int64_t c = 0; c < count; ++c) {
          double shift = 0;
          for (int64_t j = begin; j < min(d, begin + kColumns); ++j) {
            double& entry = job.table[j * k + first + c];
            shift += (sums[c * d + j] - entry) * (sums[c * d + j] - entry), entry = sums[c * d + j];
          }
          job.shifts[first + c] += shift;
        }
    }
  });
}

}  // namespace ucl::UCL_ISA
