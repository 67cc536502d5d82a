// Defines the transforms of Winograd's F(4 x 4, 3 x 3) on channel vectors (Lavin and Gray 2016).
//
// A filter of 3 and a line of 6 inputs are taken to their values at the points 0, +-a, +-b and
// infinity. There, 6 products give 4 outputs, which directly take 12. With a = 1 / b = sqrt(1 / 2)
// the constants stay near 1, which keeps the rounding low.
#pragma once

#include "simd.h"

namespace ucl {
namespace {

constexpr int kSide = 4, kSpan = 6, kPoints = kSpan * kSpan;
constexpr float kA = 0.70710678118654752f, kB = 2 * kA;
// Each of these is one over the product of a point's distances to the other finite points.
constexpr float kAtA = -2 / 3.0f, kAtB = 1 / 6.0f;

struct InputToPoints {
  static constexpr int kFrom = kSpan, kTo = kSpan;
  static UCL_INLINE void apply(const Floats* d, Floats* p) {
    const Floats even_a = d[4] - 2 * d[2], odd_a = d[3] - 2 * d[1];
    const Floats even_b = d[4] - 0.5f * d[2], odd_b = d[3] - 0.5f * d[1];
    p[0] = d[0] + d[4] - 2.5f * d[2], p[5] = d[1] + d[5] - 2.5f * d[3];
    p[1] = even_a + kA * odd_a, p[2] = even_a - kA * odd_a;
    p[3] = even_b + kB * odd_b, p[4] = even_b - kB * odd_b;
  }
};

struct FilterToPoints {
  static constexpr int kFrom = 3, kTo = kSpan;
  static UCL_INLINE void apply(const Floats* w, Floats* p) {
    const Floats even_a = w[0] + 0.5f * w[2], even_b = w[0] + 2 * w[2];
    p[0] = w[0], p[5] = w[2];
    p[1] = kAtA * (even_a + kA * w[1]), p[2] = kAtA * (even_a - kA * w[1]);
    p[3] = kAtB * (even_b + kB * w[1]), p[4] = kAtB * (even_b - kB * w[1]);
  }
};

struct PointsToOutput {
  static constexpr int kFrom = kSpan, kTo = kSide;
  static UCL_INLINE void apply(const Floats* p, Floats* y) {
    const Floats even_a = p[1] + p[2], odd_a = p[1] - p[2], even_b = p[3] + p[4], odd_b = p[3] - p[4];
    y[0] = p[0] + even_a + even_b, y[1] = kA * odd_a + kB * odd_b;
    y[2] = 0.5f * even_a + 2 * even_b, y[3] = p[5] + (kA / 2) * odd_a + (2 * kB) * odd_b;
  }
};

// The next two are the transposes of the last two, and carry a gradient the other way.
struct OutputToPoints {
  static constexpr int kFrom = kSide, kTo = kSpan;
  static UCL_INLINE void apply(const Floats* y, Floats* p) {
    const Floats even_a = y[0] + 0.5f * y[2], odd_a = y[1] + 0.5f * y[3];
    const Floats even_b = y[0] + 2 * y[2], odd_b = y[1] + 2 * y[3];
    p[0] = y[0], p[5] = y[3];
    p[1] = even_a + kA * odd_a, p[2] = even_a - kA * odd_a;
    p[3] = even_b + kB * odd_b, p[4] = even_b - kB * odd_b;
  }
};

struct PointsToFilter {
  static constexpr int kFrom = kSpan, kTo = 3;
  static UCL_INLINE void apply(const Floats* p, Floats* w) {
    const Floats even_a = kAtA * (p[1] + p[2]), even_b = kAtB * (p[3] + p[4]);
    w[0] = p[0] + even_a + even_b, w[2] = p[5] + 0.5f * even_a + 2 * even_b;
    w[1] = (kAtA * kA) * (p[1] - p[2]) + (kAtB * kB) * (p[3] - p[4]);
  }
};

// Applies a transform to the line of vectors read(0), read(1), ..., and calls write(index, vector).
template <class Line, class Read, class Write>
UCL_INLINE void transform_line(Read read, Write write) {
  Floats from[Line::kFrom], to[Line::kTo];
  UCL_UNROLL for (int i = 0; i < Line::kFrom; ++i) from[i] = read(i);
  Line::apply(from, to);
  UCL_UNROLL for (int i = 0; i < Line::kTo; ++i) write(i, to[i]);
}

// Applies a transform down the columns of a square and then along its rows. The entries of both
// squares are numbered row by row, for read(entry) and write(entry, vector).
template <class Line, class Read, class Write>
UCL_INLINE void transform(Read read, Write write) {
  Floats half[Line::kTo][Line::kFrom];
  UCL_UNROLL for (int j = 0; j < Line::kFrom; ++j)
    transform_line<Line>([&](int i) { return read(i * Line::kFrom + j); }, [&](int i, Floats v) { half[i][j] = v; });
  UCL_UNROLL for (int i = 0; i < Line::kTo; ++i)
    transform_line<Line>([&](int j) { return half[i][j]; }, [&](int j, Floats v) { write(i * Line::kTo + j, v); });
}

}  // namespace
}  // namespace ucl
