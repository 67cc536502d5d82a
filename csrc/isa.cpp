// Collects one instruction set's kernels, in the order of `Kernels` in api.h.
#include "isa.h"

namespace ucl::UCL_ISA {

const Kernels kernels = {scores, task_confidence, generalised_entropy, shape, ranked, assign, bank_bytes, prepare_bank,
                         neighbours, graph_bytes, encode_graph, plant, descend, measure_links,
                         kmeans, sparse_squares, sparse_distances, sparse_means,
                         herd, convolve, batch_norm, batch_norm_gradients};

}
