// Defines the Python module ucl_fast._native, which ucl_fast/_native.pyi describes.
#include "arrays.h"
#include "dlpack_vector.h"

namespace ucl {
namespace {

void scores(const Input& logits, const std::array<double, kTemperedScores>& temperatures, bool in_double,
            const std::array<std::optional<Output>, kScoreCount>& out, const std::optional<ArrayOf<int64_t>>& argmax,
            int threads) {
  ScoresJob job = {matrix_of(logits), {}, {}, nullptr, in_double};
  std::copy(temperatures.begin(), temperatures.end(), job.temperature);
  for (int score = 0; score < kScoreCount; ++score)
    if (out[score]) job.out[score] = reals_of(*out[score], job.logits.rows);
  job.argmax = sized(argmax, job.logits.rows);
  run(&Kernels::scores, job, threads);
}

// Returns float32 scores as new DLPack capsules, for a valid call under the default backend, and
// None for any other call. For a batch of 128 x 100, checking and allocating in Python would cost
// as much as the kernel.
nb::object everyday_scores(const Input& logits, const nb::tuple& kinds, double temperature, int threads) {
  const char* backend = getenv("UCL_FAST_BACKEND");
  if ((backend && *backend && strcmp(backend, "auto") && strcmp(backend, "native")) || logits.ndim() != 2 ||
      logits.dtype() != nb::dtype<float>() || logits.size() == 0 || !(temperature > 1e-30 && temperature < 1e30))
    return nb::none();
  ScoresJob job = {matrix_of(logits), {temperature, temperature, temperature}, {}, nullptr, false};
  nb::list outputs;
  for (const nb::handle given : kinds) {
    const int kind = nb::cast<int>(given);
    if (kind < 0 || kind >= kScoreCount || job.out[kind].data) return nb::none();
    outputs.append(new_float_vector(job.logits.rows, job.out[kind].data));
  }
  run(&Kernels::scores, job, threads);
  return outputs;
}

void task_confidence(const Input& logits, const ArrayOf<const double>& weight_norms,
                     const ArrayOf<const int64_t>& task_ends, const Output& out, int threads) {
  const Matrix z = matrix_of(logits);
  const TaskConfidenceJob job = {z, sized(weight_norms, z.cols), ends_of(task_ends, z.cols), reals_of(out, z.rows)};
  run(&Kernels::task_confidence, job, threads);
}

std::pair<bool, bool> assign(const Input& points, const Packed& centroids, const ArrayOf<int64_t>& labels,
                             const Output& distances, int threads) {
  const Batch x = batch_of(points);
  require(centroids.ndim() == points.ndim(), "points and centroids differ in dimensions");
  const int64_t k = cluster_count(centroids.shape(centroids.ndim() - 2)), n = x.size * x.first.rows;
  const bool in_double = dtype_of(centroids) == Dtype::f64;
  const AssignJob job = {x, reals(centroids, x.size * k * x.first.cols, in_double), k, in_double, sized(labels, n),
                         reals(distances, n, in_double)};
  const AssignReport report = run(&Kernels::assign, job, threads);
  return {report.is_finite, report.is_pruned};
}

void generalised_entropy(const Input& logits, const Input& largest, double gamma, const Output& out, int threads) {
  const GeneralisedEntropyJob job = {matrix_of(logits), matrix_of(largest), gamma, reals_of(out, logits.shape(0))};
  require(job.largest.rows == job.logits.rows && job.largest.cols <= job.logits.cols, "largest is not of the logits");
  run(&Kernels::generalised_entropy, job, threads);
}

const int64_t* ranks_in(const ArrayOf<const int64_t>& ranks, const Matrix& rows) {
  const auto is_inside = [&](int64_t k) { return k >= 1 && k <= rows.cols; };
  require(std::all_of(ranks.data(), ranks.data() + ranks.size(), is_inside), "a rank is out of range");
  return ranks.data();
}

void shape(const Input& rows, const ArrayOf<const int64_t>& kept, int rule, const Output& out, int threads) {
  const Matrix x = matrix_of(rows);
  require(rule >= 0 && rule < kRuleCount && out.ndim() == 2, "expected a rule, and two dimensions");
  const int64_t width = out.shape(1);
  require(rule == kRatio ? width == 1 : width > 0 && x.cols % width == 0, "the output has the wrong width");
  sized(kept, x.rows);
  run(&Kernels::shape, ShapingJob{x, ranks_in(kept, x), Rule(rule), width, reals_of(out, x.rows * width)}, threads);
}

void ranked(const Input& rows, const ArrayOf<const int64_t>& ranks, const Output& out, int threads) {
  const Matrix x = matrix_of(rows);
  const int64_t count = ranks.size();
  run(&Kernels::ranked, RanksJob{x, ranks_in(ranks, x), count, reals_of(out, x.rows * count)}, threads);
}

std::array<int64_t, 3> kmeans(const Input& points, const std::optional<ArrayOf<const double>>& weights,
                              const std::optional<Packed>& starts,
                              const std::optional<ArrayOf<const double>>& draws, int64_t n_clusters,
                                   int64_t n_runs, int64_t max_iter, double tol, bool spherical,
                              const Output& centroids, const ArrayOf<int64_t>& labels,
                              const ArrayOf<double>& inertia, const ArrayOf<int64_t>& n_iter, int threads) {
  KMeansJob job = {};
  const Batch& x = job.points = batch_of(points);
  const int64_t k = job.n_clusters = cluster_count(n_clusters), size = x.size * k * x.first.cols;
  const bool in_double = x.first.dtype == Dtype::f64;
  require(x.first.rows >= k && n_runs > 0, "expected a run, and a point for each cluster");
  job.n_runs = n_runs, job.max_iter = max_iter, job.tol = tol, job.spherical = spherical;
  job.weights = sized(weights, x.size * x.first.rows);
  if (starts) {
    job.starts = reals(*starts, size * n_runs, in_double);
  } else {
    require(draws && draws->ndim() == 3 && draws->shape(2) > 0, "expected starts or draws");
    job.n_trials = draws->shape(2);
    job.draws = sized(*draws, n_runs * k * job.n_trials);
  }
  job.centroids = reals(centroids, size, in_double);
  job.labels = sized(labels, x.size * x.first.rows);
  job.inertia = sized(inertia, x.size);
  job.n_iter = sized(n_iter, x.size);
  const KMeansReport report = run(&Kernels::kmeans, job, threads);
  return {report.bad_row, report.fewest_clusters, report.pruned_passes};
}

int64_t herd(const Input& features, const ArrayOf<const int64_t>& rows, const ArrayOf<const int64_t>& row_ends,
             const ArrayOf<const int64_t>& pick_ends, const ArrayOf<int64_t>& picks, int threads) {
  const HerdJob job = {matrix_of(features), int64_t(row_ends.size()), rows.data(), ends_of(row_ends, rows.size()),
                       ends_of(pick_ends, picks.size()), picks.data()};
  sized(pick_ends, job.n_classes);
  for (int64_t c = 0, row = 0, pick = 0; c < job.n_classes; row = job.row_ends[c], pick = job.pick_ends[c++])
    require(job.pick_ends[c] - pick <= job.row_ends[c] - row, "more picks than rows");
  row_numbers(rows, job.features);
  return run(&Kernels::herd, job, threads);
}

using Values = ArrayOf<const float>;
using Filled = ArrayOf<float>;

Activation activation_of(const Values& x) {
  require(x.ndim() == 4 && x.size() > 0, "expected four dimensions, none of them empty");
  require(x.shape(3) == 16 || x.shape(3) == 32 || x.shape(3) == 64, "expected 16, 32 or 64 channels");
  return {x.data(), int64_t(x.shape(0)), int64_t(x.shape(1)), int64_t(x.shape(2)), int64_t(x.shape(3))};
}

void convolve(const Values& x, const Values& filters, const std::optional<Values>& bias,
              const std::optional<Values>& shortcut, bool relu, const Filled& y, const std::optional<Values>& y_grad,
              const std::optional<Filled>& filters_grad, int threads) {
  const Activation input = activation_of(x);
  const int64_t c = input.channels, n = x.size();
  require(y_grad.has_value() == filters_grad.has_value(), "expected both gradients or neither");
  const ConvolutionJob job = {input, sized(filters, 9 * c * c), sized(bias, c), sized(shortcut, n), relu,
                              sized(y, n), sized(y_grad, n), sized(filters_grad, 9 * c * c)};
  run(&Kernels::convolve, job, threads);
}

void batch_norm(const Values& x, const std::optional<Values>& shortcut, const Values& weight, const Values& bias,
                const Filled& running_mean, const Filled& running_var, double momentum, double eps, bool relu,
                const Filled& y, const Filled& statistics, int threads) {
  const Activation input = activation_of(x);
  const int64_t c = input.channels, n = x.size();
  const BatchNormJob job = {input, sized(shortcut, n), sized(weight, c), sized(bias, c), sized(running_mean, c),
                            sized(running_var, c), momentum, eps, relu, sized(y, n), sized(statistics, 2 * c)};
  run(&Kernels::batch_norm, job, threads);
}

void batch_norm_gradients(const Values& y_grad, const Values& x, const std::optional<Values>& y,
                          const Values& statistics, const Values& weight, const Filled& x_grad,
                          const std::optional<Filled>& shortcut_grad, const Filled& weight_grad,
                          const Filled& bias_grad, int threads) {
  const Activation input = activation_of(x);
  const int64_t c = input.channels, n = x.size();
  const BatchNormGradientJob job = {input, sized(y_grad, n), sized(y, n), sized(statistics, 2 * c), sized(weight, c),
                                    sized(x_grad, n), sized(shortcut_grad, n), sized(weight_grad, c),
                                    sized(bias_grad, c)};
  run(&Kernels::batch_norm_gradients, job, threads);
}

}  // namespace
}  // namespace ucl

NB_MODULE(_native, m) {
  using namespace ucl;
  m.def("supported_isas", &supported_isas);
  m.def("active_isa", &active_isa);
  m.def("everyday_scores", &everyday_scores, array("logits"), "kinds"_a, "temperature"_a, "threads"_a);
  m.def("set_isa", &set_isa, "name"_a);
  m.def("scores", &scores, array("logits"), "temperatures"_a, "in_double"_a, array("out"), array("argmax").none(),
        "threads"_a);
  m.def("task_confidence", &task_confidence, array("logits"), array("weight_norms"), array("task_ends"), array("out"),
        "threads"_a);
  m.def("assign", &assign, array("points"), array("centroids"), array("labels"), array("distances"), "threads"_a);
  m.def("generalised_entropy", &generalised_entropy, array("logits"), array("largest"), "gamma"_a, array("out"),
        "threads"_a);
  m.def("shape", &shape, array("rows"), array("kept"), "rule"_a, array("out"), "threads"_a);
  m.def("ranked", &ranked, array("rows"), array("ranks"), array("out"), "threads"_a);
  bind_neighbours(m);
  bind_sparse(m);
  m.def("kmeans", &kmeans, array("points"), array("weights").none(), array("starts").none(), array("draws").none(),
        "n_clusters"_a, "n_runs"_a, "max_iter"_a, "tol"_a, "spherical"_a, array("centroids"), array("labels"),
        array("inertia"), array("n_iter"), "threads"_a);
  m.def("herd", &herd, array("features"), array("rows"), array("row_ends"), array("pick_ends"), array("picks"),
        "threads"_a);
  m.def("convolve", &convolve, array("x"), array("filters"), array("bias").none(), array("shortcut").none(), "relu"_a,
        array("y"), array("y_grad").none(), array("filters_grad").none(), "threads"_a);
  m.def("batch_norm", &batch_norm, array("x"), array("shortcut").none(), array("weight"), array("bias"),
        array("running_mean"), array("running_var"), "momentum"_a, "eps"_a, "relu"_a, array("y"), array("statistics"),
        "threads"_a);
  m.def("batch_norm_gradients", &batch_norm_gradients, array("y_grad"), array("x"), array("y").none(),
        array("statistics"), array("weight"), array("x_grad"), array("shortcut_grad").none(), array("weight_grad"),
        array("bias_grad"), "threads"_a);
}
