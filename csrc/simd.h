// Defines vectors of the build's width, in GCC/Clang vector extensions. All intrinsics are here.
#pragma once

#include <stdint.h>
#include <string.h>

#include <type_traits>
#include <utility>

#ifdef UCL_EMULATE_AVX512
#include "../tests/avx512_emulation.h"
#elif UCL_VECTOR_BYTES >= 32
#include <immintrin.h>
#elif defined(UCL_NEON)
#include <arm_neon.h>
#endif

#define UCL_INLINE inline __attribute__((always_inline))
#define UCL_UNROLL _Pragma("GCC unroll 16")

namespace ucl {
namespace {

constexpr int kBytes = UCL_VECTOR_BYTES;
#if UCL_VECTOR_BYTES == 64 || defined(UCL_NEON)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
constexpr double kInf = __builtin_inf();
constexpr double kNaN = __builtin_nan("");

template <class T>
struct VecOf {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <class T>
using Vec = typename VecOf<T>::type;
template <class V>
using Lane = std::remove_cv_t<std::remove_reference_t<decltype(std::declval<V>()[0])>>;
template <class T>
constexpr int kWidth = kBytes / sizeof(T);
template <class T>
using Bits = Vec<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

using Floats = Vec<float>;
using Doubles = Vec<double>;
using Ints = Vec<int32_t>;
constexpr int kLanes = kWidth<float>;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// max and min return `b` when either side is NaN, as the x86 instructions do.
template <class V>
UCL_INLINE V max(V a, V b) {
#if UCL_VECTOR_BYTES == 64
  if constexpr (std::is_same_v<V, Floats>) return _mm512_max_ps(a, b);
#elif UCL_VECTOR_BYTES == 32
  if constexpr (std::is_same_v<V, Floats>) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}

template <class V>
UCL_INLINE V min(V a, V b) {
#if UCL_VECTOR_BYTES == 64
  if constexpr (std::is_same_v<V, Floats>) return _mm512_min_ps(a, b);
#elif UCL_VECTOR_BYTES == 32
  if constexpr (std::is_same_v<V, Floats>) return _mm256_min_ps(a, b);
#endif
  return a < b ? a : b;
}

template <class T>
UCL_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T>
UCL_INLINE Vec<T> load(const T* from) {
  Vec<T> v;
  memcpy(&v, from, kBytes);
  return v;
}

template <class T>
UCL_INLINE void store(T* to, Vec<T> v) {
  memcpy(to, &v, kBytes);
}

template <class T>
UCL_INLINE Vec<T> lane_numbers() {
  Vec<T> v{};
  UCL_UNROLL for (int i = 0; i < kWidth<T>; ++i) v[i] = T(i);
  return v;
}

// Loads the first `count` lanes, and puts `fill` in the rest. No memory past them is touched.
template <class T>
UCL_INLINE Vec<T> load_first(const T* from, int count, T fill = 0) {
#if UCL_VECTOR_BYTES == 64
  const unsigned words = (1u << (count * sizeof(T) / 4)) - 1;
  return (Vec<T>)_mm512_mask_loadu_ps((Floats)splat(fill), (__mmask16)words, from);
#elif UCL_VECTOR_BYTES == 32
  const Ints words = lane_numbers<int32_t>() < int32_t(count * sizeof(T) / 4);
  const Ints loaded = (Ints)_mm256_maskload_ps((const float*)from, (__m256i)words);
  return (Vec<T>)(loaded | ((Ints)splat(fill) & ~words));
#else
  Vec<T> v = splat(fill);
  UCL_UNROLL for (int i = 0; i < kWidth<T>; ++i) if (i < count) v[i] = from[i];
  return v;
#endif
}

// Loads kWidth<double> values of either type as doubles.
UCL_INLINE Doubles load_doubles(const double* from) { return load(from); }
UCL_INLINE Doubles load_doubles(const float* from) {
#if UCL_VECTOR_BYTES == 32
  return _mm256_cvtps_pd(_mm_loadu_ps(from));
#elif defined(UCL_NEON)
  return (Doubles)vcvt_f64_f32(vld1_f32(from));
#else
  typedef float Half __attribute__((vector_size(kBytes / 2)));
  Half half;
  memcpy(&half, from, sizeof half);
  return __builtin_convertvector(half, Doubles);
#endif
}

// Bit i tells whether lane i of a comparison of 32-bit lanes is true.
UCL_INLINE unsigned true_lanes(Ints mask) {
#if UCL_VECTOR_BYTES == 64
  return _mm512_movepi32_mask((__m512i)mask);
#elif UCL_VECTOR_BYTES == 32
  return _mm256_movemask_ps((Floats)mask);
#elif defined(UCL_NEON)
  return vaddvq_s32((int32x4_t)(mask & Ints{1, 2, 4, 8}));
#else
  unsigned bits = 0;
  UCL_UNROLL for (int i = 0; i < kLanes; ++i) bits |= unsigned(mask[i]) & (1u << i);
  return bits;
#endif
}

// Stops the compiler from sorting interleaved chains of instructions back into one after another.
template <class V>
UCL_INLINE void keep_in_order([[maybe_unused]] V& v) {
#if UCL_VECTOR_BYTES >= 32 && !defined(UCL_EMULATE_AVX512)
  asm volatile("" : "+v"(v));
#endif
}

template <class F>
UCL_INLINE void for_each_bit(unsigned bits, F visit) {
  for (; bits; bits &= bits - 1) visit(__builtin_ctz(bits));
}

UCL_INLINE Floats sqrt(Floats v) {
  UCL_UNROLL for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
}

#if UCL_VECTOR_BYTES >= 32
// Returns the sum of the two products of the int16 pairs in each lane.
UCL_INLINE Ints pair_products(Ints a, Ints b) {
#if UCL_VECTOR_BYTES == 32
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#endif
}

// Returns sum plus pair_products. The additions here are in assembly because GCC otherwise copies
// each sum to another register at each step.
UCL_INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
#if defined(UCL_EMULATE_AVX512)
  sum += pair_products(a, b);
#elif defined(UCL_VNNI)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(pair_products(a, b)));
#endif
  return sum;
}

// Adds to each int16 of `sum`, with wrapping, two products of a's unsigned and b's signed bytes.
UCL_INLINE Ints add_byte_pair_products(Ints sum, Ints a, Ints b) {
#if UCL_VECTOR_BYTES == 32
  const Ints products = (Ints)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
#else
  const Ints products = (Ints)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
#endif
#ifdef UCL_EMULATE_AVX512
  sum = (Ints)((Vec<uint16_t>)sum + (Vec<uint16_t>)products);
#else
  asm("vpaddw %1, %0, %0" : "+v"(sum) : "v"(products));
#endif
  return sum;
}

UCL_INLINE void eight_halves_to_floats(const uint16_t* from, float* to) {
  _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from)));
}
#elif defined(UCL_NEON)
UCL_INLINE void eight_halves_to_floats(const uint16_t* from, float* to) {
  const float16x8_t halves = vreinterpretq_f16_u16(vld1q_u16(from));
  vst1q_f32(to, vcvt_f32_f16(vget_low_f16(halves))), vst1q_f32(to + 4, vcvt_high_f32_f16(halves));
}
#endif

// add_quad_products returns sum plus the four products of a's and b's bytes in each lane. They are
// signed, but for a's on x86.
#if defined(UCL_VNNI) && !defined(UCL_EMULATE_AVX512)
#define UCL_QUAD_PRODUCTS
constexpr bool kIsFirstByteUnsigned = true;

UCL_INLINE Ints add_quad_products(Ints sum, Ints a, Ints b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#elif defined(UCL_NEON)
#define UCL_QUAD_PRODUCTS
constexpr bool kIsFirstByteUnsigned = false;

UCL_INLINE Ints add_quad_products(Ints sum, Ints a, Ints b) {
  const int8x16_t left = (int8x16_t)a, right = (int8x16_t)b;
#ifdef UCL_NEON_DOT
  return (Ints)vdotq_s32((int32x4_t)sum, left, right);
#else  // Two products of bytes from -127 to 127 fit an int16.
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right));
  return (Ints)vpadalq_s16((int32x4_t)sum, pairs);
#endif
}
#endif

// Returns the source of a lane, in one stage of a butterfly between vectors kStep apart. Long steps
// swap 128-bit blocks and short ones interleave inside a block, so that each is one instruction on
// x86 and on Arm.
template <int kCount, int kBlock, int kStep>
constexpr int butterfly_source(int lane, bool high) {
  if (kStep >= kBlock) return (lane & kStep ? kCount + lane - kStep : lane) + (high ? kStep : 0);
  const int inside = lane % kBlock;
  return lane - inside + inside / 2 + (high ? kBlock / 2 : 0) + (inside % 2 ? kCount : 0);
}

template <int kStep, bool kHigh, class V, int... kLane>
UCL_INLINE V butterfly(V a, V b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(
      a, b, butterfly_source<sizeof...(kLane), 16 / sizeof(Lane<V>), kStep>(kLane, kHigh)...);
}

template <int kStep, bool kHigh, class V>
UCL_INLINE V butterfly(V a, V b) {
  return butterfly<kStep, kHigh>(a, b, std::make_integer_sequence<int, kWidth<Lane<V>>>{});
}

// Transposes a square of vectors in place.
template <class V, int kStep = kWidth<Lane<V>> / 2>
UCL_INLINE void transpose(V* v) {
  UCL_UNROLL for (int i = 0; i < kWidth<Lane<V>>; ++i) {
    if (i & kStep) continue;
    const V a = v[i], b = v[i + kStep];
    v[i] = butterfly<kStep, false>(a, b);
    v[i + kStep] = butterfly<kStep, true>(a, b);
  }
  if constexpr (kStep > 1) transpose<V, kStep / 2>(v);
}

// Lane i of the result is vector i of a square, reduced. This costs about three instructions a
// vector, where reducing each by itself costs a chain of them.
template <class V, class Op, int kStep = kWidth<Lane<V>> / 2>
UCL_INLINE V reduce_each(const V* v, Op op) {
  V halved[kStep];
  UCL_UNROLL for (int i = 0; i < kStep; ++i)
    halved[i] = op(butterfly<kStep, false>(v[i], v[i + kStep]), butterfly<kStep, true>(v[i], v[i + kStep]));
  if constexpr (kStep > 1) return reduce_each<V, Op, kStep / 2>(halved, op);
  return halved[0];
}

template <class V>
UCL_INLINE V sum_each(const V* v) {
  return reduce_each(v, [](V a, V b) { return a + b; });
}

template <class V>
UCL_INLINE V max_each(const V* v) {
  return reduce_each(v, [](V a, V b) { return max(a, b); });
}

template <class V, class Op, int kStep = kWidth<Lane<V>> / 2>
UCL_INLINE Lane<V> reduce_lanes(V v, Op op) {
  v = op(butterfly<kStep, false>(v, v), butterfly<kStep, true>(v, v));
  if constexpr (kStep > 1) return reduce_lanes<V, Op, kStep / 2>(v, op);
  return v[0];
}

template <class V>
UCL_INLINE Lane<V> sum_lanes(V v) {
  return reduce_lanes(v, [](V a, V b) { return a + b; });
}

template <class V>
UCL_INLINE Lane<V> max_lanes(V v) {
  return reduce_lanes(v, [](V a, V b) { return max(a, b); });
}

}  // namespace
}  // namespace ucl
