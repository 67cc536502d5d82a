// Declares the kernels of one instruction set. CMake compiles their sources once for each UCL_ISA.
// Those sources keep their helpers in anonymous namespaces and use no STL code, so that the linker
// has no shared inline function to merge across instruction sets.
#pragma once

#include "api.h"

namespace ucl::UCL_ISA {

void scores(const ScoresJob&, int threads);
void task_confidence(const TaskConfidenceJob&, int threads);
void generalised_entropy(const GeneralisedEntropyJob&, int threads);
void shape(const ShapingJob&, int threads);
void ranked(const RanksJob&, int threads);
AssignReport assign(const AssignJob&, int threads);
int64_t bank_bytes(int64_t count, int64_t features, bool coarse);
bool prepare_bank(const BankJob&, int threads);
int64_t neighbours(const NeighboursJob&, int threads);
int64_t graph_bytes(int64_t count, int64_t features);
void encode_graph(const BankJob&, int threads);
void plant(const DescentJob&, int64_t n_trees, int threads);
void descend(const DescentJob&, int threads);
void measure_links(const DescentJob&, const int64_t* at, int64_t count, int64_t k, int64_t* indices,
                   double* distances, int threads);
KMeansReport kmeans(const KMeansJob&, int threads);
bool sparse_squares(const SparseMatrix&, double* squares, int threads);
void sparse_distances(const SparseDistancesJob&, int threads);
void sparse_means(const SparseMeansJob&, int threads);
int64_t herd(const HerdJob&, int threads);
void convolve(const ConvolutionJob&, int threads);
void batch_norm(const BatchNormJob&, int threads);
void batch_norm_gradients(const BatchNormGradientJob&, int threads);

extern const Kernels kernels;

}  // namespace ucl::UCL_ISA
