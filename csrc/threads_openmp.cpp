// Implements threads.h on the OpenMP runtime that torch has loaded, so that both share one set of
// threads.
#include <omp.h>

#include "threads.h"

namespace ucl {

void run_on_threads(int threads, void (*work)(void*, int), void* context) {
#pragma omp parallel num_threads(threads)
  work(context, omp_get_thread_num());
}

}  // namespace ucl
