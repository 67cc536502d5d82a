// Finds the nearest of many centroids while multiplying only a few features of most of them.
//
// The screen runs on the projections of axes.h, and so gives each distance a lower bound. A row
// starts from the exact distance to one likely centroid, and measures only those centroids whose
// bound is below that. On embeddings a quarter of the features leave about one in a hundred. On
// noise they leave nearly all, so a trial on a few rows decides whether to prune, and how far.
#pragma once

#include "axes.h"

namespace ucl {
namespace {

// Estimates the cycles that a row and a centroid take. Only the ratios matter.
inline double screen_cycles(int64_t features) { return double(features + 16) / (2 * kPerCode * kLanes); }

template <class T>
double exact_cycles(int64_t features) {
  return 1.5 * features / kWidth<T> + 30;
}

// Holds how many features a pruned search multiplies, and its cycles as a share of a plain one's.
struct PruningPlan {
  int64_t width;
  double cost;
};

// Returns whether a plain search of `rows` rows takes long enough to look for axes first.
inline bool is_worth_a_trial(double rows, int64_t n_clusters, int64_t features) {
  return Axes::most(features) > 0 && n_clusters >= 128 &&
         rows * n_clusters * screen_cycles(features) > 24 * Axes::cycles(n_clusters, features);
}

// Tries each width on a sample of rows and centroids, and returns the cheapest. A row's projection
// serves for `passes` searches.
template <class T>
PruningPlan plan_pruning(const Matrix& points, const Panels<T>& panels, const Axes& axes, double passes) {
  constexpr int64_t kRows = 64, kCentroids = 192;
  const int64_t d = points.cols, k = panels.count, taken = min(k, kCentroids);
  RowReader<T> read(points, kTile);
  const auto row = [&](int64_t i) { return read(i * points.rows / kRows, int(i % kTile)); };
  const auto centroid = [&](int64_t c) { return panels.centroids + c * k / taken * d; };

  double least[kRows];
  Nearest<T> nearest(panels);
  for (int64_t first = 0; first < kRows; first += kTile) {
    const auto own = [&](int r) { return row(first + r); };
    nearest.tile.encode(own, kTile), nearest.search(own, kTile);
    for (int r = 0; r < kTile; ++r)
      least[first + r] = squared_distance(own(r), panels.centroids + nearest.labels[r] * d, d) * panels.frame.gain * panels.frame.gain;
  }

  PruningPlan best = {0, kInf};
  Buffer<float> xs(kRows * axes.count), cs(taken * axes.count);
  for (int64_t width = kAxisStep; width <= axes.count; width += width < 128 ? kAxisStep : 2 * kAxisStep) {
    const double fixed = screen_cycles(width) + double(d) * width / (2 * kLanes) / (k * passes);
    if (fixed > best.cost * screen_cycles(d)) break;
    Projector<T> project(panels.frame, axes, width);
    project(row, kRows, xs), project(centroid, taken, cs);
    const float slack = 20 * projection_error(d, width) + 4 * CodeShape(width).cosine_error;
    int64_t left = 0;
    for (int64_t i = 0; i < kRows; ++i) {
      const float* x = xs + i * width;
      const double ceiling = least[i] + slack * dot(x, x, width);
      for (int64_t c = 0; c < taken; ++c) left += !(squared_distance<float>(x, cs + c * width, width) > ceiling);
    }
    const double cost = (fixed + exact_cycles<T>(d) * left / (kRows * taken)) / screen_cycles(d);
    if (cost < best.cost) best = {width, cost};
  }
  return best;
}

// Holds the codes of the centroids' projections, in an order that the caller chooses.
template <class T>
class ProjectedPanels {
 public:
  ProjectedPanels(const Panels<T>& whole, const Axes& axes, int64_t width)
      : whole(whole),
        width(width),
        slack(9 * projection_error(axes.features, width) + sum_error(width)),
        order(whole.count),
        axes_(axes),
        origin_(width),
        by_cluster_(whole.count * width),
        ordered_(whole.count * width),
        frame_(width, origin_, 1),
        panels_(frame_, ordered_, whole.count) {
    fill<float>(origin_, width, 0);
  }

  // Projects the centroids for which has_moved(c) holds anew, puts them first in `order`, and
  // returns their number.
  template <class HasMoved>
  int64_t refresh(HasMoved has_moved, int threads) {
    constexpr int64_t kPart = Projector<T>::kRows;
    const int64_t k = whole.count, d = axes_.features;
    int64_t moved = 0;
    for (int64_t c = 0, last = k; c < k; ++c) order[has_moved(c) ? moved++ : --last] = int32_t(c);
    parallel(threads_for(double(moved) * d * width / kLanes, threads), ceil_div(moved, kPart), [&](Items items) {
      Projector<T> project = projector();
      for (int64_t i; items.next(i);)
        project([&](int64_t r) { return whole.centroids + order[i * kPart + r] * d; }, min(kPart, moved - i * kPart),
                ordered_ + i * kPart * width);
    });
    for (int64_t at = 0; at < k; ++at) {
      float *placed = ordered_ + at * width, *kept = by_cluster_ + order[at] * width;
      memcpy(at < moved ? kept : placed, at < moved ? placed : kept, width * sizeof(float));
    }
    panels_.refresh_all(threads);
    for (int64_t at = 0; at < k; ++at) panels_.offsets[at] *= 1 - slack;
    return moved;
  }

  Projector<T> projector() const { return Projector<T>(whole.frame, axes_, width); }
  const Panels<float>& panels() const { return panels_; }

  const Panels<T>& whole;
  const int64_t width;
  const float slack;  // covers the projections' rounding, as a share of the squared lengths
  Buffer<int32_t> order;

 private:
  const Axes& axes_;
  Buffer<float> origin_, by_cluster_, ordered_;
  const Frame<float> frame_;
  Panels<float> panels_;
};

// Searches the centroids for one tile of projected rows at a time, for one thread.
template <class T>
class PrunedSearch {
 public:
  explicit PrunedSearch(const ProjectedPanels<T>& projected)
      : tile(projected.panels().frame),
        projected_(projected),
        products_(projected.panels().padded * kTileVectors),
        open_(projected.panels().padded + kAhead) {}

  // Bounds the distances from the tile to the first `n_centroids` of the order.
  void screen(int64_t n_centroids) {
    n_centroids_ = n_centroids;
    tile.multiply_by(projected_.panels(), 0, round_up(n_centroids, kPanel), products_);
  }

  // Starts each row from the centroid with the lowest bound.
  template <class Row>
  void guess(Row row, int count) {
    const int64_t d = projected_.whole.frame.shape.features;
    Floats best[kTileVectors];
    Ints place[kTileVectors] = {}, index{};
    UCL_UNROLL for (int v = 0; v < kTileVectors; ++v) best[v] = splat(float(kInf));
    for (int64_t at = 0; at < n_centroids_; ++at, index += 1) {
      UCL_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Floats bound = score(at, v);
        place[v] = bound < best[v] ? index : place[v];
        best[v] = min(bound, best[v]);
      }
    }
    for (int r = 0; r < count; ++r) {
      labels[r] = projected_.order[place[r / kLanes][r % kLanes]];
      distances[r] = squared_distance(row(r), projected_.whole.centroids + labels[r] * d, d);
    }
  }

  // Replaces `labels` and `distances` wherever a screened centroid is nearer, or as near with a
  // lower index. Returns the number of exact distances.
  template <class Row>
  int64_t improve(Row row, int count) {
    const int64_t d = projected_.whole.frame.shape.features;
    const T* const centroids = projected_.whole.centroids;
    unsigned needed = 0;
    const int64_t n_open = list_open(count, needed);
    const T* x[kTile];
    int32_t start[kTile];
    for_each_bit(needed, [&](int r) { x[r] = row(r), start[r] = labels[r]; });
    int64_t measured = 0;
    for (int64_t i = 0; i < n_open; ++i) {
      prefetch(centroids + open_[i + kAhead].cluster * d, d * sizeof(T));
      const int32_t c = open_[i].cluster;
      for_each_bit(open_[i].rows, [&](int r) {
        if (c == start[r]) return;
        const double distance = squared_distance(x[r], centroids + c * d, d);
        if (distance < distances[r] || (distance == distances[r] && c < labels[r])) distances[r] = distance, labels[r] = c;
        ++measured;
      });
    }
    return measured;
  }

  Tile<float> tile;
  int32_t labels[kTile];
  double distances[kTile];

 private:
  static constexpr int kAhead = 2;

  struct Open {
    int32_t cluster;
    unsigned rows;  // a bit for each row of the tile
  };

  UCL_INLINE Floats score(int64_t at, int v) const {
    const Panels<float>& panels = projected_.panels();
    return tile.score(v, products_[at * kTileVectors + v], panels.norms[at], panels.offsets[at]);
  }

  // Lists the centroids that the bounds leave open for some row, and returns their number.
  __attribute__((noinline)) int64_t list_open(int count, unsigned& needed) {
    const Frame<T>& frame = projected_.whole.frame;
    Floats ceilings[kTileVectors] = {};
    for (int r = 0; r < count; ++r)  // The factor outweighs the rounding of the exact distances.
      ceilings[r / kLanes][r % kLanes] = float(distances[r] * frame.gain * frame.gain * (1 + 4 * sum_error(frame.shape.features)));
    for (int v = 0; v < kTileVectors; ++v) ceilings[v] += 1e-22f - tile.norms[v] * tile.norms[v] * (1 - 2 * projected_.slack);
    const unsigned present = ~0u >> (32 - count);
    const int32_t* const order = projected_.order;
    Open* const open = open_;
    int64_t n_open = 0;
    unsigned any = 0;
    for (int64_t at = 0, end = n_centroids_; at < end; ++at) {
      unsigned closed = 0;  // a NaN closes nothing
      UCL_UNROLL for (int v = 0; v < kTileVectors; ++v) closed |= true_lanes(score(at, v) > ceilings[v]) << v * kLanes;
      const unsigned rows = present & ~closed;
      open[n_open] = {order[at], rows}, n_open += rows != 0, any |= rows;
    }
    for (int i = 0; i < kAhead; ++i) open[n_open + i] = {0, 0};
    needed = any;
    return n_open;
  }

  const ProjectedPanels<T>& projected_;
  Buffer<Vec<Code>> products_;
  Buffer<Open> open_;
  int64_t n_centroids_ = 0;
};

}  // namespace
}  // namespace ucl
