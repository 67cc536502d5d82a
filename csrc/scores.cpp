// Computes softmax scores. With m the row's maximum, y = (z - m) log2(e) / T and S the sum of 2^y:
//   max softmax = 1 / S,   energy = -(m + T ln S),   entropy = ln S - ln 2 * sum(y 2^y) / S.
// A row comes from memory once; the sums read it again from the cache. Rows go in groups of one
// vector's width, so that the reductions and the logarithm are shared.
#include "isa.h"
#include "rows.h"
#include "softmax.h"

namespace ucl::UCL_ISA {
namespace {

template <class T>
class Scorer {
  static constexpr int W = kWidth<T>;
  static constexpr int64_t kGroupBytes = 16384;  // this group and the prefetched one fit the L1 cache

 public:
  explicit Scorer(const ScoresJob& job)
      : job_(job),
        classes_(job.logits.cols),
        group_(int(max<int64_t>(1, min<int64_t>(W, kGroupBytes / (classes_ * sizeof(T)))))),
        ahead_(max<int64_t>(group_ * job.logits.row_stride * sizeof(T), 2048)),
        read_(job.logits, group_) {}

  void score(int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row += group_) score_group(row, int(min<int64_t>(group_, end - row)));
  }

 private:
  bool wants(int score) const { return job_.out[score].data; }

  void score_group(int64_t first, int count) {
    const bool tempered = wants(kMaxSoftmax) || wants(kEnergy) || wants(kEntropy);
    const T* rows[W];
    Vec<T> lanes[W];
    for (int r = 0; r < W; ++r) rows[r] = r < count ? read_(first + r, r) : rows[0];
    const bool narrow = tempered && classes_ <= W;  // then each row gets a lane, and each class a vector
    if (narrow) {
      UCL_UNROLL for (int r = 0; r < W; ++r) lanes[r] = load_first(rows[r], int(classes_), T(-kInf));
      transpose(lanes);
    } else if (tempered && count == W) {  // the sums will show any NaN, so it is not looked for here
      max_by_lane_of_rows(rows, classes_, lanes);
    } else {
      for (int r = 0; r < W; ++r)
        lanes[r] = r >= count ? lanes[0] : tempered ? max_by_lane<false>(rows[r], classes_) : max_by_lane<true>(rows[r], classes_);
    }
    T tops[W];
    Vec<T> top = narrow ? lanes[0] : max_each(lanes);
    for (int c = 1; narrow && c < classes_; ++c) top = max(top, lanes[c]);
    store(tops, top);
    write(kMaxLogit, first, count, top);
    if (job_.argmax)
      for (int r = 0; r < count; ++r) job_.argmax[first + r] = find_first(rows[r], classes_, tops[r]);

    Vec<T> probe = top * T(0);  // NaN in the lane of a row with a NaN or an infinite maximum
    bool done[kTemperedScores] = {};
    for (int score = 0; score < kTemperedScores; ++score) {
      if (!wants(score) || done[score]) continue;
      const double temperature = job_.temperature[score];
      const auto shares = [&](int other) {
        return wants(other) && job_.temperature[other] == temperature && (done[other] = true);
      };
      const bool entropy = shares(kEntropy), energy = shares(kEnergy);
      const T scale = T(1 / (kLn2 * temperature));
      const ExpSums<T> sums = narrow    ? sum_columns(lanes, rows[0], top, scale)
                              : entropy ? exp_sums_by_row<true>(rows, count, classes_, tops, scale, ahead_)
                                        : exp_sums_by_row<false>(rows, count, classes_, tops, scale, ahead_);
      probe += sums.plain;
      if (shares(kMaxSoftmax)) write(kMaxSoftmax, first, count, 1 / sums.plain);
      if (!entropy && !energy) continue;
      const Vec<T> log_sum = log<T>(sums.plain);
      if (entropy) write(kEntropy, first, count, log_sum - T(kLn2) * sums.weighted / sums.plain);
      if (energy) write_energy(first, count, top, log_sum);
    }
    if (true_lanes((Ints)(probe != probe)))
      for (int r = 0; r < count; ++r)
        if (probe[r] != probe[r]) score_special(first + r, rows[r]);
  }

  UCL_INLINE ExpSums<T> sum_columns(const Vec<T>* columns, const T* first_row, Vec<T> top, T scale) const {
    constexpr int kCount = W < 4 ? W : 4;
    ExpSums<T> sums[2];
    const auto tops = [&](int) { return top; };
    const auto sum = [&](int u) -> auto& { return sums[u % 2]; };
    for (int c = 0; c < classes_; ++c) prefetch_ahead(first_row, ahead_ + c * kBytes);
    int c = 0;
    for (; c + 2 < classes_; c += kCount) add_exps<true, kCount>([&](int u) { return columns[c + u]; }, tops, scale, sum);
    if (c < classes_) add_exps<true, 2>([&](int u) { return columns[c + u]; }, tops, scale, sum);
    return {sums[0].plain + sums[1].plain, sums[0].weighted + sums[1].weighted};
  }

  void write_energy(int64_t first, int count, Vec<T> top, Vec<T> log_sum) const {
    const T temperature = T(job_.temperature[kEnergy]);
    const Vec<T> energy = -(top + temperature * log_sum);
    write(kEnergy, first, count, energy);
    if constexpr (sizeof(T) == 4) {
      // The temperature magnifies the rounding of S. That matters where the energy is near zero.
      const Floats error = temperature * (log_sum + 4) * 2e-7f;
      const unsigned doubtful = true_lanes(error > 5e-6f * max(splat(1.0f), max(energy, -energy)));
      for_each_bit(doubtful & ((1u << count) - 1), [&](int r) {
        ScoresJob energy_only = {job_.logits, {1, job_.temperature[kEnergy], 1}, {}, nullptr, true};
        energy_only.out[kEnergy] = job_.out[kEnergy];
        Scorer<double>(energy_only).score(first + r, first + r + 1);
      });
    }
  }

  // Scores a row that holds a NaN, or whose maximum is infinite, as torch does.
  void score_special(int64_t index, const T* row) const {
    int64_t best = 0;
    for (int64_t j = 1; j < classes_ && row[best] == row[best]; ++j)
      if (!(row[j] <= row[best])) best = j;
    put(job_.out[kMaxSoftmax], index, kNaN);
    put(job_.out[kEntropy], index, kNaN);
    put(job_.out[kEnergy], index, -row[best]);
    put(job_.out[kMaxLogit], index, row[best]);
    if (job_.argmax) job_.argmax[index] = best;
  }

  UCL_INLINE void write(int score, int64_t first, int count, Vec<T> values) const {
    const Reals& out = job_.out[score];
    if (!out.data) return;
    if (count == W && out.is_double == (sizeof(T) == 8)) return store((T*)out.data + first, values);
    for (int r = 0; r < count; ++r) put(out, first + r, values[r]);
  }

  const ScoresJob& job_;
  const int64_t classes_;
  const int group_;
  const intptr_t ahead_;
  RowReader<T> read_;
};

template <class T>
void score_all(const ScoresJob& job, int threads) {
  const int64_t rows = job.logits.rows, cols = job.logits.cols;
  const int64_t chunk = cols > 4096 ? 1 : round_up(ceil_div(min<int64_t>(rows * cols / 16, 65536), cols) + 1, 16);
  threads = threads_for(double(rows) * (ceil_div(cols, kWidth<T>) + 2) * 10, threads);
  parallel(threads, ceil_div(rows, chunk), [&](Items items) {
    Scorer<T> scorer(job);
    for (int64_t i; items.next(i);) scorer.score(i * chunk, min(rows, (i + 1) * chunk));
  });
}

}  // namespace

void scores(const ScoresJob& job, int threads) {
  job.in_double ? score_all<double>(job, threads) : score_all<float>(job, threads);
}

}  // namespace ucl::UCL_ISA
