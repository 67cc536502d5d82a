// Provides the "screen": a fast, low-precision dot product with a known error bound.
//
// A row x is stored as its norm and a code: x / |x| * kCodeNorm, rounded to int16. x86 multiplies
// int16 pairs at twice its float rate, and Cauchy-Schwarz keeps a sum of products inside int32.
// Rounding moves a code by at most sqrt(d) / 2, so the product of two codes gives the cosine of
// their rows within about sqrt(d) / kCodeNorm. Whatever that leaves open, the callers decide exactly.
// On Arm an int16 product is no faster than a float one, so there and in the portable build the
// codes stay floats.
#pragma once

#include "distance.h"
#include "parallel.h"

namespace ucl {
namespace {

constexpr float kCodeNorm = 32000;

#if UCL_VECTOR_BYTES >= 32
using Code = int32_t;
constexpr int kPerCode = 2;

// Returns the code of 2 * kLanes values. Feature j shares its lane with feature j + kLanes.
UCL_INLINE Vec<Code> encode(const float* values, float scale) {
  const auto rounded = [&](int at) { return (Vec<uint32_t>)(load(values + at) * scale + 0x1.8p23f); };
  return (Vec<Code>)((rounded(0) & 0xffff) | rounded(kLanes) << 16);
}

UCL_INLINE Vec<Code> add_products(Vec<Code> sum, Vec<Code> a, Vec<Code> b) { return add_pair_products(sum, a, b); }
#else
using Code = float;
constexpr int kPerCode = 1;

UCL_INLINE Vec<Code> encode(const float* values, float scale) { return load(values) * scale; }
UCL_INLINE Vec<Code> add_products(Vec<Code> sum, Vec<Code> a, Vec<Code> b) { return sum + a * b; }
#endif

// A tile holds kTile rows, one in each lane, so that taking a minimum over centroids needs no step
// across lanes. A panel is as many centroids as the remaining registers can hold sums for.
constexpr int kTileVectors = 2;
constexpr int kTile = kTileVectors * kLanes;
constexpr int kPanel = kRegisters == 32 ? 10 : 5;

// Holds the sizes of a row's code, and the bound on the error of a cosine from two codes.
struct CodeShape {
  explicit CodeShape(int64_t n_features)
      : features(n_features),
        padded(round_up(features, kPerCode * kLanes)),
        width(padded / kPerCode),
        steps(width - kLanes + min<int64_t>(kLanes, features - (padded - kPerCode * kLanes))) {
    const double rounding = kPerCode == 2 ? __builtin_sqrt(double(features)) * 0.5 / kCodeNorm : features * 0x1p-24;
    cosine_error = float((2 + rounding) * rounding * (1 + sum_error(features)) + 0x1p-19);
  }

  int64_t features;
  int64_t padded;  // features, with zeros up to whole vectors of codes
  int64_t width;   // codes in a row
  int64_t steps;   // the codes that can be nonzero
  float cosine_error;
};

// Encodes rows as (x - centre) * gain. A centre near the data keeps the screen's error small beside
// the distances, and the gain keeps squares inside float's range.
template <class T>
class Encoder {
 public:
  Encoder(const CodeShape& shape, const T* centre, T gain)
      : shape_(shape), centre_(centre), gain_(gain), values_(kLanes * shape.padded) {
    fill<float>(values_, kLanes * shape.padded, 0);
  }

  // Writes the codes of up to kLanes rows, `width` apart, and returns their norms. A row that is
  // too large to encode, or not finite, gets a code of zeros and a NaN norm.
  template <class Row>
  UCL_INLINE Floats operator()(Row row, int count, Code* codes) {
    Floats squares[kLanes];
    for (int r = 0; r < count; ++r) squares[r] = place(row(r), values_ + r * shape_.padded);
    for (int r = count; r < kLanes; ++r) squares[r] = Floats{};
    const Floats sums = sum_each(squares);
    const Floats norms = sums < 1e36f ? max(splat(kTinyNorm), sqrt(sums)) : splat(float(kNaN));
    float scales[kLanes];
    store(scales, kCodeNorm / norms);
    const int64_t width = shape_.width;
    for (int r = 0; r < count; ++r, codes += width) {
      const float *values = values_ + r * shape_.padded, scale = scales[r];
      if (scale != scale)
        fill<Code>(codes, width, 0);
      else
        for (int64_t j = 0; j < width; j += kLanes) store(codes + j, encode(values + j * kPerCode, scale));
    }
    return norms;
  }

  static constexpr float kTinyNorm = 1e-12f;  // shorter rows count as this long

 private:
  UCL_INLINE Floats place(const T* x, float* to) const {
    const int64_t d = shape_.features;
    const T *centre = centre_, gain = gain_;
    Floats a{}, b{};
    if constexpr (sizeof(T) == 4) {
      const auto take = [&](int64_t at, Floats v) {
        v *= gain;
        store(to + at, v);
        return v * v;
      };
      int64_t j = 0;
      for (; j + 2 * kLanes <= d; j += 2 * kLanes) {
        a += take(j, load(x + j) - load(centre + j));
        b += take(j + kLanes, load(x + j + kLanes) - load(centre + j + kLanes));
      }
      if (j + kLanes <= d) a += take(j, load(x + j) - load(centre + j)), j += kLanes;
      if (j < d) b += take(j, load_first(x + j, int(d - j)) - load_first(centre + j, int(d - j)));
    } else {
      for (int64_t j = 0; j < d; ++j) to[j] = float((x[j] - centre[j]) * gain);
      for (int64_t j = 0; j < d; j += kLanes) a += load(to + j) * load(to + j);
    }
    return a + b;
  }

  const CodeShape shape_;
  const T* centre_;
  const T gain_;
  Buffer<float> values_;
};

// Transposes the codes of kLanes rows so that each row has a lane: vector j goes to to[j * stride].
template <class Row, class V>
UCL_INLINE void put_in_lanes(Row codes_of, int64_t width, V* to, int stride) {
  const Lane<V>* rows[kLanes];
  UCL_UNROLL for (int r = 0; r < kLanes; ++r) rows[r] = codes_of(r);
  for (int64_t j = 0; j < width; j += kLanes) {
    V square[kLanes];
    UCL_UNROLL for (int r = 0; r < kLanes; ++r) square[r] = load(rows[r] + j);
    transpose(square);
    UCL_UNROLL for (int r = 0; r < kLanes; ++r) to[(j + r) * stride] = square[r];
  }
}

// Writes `start` plus the products of a tile with consecutive panels. This is the inner loop of
// assignment and herding, and it is never inlined, so that it has all registers to itself.
template <int kVectors, int kCount>
__attribute__((noinline)) void multiply(const Vec<Code>* tile, const Code* panel, int64_t n_panels, int64_t steps,
                                        Code start, Vec<Code>* products) {
  for (; n_panels > 0; --n_panels) {
    Vec<Code> sums[kCount][kVectors];
    UCL_UNROLL for (int p = 0; p < kCount; ++p) {
      UCL_UNROLL for (int v = 0; v < kVectors; ++v) sums[p][v] = splat(start);
    }
    const Vec<Code>* rows = tile;
    _Pragma("GCC unroll 4") for (int64_t j = 0; j < steps; ++j, rows += kVectors, panel += kCount) {
      Vec<Code> held[kVectors];
      UCL_UNROLL for (int v = 0; v < kVectors; ++v) held[v] = rows[v];
      UCL_UNROLL for (int p = 0; p < kCount; ++p) {
        const Vec<Code> other = splat(panel[p]);
        UCL_UNROLL for (int v = 0; v < kVectors; ++v) sums[p][v] = add_products(sums[p][v], held[v], other);
      }
    }
    UCL_UNROLL for (int p = 0; p < kCount; ++p) {
      UCL_UNROLL for (int v = 0; v < kVectors; ++v) *products++ = sums[p][v];
    }
  }
}

}  // namespace
}  // namespace ucl
