// Shapes each row by its k largest values, and finds the values of given ranks.
// A row comes from memory once; the selection, the sums and the pooling read it from the cache.
#include "isa.h"
#include "rows.h"
#include "selection.h"

namespace ucl::UCL_ISA {
namespace {

struct Sums {
  double all, above;
};

// Returns the sum of max(x, floor), and the sum of the values' excess over `bound`.
template <class T>
Sums sums_of(const T* x, int64_t n, double floor, double bound) {
  constexpr int W = kWidth<double>;
  Doubles all{}, above{};
  int64_t j = 0;
  for (; j + W <= n; j += W) {
    const Doubles v = load_doubles(x + j);
    all += max(v, splat(floor)), above += max(v - bound, Doubles{});
  }
  Sums sums = {sum_lanes(all), sum_lanes(above)};
  for (; j < n; ++j) sums.all += max<double>(x[j], floor), sums.above += max(x[j] - bound, 0.0);
  return sums;
}

// Returns the place before which values that equal `bound` are among the k largest.
template <class T>
int64_t end_of_ties(const T* x, int64_t n, int64_t k, T bound) {
  for (int64_t spare = count_at_least(x, n, bound) - k; spare > 0;) spare -= x[--n] == bound;
  return n;
}

// Writes x * factor + offset where keep(x), and zero elsewhere.
template <class T, class Keep>
void write_kept(const T* x, int64_t n, T factor, T offset, T* out, Keep keep) {
  int64_t j = 0;
  for (; j + kWidth<T> <= n; j += kWidth<T>) {
    const Vec<T> v = load(x + j);
    store(out + j, keep(v) ? v * factor + offset : Vec<T>{});
  }
  for (; j < n; ++j) out[j] = keep(x[j]) ? x[j] * factor + offset : 0;
}

template <class T>
void shape_row(const T* x, int64_t n, int64_t k, Rule rule, T* out) {
  const double floor = rule == kRatio ? 0 : -kInf;
  const T bound = max(kth_largest(x, n, k), T(floor));
  const Sums sums = rule == kPrune ? Sums{} : sums_of(x, n, floor, bound);
  const double ratio = sums.all / (sums.above + double(k) * bound);
  if (rule == kRatio) return void(*out = T(ratio));
  const T factor = rule == kPrune ? 1 : rule == kBinarise ? 0 : T(__builtin_exp(ratio));
  const T offset = rule == kBinarise ? T(sums.all / double(k)) : 0;
  const T least = rule == kScale ? T(-kInf) : bound;
  const int64_t end = rule == kScale || (bound == 0 && offset == 0) ? n : end_of_ties(x, n, k, bound);
  write_kept(x, end, factor, offset, out, [=](auto v) { return v >= least; });
  write_kept(x + end, n - end, factor, offset, out + end, [=](auto v) { return v > least; });
}

template <class T>
T mean_of(const T* x, int64_t n) {
  Vec<T> sum{};
  int64_t j = 0;
  for (; j + kWidth<T> <= n; j += kWidth<T>) sum += load(x + j);
  return sum_lanes(sum + load_first(x + j, int(n - j))) / T(n);
}

template <class T>
void shape_all(const ShapingJob& job, int threads) {
  const int64_t rows = job.rows.rows, n = job.rows.cols, chunk = ceil_div(16384, n);
  const bool pools = job.rule != kRatio && job.width < n;
  parallel(threads_for(double(rows) * (n * 32 / kWidth<T> + 400), threads), ceil_div(rows, chunk), [&](Items items) {
    RowReader<T> read(job.rows);
    Buffer<T> shaped(pools ? n : 0);
    for (int64_t i; items.next(i);) {
      for (int64_t row = i * chunk; row < min(rows, (i + 1) * chunk); ++row) {
        const T* x = read(row);
        T* out = (T*)job.out.data + row * job.width;
        if (!all_finite(x, n)) {
          fill(out, job.width, T(kNaN));
          continue;
        }
        if (row + 1 < rows) read.will_read(row + 1);
        shape_row(x, n, job.kept[row], job.rule, pools ? shaped.get() : out);
        for (int64_t c = 0, pixels = n / job.width; pools && c < job.width; ++c)
          out[c] = mean_of(shaped + c * pixels, pixels);
      }
    }
  });
}

constexpr int64_t kTogether = 16;  // a cache line of a transposed matrix

// Copies `count` rows from `first` on to `to`, `pitch` apart, from a column-major matrix.
template <class T>
void read_across(const Matrix& m, int64_t first, int64_t count, T* to, int64_t pitch) {
  const int64_t size = item_size(m.dtype);
  const Matrix columns = {(const char*)m.data + first * size, m.dtype, m.cols, count, m.col_stride, 1};
  RowReader<T> read(columns);
  for (int64_t j = 0; j < m.cols; ++j) {
    if (j + 16 < m.cols) read.will_read(j + 16);
    const T* column = read(j);
    for (int64_t r = 0; r < count; ++r) to[r * pitch + j] = column[r];
  }
}

template <class T>
void rank_all(const RanksJob& job, int threads) {
  const int64_t rows = job.rows.rows, n = job.rows.cols, pitch = round_up(n, 32) + 16;
  const bool across = rows > 1 && job.rows.row_stride == 1 && job.rows.col_stride != 1;
  const int64_t chunk = across ? min(rows, kTogether) : 1;
  parallel(threads_for(double(rows) * (n * 32 / kWidth<T> + 400), threads), ceil_div(rows, chunk), [&](Items items) {
    RowReader<T> read(job.rows);
    Buffer<T> block(across ? chunk * pitch : 0);
    for (int64_t i; items.next(i);) {
      const int64_t first = i * chunk, count = min(chunk, rows - first);
      if (across) read_across(job.rows, first, count, block.get(), pitch);
      for (int64_t r = 0; r < count; ++r) {
        const T* x = across ? block + r * pitch : read(first + r);
        T* out = (T*)job.out.data + (first + r) * job.n_ranks;
        const bool finite = all_finite(x, n);
        for (int64_t q = 0; q < job.n_ranks; ++q) {
          const int64_t k = job.ranks[q];
          if (!finite)
            out[q] = T(kNaN);
          else if (n <= kMostBisected && q > 0 && k == job.ranks[q - 1] + 1)  // the next rank, as for a quantile
            out[q] = count_at_least(x, n, out[q - 1]) >= k ? out[q - 1] : largest_below(x, n, out[q - 1]);
          else
            out[q] = kth_largest(x, n, k);
        }
      }
    }
  });
}

}  // namespace

void shape(const ShapingJob& job, int threads) {
  job.out.is_double ? shape_all<double>(job, threads) : shape_all<float>(job, threads);
}

void ranked(const RanksJob& job, int threads) {
  job.out.is_double ? rank_all<double>(job, threads) : rank_all<float>(job, threads);
}

}  // namespace ucl::UCL_ISA
