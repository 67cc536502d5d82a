// Creates a float32 vector as a DLPack capsule, in one allocation.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdlib>
#include <new>

namespace ucl {

// The first three fields are DLPack's DLManagedTensor, and the values follow the struct.
struct alignas(64) ManagedVector {
  nanobind::dlpack::dltensor tensor;
  void* context;
  void (*deleter)(ManagedVector*);
  int64_t size, stride;
};

inline nanobind::object new_float_vector(int64_t size, void*& data) {
  if (size > INT64_MAX / 8) throw std::bad_alloc();
  void* memory = aligned_alloc(64, sizeof(ManagedVector) + (size + 15) / 16 * 64);
  if (!memory) throw std::bad_alloc();
  auto* vector = new (memory) ManagedVector{{}, nullptr, [](ManagedVector* self) { free(self); }, size, 1};
  vector->tensor.data = data = vector + 1;
  vector->tensor.device = {nanobind::device::cpu::value, 0};
  vector->tensor.ndim = 1;
  vector->tensor.dtype = nanobind::dtype<float>();
  vector->tensor.shape = &vector->size;
  vector->tensor.strides = &vector->stride;
  // Whoever takes the tensor renames the capsule, and calls the deleter later.
  PyObject* capsule = PyCapsule_New(vector, "dltensor", [](PyObject* self) {
    if (PyCapsule_IsValid(self, "dltensor")) free(PyCapsule_GetPointer(self, "dltensor"));
  });
  if (!capsule) {
    free(memory);
    throw nanobind::python_error();
  }
  return nanobind::steal(capsule);
}

}  // namespace ucl
