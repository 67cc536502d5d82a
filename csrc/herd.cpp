// Selects exemplars by herding. With unit rows u, their mean m and the sum S of the earlier picks,
// pick k minimises |m - (S + u) / k|. For the residual r = k m - S, that is to maximise r . u -
// |u|^2 / 2, which takes one matrix-vector product a pick. The low-precision product of screen.h
// computes it, and close calls are settled in double.
#include "isa.h"
#include "rows.h"
#include "screen.h"

namespace ucl::UCL_ISA {
namespace {

constexpr int kVectors = 8;  // independent sums in the product
constexpr int kBlock = kVectors * kLanes;

template <class A, class B>
UCL_INLINE double dot(const A* a, const B* b, int64_t count) {
  constexpr int W = kWidth<double>;
  Doubles sums[4] = {};
  int64_t j = 0;
  for (; j + 4 * W <= count; j += 4 * W) {
    UCL_UNROLL for (int u = 0; u < 4; ++u) sums[u] += load_doubles(a + j + u * W) * load_doubles(b + j + u * W);
  }
  double sum = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; j < count; ++j) sum += double(a[j]) * b[j];
  return sum;
}

template <class T>
UCL_INLINE void add_scaled(double* __restrict to, const T* __restrict x, double scale, int64_t count) {
  for (int64_t j = 0; j < count; ++j) to[j] += x[j] * scale;
}

// Returns 1 / length for a row whose squares overflow or vanish, and 0 for a row of zeros.
template <class T>
double inverse_length(const T* x, int64_t count) {
  double largest = 0, square = 0;
  for (int64_t j = 0; j < count; ++j) largest = max(largest, __builtin_fabs(x[j]));
  if (largest < 1e-308) return 0;
  for (int64_t j = 0; j < count; ++j) square += (x[j] / largest) * (x[j] / largest);
  return 1 / largest / __builtin_sqrt(square);
}

// Herds classes of up to `capacity` rows, one after another, for one thread.
template <class T>
class Herder {
 public:
  Herder(const Matrix& features, int64_t capacity)
      : shape_(features.cols),
        read_(features),
        codes_(round_up(capacity, kBlock) / kLanes * shape_.width),
        row_codes_(kLanes * shape_.width),
        values_(shape_.padded),
        scales_(capacity),
        exact_(capacity),
        close_(capacity),
        bonus_(round_up(capacity, kBlock)),
        gains_(round_up(capacity, kBlock)),
        mean_(shape_.features),
        residual_(shape_.features) {
    fill<float>(values_, shape_.padded, 0);
  }

  // Fills `picks` with `count` of the n `rows`. Returns the first row that is not finite, or -1.
  int64_t herd(const int64_t* rows, int64_t n, int64_t count, int64_t* picks) {
    rows_ = rows, n_ = n;
    if (const int64_t bad = prepare(); bad >= 0) return bad;
    const int64_t d = shape_.features;
    fill<double>(residual_, d, 0);
    for (int64_t k = 0; k < count; ++k) {
      if (k % 16 == 0 || n_ > 4096) stop_if_interrupted();
      add_scaled<double>(residual_, mean_, 1, d);
      const int64_t pick = choose();
      picks[k] = rows[pick];
      bonus_[pick] = float(-kInf);
      add_scaled(residual_, read_(rows[pick]), -scales_[pick], d);
    }
    return -1;
  }

 private:
  template <class From>
  UCL_INLINE void encode_unit(const From* x, double scale, Code* to) {
    float* __restrict values = values_;
    for (int64_t j = 0, d = shape_.features; j < d; ++j) values[j] = float(x[j] * scale);
    for (int64_t j = 0, width = shape_.width; j < width; j += kLanes) store(to + j, encode(values + j * kPerCode, kCodeNorm));
  }

  // Encodes the class's unit rows and takes their mean. Returns a row that is not finite, or -1.
  int64_t prepare() {
    const int64_t d = shape_.features, width = shape_.width;
    fill<double>(mean_, d, 0);
    for (int64_t first = 0; first < round_up(n_, kBlock); first += kLanes) {
      if (first % 1024 == 0) stop_if_interrupted();
      const int count = int(max<int64_t>(0, min<int64_t>(kLanes, n_ - first)));
      for (int r = 0; r < count; ++r) {
        read_.will_read(rows_[min(n_ - 1, first + r + kLanes)]);
        const T* x = read_(rows_[first + r]);
        const double square = dot(x, x, d);
        const bool usual = square > 1e-280 && square < kInf;
        if (!usual && !all_finite(x, d)) return rows_[first + r];
        scales_[first + r] = usual ? 1 / __builtin_sqrt(square) : inverse_length(x, d);
      }
      for (int r = 0; r < count; ++r) {
        const T* x = read_(rows_[first + r]);
        add_scaled(mean_, x, scales_[first + r], d);
        encode_unit(x, scales_[first + r], row_codes_ + r * width);
        bonus_[first + r] = scales_[first + r] > 0 ? -0.5f : 0;
      }
      fill<Code>(row_codes_ + count * width, (kLanes - count) * width, 0);
      fill<float>(bonus_ + first + count, kLanes - count, float(-kInf));
      Vec<Code>* to = codes_ + first / kBlock * kVectors * width + first % kBlock / kLanes;
      put_in_lanes([&](int r) { return row_codes_ + r * width; }, width, to, kVectors);
    }
    for (int64_t j = 0; j < d; ++j) mean_[j] /= double(n_);
    return -1;
  }

  // Returns the place in the class of the row to pick next.
  int64_t choose() {
    const int64_t d = shape_.features, padded = round_up(n_, kBlock);
    const double length = __builtin_sqrt(dot<double, double>(residual_, residual_, d));
    encode_unit<double>(residual_, length > 0 ? 1 / length : 0, row_codes_);
    const float scale = float(length / (kCodeNorm * kCodeNorm));
    float *const gains = gains_, *const bonus = bonus_;
    Floats top = splat(float(-kInf));
    for (int64_t first = 0; first < padded; first += kBlock) {
      Vec<Code> sums[kVectors];
      multiply<kVectors, 1>(codes_ + first / kLanes * shape_.width, row_codes_, 1, shape_.steps, 0, sums);
      UCL_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats gain = __builtin_convertvector(sums[v], Floats) * scale + load(bonus + first + v * kLanes);
        store(gains + first + v * kLanes, gain);
        top = max(top, gain);
      }
    }

    const float floor = max_lanes(top) - 2 * shape_.cosine_error * float(length) - 1e-6f;
    int64_t n_close = 0;
    for (int64_t i = 0; i < padded; i += kLanes)
      for_each_bit(true_lanes(load(gains + i) >= floor), [&](int r) { close_[n_close++] = i + r; });
    if (n_close == 1) return close_[0];

    double best = -kInf;
    for (int64_t c = 0; c < n_close; ++c) {
      const int64_t i = close_[c];
      exact_[c] = dot(read_(rows_[i]), residual_.get(), d) * scales_[i] + bonus[i];
      best = max(best, exact_[c]);
    }
    // A true tie, as between the two rows of a class of two, must not be decided by rounding.
    int64_t c = 0;
    while (exact_[c] < best - 1e-12 * (1 + length)) ++c;
    return close_[c];
  }

  const CodeShape shape_;
  RowReader<T> read_;
  Buffer<Vec<Code>> codes_;
  Buffer<Code> row_codes_;
  Buffer<float> values_;
  Buffer<double> scales_, exact_;
  Buffer<int64_t> close_;
  Buffer<float> bonus_, gains_;  // the bonus is -|u|^2 / 2, or -inf once a row is taken
  Buffer<double> mean_, residual_;
  const int64_t* rows_ = nullptr;
  int64_t n_ = 0;
};

template <class T>
int64_t herd_classes(const HerdJob& job, int threads) {
  const auto begin = [](const int64_t* ends, int64_t c) { return c ? ends[c - 1] : 0; };
  int64_t capacity = 0, bad_row = -1;
  for (int64_t c = 0; c < job.n_classes; ++c) capacity = max(capacity, job.row_ends[c] - begin(job.row_ends, c));
  bool lock = false;
  parallel(threads, job.n_classes, [&](Items items) {
    Herder<T> herder(job.features, capacity);
    for (int64_t c; items.next(c);) {
      const int64_t row = begin(job.row_ends, c), pick = begin(job.pick_ends, c);
      const int64_t bad = herder.herd(job.rows + row, job.row_ends[c] - row, job.pick_ends[c] - pick, job.picks + pick);
      const SpinLock guard(lock);
      if (bad >= 0 && (bad_row < 0 || bad < bad_row)) bad_row = bad;
    }
  });
  return bad_row;
}

}  // namespace

int64_t herd(const HerdJob& job, int threads) {
  return job.features.dtype == Dtype::f64 ? herd_classes<double>(job, threads) : herd_classes<float>(job, threads);
}

}  // namespace ucl::UCL_ISA
