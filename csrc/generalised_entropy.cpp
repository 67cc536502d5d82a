// GEN: the mean over some classes of (p (1 - p))^gamma, with p kept within [1e-7, 1 - 1e-7].
// The winner's 1 - p is the sum of the others, which does not cancel.
#include "isa.h"
#include "rows.h"
#include "softmax.h"

namespace ucl::UCL_ISA {
namespace {

constexpr double kFloor = 1e-7;

// The sum of the terms of logits whose p is at most a half. `log_total` is log2 of the softmax's sum.
template <class T>
double sum_terms(const T* z, int64_t count, T top, T log_total, T gamma) {
  constexpr int W = kWidth<T>;
  constexpr T kLog2e = T(1 / kLn2);
  const Vec<T> floor = splat(T(__builtin_log2(kFloor)));
  double total = 0;
  for (int64_t j = 0; j < count; j += 4 * W) {
    Vec<T> y[4], p[4], terms[4], sum{};
    int left[4];
    UCL_UNROLL for (int u = 0; u < 4; ++u) {
      left[u] = int(max<int64_t>(0, min<int64_t>(W, count - j - u * W)));
      y[u] = max(floor, (load_first(z + min(count, j + u * W), left[u], top) - top) * kLog2e - log_total);
    }
    exp2<T>(y, p);
    UCL_UNROLL for (int u = 0; u < 4; ++u) {
      const Vec<T> log_rest = log<T>(max(splat(T(1)), 2 - 2 * p[u])) * kLog2e - 1;
      y[u] = max(splat(T(-kBias<T>)), gamma * (y[u] + log_rest));
    }
    exp2<T>(y, terms);
    UCL_UNROLL for (int u = 0; u < 4; ++u) sum += lane_numbers<T>() < T(left[u]) ? terms[u] : Vec<T>{};
    total += sum_lanes(sum);
  }
  return total;
}

template <class T>
void score_all(const GeneralisedEntropyJob& job, int threads) {
  const int64_t rows = job.logits.rows, classes = job.logits.cols, counted = job.largest.cols;
  const int64_t chunk = ceil_div(8192, classes);
  threads = threads_for(double(rows) * (classes * 64 / kWidth<T> + 200), threads);
  parallel(threads, ceil_div(rows, chunk), [&](Items items) {
    Buffer<T> z(classes);
    RowReader<T> read_largest(job.largest);
    for (int64_t i; items.next(i);) {
      for (int64_t row = i * chunk; row < min(rows, (i + 1) * chunk); ++row) {
        convert_row(job.logits, row, z.get());
        const T top = max_lanes(max_by_lane<true, T>(z, classes));
        if (!__builtin_isfinite(top)) {
          put(job.out, row, kNaN);
          continue;
        }
        z[find_first<T>(z, classes, top)] = z[0];  // the others are now z[1:]
        const double others = sum_lanes(exp_sums<false, T>(z + 1, classes - 1, top, T(1 / kLn2)).plain);
        const double rest = max(kFloor, min(1 - kFloor, others / (1 + others)));
        const T* rivals = counted < classes ? read_largest(row) + 1 : z + 1;
        const double sum = sum_terms(rivals, counted - 1, top, T(__builtin_log2(1 + others)), T(job.gamma));
        put(job.out, row, (sum + __builtin_pow(rest * (1 - rest), job.gamma)) / double(counted));
      }
    }
  });
}

}  // namespace

void generalised_entropy(const GeneralisedEntropyJob& job, int threads) {
  const bool in_double = job.out.is_double || job.logits.dtype == Dtype::f64;
  in_double ? score_all<double>(job, threads) : score_all<float>(job, threads);
}

}  // namespace ucl::UCL_ISA
