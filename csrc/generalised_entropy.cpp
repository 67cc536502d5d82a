// Computes GEN: the mean over some classes of (p (1 - p))^gamma, with p kept in [1e-7, 1 - 1e-7].
// The winner's 1 - p is the sum of the others, which does not cancel.
#include "isa.h"
#include "rows.h"
#include "softmax.h"

namespace ucl::UCL_ISA {
namespace {

constexpr double kFloor = 1e-7;

// Returns the summed terms of the logits z(u), whose p must be at most a half. `log_total` is log2
// of the softmax's denominator.
template <int kCount, class T, class Logits>
UCL_INLINE Vec<T> terms_of(Logits z, T top, T log_total, T gamma) {
  constexpr T kLog2e = T(1 / kLn2);
  Vec<T> y[kCount], p[kCount], sum{};
  UCL_UNROLL for (int u = 0; u < kCount; ++u) y[u] = max(splat(T(__builtin_log2(kFloor))), (z(u) - top) * kLog2e - log_total);
  exp2<T>(y, p);
  UCL_UNROLL for (int u = 0; u < kCount; ++u) {
    // ln(1 - p) = -2 atanh(s), and s is at most a third.
    const Vec<T> s = p[u] / (2 - p[u]), series = atanh_series<T, sizeof(T) == 4 ? 11 : 31>(s * s);
    y[u] = max(splat(T(-kBias<T>)), gamma * (y[u] - series * s * kLog2e));
  }
  exp2<T>(y, p);
  UCL_UNROLL for (int u = 0; u < kCount; ++u) sum += p[u];
  return sum;
}

template <class T>
double sum_terms(const T* z, int64_t count, T top, T log_total, T gamma) {
  constexpr int W = kWidth<T>;
  double total = 0;
  int64_t j = 0;
  for (; j + 4 * W <= count; j += 4 * W)
    total += sum_lanes(terms_of<4>([&](int u) { return load(z + j + u * W); }, top, log_total, gamma));
  for (; j < count; j += W) {
    const int left = int(min<int64_t>(W, count - j));
    const Vec<T> terms = terms_of<1>([&](int) { return load_first(z + j, left, top); }, top, log_total, gamma);
    total += sum_lanes(lane_numbers<T>() < T(left) ? terms : Vec<T>{});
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
