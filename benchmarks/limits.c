// These loops reach the machine's limits. limits.py builds them for the processor that it runs on.
#include <stdint.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
#define LANES (BYTES / 4)
// There must be more independent chains than latency times ports, and fewer than registers.
#define CHAINS 12

typedef float Floats __attribute__((vector_size(BYTES), aligned(4)));

// Reads `count` floats, `repeats` times.
float read_all(const float* data, int64_t count, int repeats, int threads) {
  float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
    Floats sums[8] = {0};
    for (int r = 0; r < repeats; ++r) {
#pragma omp for schedule(static) nowait
      for (int64_t i = 0; i < count / (8 * LANES); ++i) {
        const Floats* block = (const Floats*)data + 8 * i;
        for (int line = 0; line < 8 * BYTES; line += 64) __builtin_prefetch((const char*)block + 4096 + line);
        for (int j = 0; j < 8; ++j) sums[j] += block[j];
      }
    }
    for (int j = 0; j < 8; ++j)
      for (int lane = 0; lane < LANES; ++lane) total += sums[j][lane];
  }
  return total;
}

// Runs float32 multiply-adds in registers, and returns how many it did.
double multiply_add(int64_t steps, int threads, float* sink) {
#pragma omp parallel num_threads(threads)
  {
    const Floats factor = (Floats){0} + sink[0], term = factor / 3;
    Floats chains[CHAINS];
    for (int j = 0; j < CHAINS; ++j) chains[j] = term + (float)j;
    for (int64_t i = 0; i < steps; ++i)
      for (int j = 0; j < CHAINS; ++j) chains[j] = chains[j] * factor + term;
    for (int j = 1; j < CHAINS; ++j) chains[0] += chains[j];
#pragma omp critical
    for (int lane = 0; lane < LANES; ++lane) sink[1] += chains[0][lane];
  }
  return (double)steps * CHAINS * LANES * threads;
}
