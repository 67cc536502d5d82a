#include "isa.h"

namespace ucl::UCL_ISA {

const Kernels kernels = {scores, task_confidence, generalised_entropy, assign, kth_distance, kmeans, herd,
                         convolve, filter_gradient, batch_norm, batch_norm_gradients};

}
