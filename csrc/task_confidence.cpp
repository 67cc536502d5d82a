// Task confidence: max softmax(z / |W|) over (the winning task's entropy + 1e-5).
// It is all in double: beside that 1e-5, five right digits need the entropy to within 1e-10.
#include "isa.h"
#include "rows.h"
#include "softmax.h"

namespace ucl::UCL_ISA {
namespace {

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

}  // namespace

void task_confidence(const TaskConfidenceJob& job, int threads) {
  const int64_t rows = job.logits.rows, classes = job.logits.cols, chunk = ceil_div(8192, classes);
  threads = threads_for(double(rows) * (classes * 24 / kWidth<double> + 200), threads);
  parallel(threads, ceil_div(rows, chunk), [&](Items items) {
    Buffer<double> z(classes);
    for (int64_t i; items.next(i);) {
      for (int64_t row = i * chunk; row < min(rows, (i + 1) * chunk); ++row) {
        convert_row(job.logits, row, z.get());
        for (int64_t j = 0; j < classes; ++j) z[j] /= job.weight_norms[j];
        put(job.out, row, confidence_of(z, classes, job.task_ends));
      }
    }
  });
}

}  // namespace ucl::UCL_ISA
