// Converts Python's arrays to the views that the kernels take. ucl_fast.ops checks the user's
// input; the checks here only keep the kernels within their memory.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "dispatch.h"
#include "interruption.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ucl {

using Input = nb::ndarray<nb::ro, nb::device::cpu>;
using Packed = nb::ndarray<nb::ro, nb::device::cpu, nb::c_contig>;
using Output = nb::ndarray<nb::device::cpu, nb::c_contig>;
template <class T>
using ArrayOf = nb::ndarray<T, nb::device::cpu, nb::c_contig>;

inline void require(bool condition, const char* message) {
  if (!condition) throw nb::value_error(message);
}

template <class Array>
Dtype dtype_of(const Array& array) {
  const nb::dlpack::dtype type = array.dtype();
  if (type == nb::dtype<float>()) return Dtype::f32;
  if (type == nb::dtype<double>()) return Dtype::f64;
  if (type.bits == 16 && type.code == uint8_t(nb::dlpack::dtype_code::Float)) return Dtype::f16;
  if (type.bits == 16 && type.code == uint8_t(nb::dlpack::dtype_code::Bfloat)) return Dtype::bf16;
  throw nb::type_error("expected float16, bfloat16, float32 or float64");
}

inline Batch batch_of(const Input& array) {
  require(array.ndim() == 2 || array.ndim() == 3, "expected two or three dimensions");
  const size_t at = array.ndim() - 2;
  const int64_t cols = array.shape(at + 1);
  require(cols > 0, "expected at least one column");
  const Matrix first = {array.data(),    dtype_of(array), int64_t(array.shape(at)), cols,
                        array.stride(at), cols == 1 ? 1 : array.stride(at + 1)};
  return {first, at ? int64_t(array.shape(0)) : 1, at ? array.stride(0) : 0};
}

inline Matrix matrix_of(const Input& array) {
  require(array.ndim() == 2, "expected two dimensions");
  return batch_of(array).first;
}

// Returns the array's data, after checking that it has `size` elements.
template <class Array>
auto* sized(const Array& array, int64_t size) {
  require(int64_t(array.size()) == size, "an array has the wrong size");
  return array.data();
}

template <class Array>
auto* sized(const std::optional<Array>& array, int64_t size) {
  return array ? sized(*array, size) : nullptr;
}

// Returns the array's data, after checking its size and that it is float64 or float32 as asked.
template <class Array>
auto* reals(const Array& array, int64_t size, bool is_double) {
  require(dtype_of(array) == (is_double ? Dtype::f64 : Dtype::f32), "an array has the wrong type");
  return sized(array, size);
}

inline Reals reals_of(const Output& array, int64_t size) {
  const bool is_double = dtype_of(array) == Dtype::f64;
  return {reals(array, size, is_double), is_double};
}

inline int64_t cluster_count(int64_t count) {
  require(count > 0 && count < INT32_MAX, "expected 1 to 2**31 - 2 centroids");
  return count;
}

// Returns the ends of consecutive groups, after checking that they rise from 0 to `total`.
inline const int64_t* ends_of(const ArrayOf<const int64_t>& ends, int64_t total) {
  const int64_t *begin = ends.data(), *end = begin + ends.size();
  require(begin < end && begin[0] >= 0 && end[-1] == total && std::is_sorted(begin, end), "groups do not add up");
  return begin;
}

inline bool signal_handler_raised() {
  const nb::gil_scoped_acquire acquire;
  return PyErr_CheckSignals() != 0;
}

// Calls `work` without the GIL. If a Python signal handler raises meanwhile, `work` is stopped and
// that exception is passed on.
template <class Work>
auto interruptibly(Work work) {
  Interruption interruption(signal_handler_raised);
  try {
    const InterruptibleScope scope(&interruption);
    const nb::gil_scoped_release release;
    return work();
  } catch (const Interrupted&) {
    throw nb::python_error();
  }
}

// Runs a kernel of the active instruction set, interruptibly.
template <class Kernel, class Job>
auto run(Kernel Kernels::*kernel, const Job& job, int threads) {
  return interruptibly([&] { return (active_kernels().*kernel)(job, usable_threads(threads)); });
}

// Returns the row numbers, after checking that each is a row of `rows`.
inline const int64_t* row_numbers(const ArrayOf<const int64_t>& numbers, const Matrix& rows) {
  uint64_t outside = 0;
  for (const int64_t *i = numbers.data(), *end = i + numbers.size(); i < end; ++i)
    outside |= uint64_t(*i) | (uint64_t(rows.rows) - 1 - uint64_t(*i));
  require(outside >> 63 == 0, "a row is out of range");
  return numbers.data();
}

// Declares an array argument. Without noconvert, nanobind would fill a copy of a mismatched output.
constexpr auto array(const char* name) { return nb::arg(name).noconvert(); }

void bind_neighbours(nb::module_& m);
void bind_sparse(nb::module_& m);

}  // namespace ucl
