// Adds the exact neighbour search and NN-descent to ucl_fast._native.
#include <memory>
#include <numeric>

#include "arrays.h"

namespace ucl {
namespace {

int64_t bank_bytes(int64_t count, int64_t features, bool coarse) {
  return active_kernels().bank_bytes(cluster_count(count), features, coarse);
}

BankJob bank_of(const Input& bank, const ArrayOf<const int64_t>& ids, bool cosine, bool coarse,
                const ArrayOf<uint8_t>& prepared) {
  const Matrix rows = matrix_of(bank);
  require(uintptr_t(prepared.data()) % 64 == 0, "expected memory that is aligned to 64 bytes");
  return {rows, row_numbers(ids, rows), int64_t(ids.size()), cosine, coarse,
          sized(prepared, bank_bytes(ids.size(), rows.cols, coarse))};
}

bool prepare_bank(const Input& bank, const ArrayOf<const int64_t>& ids, bool cosine, bool coarse,
                  const ArrayOf<uint8_t>& prepared, int threads) {
  return run(&Kernels::prepare_bank, bank_of(bank, ids, cosine, coarse, prepared), threads);
}

int64_t neighbours(const Input& bank, const ArrayOf<const int64_t>& ids, bool cosine, bool coarse,
                   const ArrayOf<uint8_t>& prepared, const Input& queries, const ArrayOf<const int64_t>& at,
                   bool others_only, const ArrayOf<int64_t>& indices, const ArrayOf<double>& distances, int threads) {
  const Matrix x = matrix_of(queries);
  require(at.size() > 0 && indices.ndim() == 2 && indices.shape(1) > 0, "expected a query, and lists of k >= 1");
  const int64_t k = indices.shape(1);
  const NeighboursJob job = {bank_of(bank, ids, cosine, coarse, prepared), x, row_numbers(at, x), int64_t(at.size()),
                             k, others_only, sized(indices, x.rows * k), sized(distances, x.rows * k)};
  require(job.bank.rows.cols == x.cols, "queries and bank differ in features");
  return run(&Kernels::neighbours, job, threads);
}

// Owns an NN-descent graph: the rows' codes and their lists of links. These never leave C++, and so
// need no checks.
class Descent {
 public:
  Descent(const Input& rows, bool cosine, int threads)
      : kernels_(active_kernels()), rows_(rows), threads_(usable_threads(threads)) {
    const Matrix x = matrix_of(rows);
    require(x.rows > 0 && x.rows < 1 << 30 && x.cols <= 65536, "expected under 2**30 rows of up to 65,536 features");
    memory_.reset(aligned_alloc(64, (kernels_.graph_bytes(x.rows, x.cols) + 63) / 64 * 64));
    if (!memory_) throw std::bad_alloc();
    ids_.resize(x.rows);
    std::iota(ids_.begin(), ids_.end(), 0);
    job_.bank = {x, ids_.data(), x.rows, cosine, true, memory_.get()};
    widen(16);
    interruptibly([&] { kernels_.encode_graph(job_.bank, threads_); });
  }

  void widen(int64_t width) {
    require(width >= job_.width && width % 16 == 0, "expected a multiple of 16, and no less than before");
    std::vector<int32_t> links(job_.bank.count * width, -1);
    std::vector<float> distances(links.size(), __builtin_inff());
    for (int64_t i = 0; i < job_.bank.count; ++i)
      for (int64_t j = 0, at = i * job_.width; j < job_.width; ++j)  // each link is marked as new
        links[i * width + j] = links_[at + j] | 1, distances[i * width + j] = distances_[at + j];
    links_.swap(links), distances_.swap(distances);
    job_.width = width, job_.links = links_.data(), job_.distances = distances_.data();
  }

  void plant(int64_t n_trees) {
    ++job_.round;
    interruptibly([&] { kernels_.plant(job_, std::max<int64_t>(n_trees, 0), threads_); });
  }

  void descend() {
    ++job_.round;
    interruptibly([&] { kernels_.descend(job_, threads_); });
  }

  void measure(const ArrayOf<const int64_t>& at, const ArrayOf<int64_t>& indices, const ArrayOf<double>& distances) {
    require(indices.ndim() == 2 && indices.shape(1) > 0, "expected lists of k >= 1");
    const int64_t k = indices.shape(1), *rows = row_numbers(at, job_.bank.rows);
    sized(indices, job_.bank.count * k), sized(distances, job_.bank.count * k);
    interruptibly([&] { kernels_.measure_links(job_, rows, at.size(), k, indices.data(), distances.data(), threads_); });
  }

 private:
  const Kernels& kernels_;
  const Input rows_;  // keeps alive the memory that the job points to
  const int threads_;
  std::unique_ptr<void, void (*)(void*)> memory_{nullptr, free};
  std::vector<int64_t> ids_;
  std::vector<int32_t> links_;
  std::vector<float> distances_;
  DescentJob job_ = {};
};

}  // namespace

void bind_neighbours(nb::module_& m) {
  m.def("bank_bytes", &bank_bytes, "count"_a, "features"_a, "coarse"_a);
  m.def("prepare_bank", &prepare_bank, array("bank"), array("ids"), "cosine"_a, "coarse"_a, array("prepared"),
        "threads"_a);
  m.def("neighbours", &neighbours, array("bank"), array("ids"), "cosine"_a, "coarse"_a, array("prepared"),
        array("queries"), array("at"), "others_only"_a, array("indices"), array("distances"), "threads"_a);
  nb::class_<Descent>(m, "Descent")
      .def(nb::init<const Input&, bool, int>(), array("rows"), "cosine"_a, "threads"_a)
      .def("widen", &Descent::widen, "width"_a)
      .def("plant", &Descent::plant, "n_trees"_a)
      .def("descend", &Descent::descend)
      .def("measure", &Descent::measure, array("at"), array("indices"), array("distances"));
}

}  // namespace ucl
