// The matrix products mma and wgmma, of float16 or bfloat16 into float32.
#pragma once

#include <cmath>

#include "memory.h"

inline double half_value(u16 bits, bool is_bfloat16) {
  return is_bfloat16 ? std::bit_cast<float>(u32(bits) << 16) : float(std::bit_cast<_Float16>(bits));
}

inline double without_low_bits(double x, int count) {
  return std::bit_cast<double>(std::bit_cast<u64>(x) >> count << count);
}

struct TensorCores : Memory {
  using Memory::Memory;

  // Adds a[k] * b[k][n] over eight k to each of eight sums. The terms are cut off one bit below the
  // last float32 bit of the largest, and their sum is rounded towards zero.
  void add_eight_terms(const double* a, const double (*b)[8], double* sums) {
    double terms[9][8], largest[8] = {}, exact[8] = {}, step[8], inverse[8], cut[8] = {};
    for (int k = 0; k < 9; k++)
      for (int n = 0; n < 8; n++) {
        terms[k][n] = k ? a[k - 1] * b[k - 1][n] : sums[n];
        largest[n] = std::max(largest[n], std::abs(terms[k][n]));
        exact[n] += terms[k][n];
      }
    for (int n = 0; n < 8; n++) {
      step[n] = without_low_bits(largest[n], 52) * 0x1p-24;
      inverse[n] = 1 / step[n];
    }
    for (int k = 0; k < 9; k++)
      for (int n = 0; n < 8; n++) cut[n] += __builtin_trunc(terms[k][n] * inverse[n]);
    for (int n = 0; n < 8; n++) {
      bool cuts = job.truncate && largest[n] && std::isfinite(exact[n]);
      sums[n] = cuts ? without_low_bits(cut[n] * step[n], 29) : float(exact[n]);
    }
  }

  // Adds a (16, 16) by (16, 8) product to the four inputs at `from`, or to zero if not `keep`, and
  // puts it in the four outputs at `to`.
  void multiply(double a[16][16], double b[16][8], int from, int to, bool keep, u32 undefined) {
    double sums[16][8];
    for (int i = 0; i < 4; i++) {
      undefined |= keep ? unknown(from + i) : 0;
      for (int l = 0; l < 32; l++)
        sums[l / 4 + i / 2 * 8][l % 4 * 2 + i % 2] =
            keep ? std::bit_cast<float>(u32(in(from + i)[l])) : 0;
    }
    for (int row = 0; row < 16; row++)
      for (int first = 0; first < 16; first += 8) add_eight_terms(a[row] + first, b + first, sums[row]);
    for (int i = 0; i < 4; i++) {
      for (int l = 0; l < 32; l++) {
        float sum = sums[l / 4 + i / 2 * 8][l % 4 * 2 + i % 2];
        out(to + i)[l] = sum != sum ? 0x7fffffff : std::bit_cast<u32>(sum);
      }
      define(to + i, ALL, undefined ? ALL : 0);
    }
  }

  // Reads the (16, 16) matrix in the first four inputs. Returns their undefined lanes.
  u32 left_operand(double a[16][16], bool is_bfloat16) {
    for (int i = 0; i < 4; i++)
      for (int e = 0; e < 64; e++)
        a[e / 8 + i % 2 * 8][e % 8 + i / 2 * 8] = half_value(in(i)[e / 2] >> e % 2 * 16, is_bfloat16);
    return unknown(0) | unknown(1) | unknown(2) | unknown(3);
  }

  void mma(const Instruction& op) {
    double a[16][16], b[16][8];
    u32 undefined = left_operand(a, op.mode) | unknown(4) | unknown(5);
    for (int i = 0; i < 2; i++)
      for (int e = 0; e < 64; e++)
        b[e % 8 + i * 8][e / 8] = half_value(in(4 + i)[e / 2] >> e % 2 * 16, op.mode);
    multiply(a, b, 6, 0, true, undefined);
  }

  // Reads 8 x 16 values of the matrix in shared memory that a descriptor points to, from row `first`
  // on, and calls put(row, k, value). The PTX ISA gives the fields and the swizzle.
  template <class F>
  u32 described(u64 descriptor, bool transposed, int first, bool is_bfloat16, F put) {
    auto field = [&](int shift) { return u32(descriptor >> shift & 0x3fff) << 4; };
    u32 width = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16, undefined = 0;
    u32 leading = field(16), stride = field(32);
    for (u32 i = 0; i < 16; i++) {
      u32 row = transposed ? first : first + i / 2, k = transposed ? i : i % 2 * 8, at = field(0);
      u32 half = width > 16 ? 16 : leading;
      if (!transposed) at += row / 8 * stride + row % 8 * width + k / 8 * half;
      else if (width == 16) at += row / 8 * stride + k % 8 * 16 + k / 8 * leading;
      else at += 2 * row / width * leading + 2 * row % width + k % 8 * width + k / 8 * stride;
      at ^= (at >> 7 & (width / 16 - 1)) << 4;
      Place place = locate(true, at, 16, 16);
      undefined |= read(place, 0, 16);
      warp->groups[1].back().push_back({pc, at, 16, {}});
      for (int e = 0; e < 8; e++) {
        double value = half_value(((u16*)place.data)[e], is_bfloat16);
        transposed ? put(e, k, value) : put(row - first, k + e, value);
      }
    }
    return undefined;
  }

  // Inputs: A (`size` registers), B, whether to keep D, and D.
  void wgmma(const Instruction& op) {
    double a[16][16], b[16][8];
    bool is_bfloat16 = op.mode & 1;
    u32 undefined = op.size == 4 ? left_operand(a, is_bfloat16) : 0;
    for (int top = 0; top < 16 && op.size == 1; top += 8)
      undefined |= described(in(0)[0], op.mode & 2, std::countr_zero(warp_bit) % 4 * 16 + top, is_bfloat16,
                             [&](int row, int k, double value) { a[top + row][k] = value; });
    for (int d = 0; d < op.n_outputs; d += 4) {
      u32 theirs = described(in(op.size)[0], op.mode & 4, 2 * d, is_bfloat16,
                             [&](int n, int k, double value) { b[k][n] = value; });
      multiply(a, b, op.size + 2 + d, d, in(op.size + 1)[0] & 1, undefined | theirs);
    }
  }
};
