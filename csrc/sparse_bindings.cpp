// Adds the steps of sparse K-means to ucl_fast._native.
#include "arrays.h"

namespace ucl {
namespace {

// Holds a CSR matrix whose structure has been checked, and keeps its arrays alive.
class Csr {
 public:
  Csr(const ArrayOf<const double>& values, const ArrayOf<const int32_t>& columns, const ArrayOf<const int64_t>& starts,
      int64_t width)
      : values_(values), columns_(columns), starts_(starts) {
    const int32_t* column = sized(columns, values.size());
    int32_t lowest = 0, highest = 0;
    for (size_t at = 0, size = values.size(); at < size; ++at)
      lowest = std::min(lowest, column[at]), highest = std::max(highest, column[at]);
    require(lowest >= 0 && highest < width, "a column of the sparse matrix is out of range");
    x_ = {values.data(), column, ends_of(starts, values.size()), int64_t(starts.size()) - 1, width};
  }

  bool squares(const ArrayOf<double>& squares, int threads) const {
    double* out = sized(squares, x_.rows);
    return interruptibly([&] { return active_kernels().sparse_squares(x_, out, usable_threads(threads)); });
  }

  void distances(const ArrayOf<const double>& row_squares, const ArrayOf<const double>& table,
                 const ArrayOf<const double>& centroid_squares, const ArrayOf<int64_t>& labels,
                 const ArrayOf<double>& least, const ArrayOf<double>& errors, const std::optional<ArrayOf<double>>& all,
                 int threads) const {
    const int64_t n = x_.rows, k = cluster_count(centroid_squares.size());
    const SparseDistancesJob job = {x_, sized(row_squares, n), sized(table, x_.cols * k), centroid_squares.data(), k,
                                    sized(labels, n), sized(least, n), sized(errors, n), sized(all, n * k)};
    run(&Kernels::sparse_distances, job, threads);
  }

  void means(const ArrayOf<const int64_t>& labels, const ArrayOf<const double>& weights, bool spherical, bool in_float,
             const ArrayOf<double>& table, const ArrayOf<double>& centroid_squares, const ArrayOf<double>& shifts,
             int threads) const {
    const int64_t n = x_.rows, k = cluster_count(centroid_squares.size());
    const SparseMeansJob job = {x_, sized(labels, n), sized(weights, n), k, spherical, in_float,
                                sized(table, x_.cols * k), centroid_squares.data(), sized(shifts, k)};
    run(&Kernels::sparse_means, job, threads);
  }

 private:
  const ArrayOf<const double> values_;
  const ArrayOf<const int32_t> columns_;
  const ArrayOf<const int64_t> starts_;
  SparseMatrix x_;
};

}  // namespace

void bind_sparse(nb::module_& m) {
  nb::class_<Csr>(m, "Csr")
      .def(nb::init<const ArrayOf<const double>&, const ArrayOf<const int32_t>&, const ArrayOf<const int64_t>&, int64_t>(),
           array("values"), array("columns"), array("starts"), "width"_a)
      .def("squares", &Csr::squares, array("squares"), "threads"_a)
      .def("distances", &Csr::distances, array("row_squares"), array("table"), array("centroid_squares"), array("labels"),
           array("least"), array("errors"), array("all").none(), "threads"_a)
      .def("means", &Csr::means, array("labels"), array("weights"), "spherical"_a, "in_float"_a, array("table"),
           array("centroid_squares"), array("shifts"), "threads"_a);
}

}  // namespace ucl
