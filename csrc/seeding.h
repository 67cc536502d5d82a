// Seeds K-means by greedy k-means++: each centre is the best of a few rows, drawn in proportion to
// their squared distance from the centres so far.
//
// A candidate is nearer than those centres to few rows. With many centres, the rows are therefore
// encoded as a bank of bytes, and only the rows that its bounds leave are measured. The costs, and
// so the centres, are the same either way.
#pragma once

#include "bank.h"

namespace ucl {
namespace {

// Bounds the distances from a few candidates to all rows, from below.
class CandidateScreen {
  using Codes = CoarseCodes;
  using Word = Codes::Word;

 public:
  static bool pays(const Matrix& points, int64_t n_clusters) {
    return Codes::kPerWord == 4 && n_clusters >= 32 && points.cols >= 32 && points.cols <= 65536;
  }

  CandidateScreen(const Matrix& points, int64_t n_trials, int threads)
      : memory_(Bank<Codes>(points.rows, points.cols, nullptr).bytes()),
        bank_(points.rows, points.cols, memory_),
        rows_(points),
        encode_(bank_),
        x_(points.cols),
        sizes_(n_trials),
        codes_((n_trials + kQueriesAtOnce) * bank_.width),
        starts_((n_trials + kQueriesAtOnce) * bank_.segments) {
    Buffer<int64_t> ids(points.rows);
    for (int64_t i = 0; i < points.rows; ++i) ids[i] = i;
    prepare<Codes>({points, ids, points.rows, false, true, memory_}, threads);
    fill<Word>(codes_, (n_trials + kQueriesAtOnce) * bank_.width, 0);
    fill<Word>(starts_, (n_trials + kQueriesAtOnce) * bank_.segments, 0);
  }

  void set_candidate(int64_t trial, int64_t row) {
    rows_.read(row, false, x_);
    sizes_[trial] = encode_(x_, false, 0, codes_ + trial * bank_.width);
    find_starts<Codes>(codes_ + trial * bank_.width, bank_.width, starts_ + trial * bank_.segments);
  }

  // Calls visit(trial, row) for the rows of a panel that a candidate may be nearer to than their
  // `costs`, which are those of the panel's rows.
  template <class T, class Visit>
  UCL_INLINE void screen(int64_t panel, const T* costs, int64_t trials, Visit visit) const {
    // The factor and the sums outweigh the rounding and the underflow of the exact distances.
    const double factor = bank_.gain() * bank_.gain() * (1 + 4 * sum_error(bank_.features));
    float ceilings[kPanelRows];
    for (int r = 0; r < kPanelRows; ++r) ceilings[r] = float((costs[r] + 1e-37) * factor) + 1e-22f;
    for (int64_t first = 0, count; first < trials; first += count) {
      count = (trials - first) % (kQueriesAtOnce - 1) && trials - first >= kQueriesAtOnce ? kQueriesAtOnce : kQueriesAtOnce - 1;
      Vec<Word> products[kQueriesAtOnce * kPanelVectors];
      // Reading the bank takes as long as the products, so the first two fetch the next panel.
      const Vec<Word>* next = bank_.codes(min(panel + 1, bank_.panels - 1)) + (first ? bank_.width * kPanelVectors / 2 : 0);
      (count == kQueriesAtOnce ? multiply_codes<Codes, kQueriesAtOnce, kPanelVectors, Word, true>
                               : multiply_codes<Codes, kQueriesAtOnce - 1, kPanelVectors, Word, true>)(
          bank_.codes(panel), codes_ + first * bank_.width, bank_.width, starts_ + first * bank_.segments, products,
          (const char*)next);
      for (int64_t t = first; t < min(trials, first + count); ++t)
        for (int v = 0; v < kPanelVectors; ++v) {
          const Floats low = lower_bounds(sizes_[t], bank_.sizes(panel)[v], products[(t - first) * kPanelVectors + v]);
          for_each_bit(true_lanes(~(low + sizes_[t].square > load(ceilings + v * kLanes))), [&](int r) {
            if (const int64_t row = panel * kPanelRows + v * kLanes + r; row < bank_.count) visit(t, row);
          });
        }
    }
  }

 private:
  Buffer<char> memory_;
  const Bank<Codes> bank_;
  WideRows rows_;
  RowCoder<Codes> encode_;
  Buffer<double> x_;
  Buffer<Sizes<float>> sizes_;
  Buffer<Word> codes_, starts_;
};

// Distances are computed and kept in T.
template <class T>
class Seeder {
  static constexpr int W = kWidth<T>;
  static constexpr int64_t kPart = 256;  // rows in a partial sum

 public:
  Seeder(const Matrix& points, const double* weights, int64_t n_trials, int threads)
      : points_(points),
        weights_(weights),
        n_(points.rows),
        d_(points.cols),
        trials_(n_trials),
        parts_(ceil_div(n_, kPart)),
        threads_(threads),
        candidates_(trials_ * d_),
        costs_((trials_ + 1) * parts_ * kPart),
        totals_((trials_ + 1) * parts_) {}

  // Fills `centroids`, from uniform `draws` (n_clusters, n_trials).
  template <class Out>
  void seed(const double* draws, int64_t n_clusters, Out* centroids) {
    Buffer<int64_t> rows(trials_);
    if (CandidateScreen::pays(points_, n_clusters)) screen_.make(points_, trials_, threads_);
    current_ = 0;
    for (int64_t p = 0; p < parts_; ++p) {
      for (int64_t i = p * kPart; i < (p + 1) * kPart; ++i) costs(0)[i] = i < n_;
      totals(0)[p] = total_of_part(costs(0), p);
    }
    for (int64_t c = 0; c < n_clusters; ++c) {
      const int64_t trials = c == 0 ? 1 : trials_;
      for (int64_t t = 0; t < trials; ++t) {
        rows[t] = draw_row(draws[c * trials_ + t]);
        convert_row(points_, rows[t], candidates_ + t * d_);
        if (screen_) screen_->set_candidate(t, rows[t]);
      }
      if (c == 0) fill<T>(costs(current_), n_, T(kInf));
      // The first few candidates are the nearest centre of too many rows for a screen to help.
      screen_ && c >= 8 ? try_screened_candidates() : try_candidates(trials);
      int64_t best = 0;
      for (int64_t t = 1; t < trials; ++t)
        if (total(slot(t)) < total(slot(best))) best = t;
      convert_row(points_, rows[best], centroids + c * d_);
      current_ = slot(best);
    }
  }

 private:
  // A slot holds each row's squared distance to its nearest centre: one for the centres so far, and
  // one for each candidate added to them.
  int64_t slot(int64_t trial) const { return trial + (trial >= current_); }
  T* costs(int64_t slot) const { return costs_ + slot * parts_ * kPart; }
  double* totals(int64_t slot) const { return totals_ + slot * parts_; }

  double total(int64_t slot) const {
    double sum = 0;
    for (int64_t p = 0; p < parts_; ++p) sum += totals(slot)[p];
    return sum;
  }

  double total_of_part(const T* cost, int64_t part) const {
    const int64_t end = min(n_, (part + 1) * kPart);
    Doubles sums{};
    int64_t i = part * kPart;
    for (; i + kWidth<double> <= end; i += kWidth<double>)
      sums += load_doubles(cost + i) * (weights_ ? load(weights_ + i) : splat(1.0));
    double sum = sum_lanes(sums);
    for (; i < end; ++i) sum += cost[i] * (weights_ ? weights_[i] : 1);
    return sum;
  }

  // Draws a row in proportion to its weighted cost, or row 0 if every row sits on a centre.
  int64_t draw_row(double uniform) const {
    const double* parts = totals(current_);
    double left = uniform * total(current_);
    int64_t part = 0, row = 0;
    for (int64_t p = 0; p < parts_ && left >= 0; ++p)
      if (parts[p] > 0) left -= parts[part = p];
    left += parts[part];
    for (int64_t i = part * kPart; i < min(n_, (part + 1) * kPart) && left >= 0; ++i) {
      const double mass = costs(current_)[i] * (weights_ ? weights_[i] : 1);
      if (mass > 0) left -= mass, row = i;
    }
    return row;
  }

  void try_candidates(int64_t trials) {
    parallel(threads_for(double(n_) * trials * (d_ + 8) * 2 / W, threads_), parts_, [&](Items items) {
      RowReader<T> read(points_, W);
      const T* x[W];
      for (int64_t p; items.next(p);) {
        for (int64_t first = p * kPart; first < min(n_, (p + 1) * kPart); first += W) {
          for (int r = 0; r < W; ++r) x[r] = read(min(first + r, n_ - 1), r);
          const Vec<T> before = load(costs(current_) + first);
          for (int64_t t = 0; t < trials; ++t)
            store(costs(slot(t)) + first, min(before, distances(x, [&](int) { return candidates_ + t * d_; })));
        }
        for (int64_t t = 0; t < trials; ++t) totals(slot(t))[p] = total_of_part(costs(slot(t)), p);
      }
    });
  }

  void try_screened_candidates() {
    struct Pair {
      int64_t trial, row;
    };
    parallel(threads_for(double(n_) * trials_ * (d_ + 64) / (4 * kLanes), threads_), parts_, [&](Items items) {
      RowReader<T> read(points_, W);
      Buffer<Pair> pairs(trials_ * kPart);
      Buffer<bool> is_lowered(trials_);
      for (int64_t p; items.next(p);) {
        const int64_t first = p * kPart;
        int64_t count = 0;
        for (int64_t row = first; row < min(n_, first + kPart); row += kPanelRows)
          screen_->screen(row / kPanelRows, costs(current_) + row, trials_, [&](int64_t t, int64_t i) {
            read.will_read(i), pairs[count++] = {t, i};
          });
        for (int64_t t = 0; t < trials_; ++t)
          memcpy(costs(slot(t)) + first, costs(current_) + first, kPart * sizeof(T)), is_lowered[t] = false;
        for (int64_t at = 0; at < count; at += W) {
          const auto pair = [&](int r) { return pairs[min(at + r, count - 1)]; };
          const T *x[W], *candidates[W];
          for (int r = 0; r < W; ++r) x[r] = read(pair(r).row, r), candidates[r] = candidates_ + pair(r).trial * d_;
          const Vec<T> found = distances(x, [&](int r) { return candidates[r]; });
          for (int r = 0; r < W; ++r)
            if (T& cost = costs(slot(pair(r).trial))[pair(r).row]; found[r] < cost) cost = found[r], is_lowered[pair(r).trial] = true;
        }
        for (int64_t t = 0; t < trials_; ++t)
          totals(slot(t))[p] = is_lowered[t] ? total_of_part(costs(slot(t)), p) : totals(current_)[p];
      }
    });
  }

  // Returns the squared distance from x[r] to candidate(r) in lane r.
  template <class Candidate>
  UCL_INLINE Vec<T> distances(const T* const* x, Candidate candidate) const {
    const auto square = [](Vec<T> v) { return v * v; };
    Vec<T> sums[W] = {};
    int64_t j = 0;
    for (; j + W <= d_; j += W) {
      UCL_UNROLL for (int r = 0; r < W; ++r) sums[r] += square(load(candidate(r) + j) - load(x[r] + j));
    }
    if (const int rest = int(d_ - j)) {
      UCL_UNROLL for (int r = 0; r < W; ++r) sums[r] += square(load_first(candidate(r) + j, rest) - load_first(x[r] + j, rest));
    }
    return sum_each(sums);
  }

  const Matrix& points_;
  const double* const weights_;
  const int64_t n_, d_, trials_, parts_;
  const int threads_;
  Buffer<T> candidates_, costs_;
  Buffer<double> totals_;
  Lazy<CandidateScreen> screen_;
  int64_t current_ = 0;
};

}  // namespace
}  // namespace ucl
