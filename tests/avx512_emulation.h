// The AVX-512 intrinsics that csrc/simd.h uses, lane by lane, after Intel's pseudo-code.
// `make test-avx512-emulated` builds with these, so that a processor with only AVX2 can run the
// 16-lane kernels.
#pragma once

#include <immintrin.h>

namespace {

typedef int32_t EmulatedInts __attribute__((vector_size(64)));
typedef int16_t EmulatedShorts __attribute__((vector_size(64)));

inline __m512 emulated_mask_loadu_ps(__m512 rest, __mmask16 mask, const void* from) {
  float lanes[16];
  memcpy(lanes, &rest, 64);
  for (int i = 0; i < 16; ++i)
    if (mask >> i & 1) memcpy(lanes + i, (const char*)from + 4 * i, 4);
  memcpy(&rest, lanes, 64);
  return rest;
}

inline __mmask16 emulated_movepi32_mask(__m512i v) {
  unsigned mask = 0;
  for (int i = 0; i < 16; ++i) mask |= unsigned(((EmulatedInts)v)[i] < 0) << i;
  return __mmask16(mask);
}

inline EmulatedInts emulated_madd_epi16(__m512i left, __m512i right) {
  const EmulatedShorts a = (EmulatedShorts)left, b = (EmulatedShorts)right;
  EmulatedInts sums = {};
  for (int i = 0; i < 16; ++i) sums[i] = a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
  return sums;
}

inline EmulatedShorts emulated_maddubs_epi16(__m512i left, __m512i right) {
  uint8_t a[64];
  int8_t b[64];
  memcpy(a, &left, 64), memcpy(b, &right, 64);
  EmulatedShorts sums = {};
  for (int i = 0; i < 32; ++i) {
    const int sum = a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
    sums[i] = int16_t(sum > 32767 ? 32767 : sum < -32768 ? -32768 : sum);
  }
  return sums;
}

}  // namespace

#define _mm512_max_ps(a, b) ((a) > (b) ? (a) : (b))
#define _mm512_min_ps(a, b) ((a) < (b) ? (a) : (b))
#define _mm512_madd_epi16 emulated_madd_epi16
#define _mm512_maddubs_epi16 emulated_maddubs_epi16
#define _mm512_mask_loadu_ps emulated_mask_loadu_ps
#define _mm512_movepi32_mask emulated_movepi32_mask
