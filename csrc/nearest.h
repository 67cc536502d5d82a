// Finds each row's nearest centroid by the low-precision product of screen.h (the "screen"), and
// settles close calls by exact distances.
//
// |x - c|^2 = |x|^2 + (|c|^2 - 2 |x| |c| cos). The screen gives the bracket a lower bound, the
// "score", and the truth is at most the score's "doubt" above it. A centroid whose score is above
// the best score plus its doubt cannot be nearest. Nearly always that leaves one.
#pragma once

#include "moments.h"
#include "screen.h"

namespace ucl {
namespace {

// Holds the centre and the gain that rows are encoded with.
template <class T>
struct Frame {
  Frame(const Moments<T>& moments, int64_t features) : shape(features), centre(moments.mean), gain(moments.gain()) {}
  Frame(int64_t features, const T* centre, T gain) : shape(features), centre(centre), gain(gain) {}
  Encoder<T> encoder() const { return Encoder<T>(shape, centre, gain); }

  CodeShape shape;
  const T* centre;
  T gain;
};

// Holds the centroids' codes, interleaved in panels of kPanel centroids.
template <class T>
class Panels {
 public:
  Panels(const Frame<T>& frame, const T* centroids, int64_t count)
      : frame(frame),
        centroids(centroids),
        count(count),
        padded(round_up(count, kPanel)),
        codes(padded * frame.shape.steps),
        norms(padded),
        offsets(padded) {
    fill<Code>(codes + (padded - kPanel) * frame.shape.steps, kPanel * frame.shape.steps, 0);
    for (int64_t c = count; c < padded; ++c) norms[c] = 0, offsets[c] = float(kInf);
  }

  // Encodes the centroids which(0), ..., which(n - 1) anew.
  template <class Which>
  void refresh(Which which, int64_t n, int threads) {
    const CodeShape& shape = frame.shape;
    parallel(threads_for(double(n) * shape.features * 2, threads), ceil_div(n, kLanes), [&](Items items) {
      Encoder<T> encoder = frame.encoder();
      Buffer<Code> rows(kLanes * shape.width);
      for (int64_t i; items.next(i);) {
        const int64_t first = i * kLanes;
        const int taken = int(min<int64_t>(kLanes, n - first));
        const Floats lengths = encoder([&](int r) { return centroids + which(first + r) * shape.features; }, taken, rows);
        for (int r = 0; r < taken; ++r) {
          const int64_t c = which(first + r);
          Code* to = codes + (c - c % kPanel) * shape.steps + c % kPanel;
          for (int64_t j = 0; j < shape.steps; ++j) to[j * kPanel] = rows[r * shape.width + j];
          // A centroid that could not be encoded scores -inf, and so is always measured exactly.
          const bool encoded = lengths[r] == lengths[r];
          norms[c] = encoded ? lengths[r] : 0;
          offsets[c] = encoded ? lengths[r] * lengths[r] * (1 - sum_error(shape.features)) : float(-kInf);
        }
      }
    });
  }

  void refresh_all(int threads) {
    refresh([](int64_t c) { return c; }, count, threads);
  }

  const Frame<T>& frame;
  const T* const centroids;
  const int64_t count, padded;
  Buffer<Code> codes;
  Buffer<float> norms, offsets;
};

// Holds the codes of up to kTile rows, with one row in each lane.
template <class T>
class Tile {
 public:
  explicit Tile(const Frame<T>& frame)
      : width_(frame.shape.width),
        own_(width_ * kTileVectors),
        encoder_(frame.encoder()),
        rows_(kLanes * width_) {
    fill<Code>(rows_, kLanes * width_, 0);
  }

  template <class Row>
  UCL_INLINE void encode(Row row, int count) {
    for (int v = 0; v < kTileVectors; ++v) {
      const int taken = max(0, min(kLanes, count - v * kLanes));
      norms[v] = encoder_([&](int r) { return row(v * kLanes + r); }, taken, rows_);
      put_in_lanes([&](int r) { return rows_ + r * width_; }, width_, own_ + v, kTileVectors);
    }
    codes_ = own_;
  }

  // Takes rows that were encoded before. All kTile indices must be valid.
  UCL_INLINE void gather(const Code* all_codes, const float* all_norms, const int64_t* index) {
    for (int v = 0; v < kTileVectors; ++v, index += kLanes) {
      Floats lengths{};
      UCL_UNROLL for (int r = 0; r < kLanes; ++r) lengths[r] = all_norms[index[r]];
      norms[v] = lengths;
      put_in_lanes([&](int r) { return all_codes + index[r] * width_; }, width_, own_ + v, kTileVectors);
    }
    codes_ = own_;
  }

  // Takes a whole tile that was put across the lanes before.
  UCL_INLINE void borrow(const Vec<Code>* codes, const float* lengths) {
    codes_ = codes;
    for (int v = 0; v < kTileVectors; ++v) norms[v] = load(lengths + v * kLanes);
  }

  // Multiplies the tile with the centroids [begin, end), which are whole panels, and writes
  // products[(c - begin) * kTileVectors + v].
  UCL_INLINE void multiply_by(const Panels<T>& panels, int64_t begin, int64_t end, Vec<Code>* products) const {
    const CodeShape& shape = panels.frame.shape;
    // Starting the sums at the error bound makes each cosine an upper bound.
    const Code start = Code(shape.cosine_error * kCodeNorm * kCodeNorm + 1);
    multiply<kTileVectors, kPanel>(codes_, panels.codes + begin * shape.steps, (end - begin) / kPanel, shape.steps,
                                   start, products);
  }

  // Returns a centroid's scores, from its products with vector v of the tile.
  UCL_INLINE Floats score(int v, Vec<Code> products, float length, float offset) const {
    return offset - __builtin_convertvector(products, Floats) * length * (norms[v] * (2 / (kCodeNorm * kCodeNorm)));
  }

  // Returns the most that a centroid may score and still be as near as one with this score and
  // length. Besides the screen's error it allows for the rounding of the exact distances
  // themselves, so the screen never decides what they might decide otherwise.
  UCL_INLINE Floats ceiling(const CodeShape& shape, int v, Floats score, Floats length) const {
    const Floats reach = norms[v] + length;
    return score + 4.01f * shape.cosine_error * norms[v] * length + 4 * sum_error(shape.features) * reach * reach + 1e-22f;
  }

  Floats norms[kTileVectors];

 private:
  const int64_t width_;
  Buffer<Vec<Code>> own_;
  const Vec<Code>* codes_ = nullptr;
  Encoder<T> encoder_;
  Buffer<Code> rows_;
};

// Searches the centroids for one tile of rows at a time, for one thread.
template <class T>
class Nearest {
 public:
  explicit Nearest(const Panels<T>& panels)
      : tile(panels.frame), panels_(panels), products_(panels.padded * kTileVectors) {}

  // Fills `labels` and `margins` for the tile, whose rows are row(0), ..., row(count - 1).
  template <class Row>
  UCL_INLINE void search(Row row, int count) {
    const CodeShape& shape = panels_.frame.shape;
    rank();
    for (int v = 0; v < kTileVectors && v * kLanes < count; ++v) {
      Floats length{};
      UCL_UNROLL for (int r = 0; r < kLanes; ++r) length[r] = panels_.norms[labels[v * kLanes + r]];
      const Floats ceiling = best_[v] > float(-kInf) ? tile.ceiling(shape, v, best_[v], length) : splat(float(kInf));
      const Ints sure = second_[v] > ceiling;  // false for NaN

      const Floats square = tile.norms[v] * tile.norms[v], error = square * sum_error(shape.features) + 1e-22f;
      const Floats margin = sqrt(max(Floats{}, square - error + second_[v])) * (1 - sum_error(shape.features)) -
                            sqrt(square + error + ceiling);
      store(margins + v * kLanes, sure ? margin : Floats{});

      const unsigned open = true_lanes(~sure) & ((1u << min(kLanes, count - v * kLanes)) - 1);
      if (open) settle(row, v, open, ceiling);
    }
  }

  Tile<T> tile;
  int32_t labels[kTile];
  float margins[kTile];  // how much further, at least, the second nearest centroid is, times the gain

 private:
  // Finds each row's two lowest scores, and the centroid that has the lowest.
  __attribute__((noinline)) void rank() {
    const Vec<Code>* products = products_;
    tile.multiply_by(panels_, 0, panels_.padded, products_);
    Floats best[kTileVectors], second[kTileVectors];
    Ints label[kTileVectors] = {}, index{};
    UCL_UNROLL for (int v = 0; v < kTileVectors; ++v) best[v] = second[v] = splat(float(kInf));
    for (int64_t c = 0; c < panels_.count; ++c, index += 1) {
      UCL_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Floats score = tile.score(v, *products++, panels_.norms[c], panels_.offsets[c]);
        label[v] = score < best[v] ? index : label[v];
        second[v] = min(second[v], max(best[v], score));
        best[v] = min(best[v], score);
      }
    }
    UCL_UNROLL for (int v = 0; v < kTileVectors; ++v)
      best_[v] = best[v], second_[v] = second[v], store(labels + v * kLanes, label[v]);
  }

  // Labels the rows in the bits of `open` by exact distances to the centroids within `ceiling`.
  template <class Row>
  __attribute__((noinline)) void settle(Row row, int v, unsigned open, Floats ceiling) {
    const int64_t d = panels_.frame.shape.features;
    const T* x[kLanes];
    double least[kLanes];
    int32_t* label = labels + v * kLanes;
    for_each_bit(open, [&](int r) { x[r] = row(v * kLanes + r), least[r] = kInf, label[r] = 0; });
    for (int64_t c = 0; c < panels_.count; ++c) {
      const Floats score = tile.score(v, products_[c * kTileVectors + v], panels_.norms[c], panels_.offsets[c]);
      for_each_bit(open & ~true_lanes(score > ceiling), [&](int r) {
        const double distance = squared_distance(x[r], panels_.centroids + c * d, d);
        if (distance < least[r]) least[r] = distance, label[r] = int32_t(c);
      });
    }
  }

  const Panels<T>& panels_;
  Buffer<Vec<Code>> products_;
  Floats best_[kTileVectors], second_[kTileVectors];
};

// Returns about how many vector instructions the search of one row takes.
inline double search_work(int64_t n_clusters, int64_t n_features) {
  return double(n_clusters + 8) * (n_features + 8) / kLanes;
}

}  // namespace
}  // namespace ucl
