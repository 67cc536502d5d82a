// Computes task confidence: max softmax(z / |W|) over (the winning task's entropy + 1e-5).
// Beside that 1e-5, five right digits need the entropy to within 1e-10, so the winning task is in
// double. The sum over all classes, which is most of the work, is in float wherever that is enough.
#include "isa.h"
#include "rows.h"
#include "softmax.h"

namespace ucl::UCL_ISA {
namespace {

// Returns one row's confidence in double, from logits that are already divided by the norms.
double confidence_of(const double* z, int64_t classes, const int64_t* task_ends) {
  const double top = max_lanes(max_by_lane<true>(z, classes));
  if (!__builtin_isfinite(top)) return kNaN;
  const int64_t winner = find_first(z, classes, top);
  int64_t begin = 0;
  while (*task_ends <= winner) begin = *task_ends++;
  const int64_t end = *task_ends;

  const ExpSums<double> task = exp_sums<true>(z + begin, end - begin, top, 1 / kLn2);
  const Doubles others = exp_sums<false>(z, begin, top, 1 / kLn2).plain +
                         exp_sums<false>(z + end, classes - end, top, 1 / kLn2).plain;
  const double sum = sum_lanes(task.plain);
  const double nats = __builtin_log(sum) - kLn2 * sum_lanes(task.weighted) / sum;
  const double entropy = end - begin == 1 ? 1 : nats / __builtin_log(double(end - begin));
  return 1 / ((sum + sum_lanes(others)) * (entropy + 1e-5));
}

// Scores a vector's width of rows together.
class Scorer {
  static constexpr int H = kWidth<double>;

 public:
  Scorer(const TaskConfidenceJob& job, bool in_float)
      : job_(job),
        classes_(job.logits.cols),
        pitch_(round_up(classes_, kLanes)),
        in_float_(in_float),
        read_(job.logits, in_float ? kLanes : 0),
        inverses_(pitch_),
        corrected_(in_float ? kLanes * pitch_ : 0),
        wide_inverses_(pitch_ + H),
        wide_(classes_),
        tasks_(classes_) {
    for (int64_t j = 0; j < pitch_ + H; ++j) wide_inverses_[j] = j < classes_ ? 1 / job.weight_norms[j] : 1;
    for (int64_t j = 0; j < pitch_; ++j) inverses_[j] = float(wide_inverses_[j]);
    for (int64_t begin = 0, t = 0; begin < classes_; begin = job.task_ends[t++]) {
      const int64_t end = job.task_ends[t];
      fill<Task>(tasks_ + begin, end - begin, {begin, end, __builtin_log(double(end - begin))});
    }
  }

  void score(int64_t first, int count) {
    const unsigned left = in_float_ ? score_in_float(first, count) : ~0u;
    for_each_bit(left & ((1u << count) - 1), [&](int r) {
      convert_row(job_.logits, first + r, wide_.get());
      for (int64_t j = 0; j < classes_; ++j) wide_[j] /= job_.weight_norms[j];
      put(job_.out, first + r, confidence_of(wide_, classes_, job_.task_ends));
    });
  }

 private:
  struct Task {
    int64_t begin, end;
    double log_size;
  };

  // Scores the rows in float, and returns as bits those that must be done again in double.
  unsigned score_in_float(int64_t first, int count) {
    const float *logits[kLanes], *rows[kLanes];
    Floats lanes[kLanes];
    for (int r = 0; r < kLanes; ++r) {
      logits[r] = r < count ? read_(first + r, r) : logits[0], rows[r] = corrected_ + r * pitch_;
      lanes[r] = correct(logits[r], corrected_ + r * pitch_);
    }
    const Floats top = max_each(lanes), size = max(top, -top);
    float tops[kLanes], totals[kLanes];
    store(tops, top);
    const Floats total = exp_sums_by_row<false>(rows, kLanes, pitch_, tops, float(1 / kLn2), 0).plain;
    store(totals, total);
    // Each corrected logit is rounded twice, which moves the others' share of the sum.
    unsigned left = ~true_lanes((size < 1000) & ((size + 4) * 2.4e-7f * (total - 1) < 6e-6f * total));

    const Task* tasks[kLanes];
    for (int r = 0; r < kLanes; ++r) {
      tasks[r] = winning_task(rows[r], tops[r] - 4.8e-7f * __builtin_fabsf(tops[r]) - 1e-30f);
      if (!tasks[r]) left |= 1u << r, tasks[r] = tasks_;
    }
    for (int r = 0; r < count; r += H) finish(first + r, min(H, count - r), logits + r, tasks + r, tops + r, totals + r);
    return left;
  }

  // Writes z / norm to `to`, and returns a vector whose largest lane is its maximum.
  UCL_INLINE Floats correct(const float* z, float* to) const {
    const int64_t last = pitch_ - kLanes;
    const float* inverses = inverses_;
    Floats top = load_first(z + last, int(classes_ - last), float(-kInf)) * load(inverses + last);
    store(to + last, top);
    for (int64_t j = 0; j < last; j += kLanes) {
      prefetch_ahead(z + j, kLanes * job_.logits.row_stride * sizeof(float));
      const Floats v = load(z + j) * load(inverses + j);
      store(to + j, v), top = max(top, v);
    }
    return top;
  }

  // Returns the task of the one class that reaches `least`, or null if there are none or several.
  UCL_INLINE const Task* winning_task(const float* row, float least) const {
    Ints found{}, index = lane_numbers<int32_t>() + (1 << 22);  // the high bits count them
    for (int64_t j = 0; j < pitch_; j += kLanes, index += kLanes) found = load(row + j) >= least ? min(found + index, splat(1 << 23)) : found;
    const int32_t sum = sum_lanes(found);
    return sum >> 22 == 1 && sum - (1 << 22) < classes_ ? tasks_ + (sum - (1 << 22)) : nullptr;
  }

  // Takes the winning tasks' entropies in double, and writes the confidences. The float maximum is
  // within rounding of the true one, and an entropy is the same from either.
  UCL_INLINE void finish(int64_t first, int count, const float* const* logits, const Task* const* tasks,
                         const float* tops, const float* totals) {
    int64_t longest = 0;
    for (int r = 0; r < H; ++r) longest = max(longest, tasks[r]->end - tasks[r]->begin);
    Doubles log_sizes{};
    UCL_UNROLL for (int r = 0; r < H; ++r) log_sizes[r] = tasks[r]->log_size;
    const Doubles top = load_doubles(tops);
    ExpSums<double> sums;
    for (int64_t j = 0; j < longest; j += H) {
      Doubles columns[H];  // each row gets a lane
      UCL_UNROLL for (int r = 0; r < H; ++r) {
        const int64_t at = min(tasks[r]->begin + j, tasks[r]->end);
        float part[kLanes];
        store(part, load_first(logits[r] + at, int(min<int64_t>(H, tasks[r]->end - at)), float(-kInf)));
        columns[r] = load_doubles(part) * load(wide_inverses_ + at);
      }
      transpose(columns);
      const auto tops_of = [&](int) { return top; };
      const auto sums_of = [&](int) -> auto& { return sums; };
      if (longest - j > H / 2)
        add_exps<true, H>([&](int u) { return columns[u]; }, tops_of, 1 / kLn2, sums_of);
      else
        add_exps<true, H / 2>([&](int u) { return columns[u]; }, tops_of, 1 / kLn2, sums_of);
    }
    const Doubles nats = log<double>(sums.plain) - kLn2 * sums.weighted / sums.plain;
    const Doubles confidence = 1 / (load_doubles(totals) * ((log_sizes > 0 ? nats / log_sizes : splat(1.0)) + 1e-5));
    for (int r = 0; r < count; ++r) put(job_.out, first + r, confidence[r]);
  }

  const TaskConfidenceJob& job_;
  const int64_t classes_, pitch_;
  const bool in_float_;
  RowReader<float> read_;
  Buffer<float> inverses_, corrected_;
  Buffer<double> wide_inverses_, wide_;
  Buffer<Task> tasks_;  // the task of each class
};

}  // namespace

void task_confidence(const TaskConfidenceJob& job, int threads) {
  const int64_t rows = job.logits.rows, classes = job.logits.cols;
  // Past 2,048 classes, a group of rows would leave the cache.
  bool in_float = job.logits.dtype != Dtype::f64 && !job.out.is_double && classes <= 2048;
  for (int64_t j = 0; j < classes; ++j) in_float &= job.weight_norms[j] > 1e-30 && job.weight_norms[j] < 1e30;
  const int64_t step = round_up(ceil_div(8192, classes), in_float ? kLanes : 1);
  threads = threads_for(double(rows) * (classes * 24 / kWidth<double> + 200), threads);
  parallel(threads, ceil_div(rows, step), [&](Items items) {
    Scorer scorer(job, in_float);
    for (int64_t i; items.next(i);)
      for (int64_t row = i * step, end = min(rows, row + step); row < end; row += kLanes)
        scorer.score(row, int(min<int64_t>(kLanes, end - row)));
  });
}

}  // namespace ucl::UCL_ISA
