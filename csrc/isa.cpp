#include "isa.h"

namespace ucl::UCL_ISA {

const Kernels kernels = {scores, task_confidence, assign, kmeans, herd};

}
