// Defines the two kinds of integer codes that a bank of rows can have, and their product.
//
// A kind gives its `Word`, the features in a word, and how far a row may be scaled before rounding.
// Products are summed over a segment of words at a time, in the lanes of `Sum`, and then widened.
#pragma once

#include "screen.h"

namespace ucl {
namespace {

// Selects the codes of screen.h: int16 on x86, and floats elsewhere.
struct FineCodes {
  using Word = Code;
  using Sum = Code;
  static constexpr int kPerWord = kPerCode, kBias = 0, kSegment = 1 << 30;
  static float scale(const float*, int64_t, float norm, float) { return kCodeNorm / norm; }
  UCL_INLINE static Vec<Word> add(Vec<Word> sum, Vec<Word> bank, Vec<Word> query) {
    return add_products(sum, bank, query);
  }
  UCL_INLINE static Vec<Word> widen(Vec<Word> sum) { return sum; }
};

// CoarseCodes are bytes, which multiply at least twice as fast and have a hundred times the error.
// On x86 the instructions need one side unsigned, so the bank's codes have kBias added.
#if defined(UCL_QUAD_PRODUCTS)
struct CoarseCodes {
  using Word = int32_t;
  using Sum = int32_t;
  static constexpr int kPerWord = 4, kBias = kIsFirstByteUnsigned ? 128 : 0, kSegment = 1 << 30;
  static float scale(const float*, int64_t, float, float largest) { return 127 / largest; }
  UCL_INLINE static Ints add(Ints sum, Ints bank, Ints query) { return add_quad_products(sum, bank, query); }
  UCL_INLINE static Ints widen(Ints sum) { return sum; }
};
#elif UCL_VECTOR_BYTES >= 32
// Without VNNI, bytes are multiplied into int16. Codes up to 63 keep each pair of products from
// saturating. The sums may wrap on the way, and are right in the end if the true one fits: each
// half of a word has 96 features in a segment, and their length is kept under 181 = sqrt(2^15).
struct CoarseCodes {
  using Word = int32_t;
  using Sum = uint16_t;
  static constexpr int kPerWord = 4, kBias = 128, kSegment = 48;

  static float scale(const float* values, int64_t padded, float, float largest) {
    float longest = 0;
    for (int64_t first = 0; first < padded; first += kPerWord * kSegment) {
      Floats halves[2] = {};
      for (int64_t j = first; j < min(padded, first + kPerWord * kSegment); j += kPerWord * kLanes) {
        UCL_UNROLL for (int part = 0; part < kPerWord; ++part)
          halves[part / 2] += load(values + j + part * kLanes) * load(values + j + part * kLanes);
      }
      longest = max(longest, max(sum_lanes(halves[0]), sum_lanes(halves[1])));
    }
    return min(176 / __builtin_sqrtf(longest), 63 / largest);  // rounding adds up to sqrt(96) / 2
  }

  UCL_INLINE static Ints add(Ints sum, Ints bank, Ints query) { return add_byte_pair_products(sum, bank, query); }
  UCL_INLINE static Ints widen(Ints sum) { return pair_products(sum, splat<int32_t>(0x10001)); }
};
#else
using CoarseCodes = FineCodes;
#endif

template <class Codes>
constexpr int64_t count_segments(int64_t width) {
  return ceil_div(width, Codes::kSegment);
}

// Writes, for each segment of a query's code, the first sum that cancels the bank's bias.
template <class Codes, class Word = typename Codes::Word>
UCL_INLINE void find_starts(const Word* code, int64_t width, Word* starts) {
  for (int64_t first = 0; first < width; first += Codes::kSegment, ++starts) {
    *starts = 0;
    if constexpr (Codes::kBias) {
      Ints sum{};
      for (int64_t j = first; j < min<int64_t>(width, first + Codes::kSegment); j += kLanes)
        sum = Codes::add(sum, (Ints)splat(0x01010101u * Codes::kBias), load(code + j));
      using Sums = Vec<typename Codes::Sum>;
      *starts = reduce_lanes((Ints)(-(Sums)sum), [](Ints a, Ints b) { return (Ints)((Sums)a + (Sums)b); });
    }
  }
}

// Multiplies kCount codes, `width` apart, with those of a panel. `starts` holds what find_starts
// gives for each. This is the inner loop, and it is never inlined, so that it has all registers to
// itself. With kFetches, it also fetches half a panel's bytes at `ahead`, spread over its work.
template <class Codes, int kCount, int kVectors, class Word, bool kFetches = false>
__attribute__((noinline)) void multiply_codes(const Vec<Word>* panel, const Word* codes, int64_t width,
                                              const Word* starts, Vec<Word>* products, const char* ahead = nullptr) {
  const int64_t segments = count_segments<Codes>(width);
  for (int64_t segment = 0, j = 0; segment < segments; ++segment) {
    Vec<Word> sums[kCount][kVectors];
    UCL_UNROLL for (int q = 0; q < kCount; ++q) {
      UCL_UNROLL for (int v = 0; v < kVectors; ++v) sums[q][v] = splat(starts[q * segments + segment]);
    }
    const int64_t end = min<int64_t>(width, j + Codes::kSegment);
    _Pragma("GCC unroll 2") for (; j < end; ++j, panel += kVectors) {
      if constexpr (kFetches)
        for (int at = 0; at < kVectors * kBytes / 2; at += 64) __builtin_prefetch(ahead + j * (kVectors * kBytes / 2) + at);
      Vec<Word> held[kVectors];
      UCL_UNROLL for (int v = 0; v < kVectors; ++v) held[v] = panel[v];
      UCL_UNROLL for (int q = 0; q < kCount; ++q) {
        const Vec<Word> word = splat(codes[q * width + j]);
        UCL_UNROLL for (int v = 0; v < kVectors; ++v) sums[q][v] = Codes::add(sums[q][v], held[v], word);
      }
    }
    UCL_UNROLL for (int q = 0; q < kCount; ++q) {
      UCL_UNROLL for (int v = 0; v < kVectors; ++v) {
        Vec<Word>& product = products[q * kVectors + v];
        product = segment ? product + Codes::widen(sums[q][v]) : Codes::widen(sums[q][v]);
      }
    }
  }
}

}  // namespace
}  // namespace ucl
