// Fuses batch norm, shortcut and ReLU in training, with two passes over the activation each way.
#include "isa.h"
#include "parallel.h"
#include "widths.h"

namespace ucl {
namespace {

constexpr int64_t kRun = 8192;  // values that a thread takes at a time; whole pixels at any width

// Calls visit(run, end) for the values from run * kRun to `end`. A pass that goes against the one
// before it starts with what is still in the cache.
template <bool kBackwards, class Visit>
void for_runs(int64_t size, int threads, Visit visit) {
  const int64_t runs = ceil_div(size, kRun);
  parallel(threads, runs, [&](Items items) {
    for (int64_t item; items.next(item);) {
      const int64_t run = kBackwards ? runs - 1 - item : item;
      visit(run, min(size, (run + 1) * kRun));
    }
  });
}

// Calls visit(offset, channel) for each vector.
template <int C, class Visit>
void for_vectors(int64_t size, int threads, Visit visit) {
  for_runs<false>(size, threads, [&](int64_t run, int64_t end) {
    const Visit own = visit;  // no store can reach this copy, so what it holds stays in registers
    for (int64_t at = run * kRun; at < end; at += C)
      UCL_UNROLL for (int c = 0; c < C; c += kLanes) own(at + c, c);
  });
}

// Computes each channel's means of the two terms that add(offset, channel, first, second) adds up.
// A run is summed in float32, and the runs in float64, in order.
template <int C, class Add>
void channel_means(int64_t size, int threads, double (&means)[2 * C], Add add) {
  const int64_t runs = ceil_div(size, kRun);
  const Buffer<float> partial(runs * 2 * C);
  for_runs<true>(size, threads, [&](int64_t run, int64_t end) {
    Floats sums[2][C / kLanes] = {};
    const Add own = add;
    for (int64_t at = run * kRun; at < end; at += C)
      UCL_UNROLL for (int c = 0; c < C; c += kLanes) own(at + c, c, sums[0][c / kLanes], sums[1][c / kLanes]);
    memcpy(partial + run * 2 * C, sums, sizeof sums);
  });
  fill(means, 2 * C, 0.0);
  for (int64_t run = 0; run < runs; ++run)
    for (int c = 0; c < 2 * C; ++c) means[c] += partial[run * 2 * C + c];
  for (double& mean : means) mean /= size / C;
}

int64_t size_of(const Activation& x) { return x.images * x.height * x.width * x.channels; }

template <int C>
void normalise_width(const BatchNormJob& job, int threads) {
  const float *x = job.x.data, *shortcut = job.shortcut, *bias = job.bias;
  const int64_t size = size_of(job.x);
  // The sums are about the mean of a few pixels, so that the variance does not cancel.
  float origin[C] = {}, mean[C], scale[C], *y = job.y;
  for (int i = 0; i < 16; ++i)
    for (int c = 0; c < C; ++c) origin[c] += x[size / C * i / 17 * C + c] / 16;
  double moments[2 * C];
  channel_means<C>(size, threads, moments, [&](int64_t at, int c, Floats& sum, Floats& squares) {
    const Floats centred = load(x + at) - load(origin + c);
    sum += centred, squares += centred * centred;
  });
  for (int c = 0; c < C; ++c) {
    const double variance = max(0.0, moments[C + c] - moments[c] * moments[c]), pixels = size / C;
    job.statistics[c] = mean[c] = origin[c] + moments[c];
    job.statistics[C + c] = 1 / __builtin_sqrt(variance + job.eps);
    scale[c] = job.weight[c] * job.statistics[C + c];
    job.running_mean[c] += job.momentum * (mean[c] - job.running_mean[c]);
    job.running_var[c] += job.momentum * (variance * pixels / (pixels - 1) - job.running_var[c]);
  }
  const Floats least = splat(job.relu ? 0.0f : -float(kInf));
  for_vectors<C>(size, threads, [=](int64_t at, int c) {
    const Floats normal = (load(x + at) - load(mean + c)) * load(scale + c) + load(bias + c);
    store(y + at, max(least, shortcut ? normal + load(shortcut + at) : normal));
  });
}

// With s the standardised input: dx = weight / deviation * (g - mean(g) - s * mean(g s)).
template <int C>
void gradients_width(const BatchNormGradientJob& job, int threads) {
  const float *x = job.x.data, *y = job.y, *y_grad = job.y_grad, *mean = job.statistics, *inverse = mean + C;
  const int64_t size = size_of(job.x);
  // The first pass keeps the gradient before the ReLU, so that the second need not read y.
  float *x_grad = job.x_grad, *before_relu = job.shortcut_grad ? job.shortcut_grad : x_grad;
  double means[2 * C];
  channel_means<C>(size, threads, means, [=](int64_t at, int c, Floats& sum, Floats& products) {
    const Floats after = load(y_grad + at), g = y ? (load(y + at) <= 0 ? Floats{} : after) : after;
    store(before_relu + at, g);
    sum += g, products += g * (load(x + at) - load(mean + c));
  });
  float level[C], slope[C], scale[C];
  for (int c = 0; c < C; ++c) {
    level[c] = means[c], slope[c] = means[C + c] * inverse[c] * inverse[c], scale[c] = job.weight[c] * inverse[c];
    job.bias_grad[c] = means[c] * (size / C);
    job.weight_grad[c] = means[C + c] * inverse[c] * (size / C);
  }
  for_vectors<C>(size, threads, [=](int64_t at, int c) {
    const Floats g = load(before_relu + at), centred = load(x + at) - load(mean + c);
    store(x_grad + at, load(scale + c) * (g - load(level + c) - centred * load(slope + c)));
  });
}

}  // namespace

void UCL_ISA::batch_norm(const BatchNormJob& job, int threads) {
  with_width(job.x.channels, [&](auto width) { normalise_width<width>(job, threads); });
}

void UCL_ISA::batch_norm_gradients(const BatchNormGradientJob& job, int threads) {
  with_width(job.x.channels, [&](auto width) { gradients_width<width>(job, threads); });
}

}  // namespace ucl
