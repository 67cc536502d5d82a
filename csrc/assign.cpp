// Finds the nearest centroid of each point, and the squared distance to it.
#include "isa.h"
#include "pruning.h"

namespace ucl::UCL_ISA {
namespace {

// Assigns the points by the pruned search, unless a trial finds it no faster. Returns whether it did.
template <class T>
bool assign_pruned(const Matrix& points, const Panels<T>& panels, int64_t* labels, T* distances, int threads) {
  const int64_t n = points.rows, k = panels.count;
  if (!is_worth_a_trial(double(n), k, points.cols)) return false;
  const Axes axes(panels.frame, panels.centroids, k, threads);
  const PruningPlan plan = plan_pruning(points, panels, axes, 1);
  if (plan.cost > 0.8) return false;
  ProjectedPanels<T> projected(panels, axes, plan.width);
  projected.refresh([](int64_t) { return true; }, threads);
  parallel(threads, ceil_div(n, kTile), [&](Items items) {
    RowReader<T> read(points, kTile);
    Projector<T> project = projected.projector();
    PrunedSearch<T> search(projected);
    Buffer<float> projections(kTile * plan.width);
    const T* rows[kTile];
    const auto row = [&](int64_t r) { return rows[r]; };
    for (int64_t tile; items.next(tile);) {
      const int64_t first = tile * kTile;
      const int count = int(min<int64_t>(kTile, n - first));
      for (int r = 0; r < count; ++r) rows[r] = read(first + r, r);
      project(row, count, projections);
      search.tile.encode([&](int r) { return projections + r * plan.width; }, count);
      search.screen(k), search.guess(row, count), search.improve(row, count);
      for (int r = 0; r < count; ++r) labels[first + r] = search.labels[r], distances[first + r] = T(search.distances[r]);
    }
  });
  return true;
}

template <class T>
AssignReport assign_problem(const AssignJob& job, int64_t problem, int threads) {
  const Matrix points = matrix_of(job.points, problem);
  const int64_t n = points.rows, d = points.cols, k = job.n_clusters;
  const T* centroids = (const T*)job.centroids + problem * k * d;
  int64_t* labels = job.labels + problem * n;
  T* distances = (T*)job.distances + problem * n;

  const Moments<T> moments(contiguous_matrix(centroids, k, d), threads);
  if (moments.bad_row >= 0) return {false, false};
  const Frame<T> frame(moments, d);
  Panels<T> panels(frame, centroids, k);
  panels.refresh_all(threads);
  if (assign_pruned(points, panels, labels, distances, threads)) return {true, true};

  const double work = search_work(k, d);
  const int64_t chunk = round_up(int64_t(2e4 / work) + 1, kTile);
  parallel(threads_for(work * n, threads), ceil_div(n, chunk), [&](Items items) {
    RowReader<T> read(points, kTile);
    Nearest<T> nearest(panels);
    const T* rows[kTile];
    const auto row = [&](int r) { return rows[r]; };
    for (int64_t i; items.next(i);) {
      for (int64_t first = i * chunk; first < min(n, (i + 1) * chunk); first += kTile) {
        const int count = int(min<int64_t>(kTile, n - first));
        for (int r = 0; r < count; ++r) rows[r] = read(first + r, r);
        nearest.tile.encode(row, count);
        for (int64_t next = first + kTile; next < min(n, first + 2 * kTile); ++next) read.will_read(next);
        nearest.search(row, count);
        for (int r = 0; r < count; ++r) {
          labels[first + r] = nearest.labels[r];
          distances[first + r] = T(squared_distance(rows[r], centroids + nearest.labels[r] * d, d));
        }
      }
    }
  });
  return {true, false};
}

template <class T>
AssignReport assign_batch(const AssignJob& job, int threads) {
  // With many problems, each thread takes whole ones. Otherwise the threads share each problem.
  const bool across = job.points.size >= 2 * threads;
  AssignReport all = {true, false};
  bool lock = false;
  parallel(across ? threads : 1, job.points.size, [&](Items items) {
    for (int64_t i; items.next(i);) {
      const AssignReport one = assign_problem<T>(job, i, across ? 1 : threads);
      const SpinLock guard(lock);
      all.is_finite &= one.is_finite, all.is_pruned |= one.is_pruned;
    }
  });
  return all;
}

}  // namespace

AssignReport assign(const AssignJob& job, int threads) {
  return job.in_double ? assign_batch<double>(job, threads) : assign_batch<float>(job, threads);
}

}  // namespace ucl::UCL_ISA
