// Reads rows of any float type and stride as contiguous float or double.
#pragma once

#include "api.h"
#include "parallel.h"
#include "simd.h"

namespace ucl {
namespace {

template <class T>
constexpr Dtype kDtype = sizeof(T) == 4 ? Dtype::f32 : Dtype::f64;

inline int64_t item_size(Dtype dtype) { return dtype == Dtype::f64 ? 8 : dtype == Dtype::f32 ? 4 : 2; }

inline Matrix matrix_of(const Batch& batch, int64_t index) {
  Matrix matrix = batch.first;
  matrix.data = (const char*)matrix.data + index * batch.stride * item_size(matrix.dtype);
  return matrix;
}

template <class T>
Matrix contiguous_matrix(const T* data, int64_t rows, int64_t cols) {
  return {data, kDtype<T>, rows, cols, cols, 1};
}

inline float float_from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

inline float float_from_half(uint16_t half) {
  const uint32_t sign = uint32_t(half & 0x8000) << 16, rest = half & 0x7fff;
  if (rest >= 0x7c00) return float_from_bits(sign | 0x7f800000 | rest << 13);
  if (rest >= 0x0400) return float_from_bits(sign | ((rest << 13) + (112u << 23)));
  return (sign ? -0x1p-24f : 0x1p-24f) * float(rest);
}

template <class From, class T, class Convert>
void convert_run(const From* from, int64_t stride, int64_t count, T* to, Convert convert) {
  if (stride == 1)
    for (int64_t j = 0; j < count; ++j) to[j] = T(convert(from[j]));
  else
    for (int64_t j = 0; j < count; ++j) to[j] = T(convert(from[j * stride]));
}

template <class T>
void convert_row(const Matrix& m, int64_t row, T* to) {
  const int64_t start = row * m.row_stride;
  const auto same = [](auto value) { return value; };
  switch (m.dtype) {
    case Dtype::f64:
      return convert_run((const double*)m.data + start, m.col_stride, m.cols, to, same);
    case Dtype::f32:
      return convert_run((const float*)m.data + start, m.col_stride, m.cols, to, same);
    case Dtype::bf16:
      return convert_run((const uint16_t*)m.data + start, m.col_stride, m.cols, to,
                         [](uint16_t bits) { return float_from_bits(uint32_t(bits) << 16); });
    case Dtype::f16:
      const uint16_t* from = (const uint16_t*)m.data + start;
      int64_t done = 0;
#if UCL_VECTOR_BYTES >= 32 || defined(UCL_NEON)
      if constexpr (sizeof(T) == 4)
        if (m.col_stride == 1)
          for (; done + 8 <= m.cols; done += 8) eight_halves_to_floats(from + done, to + done);
#endif
      return convert_run(from + done, m.col_stride, m.cols - done, to + done, float_from_half);
  }
}

// Prefetches up to a kilobyte at `start`; the processor's own prefetcher follows on from there.
UCL_INLINE void prefetch(const void* start, int64_t bytes) {
  for (int64_t at = 0; at < min<int64_t>(bytes, 1024); at += 64) __builtin_prefetch((const char*)start + at);
}

// Reads a matrix's rows for one thread. Rows that are already contiguous T are read in place;
// others are converted into one of `slots` rows of scratch, so the matrix is never copied whole.
template <class T>
class RowReader {
 public:
  explicit RowReader(const Matrix& matrix, int slots = 1)
      : matrix_(matrix),
        in_place_(matrix.dtype == kDtype<T> && matrix.col_stride == 1),
        scratch_(in_place_ ? 0 : slots * matrix.cols) {}

  UCL_INLINE const T* operator()(int64_t row, int slot = 0) {
    if (in_place_) return (const T*)matrix_.data + row * matrix_.row_stride;
    T* to = scratch_ + slot * matrix_.cols;
    convert_row(matrix_, row, to);
    return to;
  }

  UCL_INLINE void will_read(int64_t row) const {
    if (in_place_) prefetch((const T*)matrix_.data + row * matrix_.row_stride, matrix_.cols * sizeof(T));
  }

 private:
  const Matrix matrix_;
  const bool in_place_;
  Buffer<T> scratch_;
};

template <class T>
bool all_finite(const T* values, int64_t count) {
  Vec<T> zeros{};  // x * 0 is 0 for a finite x, and NaN otherwise
  int64_t j = 0;
  for (; j + kWidth<T> <= count; j += kWidth<T>) zeros += load(values + j) * T(0);
  zeros += load_first(values + j, int(count - j)) * T(0);
  return sum_lanes(zeros) == 0;
}

// Writes one value in the output's type, unless the output is not wanted.
inline void put(const Reals& out, int64_t index, double value) {
  if (!out.data) return;
  if (out.is_double)
    ((double*)out.data)[index] = value;
  else
    ((float*)out.data)[index] = float(value);
}

}  // namespace
}  // namespace ucl
