#include "isa.h"

namespace ucl::UCL_ISA {

const Kernels kernels = {scores, task_confidence, generalised_entropy, assign, kth_distance, kmeans, herd};

}
