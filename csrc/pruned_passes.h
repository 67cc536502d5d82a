// Labels the rows in Lloyd's algorithm by the search of pruning.h, pass after pass.
//
// Each row is projected once, and starts from its last centroid. If that has not moved away from
// it, no centroid that stood still can be nearer, and the row meets only those that moved.
#pragma once

#include "pruning.h"

namespace ucl {
namespace {

template <class T>
class PrunedPasses {
 public:
  PrunedPasses(const Matrix& points, const Panels<T>& whole, const Axes& axes, PruningPlan plan, int threads)
      : points_(points),
        projected_(whole, axes, plan.width),
        words_(projected_.panels().frame.shape.width),
        cost_(plan.cost),
        codes_(round_up(points.rows, kLanes) * words_),
        norms_(round_up(points.rows, kLanes)),
        nearest_(points.rows) {
    constexpr int64_t kPart = 2 * Projector<T>::kRows;
    const int64_t n = points.rows;
    parallel(threads, ceil_div(n, kPart), [&](Items items) {
      RowReader<T> read(points);
      Projector<T> project = projected_.projector();
      Encoder<float> encoder = projected_.panels().frame.encoder();
      Buffer<float> rows(kPart * plan.width);
      for (int64_t part; items.next(part);) {
        const int64_t first = part * kPart, count = min(kPart, n - first);
        project([&](int64_t r) { return read(first + r); }, count, rows);
        for (int64_t at = 0; at < count; at += kLanes)
          store(norms_ + first + at, encoder([&](int r) { return rows + (at + r) * plan.width; },
                                             int(min<int64_t>(kLanes, count - at)), codes_ + (first + at) * words_));
      }
    });
  }

  // Returns what a pass costs beside a plain search of all rows, if this share of the centroids has
  // moved. About half of their rows are then further from them, and meet all centroids.
  double cost(double moved_share) const { return cost_ * moved_share * (1.5 - moved_share / 2); }

  // Starts a pass. `has_moved` marks the centroids that moved since the last one, and must mark all
  // if that was not one of these passes.
  void begin(const bool* has_moved, int threads) {
    has_moved_ = has_moved;
    n_moved_ = projected_.refresh([&](int64_t c) { return has_moved[c]; }, threads);
    screened_ = measured_ = 0;
  }

  // Ends a pass, and corrects the estimate of the next one's cost.
  void end() {
    const int64_t d = points_.cols;
    if (screened_ > points_.rows * projected_.whole.count / 4)  // the few last to move are no fair sample
      cost_ = (screen_cycles(projected_.width) + exact_cycles<T>(d) * measured_ / screened_) / screen_cycles(d);
  }

  // Holds one thread's scratch.
  class Worker {
   public:
    explicit Worker(PrunedPasses& passes) : passes_(passes), read_(passes.points_, kTile), search_(passes.projected_) {}

    // Replaces the labels of the rows [begin, end), which must all be clusters.
    void assign(int64_t begin, int64_t end, int32_t* labels) {
      const Panels<T>& whole = passes_.projected_.whole;
      const int64_t d = passes_.points_.cols;
      Queue few = {passes_.n_moved_, 0, {}}, all = {whole.count, 0, {}};
      for (int64_t i = begin; i < end; ++i) {
        if (const int64_t next = i + 2; next < end && passes_.has_moved_[labels[next]])
          read_.will_read(next), prefetch(whole.centroids + labels[next] * d, d * sizeof(T));
        bool is_further = false;
        if (passes_.has_moved_[labels[i]]) {
          const double distance = squared_distance(read_(i), whole.centroids + labels[i] * d, d);
          is_further = passes_.n_moved_ == whole.count || !(distance < passes_.nearest_[i]);
          passes_.nearest_[i] = distance;
        }
        Queue& queue = is_further ? all : few;
        queue.rows[queue.count++] = i;
        if (queue.count == kTile) search(queue, labels);
      }
      search(few, labels), search(all, labels);
    }

   private:
    // Holds rows that wait for a full tile, and meet the first `n_centroids` of the order.
    struct Queue {
      int64_t n_centroids;
      int count;
      int64_t rows[kTile];
    };

    void search(Queue& queue, int32_t* labels) {
      const int count = queue.count;
      queue.count = 0;
      if (count == 0 || queue.n_centroids == 0) return;
      stop_if_interrupted();
      const int64_t* rows = queue.rows;
      fill<int64_t>(queue.rows + count, kTile - count, rows[0]);
      search_.tile.gather(passes_.codes_, passes_.norms_, rows);
      for (int r = 0; r < count; ++r) search_.labels[r] = labels[rows[r]], search_.distances[r] = passes_.nearest_[rows[r]];
      search_.screen(queue.n_centroids);
      const int64_t measured = search_.improve([&](int r) { return read_(rows[r], r); }, count);
      for (int r = 0; r < count; ++r) labels[rows[r]] = search_.labels[r], passes_.nearest_[rows[r]] = search_.distances[r];
      __atomic_fetch_add(&passes_.screened_, count * queue.n_centroids, __ATOMIC_RELAXED);
      __atomic_fetch_add(&passes_.measured_, measured, __ATOMIC_RELAXED);
    }

    PrunedPasses& passes_;
    RowReader<T> read_;
    PrunedSearch<T> search_;
  };

 private:
  const Matrix points_;
  ProjectedPanels<T> projected_;
  const int64_t words_;
  double cost_;
  Buffer<Code> codes_;
  Buffer<float> norms_;
  Buffer<double> nearest_;  // each row's squared distance to its centroid
  const bool* has_moved_ = nullptr;
  int64_t n_moved_ = 0;
  int64_t screened_ = 0, measured_ = 0;  // pairs in this pass
};

}  // namespace
}  // namespace ucl
