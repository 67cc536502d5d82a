// Computes ResNet-32's 3 x 3 convolutions by Winograd's method, with a quarter of the products.
//
// Each 4 x 4 tile of the output is taken to 36 points. At each point, a block of tiles then needs
// one small matrix product over the channels, and all of that stays in the core's cache.
#include "isa.h"
#include "parallel.h"
#include "widths.h"
#include "winograd.h"

namespace ucl {
namespace {

constexpr int kBlock = 24;  // the tiles that are transformed together

// Computes c (M, N) = a (M, K) b (K, N), or with `adds` adds that to c. `a` has the given strides.
template <int M, int K, int N, int kRowStride, int kDepthStride>
UCL_INLINE void multiply(const float* a, const float* b, float* c, bool adds) {
  constexpr int kColumns = N > kLanes ? 2 : 1;
  constexpr int kRows = (M % 3 ? 4 : 6) * (kBytes == 64 ? 2 : 1);
  static_assert(M % kRows == 0 && N % (kColumns * kLanes) == 0);
  for (int column = 0; column < N; column += kColumns * kLanes) {
    for (int row = 0; row < M; row += kRows) {
      Floats sums[kRows][kColumns] = {};
      _Pragma("GCC unroll 2") for (int k = 0; k < K; ++k) {
        Floats right[kColumns];
        UCL_UNROLL for (int j = 0; j < kColumns; ++j) right[j] = load(b + k * N + column + j * kLanes);
        UCL_UNROLL for (int i = 0; i < kRows; ++i) {
          const Floats left = splat(a[(row + i) * kRowStride + k * kDepthStride]);
          UCL_UNROLL for (int j = 0; j < kColumns; ++j) sums[i][j] += left * right[j];
        }
      }
      UCL_UNROLL for (int i = 0; i < kRows; ++i) {
        UCL_UNROLL for (int j = 0; j < kColumns; ++j) {
          float* to = c + (row + i) * N + column + j * kLanes;
          store(to, adds ? load(to) + sums[i][j] : sums[i][j]);
        }
      }
    }
  }
}

// Holds a matrix (kRows, C) for each Winograd point. A spare cache line between them keeps them out
// of each other's cache sets.
template <int kRows, int C>
struct AtPoints {
  static constexpr int kStride = kRows * C + 16;
  Buffer<float> values{kPoints * kStride};

  float* operator[](int point) const { return values + point * kStride; }
};

// Numbers the 4 x 4 tiles of all images, row by row.
struct Tiles {
  int64_t height, width, across, per_image, count, blocks;

  explicit Tiles(const Activation& x)
      : height(x.height), width(x.width), across(ceil_div(width, kSide)), per_image(across * ceil_div(height, kSide)),
        count(x.images * per_image), blocks(ceil_div(count, kBlock)) {}

  // Fills `pixels` with pointers to the kSize x kSize square around a tile. Pixels beyond the
  // image, and all those of a tile past the last, point to `outside`.
  template <int kSize, int C, class T>
  UCL_INLINE void locate(int64_t tile, T* data, T* outside, T** pixels) const {
    constexpr int kMargin = (kSize - kSide) / 2;
    const int64_t image = tile / per_image, place = tile % per_image;
    const int64_t top = place / across * kSide - kMargin, left = place % across * kSide - kMargin;
    UCL_UNROLL for (int i = 0; i < kSize; ++i) {
      const bool row_inside = tile < count && uint64_t(top + i) < uint64_t(height);
      const int64_t first = ((image * height + top + i) * width + left) * C;
      UCL_UNROLL for (int j = 0; j < kSize; ++j)
        pixels[i * kSize + j] = row_inside && uint64_t(left + j) < uint64_t(width) ? data + (first + j * C) : outside;
    }
  }

  // Prefetches one point's share of a block's pixels, so that they arrive during the products.
  // Where the tiles do not divide the image, these are only some of them.
  template <int C>
  UCL_INLINE void prefetch(int64_t block, int point, const float* data) const {
    constexpr int kValues = kBlock * kSide * kSide * C, kShare = round_up(kValues / kPoints, 16);
    const int64_t first = block * kValues + point * kShare;
    if (first + kShare > count / per_image * height * width * C) return;
    for (int at = 0; at < kShare; at += 16) __builtin_prefetch(data + first + at, 0, 2);
  }

  template <class Line, int C>
  void to_points(int64_t block, const float* data, const AtPoints<kBlock, C>& points) const {
    static constexpr float kZeros[C] = {};
    const float* pixels[Line::kFrom * Line::kFrom];
    for (int tile = 0; tile < kBlock; ++tile) {
      locate<Line::kFrom, C>(block * kBlock + tile, data, kZeros, pixels);
      for (int c = 0; c < C; c += kLanes) {
        float* to = points[0] + tile * C + c;
        transform<Line>([&](int at) { return load(pixels[at] + c); },
                        [&](int point, Floats v) { store(to + point * points.kStride, v); });
      }
    }
  }

  template <int C>
  void from_points(int64_t block, const AtPoints<kBlock, C>& points, const float* bias, float* data) const {
    float unused[C], *pixels[kSide * kSide];
    for (int tile = 0; tile < kBlock; ++tile) {
      locate<kSide, C>(block * kBlock + tile, data, unused, pixels);
      for (int c = 0; c < C; c += kLanes) {
        const float* from = points[0] + tile * C + c;
        const Floats added = bias ? load(bias + c) : Floats{};
        transform<PointsToOutput>([&](int point) { return load(from + point * points.kStride); },
                                  [&](int at, Floats v) { store(pixels[at] + c, v + added); });
      }
    }
  }
};

template <int C>
void convolve_width(const ConvolutionJob& job, int threads) {
  const AtPoints<C, C> filters;
  for (int c = 0; c < C * C; c += kLanes)
    transform<FilterToPoints>([&](int tap) { return load(job.filters + tap * C * C + c); },
                              [&](int point, Floats v) { store(filters[point] + c, v); });
  const Tiles tiles(job.x);
  parallel(threads, tiles.blocks, [&](Items items) {
    const AtPoints<kBlock, C> inputs, outputs;
    for (int64_t block; items.next(block);) {
      tiles.to_points<InputToPoints>(block, job.x.data, inputs);
      for (int p = 0; p < kPoints; ++p) {
        tiles.prefetch<C>(block, p, job.y);
        tiles.prefetch<C>(block + 1, p, job.x.data);
        multiply<kBlock, C, C, C, 1>(inputs[p], filters[p], outputs[p], false);
      }
      tiles.from_points(block, outputs, job.bias, job.y);
    }
  });
}

// Computes the filters' gradient. The blocks are cut into parts whatever the thread count, and the
// parts are added in order, so the bits repeat.
template <int C>
void filter_gradient_width(const FilterGradientJob& job, int threads) {
  constexpr int kSize = 9 * C * C;
  const Tiles tiles(job.x);
  const int64_t parts = min<int64_t>(64, ceil_div(tiles.blocks, 2));
  const Buffer<float> partial(parts * kSize);
  parallel(threads, parts, [&](Items items) {
    const AtPoints<kBlock, C> inputs, grads;
    const AtPoints<C, C> sums;
    for (int64_t part; items.next(part);) {
      const int64_t first = tiles.blocks * part / parts, end = tiles.blocks * (part + 1) / parts;
      for (int64_t block = first; block < end; ++block) {
        tiles.to_points<InputToPoints>(block, job.x.data, inputs);
        tiles.to_points<OutputToPoints>(block, job.y_grad, grads);
        for (int p = 0; p < kPoints; ++p) {
          tiles.prefetch<C>(block + 1, p, job.x.data);
          tiles.prefetch<C>(block + 1, p, job.y_grad);
          multiply<C, kBlock, C, 1, C>(inputs[p], grads[p], sums[p], block > first);
        }
      }
      for (int c = 0; c < C * C; c += kLanes)
        transform<PointsToFilter>([&](int point) { return load(sums[point] + c); },
                                  [&](int tap, Floats v) { store(partial + part * kSize + tap * C * C + c, v); });
    }
  });
  fill(job.filters_grad, kSize, 0.0f);
  for (int64_t part = 0; part < parts; ++part)
    for (int i = 0; i < kSize; ++i) job.filters_grad[i] += partial[part * kSize + i];
}

}  // namespace

void UCL_ISA::convolve(const ConvolutionJob& job, int threads) {
  with_width(job.x.channels, [&](auto width) { convolve_width<width>(job, threads); });
}

void UCL_ISA::filter_gradient(const FilterGradientJob& job, int threads) {
  with_width(job.x.channels, [&](auto width) { filter_gradient_width<width>(job, threads); });
}

}  // namespace ucl
