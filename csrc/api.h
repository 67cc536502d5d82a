// Declares the jobs that the bindings hand to the kernels. It holds plain data only: every
// instruction set includes this file, and an inline function here could be linked in its AVX-512
// form for all of them.
#pragma once

#include <stdint.h>

namespace ucl {

enum class Dtype { f16, bf16, f32, f64 };

// Views a matrix in the caller's memory. Strides count elements.
struct Matrix {
  const void* data;
  Dtype dtype;
  int64_t rows, cols, row_stride, col_stride;
};

// Views `size` matrices of one shape, which lie `stride` elements apart.
struct Batch {
  Matrix first;
  int64_t size, stride;
};

// Points to a contiguous float32 or float64 output. `data` is null if the output is not wanted.
struct Reals {
  void* data;
  bool is_double;
};

enum Score { kMaxSoftmax, kEnergy, kEntropy, kMaxLogit, kScoreCount };
constexpr int kTemperedScores = 3;  // the first three take a temperature

struct ScoresJob {
  Matrix logits;
  double temperature[kTemperedScores];
  Reals out[kScoreCount];
  int64_t* argmax;
  bool in_double;
};

struct TaskConfidenceJob {
  Matrix logits;
  const double* weight_norms;
  const int64_t* task_ends;
  Reals out;
};

struct GeneralisedEntropyJob {
  Matrix logits;
  Matrix largest;  // each row's counted logits in falling order; unused if all classes count
  double gamma;
  Reals out;
};

enum Rule { kPrune, kBinarise, kSharpen, kScale, kRatio, kRuleCount };

// Each shaped row is cut into `width` equal runs, whose means form a row of `out`. For kRatio, a
// row of `out` is one number.
struct ShapingJob {
  Matrix rows;
  const int64_t* kept;  // for each row, from 1 to its length
  Rule rule;
  int64_t width;
  Reals out;
};

// `out` is (rows, n_ranks). Rank 1 is a row's largest value.
struct RanksJob {
  Matrix rows;
  const int64_t* ranks;
  int64_t n_ranks;
  Reals out;
};

// Centroids are contiguous, and they and the distances are float64 if `in_double`, else float32.
struct AssignJob {
  Batch points;
  const void* centroids;
  int64_t n_clusters;
  bool in_double;
  int64_t* labels;
  void* distances;
};

struct AssignReport {
  bool is_finite;  // whether all centroids are
  bool is_pruned;  // whether a problem took the search of pruning.h
};

// Describes a bank: the `count` rows of `rows` that `ids` names. `prepared` holds their codes, in
// bank_bytes() bytes that are aligned to 64.
struct BankJob {
  Matrix rows;
  const int64_t* ids;
  int64_t count;
  bool cosine;
  bool coarse;  // whether to use int8 codes, if the processor multiplies those faster
  void* prepared;
};

// Searches for the `count` distinct rows of `queries` that `at` names. Every row of `queries` has a
// sorted list of k indices and distances, and the bank's rows are merged into it.
struct NeighboursJob {
  BankJob bank;
  Matrix queries;
  const int64_t* at;
  int64_t count, k;
  bool others_only;  // whether query i must skip row i of the bank
  int64_t* indices;
  double* distances;
};

// Describes an NN-descent graph. The bank is all rows in their order, and its memory has
// graph_bytes() bytes. Each row has a list of `width` links, a multiple of 16, sorted by distance.
struct DescentJob {
  BankJob bank;
  int64_t width, round;
  int32_t* links;
  float* distances;
};

struct KMeansJob {
  Batch points;
  const double* weights;  // (batch, n_samples), or null for all ones
  int64_t n_clusters, n_runs, max_iter;
  double tol;
  bool spherical;
  const void* starts;   // (batch, n_runs, n_clusters, n_features), or null to seed from `draws`
  const double* draws;  // (n_runs, n_clusters, n_trials), uniform in [0, 1)
  int64_t n_trials;
  // These receive each problem's best run. Centroids are float64 for float64 points, else float32.
  void* centroids;
  int64_t* labels;
  double* inertia;
  int64_t* n_iter;
};

struct KMeansReport {
  int64_t bad_row;  // the first row that is not finite, counted through the batch, or -1
  int64_t fewest_clusters;
  int64_t pruned_passes;
};

// Views a matrix in CSR form. Row i has the entries [starts[i], starts[i + 1]).
struct SparseMatrix {
  const double* values;
  const int32_t* columns;
  const int64_t* starts;
  int64_t rows, cols;
};

// `table` holds the centroids as (columns, n_clusters). Each row gets its nearest centroid, the
// squared distance to it, and a bound on that distance's rounding.
struct SparseDistancesJob {
  SparseMatrix points;
  const double *row_squares, *table, *centroid_squares;
  int64_t n_clusters;
  int64_t* labels;
  double *least, *errors;
  double* all;  // (rows, n_clusters) squared distances, or null
};

// Moves the centroids in `table` to their clusters' means, or to those means' directions.
struct SparseMeansJob {
  SparseMatrix points;
  const int64_t* labels;
  const double* weights;
  int64_t n_clusters;
  bool spherical;
  bool in_float;  // whether to round the centroids to float32
  double *table, *centroid_squares, *shifts;
};

// Class c is rows[row_ends[c - 1] : row_ends[c]], and fills picks[pick_ends[c - 1] : pick_ends[c]].
struct HerdJob {
  Matrix features;
  int64_t n_classes;
  const int64_t *rows, *row_ends, *pick_ends;
  int64_t* picks;
};

// Views a contiguous array (images, height, width, channels), with 16, 32 or 64 channels. A job's
// other activations have this shape too.
struct Activation {
  const float* data;
  int64_t images, height, width, channels;
};

// The convolution has stride 1 and a zero padding of one pixel. Filters are (3, 3, input channels,
// output channels).
struct ConvolutionJob {
  Activation x;
  const float *filters, *bias, *shortcut;  // the last two may be null
  bool relu;
  float* y;
  const float* y_grad;  // the gradient of the bare convolution's output, or null
  float* filters_grad;  // is filled only if there is a y_grad
};

struct BatchNormJob {
  Activation x;
  const float *shortcut, *weight, *bias;  // the shortcut may be null
  float *running_mean, *running_var;
  double momentum, eps;
  bool relu;
  float *y, *statistics;  // the batch's means, and then its inverse deviations
};

struct BatchNormGradientJob {
  Activation x;
  const float *y_grad, *y, *statistics, *weight;  // y is null with no ReLU
  float *x_grad, *shortcut_grad, *weight_grad, *bias_grad;  // the shortcut's may be null
};

// Holds the entry points of one instruction set's build.
struct Kernels {
  void (*scores)(const ScoresJob&, int threads);
  void (*task_confidence)(const TaskConfidenceJob&, int threads);
  void (*generalised_entropy)(const GeneralisedEntropyJob&, int threads);
  void (*shape)(const ShapingJob&, int threads);
  void (*ranked)(const RanksJob&, int threads);
  AssignReport (*assign)(const AssignJob&, int threads);
  int64_t (*bank_bytes)(int64_t count, int64_t features, bool coarse);
  bool (*prepare_bank)(const BankJob&, int threads);  // false if a row is not finite
  int64_t (*neighbours)(const NeighboursJob&, int threads);  // returns the number of exact distances
  int64_t (*graph_bytes)(int64_t count, int64_t features);
  void (*encode_graph)(const BankJob&, int threads);
  void (*plant)(const DescentJob&, int64_t n_trees, int threads);
  void (*descend)(const DescentJob&, int threads);
  void (*measure_links)(const DescentJob&, const int64_t* at, int64_t count, int64_t k, int64_t* indices,
                        double* distances, int threads);
  KMeansReport (*kmeans)(const KMeansJob&, int threads);
  bool (*sparse_squares)(const SparseMatrix&, double* squares, int threads);  // true if a row repeats a column
  void (*sparse_distances)(const SparseDistancesJob&, int threads);
  void (*sparse_means)(const SparseMeansJob&, int threads);
  int64_t (*herd)(const HerdJob&, int threads);  // the first row that is not finite, or -1
  void (*convolve)(const ConvolutionJob&, int threads);
  void (*batch_norm)(const BatchNormJob&, int threads);
  void (*batch_norm_gradients)(const BatchNormGradientJob&, int threads);
};

[[noreturn]] void throw_out_of_memory();

}  // namespace ucl
