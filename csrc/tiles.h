// Cuts an activation into 4 x 4 tiles, and takes blocks of them to Winograd's points and back.
#pragma once

#include "parallel.h"
#include "winograd.h"

namespace ucl {
namespace {

constexpr int kBlock = 32;  // the tiles that are transformed together

// Holds a matrix (kRows, C) for each Winograd point, and a spare one before and after them. A cache
// line between the matrices keeps them out of each other's cache sets.
template <int kRows, int C>
class AtPoints {
 public:
  static constexpr int kSize = kRows * C, kStride = kSize + 16;

  float* operator[](int point) const { return values_ + (point + 1) * kStride; }

 private:
  Buffer<float> values_{(kPoints + 2) * kStride};
};

// Numbers the tiles of all images, row by row. The last block is filled up with tiles of zeros.
template <int C>
class Tiles {
 public:
  static constexpr int kBlockValues = kBlock * kSide * kSide * C;

  explicit Tiles(const Activation& x)
      : height_(x.height), width_(x.width), size_(x.images * height_ * width_ * C), across_(ceil_div(width_, kSide)),
        per_image_(across_ * ceil_div(height_, kSide)), blocks_(ceil_div(x.images * per_image_, kBlock)) {}

  int64_t blocks() const { return blocks_; }
  int64_t values() const { return size_; }

  // Transforms down the columns of a whole strip, and then along each tile's rows. Neighbouring
  // tiles so share the columns where they overlap.
  template <class Line>
  __attribute__((noinline)) void to_points(int64_t block, const float* data, float* points) const {
    constexpr int kMargin = (Line::kFrom - kSide) / 2;
    alignas(64) static constexpr float kZeros[kStripSize] = {};
    alignas(64) float half[kSpan][kStripSize];
    for_strips(block, [&](const Strip strip) {
      // Of the strip's `size` values in a row, with the margins, the image has those in [first, end).
      const int size = (strip.tiles * kSide + 2 * kMargin) * C, first = strip.left ? 0 : kMargin * C;
      const int end = min<int64_t>(size, (kMargin + width_ - strip.left) * C);
      const float* rows[Line::kFrom];
      UCL_UNROLL for (int i = 0; i < Line::kFrom; ++i) {
        const bool is_inside = strip.offset < size_ && uint64_t(strip.top + i - kMargin) < uint64_t(height_);
        rows[i] = is_inside ? data + (strip.offset + ((i - kMargin) * width_ - kMargin) * C + first) : kZeros;
      }
      for (int at = first; at < end; at += kLanes)
        transform_line<Line>([&](int i) { return load(rows[i] + (at - first)); },
                             [&](int i, Floats v) { store(half[i] + at, v); });
      for (int i = 0; i < kSpan; ++i) {
        if (first) clear_pixel(half[i]);
        for (int at = end; at < size; at += C) clear_pixel(half[i] + at);
        for (int tile = 0; tile < strip.tiles; ++tile) {
          const float* from = half[i] + tile * kSide * C;
          float* to = points + i * kSpan * kStride + (strip.first + tile) * C;
          UCL_UNROLL for (int c = 0; c < C; c += kLanes)
            transform_line<Line>([&](int j) { return load(from + j * C + c); },
                                 [&](int j, Floats v) { store(to + j * kStride + c, v); });
        }
      }
    });
  }

  // Calls write(offset, channel, vector) for each vector of the block's pixels.
  template <class Write>
  __attribute__((noinline)) void from_points(int64_t block, const float* points, Write write) const {
    alignas(64) float half[kSpan][kStripSize];
    for_strips(block, [&](const Strip strip) {
      if (strip.offset >= size_) return;
      for (int i = 0; i < kSpan; ++i) {
        for (int tile = 0; tile < strip.tiles; ++tile) {
          const float* from = points + i * kSpan * kStride + (strip.first + tile) * C;
          float* to = half[i] + tile * kSide * C;
          UCL_UNROLL for (int c = 0; c < C; c += kLanes)
            transform_line<PointsToOutput>([&](int j) { return load(from + j * kStride + c); },
                                           [&](int j, Floats v) { store(to + j * C + c, v); });
        }
      }
      const int64_t rows = height_ - strip.top, row_size = width_ * C;
      const int end = min<int64_t>(strip.tiles * kSide, width_ - strip.left) * C;
      const Write own = write;  // no store can reach this copy, so what it holds stays in registers
      for (int at = 0; at < end; at += kLanes)
        transform_line<PointsToOutput>([&](int i) { return load(half[i] + at); },
                                       [&](int i, Floats v) {
                                         if (i < rows) own(strip.offset + i * row_size + at, at % C, v);
                                       });
    });
  }

 private:
  static constexpr int kStride = AtPoints<kBlock, C>::kStride;
  static constexpr int kStripTiles = 128 / C, kStripSize = (kStripTiles * kSide + 2) * C;

  // A strip is as many tiles, side by side in one image, as fit well in the first-level cache.
  struct Strip {
    int first, tiles;           // `first` counts from the start of the block
    int64_t top, left, offset;  // where its first pixel is in the image, and in the whole activation
  };

  template <class Visit>
  UCL_INLINE void for_strips(int64_t block, Visit visit) const {
    for (int first = 0, tiles; first < kBlock; first += tiles) {
      const int64_t tile = block * kBlock + first, place = tile % per_image_;
      const int64_t top = place / across_ * kSide, left = place % across_ * kSide;
      tiles = min<int64_t>(min(kStripTiles, kBlock - first), across_ - place % across_);
      visit(Strip{first, tiles, top, left, ((tile / per_image_ * height_ + top) * width_ + left) * C});
    }
  }

  static UCL_INLINE void clear_pixel(float* pixel) {
    UCL_UNROLL for (int c = 0; c < C; c += kLanes) store(pixel + c, Floats{});
  }

  int64_t height_, width_, size_, across_, per_image_, blocks_;
};

}  // namespace
}  // namespace ucl
