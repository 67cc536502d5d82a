// Runs K-means: it seeds and runs each restart of each problem, and keeps the best.
#include "isa.h"
#include "lloyd.h"
#include "seeding.h"

namespace ucl::UCL_ISA {
namespace {

template <class T>
void place_start(const KMeansJob& job, const Problem<T>& problem, int64_t index, int64_t run, T* centroids,
                 int threads) {
  const int64_t k = job.n_clusters, size = k * problem.points.cols;
  if (job.starts) {
    memcpy(centroids, (const T*)job.starts + (index * job.n_runs + run) * size, size * sizeof(T));
    return;
  }
  const double* draws = job.draws + run * k * job.n_trials;
  const double variance = problem.moments.variance;
  if (sizeof(T) == 4 && variance > 1e-20 && variance < 1e20)  // squares fit float
    Seeder<float>(problem.points, problem.weights, job.n_trials, threads).seed(draws, k, centroids);
  else
    Seeder<double>(problem.points, problem.weights, job.n_trials, threads).seed(draws, k, centroids);
}

inline int64_t count_clusters(const int64_t* labels, int64_t n, int64_t k) {
  Buffer<bool> used(k);
  fill<bool>(used, k, false);
  for (int64_t i = 0; i < n; ++i) used[labels[i]] = true;
  int64_t count = 0;
  for (int64_t c = 0; c < k; ++c) count += used[c];
  return count;
}

template <class T>
KMeansReport fit_problem(const KMeansJob& job, int64_t index, int threads) {
  const int64_t n = job.points.first.rows, d = job.points.first.cols, k = job.n_clusters;
  const Problem<T> problem(matrix_of(job.points, index), job.weights ? job.weights + index * n : nullptr, threads);
  if (problem.moments.bad_row >= 0) return {index * n + problem.moments.bad_row, k, 0};
  const double tolerance = job.tol > 0 ? job.tol * problem.moments.variance / d : 0;

  // If iterations are short, each thread takes whole runs, so that threads never wait for each
  // other.
  const bool across = job.n_runs >= threads && search_work(k, d) * n < 2e6 * threads;
  const int inner = across ? 1 : threads;
  int64_t* labels = job.labels + index * n;
  int64_t best_run = -1, pruned_passes = 0;
  bool lock = false;
  parallel(across ? threads : 1, job.n_runs, [&](Items items) {
    Lloyd<T> lloyd(problem, k, job.spherical, inner);
    for (int64_t run; items.next(run);) {
      place_start(job, problem, index, run, lloyd.centroids.get(), inner);
      const int64_t n_iter = lloyd.run(job.max_iter, tolerance);
      const double inertia = lloyd.inertia();
      const SpinLock guard(lock);
      pruned_passes += lloyd.pruned_passes;
      const double best = job.inertia[index];
      if (best_run >= 0 && !(inertia < best || (inertia == best && run < best_run))) continue;
      best_run = run, job.inertia[index] = inertia, job.n_iter[index] = n_iter;
      memcpy((T*)job.centroids + index * k * d, lloyd.centroids, k * d * sizeof(T));
      for (int64_t i = 0; i < n; ++i) labels[i] = lloyd.labels[i];
    }
  });
  return {-1, count_clusters(labels, n, k), pruned_passes};
}

template <class T>
KMeansReport fit_batch(const KMeansJob& job, int threads) {
  const bool across = job.points.size >= 2 * threads;
  KMeansReport all = {-1, job.n_clusters, 0};
  bool lock = false;
  parallel(across ? threads : 1, job.points.size, [&](Items items) {
    for (int64_t i; items.next(i);) {
      const KMeansReport one = fit_problem<T>(job, i, across ? 1 : threads);
      const SpinLock guard(lock);
      all.fewest_clusters = min(all.fewest_clusters, one.fewest_clusters);
      all.pruned_passes += one.pruned_passes;
      if (one.bad_row >= 0 && (all.bad_row < 0 || one.bad_row < all.bad_row)) all.bad_row = one.bad_row;
    }
  });
  return all;
}

}  // namespace

KMeansReport kmeans(const KMeansJob& job, int threads) {
  return job.points.first.dtype == Dtype::f64 ? fit_batch<double>(job, threads) : fit_batch<float>(job, threads);
}

}  // namespace ucl::UCL_ISA
