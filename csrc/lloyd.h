// Runs Lloyd's algorithm, with the same steps as the plain one and less work in each.
//
// - A row keeps the margin by which its centroid was nearest, less what the centroids have moved
//   since. While that is positive the row is skipped (Hamerly's bounds, as one number).
// - With many centroids, a pass goes through pruned_passes.h instead, for as long as that looks
//   cheaper. Both give the same labels.
// - Only rows that changed cluster touch the sums. A cluster's sum takes them in row order on one
//   thread, so its bits do not depend on the number of threads.
#pragma once

#include "cluster_sums.h"
#include "pruned_passes.h"

namespace ucl {
namespace {

// Holds what all runs on one set of points share.
template <class T>
struct Problem {
  // The codes are kept twice, by row and by tile, which takes the room of float32 points. Inputs
  // larger than this are encoded again at each pass.
  static constexpr int64_t kCacheBytes = 32 << 20;

  Problem(const Matrix& points, const double* weights, int threads)
      : points(points),
        weights(weights),
        moments(points, threads),
        frame(moments, points.cols),
        cached(2 * points.rows * frame.shape.width * int64_t(sizeof(Code)) <= kCacheBytes),
        norms(cached ? round_up(points.rows, kTile) : 0),
        codes(cached ? round_up(points.rows, kTile) * frame.shape.width : 0),
        tiles(cached ? round_up(points.rows, kTile) / kLanes * frame.shape.width : 0) {
    if (!cached) return;
    const int64_t n = points.rows, width = frame.shape.width, chunk = 8 * kTile;
    parallel(threads_for(double(n) * points.cols, threads), ceil_div(n, chunk), [&](Items items) {
      RowReader<T> read(points);
      Encoder<T> encoder = frame.encoder();
      for (int64_t i; items.next(i);) {
        for (int64_t first = i * chunk; first < min(round_up(n, kTile), (i + 1) * chunk); first += kLanes) {
          store(norms + first, encoder([&](int r) { return read(min(first + r, n - 1)); }, kLanes, codes + first * width));
          Vec<Code>* tile = tiles + first / kTile * kTileVectors * width;
          put_in_lanes([&](int r) { return codes + (first + r) * width; }, width, tile + first % kTile / kLanes, kTileVectors);
        }
      }
    });
  }

  double weight(int64_t row) const { return weights ? weights[row] : 1; }

  const Matrix points;
  const double* const weights;
  const Moments<T> moments;
  const Frame<T> frame;
  const bool cached;
  Buffer<float> norms;
  Buffer<Code> codes;
  Buffer<Vec<Code>> tiles;
};

// Holds the state of one run. It is used again for the next restart.
template <class T>
class Lloyd {
 public:
  Lloyd(const Problem<T>& problem, int64_t n_clusters, bool spherical, int threads)
      : centroids(n_clusters * problem.points.cols),
        labels(problem.points.rows),
        problem_(problem),
        n_(problem.points.rows),
        d_(problem.points.cols),
        k_(n_clusters),
        spherical_(spherical),
        threads_(threads),
        chunk_(min<int64_t>(kMaxChunk, round_up(ceil_div(n_, 8 * threads), kTile))),
        chunks_(ceil_div(n_, chunk_)),
        panels_(problem.frame, centroids, k_),
        sums_(k_, d_),
        margins_(n_),
        erosion_(k_ + 1),
        shifts_(k_),
        changed_(k_),
        has_moved_(k_),
        moves_(n_),
        move_counts_(chunks_) {}

  // Runs from `centroids`, and returns the number of iterations. The labels are then the nearest
  // centroids, whatever ended the run.
  int64_t run(int64_t max_iter, double tolerance) {
    fill<int32_t>(labels, n_, -1);
    fill<float>(margins_, n_, 0);
    fill<float>(erosion_, k_ + 1, 0);
    for (int64_t c = 0; c < k_; ++c) sums_.clear(c);
    panels_.refresh_all(threads_);
    is_pruning_ = false, pruned_passes = 0;
    int64_t iteration = 0;
    while (iteration < max_iter) {
      choose_search(iteration++, max_iter);
      const int64_t moved = assign();
      apply_moves(moved);
      const bool repaired = fill_empty_clusters();
      if (moved == 0 && !repaired) return iteration;
      if (move_centroids() <= tolerance && !repaired) break;
    }
    choose_search(iteration, iteration);
    assign();
    return iteration;
  }

  double inertia() const {
    constexpr int64_t kPart = 512;
    Buffer<double> parts(ceil_div(n_, kPart));
    parallel(threads_for(double(n_) * d_ / 2, threads_), ceil_div(n_, kPart), [&](Items items) {
      RowReader<T> read(problem_.points);
      for (int64_t p; items.next(p);) {
        double sum = 0;
        for (int64_t i = p * kPart; i < min(n_, (p + 1) * kPart); ++i) sum += problem_.weight(i) * distance(read, i);
        parts[p] = sum;
      }
    });
    double total = 0;
    for (int64_t p = 0; p < ceil_div(n_, kPart); ++p) total += parts[p];
    return total;
  }

  Buffer<T> centroids;
  Buffer<int32_t> labels;
  int64_t pruned_passes = 0;

 private:
  static constexpr int64_t kMaxChunk = 2048;
  static constexpr int64_t kCodesInCache = 1 << 18;  // a megabyte, which needs no prefetching

  struct Move {
    int32_t offset, from;  // the row's place in its chunk, and its earlier cluster or -1
  };

  struct Change {
    int64_t row;
    int32_t cluster, sign;
  };

  UCL_INLINE double distance(RowReader<T>& read, int64_t row) const {
    return squared_distance(read(row), centroids + labels[row] * d_, d_);
  }

  // Estimates the share of rows whose margins run out in this pass. Pruned passes leave the margins
  // as they were, and so still have a sample of their sizes.
  double open_share() const {
    const int64_t count = min<int64_t>(n_, 256);
    double share = 0;
    for (int64_t at = 0; at < count; ++at) {
      const int64_t i = at * n_ / count;
      const float erosion = erosion_[labels[i] + 1];
      share += margins_[i] > erosion ? erosion / margins_[i] : 1;
    }
    return share / count;
  }

  // Decides whether to prune, after `done` of at most `last` + 1 passes. The first never does: seeds
  // are rows, which reach too far outside any few axes.
  void choose_search(int64_t done, int64_t last) {
    const double passes = double(min<int64_t>(last + 1 - done, 8));
    if (done == 0 || !is_worth_a_trial(n_ * passes, k_, d_)) return;
    const double plain = open_share();
    if (!pruned_ && (done & (done - 1)) == 0 && is_worth_a_trial(n_ * passes * plain / done, k_, d_)) {
      axes_.make(problem_.frame, centroids.get(), k_, threads_);
      const PruningPlan plan = plan_pruning(problem_.points, panels_, *axes_, passes);
      if (plan.cost < 0.8 * plain) pruned_.make(problem_.points, panels_, *axes_, plan, threads_);
    }
    if (!pruned_) return;
    const bool was_pruning = is_pruning_;
    // Going back costs a whole plain pass, since the margins are out of date.
    is_pruning_ = pruned_->cost(double(n_changed_) / k_) < (was_pruning ? 2 : 1) * plain;
    if (is_pruning_ && !was_pruning) fill<bool>(has_moved_, k_, true);
    if (was_pruning && !is_pruning_) fill<float>(margins_, n_, 0);
  }

  // Labels all rows, lists those that moved chunk by chunk, and returns their number.
  int64_t assign() {
    const int threads = threads_for(search_work(k_, d_) * n_, threads_);
    if (is_pruning_) {
      pruned_->begin(has_moved_, threads);
      parallel(threads, chunks_, [&](Items items) {
        typename PrunedPasses<T>::Worker worker(*pruned_);
        for (int64_t i; items.next(i);) move_counts_[i] = assign_pruned_chunk(i * chunk_, worker);
      });
      pruned_->end(), ++pruned_passes;
    } else {
      parallel(threads, chunks_, [&](Items items) {
        RowReader<T> read(problem_.points, kTile);
        Nearest<T> nearest(panels_);
        for (int64_t i; items.next(i);) move_counts_[i] = assign_chunk(i * chunk_, read, nearest);
      });
    }
    int64_t moved = 0;
    for (int64_t i = 0; i < chunks_; ++i) moved += move_counts_[i];
    return moved;
  }

  // Lowers each margin by what the centroids have moved, lists the rows with no margin left, and
  // returns their number. If that is most of them, searching all is quicker than gathering, and all
  // are listed.
  int64_t list_open_rows(int64_t begin, int64_t end, int64_t* open) {
    const int32_t* const label = labels;
    float *const margin = margins_, *const erosion = erosion_ + 1;  // a label of -1 reads the spare entry
    int32_t closed = 0;
#pragma omp simd reduction(+ : closed)
    for (int64_t i = begin; i < end; ++i) {
      margin[i] = margin[i] * (1 - 1e-6f) - erosion[label[i]];  // the factor outweighs the rounding
      closed += margin[i] > 0;
    }
    // Gathering a row costs about as much as searching ten centroids.
    if (problem_.cached && closed * (k_ + 20) < (end - begin) * 10) {
      for (int64_t i = begin; i < end; ++i) open[i - begin] = i;
      return end - begin;
    }
    int64_t count = 0;
    for (int64_t first = begin; first < end; first += 32) {
      unsigned bits = 0;
      for (int64_t i = first; i < min(end, first + 32); i += kLanes)
        bits |= true_lanes(~(load_first(margin + i, int(min<int64_t>(kLanes, end - i)), 1.0f) > 0)) << (i - first);
      for_each_bit(bits, [&](int r) { open[count++] = first + r; });
    }
    return count;
  }

  // Labels the rows of one chunk, lists those that changed cluster, and returns their number.
  int32_t assign_chunk(int64_t begin, RowReader<T>& read, Nearest<T>& nearest) {
    const int64_t end = min(n_, begin + chunk_), width = problem_.frame.shape.width;
    int64_t open[kMaxChunk + 2 * kTile];
    const int64_t n_open = list_open_rows(begin, end, open);
    fill<int64_t>(open + n_open, 2 * kTile, begin);

    int32_t* const label = labels;
    float* const margin = margins_;
    Move* const moves = moves_ + begin;
    int32_t moved = 0;
    for (int64_t at = 0; at < n_open; at += kTile) {
      if (at % (32 * kTile) == 31 * kTile) stop_if_interrupted();
      const int64_t* index = open + at;
      const int count = int(min<int64_t>(kTile, n_open - at));
      const auto row = [&](int r) { return read(index[r], r); };
      if (!problem_.cached) {
        nearest.tile.encode(row, count);
        for (int r = 0; r < kTile; ++r) read.will_read(index[kTile + r]);
      } else if (n_open == end - begin) {
        nearest.tile.borrow(problem_.tiles + *index / kLanes * width, problem_.norms + *index);
      } else {
        nearest.tile.gather(problem_.codes, problem_.norms, index);
        if (n_ * width > kCodesInCache)
          for (int r = 0; r < kTile; ++r) prefetch(problem_.codes + index[kTile + r] * width, width * sizeof(Code));
      }
      nearest.search(row, count);
      for (int r = 0; r < count; ++r) {
        const int64_t i = index[r];
        margin[i] = nearest.margins[r];
        if (label[i] == nearest.labels[r]) continue;
        moves[moved++] = {int32_t(i - begin), label[i]};
        label[i] = nearest.labels[r];
      }
    }
    return moved;
  }

  int32_t assign_pruned_chunk(int64_t begin, typename PrunedPasses<T>::Worker& worker) {
    const int32_t count = int32_t(min(chunk_, n_ - begin));
    int32_t before[kMaxChunk], moved = 0;
    memcpy(before, labels + begin, count * sizeof(int32_t));
    worker.assign(begin, begin + count, labels);
    for (int32_t at = 0; at < count; ++at)
      if (labels[begin + at] != before[at]) moves_[begin + moved++] = {at, before[at]};
    return moved;
  }

  // Moves the listed rows between the sums. Each thread owns a range of clusters.
  void apply_moves(int64_t moved) {
    const int owners = int(min<int64_t>(k_, threads_for(double(moved) * (d_ + 32), threads_)));
    parallel(owners, owners, [&](Items items) {
      RowReader<T> read(problem_.points);
      Buffer<Change> changes(2 * chunk_ + 1);
      for (int64_t owner; items.next(owner);) {
        const uint32_t low = uint32_t(k_ * owner / owners), span = uint32_t(k_ * (owner + 1) / owners) - low;
        for (int64_t i = 0; i < chunks_; ++i) {
          // The changes are listed first, without a branch, since their owner cannot be predicted.
          int64_t count = 0;
          for (const Move *move = moves_ + i * chunk_, *end = move + move_counts_[i]; move < end; ++move) {
            const int64_t row = i * chunk_ + move->offset;
            changes[count] = {row, move->from, -1}, count += uint32_t(move->from) - low < span;
            changes[count] = {row, labels[row], 1}, count += uint32_t(labels[row]) - low < span;
          }
          for (int64_t at = 0; at < count; ++at) {
            read.will_read(changes[min(at + 4, count - 1)].row);
            const Change change = changes[at];
            sums_.add(change.cluster, read(change.row), change.sign * problem_.weight(change.row));
          }
        }
      }
    });
  }

  // Gives each empty cluster the row that is furthest from its centroid, but never a cluster's last
  // row, nor one that sits on its centroid.
  bool fill_empty_clusters() {
    int64_t empty = 0;
    while (empty < k_ && sums_.members(empty)) ++empty;
    if (empty == k_) return false;

    Buffer<double> distances(n_), floors(k_);
    for (int64_t c = 0; c < k_; ++c) {  // a mean of equal rows may miss them by its rounding
      floors[c] = 0;
      for (int64_t j = c * d_; j < (c + 1) * d_; ++j) floors[c] += 1e-24 * centroids[j] * centroids[j];
    }
    parallel(threads_for(double(n_) * d_ / 2, threads_), chunks_, [&](Items items) {
      RowReader<T> read(problem_.points);
      for (int64_t i; items.next(i);)
        for (int64_t row = i * chunk_; row < min(n_, (i + 1) * chunk_); ++row) {
          const double far = distance(read, row);
          distances[row] = problem_.weight(row) > 0 && far > floors[labels[row]] ? far : 0;
        }
    });
    RowReader<T> read(problem_.points);
    bool repaired = false;
    for (; empty < k_; ++empty) {
      if (sums_.members(empty)) continue;
      stop_if_interrupted();
      int64_t row = -1;
      double furthest = 0;
      for (int64_t i = 0; i < n_; ++i)
        if (distances[i] > furthest && sums_.members(labels[i]) > 1) furthest = distances[row = i];
      if (row < 0) break;
      sums_.add(labels[row], read(row), -problem_.weight(row));
      sums_.clear(empty);
      sums_.add(empty, read(row), problem_.weight(row));
      labels[row] = int32_t(empty), margins_[row] = 0, repaired = true;
    }
    return repaired;
  }

  void remake_stale_sums() {
    Buffer<bool> stale(k_);
    bool any = false;
    for (int64_t c = 0; c < k_; ++c)
      if ((stale[c] = sums_.is_stale(c))) sums_.clear(c), any = true;
    if (!any) return;
    RowReader<T> read(problem_.points);
    for (int64_t i = 0; i < n_; ++i)
      if (stale[labels[i]]) sums_.add(labels[i], read(i), problem_.weight(i));
  }

  // Moves the centroids of changed clusters, and returns the sum of their squared shifts.
  double move_centroids() {
    remake_stale_sums();
    int64_t count = 0;
    for (int64_t c = 0; c < k_; ++c) {
      shifts_[c] = 0;
      if ((has_moved_[c] = sums_.take_change(c))) changed_[count++] = c;
    }
    n_changed_ = count;
    parallel(threads_for(double(count) * d_ * 2, threads_), count, [&](Items items) {
      for (int64_t i; items.next(i);)
        shifts_[changed_[i]] = sums_.move_centroid(changed_[i], centroids + changed_[i] * d_, spherical_);
    });
    panels_.refresh([&](int64_t i) { return changed_[i]; }, count, threads_);

    // A margin shrinks by at most its own centroid's shift plus the largest of the others'.
    double total = 0, largest = 0, second = 0;
    for (int64_t c = 0; c < k_; ++c) {
      total += shifts_[c];
      second = max(second, min(largest, shifts_[c]));
      largest = max(largest, shifts_[c]);
    }
    const double scale = problem_.frame.gain * (1.0001 + sum_error(d_));
    for (int64_t c = 0; c < k_; ++c)
      erosion_[c + 1] = float(scale * (__builtin_sqrt(shifts_[c]) + __builtin_sqrt(shifts_[c] == largest ? second : largest)));
    return total;
  }

  const Problem<T>& problem_;
  const int64_t n_, d_, k_;
  const bool spherical_;
  const int threads_;
  const int64_t chunk_, chunks_;
  Panels<T> panels_;
  ClusterSums<T> sums_;
  Buffer<float> margins_, erosion_;
  Buffer<double> shifts_;
  Buffer<int64_t> changed_;
  Buffer<bool> has_moved_;
  int64_t n_changed_ = 0;
  Buffer<Move> moves_;
  Buffer<int32_t> move_counts_;
  Lazy<Axes> axes_;
  Lazy<PrunedPasses<T>> pruned_;
  bool is_pruning_ = false;
};

}  // namespace
}  // namespace ucl
