// Computes the mean and variance of a matrix's rows, which centre and scale the codes of screen.h,
// and scale K-means' tolerance.
#pragma once

#include "rows.h"

namespace ucl {
namespace {

template <class T>
struct Moments {
  Moments(const Matrix& rows, int threads) : mean(rows.cols) {
    // The number of partial sums does not depend on the threads. They are about the first row, so
    // that the variance does not cancel.
    const int64_t n = rows.rows, d = rows.cols, stride = round_up(d + 1, 8);
    const int64_t parts = min<int64_t>(64, ceil_div(n, 512));
    Buffer<double> origin(d), partial(parts * stride);
    convert_row(rows, 0, origin.get());
    fill<double>(partial, parts * stride, 0);
    parallel(threads_for(double(n) * d, threads), parts, [&](Items items) {
      RowReader<T> read(rows, kRowsAtOnce);
      for (int64_t p; items.next(p);) {
        double* sums = partial + p * stride;
        int64_t i = n * p / parts;
        const int64_t end = n * (p + 1) / parts;
        for (; i + kRowsAtOnce <= end; i += kRowsAtOnce) sums[d] += add_rows<kRowsAtOnce>(read, i, d, origin, sums);
        for (; i < end; ++i) sums[d] += add_rows<1>(read, i, d, origin, sums);
      }
    });
    for (int64_t p = 1; p < parts; ++p)
      for (int64_t j = 0; j <= d; ++j) partial[j] += partial[p * stride + j];
    variance = partial[d] / n;
    for (int64_t j = 0; j < d; ++j) {
      mean[j] = T(origin[j] + partial[j] / n);
      variance -= partial[j] / n * (partial[j] / n);
    }
    if (!__builtin_isfinite(variance)) {
      RowReader<T> read(rows);
      for (int64_t i = 0; i < n && bad_row < 0; ++i)
        if (!all_finite(read(i), d)) bad_row = i;
    }
  }

  // Returns the factor that scales a typical centred row to length 1.
  T gain() const {
    const double limit = sizeof(T) == 4 ? 1e37 : 1e150;
    return variance > 0 && variance < kInf ? T(max(1 / limit, min(limit, 1 / __builtin_sqrt(variance)))) : 1;
  }

  Buffer<T> mean;
  double variance;  // summed over the features
  int64_t bad_row = -1;

 private:
  static constexpr int kRowsAtOnce = 4;

  template <int kCount>
  static double add_rows(RowReader<T>& read, int64_t first, int64_t d, const double* origin, double* sums) {
    const T* x[kCount];
    for (int r = 0; r < kCount; ++r) x[r] = read(first + r, r);
    Doubles squares[kCount] = {};
    int64_t j = 0;
    for (; j + kWidth<double> <= d; j += kWidth<double>) {
      Doubles sum = load(sums + j);
      UCL_UNROLL for (int r = 0; r < kCount; ++r) {
        const Doubles v = load_doubles(x[r] + j) - load(origin + j);
        sum += v, squares[r] += v * v;
      }
      store(sums + j, sum);
    }
    for (int r = 1; r < kCount; ++r) squares[0] += squares[r];
    double total = sum_lanes(squares[0]);
    for (; j < d; ++j)
      for (int r = 0; r < kCount; ++r) {
        const double v = x[r][j] - origin[j];
        sums[j] += v, total += v * v;
      }
    return total;
  }
};

}  // namespace
}  // namespace ucl
