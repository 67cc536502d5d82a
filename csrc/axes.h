// Projects rows onto the centroids' principal axes, which gives a cheap lower bound on distances.
//
// A row x becomes p(x): its coordinates along a few orthonormal axes, and then the length of what
// those leave. By Cauchy-Schwarz on that rest, |p(x) - p(c)| <= |x - c|. This holds for any axes, so
// they decide only how fast a search is, and never what it finds.
#pragma once

#include "nearest.h"

namespace ucl {
namespace {

constexpr int kAxisBlock = 2 * kLanes;
constexpr int kAxisStep = 32;  // a projected row's width is a multiple of this
constexpr int kBlockRows = 4;

// Views a float matrix. Strides count elements.
struct Strided {
  const float* data;
  int64_t row_stride, col_stride;
};

// Multiplies kBlockRows rows of `a` with kAxisBlock columns of `b`, over `inner` terms.
inline void multiply_block(Strided a, const float* b, int64_t b_stride, int64_t inner, float* to, int64_t to_stride) {
  Floats sums[kBlockRows][2] = {};
  for (int64_t j = 0; j < inner; ++j, b += b_stride, a.data += a.col_stride) {
    const Floats left = load(b), right = load(b + kLanes);
    UCL_UNROLL for (int r = 0; r < kBlockRows; ++r) {
      const Floats value = splat(a.data[r * a.row_stride]);
      sums[r][0] += value * left, sums[r][1] += value * right;
    }
  }
  UCL_UNROLL for (int r = 0; r < kBlockRows; ++r)
    store(to + r * to_stride, sums[r][0]), store(to + r * to_stride + kLanes, sums[r][1]);
}

// Writes (x - centre) * gain as floats.
template <class T>
UCL_INLINE void put_in_frame(const Frame<T>& frame, const T* x, float* to) {
  const T *centre = frame.centre, gain = frame.gain;
  for (int64_t j = 0; j < frame.shape.features; ++j) to[j] = float((x[j] - centre[j]) * gain);
}

template <class T>
UCL_INLINE T dot(const T* a, const T* b, int64_t count) {
  constexpr int W = kWidth<T>;
  Vec<T> sums[4] = {};
  int64_t j = 0;
  for (; j + 4 * W <= count; j += 4 * W) {
    UCL_UNROLL for (int u = 0; u < 4; ++u) sums[u] += load(a + j + u * W) * load(b + j + u * W);
  }
  for (; j < count; j += W) {
    const int taken = int(min<int64_t>(W, count - j));
    sums[0] += load_first(a + j, taken) * load_first(b + j, taken);
  }
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Holds about the leading principal axes of some rows, found by subspace iteration on a sample.
// Where the sample spans too few directions, the last axes are zero.
class Axes {
 public:
  static int64_t most(int64_t features) { return min<int64_t>(256, features / 2 / kAxisStep * kAxisStep); }

  // Returns about how many cycles finding the axes takes.
  static double cycles(int64_t rows, int64_t features) {
    return double(kRounds) * (min(rows, kSample) + 2 * most(features)) * features * most(features) / kLanes;
  }

  template <class T>
  Axes(const Frame<T>& frame, const T* rows, int64_t n_rows, int threads)
      : features(frame.shape.features), count(most(features)), blocks_(round_up(features, kBlockRows) * count) {
    const int64_t taken = min(n_rows, kSample), n = round_up(taken, kBlockRows), d = round_up(features, kBlockRows);
    Buffer<float> sample(n * d), along(n * count);
    fill<float>(sample, n * d, 0);
    for (int64_t i = 0; i < taken; ++i) {
      float* row = sample + i * d;
      put_in_frame(frame, rows + i * n_rows / taken * features, row);
      if (!(dot(row, row, d) < 1e6f)) fill<float>(row, d, 0);  // an outlier would take over the axes
    }
    for (int64_t a = 0; a < count; ++a)
      for (int64_t j = 0; j < d; ++j) at(a, j) = a < taken ? sample[a * taken / min(count, taken) * d + j] : 0;
    for (int round = 0; round < kRounds; ++round) {
      parallel(threads, count / kAxisBlock, [&](Items items) {
        for (int64_t b; items.next(b);) {
          float *axes = &at(b * kAxisBlock, 0), *own = along + b * n * kAxisBlock;
          for (int64_t i = 0; i < n; i += kBlockRows)
            multiply_block({sample + i * d, d, 1}, axes, kAxisBlock, d, own + i * kAxisBlock, kAxisBlock);
          for (int64_t j = 0; j < d; j += kBlockRows)
            multiply_block({sample + j, 1, d}, own, kAxisBlock, n, axes + j * kAxisBlock, kAxisBlock);
        }
      });
      orthonormalise();
    }
  }

  // Returns the axes from `first` on, as (features, kAxisBlock).
  const float* block(int64_t first) const { return &at(first, 0); }

  const int64_t features, count;

 private:
  static constexpr int64_t kSample = 1024;
  static constexpr int kRounds = 2;

  float& at(int64_t axis, int64_t feature) const {
    return blocks_[(axis / kAxisBlock * round_up(features, kBlockRows) + feature) * kAxisBlock + axis % kAxisBlock];
  }

  // Runs Gram-Schmidt in double. An axis that keeps 1e-6 of its length is orthogonal to 1e-9.
  void orthonormalise() {
    const int64_t d = features;
    Buffer<double> axes(count * d);
    for (int64_t a = 0; a < count; ++a) {
      double* axis = axes + a * d;
      for (int64_t j = 0; j < d; ++j) axis[j] = at(a, j);
      const double before = dot(axis, axis, d);
      double square = before;
      // Where most of the length cancels, a second sweep removes what rounding left of the others.
      for (int sweep = 0; sweep < 2 && (sweep == 0 || square < 1e-2 * before); ++sweep) {
        for (const double* other = axes; other < axis; other += d) {
          const double share = dot(axis, other, d);
          for (int64_t j = 0; j < d; ++j) axis[j] -= share * other[j];
        }
        square = dot(axis, axis, d);
      }
      const double scale = square > 1e-12 * before ? 1 / __builtin_sqrt(square) : 0;
      for (int64_t j = 0; j < d; ++j) at(a, j) = float(axis[j] *= scale);
    }
  }

  Buffer<float> blocks_;
};

// Returns a bound on the rounding of a row's projection, as a share of the row's length.
inline float projection_error(int64_t features, int64_t width) {
  return __builtin_sqrtf(float(width)) * float(features + 8) * 0x1p-24f;
}

// Computes p(x) for one thread. With e the projection's error, the rest's squared length is raised
// by 3 e |x|^2, so that it is never too short. That keeps
// |p(x) - p(c)|^2 - 9 e (|p(x)|^2 + |p(c)|^2) below |x - c|^2.
template <class T>
class Projector {
 public:
  static constexpr int kRows = 16;

  Projector(const Frame<T>& frame, const Axes& axes, int64_t width)
      : frame_(frame), axes_(axes), width_(width), centred_(kRows * axes.features), projected_(kRows * width) {
    fill<float>(centred_, kRows * axes.features, 0);
  }

  // Writes the projections of row(0), ..., row(count - 1), `width` apart.
  template <class Row>
  void operator()(Row row, int64_t count, float* to) {
    const int64_t d = axes_.features;
    const float allowance = 3 * projection_error(d, width_);
    for (int64_t first = 0; first < count; first += kRows) {
      const int taken = int(min<int64_t>(kRows, count - first));
      for (int r = 0; r < taken; ++r) put_in_frame(frame_, row(first + r), centred_ + r * d);
      for (int64_t a = 0; a < width_; a += kAxisBlock)
        for (int r = 0; r < taken; r += kBlockRows)
          multiply_block({centred_ + r * d, d, 1}, axes_.block(a), kAxisBlock, d, projected_ + r * width_ + a, width_);
      for (int r = 0; r < taken; ++r) {
        float* p = projected_ + r * width_;
        p[width_ - 1] = 0;
        const float square = dot<float>(centred_ + r * d, centred_ + r * d, d);
        p[width_ - 1] = __builtin_sqrtf(max(0.0f, square - dot(p, p, width_)) + allowance * square);
      }
      memcpy(to + first * width_, projected_, taken * width_ * sizeof(float));
    }
  }

 private:
  const Frame<T>& frame_;
  const Axes& axes_;
  const int64_t width_;
  Buffer<float> centred_, projected_;
};

}  // namespace
}  // namespace ucl
