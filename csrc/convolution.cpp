// Computes ResNet-32's 3 x 3 convolutions by Winograd's method, with a quarter of the products.
//
// Each 4 x 4 tile of the output is taken to 36 points. At each point, a block of tiles then needs
// one small matrix product over the channels, and all of that stays in the core's cache.
#include "isa.h"
#include "tiles.h"
#include "widths.h"

namespace ucl {
namespace {

// Names kValues floats that will soon be needed, or none if `start` is null.
template <int kValues, int kLocality>
struct Upcoming {
  const float* start;

  template <int kParts>
  UCL_INLINE void prefetch(int part) const {
    constexpr int kShare = round_up(ceil_div(kValues, kParts), 16);
    if (!start) return;
    const uintptr_t first = uintptr_t(start) + part * kShare * sizeof(float);  // may pass the array's end
    UCL_UNROLL for (int at = 0; at < kShare; at += 16) __builtin_prefetch((const float*)first + at, 0, kLocality);
  }
};

template <int kRows, int C>
Upcoming<kRows * C, 3> matrix_after(int point, const AtPoints<kRows, C>& matrices) {
  return {matrices[point + 1]};
}

// Computes c (M, N) = a (M, K) b (K, N), or with `adds` adds that to c. `a` has the given strides.
// It prefetches what is upcoming a little at a time, since a burst would stall its own loads.
template <int M, int K, int N, int kRowStride, int kDepthStride, class... Upcomings>
__attribute__((noinline)) void multiply(const float* a, const float* b, float* c, bool adds, Upcomings... upcoming) {
  constexpr int kColumns = N > kLanes ? 2 : 1;
  constexpr int kRows = kRegisters / 4;  // more sums would fit, and are slower on a Zen 3
  constexpr int kDepth = 8, kParts = N / (kColumns * kLanes) * (M / kRows) * (K / kDepth);
  static_assert(M % kRows == 0 && N % (kColumns * kLanes) == 0 && K % kDepth == 0);
  int part = 0;
  for (int column = 0; column < N; column += kColumns * kLanes) {
    for (int row = 0; row < M; row += kRows) {
      Floats sums[kRows][kColumns] = {};
      _Pragma("GCC unroll 1") for (int first = 0; first < K; first += kDepth, ++part) {
        (upcoming.template prefetch<kParts>(part), ...);
        UCL_UNROLL for (int step = 0; step < kDepth; ++step) {
          const int k = first + step;
          Floats right[kColumns];
          UCL_UNROLL for (int j = 0; j < kColumns; ++j) right[j] = load(b + k * N + column + j * kLanes);
          UCL_UNROLL for (int i = 0; i < kRows; ++i) {
            const Floats left = splat(a[(row + i) * kRowStride + k * kDepthStride]);
            UCL_UNROLL for (int j = 0; j < kColumns; ++j) sums[i][j] += left * right[j];
          }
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

template <int C>
class Convolution {
 public:
  explicit Convolution(const ConvolutionJob& job) : job_(job), tiles_(job.x) {
    for (int c = 0; c < C * C; c += kLanes)
      transform<FilterToPoints>([&](int tap) { return load(job.filters + tap * C * C + c); },
                                [&](int point, Floats v) { store(filters_[point] + c, v); });
  }

  void run(int threads) const {
    parallel(threads, tiles_.blocks(), [&](Items items) {
      const Block inputs;
      for (int64_t block; items.next(block);) {
        tiles_.template to_points<InputToPoints>(block, job_.x.data, inputs[0]);
        for (int point = 0; point < kPoints; ++point) apply_filters(block, point, inputs);
        write_outputs(block, inputs);
      }
    });
  }

  // Also computes the filters' gradient, from the same transform of x. The blocks are cut into parts
  // whatever the thread count, and the parts are added in order, so the bits repeat.
  void run_with_gradient(int threads) const {
    constexpr int kSize = 9 * C * C;
    const int64_t blocks = tiles_.blocks(), parts = min<int64_t>(64, ceil_div(blocks, 2));
    const Buffer<float> partial(parts * kSize);
    parallel(threads, parts, [&](Items items) {
      const Block inputs, grads;
      const Filters sums;
      for (int64_t part; items.next(part);) {
        const int64_t first = blocks * part / parts, end = blocks * (part + 1) / parts;
        for (int64_t block = first; block < end; ++block) {
          tiles_.template to_points<InputToPoints>(block, job_.x.data, inputs[0]);
          tiles_.template to_points<OutputToPoints>(block, job_.y_grad, grads[0]);
          for (int point = 0; point < kPoints; ++point) {
            multiply<C, kBlock, C, 1, C>(inputs[point], grads[point], sums[point], block > first,
                                         matrix_after(point, sums), matrix_after(point, grads),
                                         pixels(block + 1, point, job_.y_grad));
            apply_filters(block, point, inputs);
          }
          write_outputs(block, inputs);
        }
        for (int c = 0; c < C * C; c += kLanes)
          transform<PointsToFilter>([&](int point) { return load(sums[point] + c); },
                                    [&](int tap, Floats v) { store(partial + part * kSize + tap * C * C + c, v); });
      }
    });
    fill(job_.filters_grad, kSize, 0.0f);
    for (int64_t part = 0; part < parts; ++part)
      for (int i = 0; i < kSize; ++i) job_.filters_grad[i] += partial[part * kSize + i];
  }

 private:
  using Block = AtPoints<kBlock, C>;
  using Filters = AtPoints<C, C>;
  static constexpr int kShare = round_up(Tiles<C>::kBlockValues / kPoints, 16);

  // Returns one point's share of a block's pixels. Where the tiles do not divide the image, these
  // are only some of them.
  Upcoming<kShare, 2> pixels(int64_t block, int point, const float* data) const {
    const int64_t first = block * Tiles<C>::kBlockValues + point * kShare;
    return {data && first < tiles_.values() ? data + first : nullptr};
  }

  // A point's outputs overwrite the inputs of the point before, which are still in the cache.
  void apply_filters(int64_t block, int point, const Block& inputs) const {
    multiply<kBlock, C, C, C, 1>(inputs[point], filters_[point], inputs[point - 1], false,
                                 matrix_after(point, filters_), matrix_after(point, inputs),
                                 pixels(block + 1, point, job_.x.data), pixels(block, point, job_.y),
                                 pixels(block, point, job_.shortcut));
  }

  void write_outputs(int64_t block, const Block& shifted) const {
    static constexpr float kNoBias[C] = {};
    const float *bias = job_.bias ? job_.bias : kNoBias, *shortcut = job_.shortcut;
    const Floats least = splat(job_.relu ? 0.0f : -float(kInf));
    tiles_.from_points(block, shifted[-1], [=, y = job_.y](int64_t at, int c, Floats v) {
      v += load(bias + c);
      store(y + at, max(least, shortcut ? v + load(shortcut + at) : v));
    });
  }

  const ConvolutionJob& job_;
  const Tiles<C> tiles_;
  const Filters filters_;
};

}  // namespace

void UCL_ISA::convolve(const ConvolutionJob& job, int threads) {
  with_width(job.x.channels, [&](auto width) {
    const Convolution<width> convolution(job);
    job.y_grad ? convolution.run_with_gradient(threads) : convolution.run(threads);
  });
}

}  // namespace ucl
