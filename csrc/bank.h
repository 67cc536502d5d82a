// Encodes a bank of rows for neighbour search.
//
// A row is centred, scaled, and stored as step * code + residual, where the code is integers and
// only the residual's length is kept. Two codes then give their rows' product to within
// residual * length + length * residual, and so bound the distance from both sides.
#pragma once

#include "codes.h"
#include "rows.h"

namespace ucl {
namespace {

// A panel is kPanelRows rows of the bank, across the lanes of as many vectors as the registers take.
constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;
constexpr int kQueriesAtOnce = kRegisters == 32 ? 6 : 5;
constexpr int kPanelRows = kPanelVectors * kLanes;

// Reads rows of any type in double. For the cosine, a row counts as itself times 1 / its length.
class WideRows {
 public:
  explicit WideRows(const Matrix& rows) : d_(rows.cols), wide_(rows.dtype == Dtype::f64), floats_(rows), doubles_(rows), rows_(rows) {}

  // Copies a row to `to`, and returns the factor that it was scaled by. That is infinite for a zero
  // row under the cosine, and NaN for a row that is not finite.
  double read(int64_t row, bool cosine, double* to) {
    with_row(row, [&](const auto* x) { for (int64_t j = 0; j < d_; ++j) to[j] = x[j]; });
    if (!cosine) return all_finite(to, d_) ? 1 : kNaN;
    double shrink = 1, square = sum_of_squares(to, 1);
    if (!(square > 1e-200 && square < 1e200)) {
      if (!all_finite(to, d_)) return kNaN;
      square = sum_of_squares(to, shrink = square > 1 ? 0x1p-600 : 0x1p600);
    }
    const double factor = shrink / __builtin_sqrt(square);
    for (int64_t j = 0; j < d_; ++j) to[j] *= factor;
    return factor;
  }

  // Returns the squared distance from `x` to this row times `factor`.
  double distance(const double* x, int64_t row, double factor, bool cosine) {
    constexpr int W = kWidth<double>;
    double total = 0;
    with_row(row, [&](const auto* y) {
      const auto square = [&](int64_t at) {
        const Doubles gap = load(x + at) - load_doubles(y + at) * factor;
        return gap * gap;
      };
      Doubles a{}, b{};
      int64_t j = 0;
      for (; j + 2 * W <= d_; j += 2 * W) a += square(j), b += square(j + W);
      total = sum_lanes(a + b);
      for (; j < d_; ++j) total += (x[j] - y[j] * factor) * (x[j] - y[j] * factor);
    });
    return cosine && total < 1e-30 ? 0 : total;  // less is only rounding between parallel rows
  }

  UCL_INLINE void will_read(int64_t row) const {
    const int64_t size = item_size(rows_.dtype);
    if (rows_.col_stride == 1) prefetch((const char*)rows_.data + row * rows_.row_stride * size, d_ * size);
  }

 private:
  template <class Use>
  UCL_INLINE void with_row(int64_t row, Use use) {
    wide_ ? use(doubles_(row)) : use(floats_(row));
  }

  double sum_of_squares(const double* x, double factor) const {
    Doubles sum{};
    for (int64_t j = 0; j < d_; j += kWidth<double>) {
      const Doubles v = load_first(x + j, int(min<int64_t>(kWidth<double>, d_ - j))) * factor;
      sum += v * v;
    }
    return sum_lanes(sum);
  }

  const int64_t d_;
  const bool wide_;
  RowReader<float> floats_;
  RowReader<double> doubles_;
  const Matrix rows_;
};

// Holds what the distance bounds need besides the code, for one row or for a vector of rows.
template <class V>
struct Sizes {
  V square;  // a little under the squared length; -inf for a row without a code
  V step, length, residual;
};

// Returns lower bounds on a row's scaled, squared distances to a vector of rows, less its own square.
template <class Products>
UCL_INLINE Floats lower_bounds(const Sizes<float>& own, const Sizes<Floats>& theirs, Products products) {
  return theirs.square - __builtin_convertvector(products, Floats) * theirs.step * (2 * own.step) -
         theirs.length * (2 * own.residual) - theirs.residual * (2 * own.length);
}

// Locates the parts of a prepared bank in its memory.
template <class Codes>
struct Bank {
  using Word = typename Codes::Word;

  Bank(int64_t count, int64_t features, void* memory)
      : count(count),
        features(features),
        padded(round_up(features, Codes::kPerWord * kLanes)),
        width(padded / Codes::kPerWord),
        segments(count_segments<Codes>(width)),
        panels(ceil_div(count, kPanelRows)),
        slack(sum_error(features) + 0x1p-19f),
        memory_((char*)memory) {}

  int64_t bytes() const { return panel_offset(panels); }
  double& gain() const { return *(double*)memory_; }
  double* centre() const { return (double*)(memory_ + 64); }
  double* factors() const { return centre() + round_up(features, 8); }
  Sizes<Floats>* sizes(int64_t panel) const { return (Sizes<Floats>*)(memory_ + panel_offset(panel)); }
  Vec<Word>* codes(int64_t panel) const { return (Vec<Word>*)(sizes(panel) + kPanelVectors); }

  const int64_t count, features, padded, width, segments, panels;
  const float slack;  // covers float rounding, as a share of the squared lengths

 private:
  int64_t panel_offset(int64_t panel) const {
    return 64 + 8 * (round_up(features, 8) + round_up(count, 8)) + panel * kPanelVectors * (4 + width) * kBytes;
  }

  char* memory_;
};

// Encodes one row at a time, with the bank's centre and gain.
template <class Codes>
class RowCoder {
  using Word = typename Codes::Word;

 public:
  explicit RowCoder(const Bank<Codes>& bank) : bank_(bank), values_(bank.padded) { fill<float>(values_, bank.padded, 0); }

  // Fills bank.width words, with `bias` added to each integer.
  Sizes<float> operator()(const double* x, bool cosine, int bias, Word* code) {
    const double *centre = bank_.centre(), gain = bank_.gain();
    float* values = values_;
    for (int64_t j = 0; j < bank_.features; ++j) values[j] = float((x[j] - centre[j]) * gain);
    Floats squares{}, largest{};
    for (int64_t j = 0; j < bank_.padded; j += kLanes) {
      const Floats v = load(values + j);
      squares += v * v, largest = max(largest, max(v, -v));
    }
    const float square = sum_lanes(squares), norm = max(kTiny, __builtin_sqrtf(square));
    if (!(square < 1e36f)) {
      fill<Word>(code, bank_.width, 0);
      return {float(-kInf), 0, 0, 0};
    }
    const float scale = Codes::scale(values, bank_.padded, norm, max(kTiny, max_lanes(largest)));
    const float lost = quantise(scale, bias, code) / scale;
    const float residual = (lost + norm * 0x1p-21f + float(cosine ? gain * 0x1p-48 : 0)) * (1 + bank_.slack);
    return {square * (1 - bank_.slack), 1 / scale, norm + residual, residual};
  }

 private:
  static constexpr float kTiny = 1e-12f;

  // Rounds the row to integers, and returns the length of the rounding error. Feature j shares its
  // word with j + kLanes, and so on.
  UCL_INLINE float quantise(float scale, int bias, Word* code) const {
    if constexpr (Codes::kPerWord == 1) {  // floats, whose sum of products rounds instead
      for (int64_t j = 0; j < bank_.width; j += kLanes) store(code + j, load(values_ + j) * scale);
      return kCodeNorm * bank_.features * 0x1p-24f;
    } else {
      constexpr int kBits = 32 / Codes::kPerWord;
      Floats lost{};
      for (int64_t j = 0; j < bank_.width; j += kLanes) {
        Vec<uint32_t> word{};
        UCL_UNROLL for (int part = 0; part < Codes::kPerWord; ++part) {
          const Floats v = load(values_ + j * Codes::kPerWord + part * kLanes) * scale;
          const Floats shifted = v + 0x1.8p23f, whole = shifted - 0x1.8p23f;
          lost += (v - whole) * (v - whole);
          word |= (((Vec<uint32_t>)shifted + bias) & ((1u << kBits) - 1)) << part * kBits;
        }
        store(code + j, (Vec<Word>)word);
      }
      return __builtin_sqrtf(sum_lanes(lost));
    }
  }

  const Bank<Codes>& bank_;
  Buffer<float> values_;
};

// Centres the bank on some evenly spaced rows, and scales those to about length 1.
template <class Codes>
void place(const Bank<Codes>& bank, const BankJob& job) {
  const int64_t d = bank.features, wanted = min<int64_t>(job.count, 64);
  WideRows rows(job.rows);
  Buffer<double> sample(wanted * d);
  int64_t taken = 0;
  for (int64_t i = 0; i < wanted; ++i)
    taken += __builtin_isfinite(rows.read(job.ids[i * job.count / wanted], job.cosine, sample + taken * d));
  double *centre = bank.centre(), variance = 0;
  fill<double>(centre, d, 0);
  for (int64_t i = 0; i < taken; ++i)
    for (int64_t j = 0; j < d; ++j) centre[j] += sample[i * d + j] * (1.0 / taken);
  for (int64_t i = 0; i < taken; ++i) variance += squared_distance(sample + i * d, centre, d) / taken;
  bank.gain() = variance > 1e-280 && variance < 1e280 ? 1 / __builtin_sqrt(variance) : 1;
}

// Encodes the bank panel by panel, and returns whether all its rows are finite.
template <class Codes>
bool prepare(const BankJob& job, int threads) {
  using Word = typename Codes::Word;
  const Bank<Codes> bank(job.count, job.rows.cols, job.prepared);
  place(bank, job);
  bool finite = true;
  parallel(threads_for(double(bank.count) * bank.features / 2, threads), bank.panels, [&](Items items) {
    WideRows rows(job.rows);
    RowCoder<Codes> encode(bank);
    Buffer<double> x(bank.features);
    Buffer<Word> words(kLanes * bank.width);
    fill<Word>(words, kLanes * bank.width, 0);
    for (int64_t panel; items.next(panel);) {
      for (int v = 0; v < kPanelVectors; ++v) {
        Sizes<Floats> sizes = {splat(float(kInf)), {}, {}, {}};
        const int64_t first = panel * kPanelRows + v * kLanes;
        for (int r = 0; r < kLanes && first + r < bank.count; ++r) {
          rows.will_read(job.ids[min(first + r + 2, bank.count - 1)]);
          const double factor = bank.factors()[first + r] = rows.read(job.ids[first + r], job.cosine, x);
          if (factor != factor) __atomic_store_n(&finite, false, __ATOMIC_RELAXED);
          const Sizes<float> own = encode(x, job.cosine, Codes::kBias, words + r * bank.width);
          sizes.square[r] = own.square, sizes.step[r] = own.step;
          sizes.length[r] = own.length, sizes.residual[r] = own.residual;
        }
        bank.sizes(panel)[v] = sizes;
        put_in_lanes([&](int r) { return words + r * bank.width; }, bank.width, bank.codes(panel) + v, kPanelVectors);
      }
    }
  });
  return finite;
}

}  // namespace
}  // namespace ucl
