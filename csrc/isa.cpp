#include "isa.h"

namespace ucl::UCL_ISA {

const Kernels kernels = {scores, task_confidence, generalised_entropy, assign, bank_bytes, prepare_bank, neighbours,
                         kmeans, herd, convolve, filter_gradient, batch_norm, batch_norm_gradients};

}
