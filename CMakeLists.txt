cmake_minimum_required(VERSION 3.18...3.30)
project(ucl_fast LANGUAGES CXX)

option(UCL_EMULATE_AVX512 "Build the AVX-512 kernels from AVX2 instructions, for tests" OFF)
option(UCL_SANITIZE "Build with AddressSanitizer and UBSan, for tests" OFF)
# On Linux we share torch's OpenMP runtime. On macOS a second one would clash with it.
option(UCL_OWN_THREADS "Run on threads of our own, and not on OpenMP's" ${APPLE})

if(NOT IS_DIRECTORY "${PROJECT_SOURCE_DIR}/ucl_fast/kernels")
  message(FATAL_ERROR
    "ucl_fast/kernels must be a symbolic link to ../kernels, or the wheel would have no Triton "
    "kernels. Clone again with: git clone -c core.symlinks=true")
endif()
if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernels use vector extensions: build with GCC 12 or Clang 14, or later.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

if(UCL_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

nanobind_add_module(_native NOMINSIZE
  csrc/bindings.cpp csrc/neighbour_bindings.cpp csrc/sparse_bindings.cpp
  csrc/dispatch.cpp csrc/interruption.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)
if(UCL_OWN_THREADS)
  target_sources(_native PRIVATE csrc/threads_pool.cpp)
else()
  find_package(OpenMP REQUIRED)
  target_sources(_native PRIVATE csrc/threads_openmp.cpp)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
endif()

# Builds the kernels for one instruction set. csrc/dispatch.cpp chooses among them at run time.
function(add_isa name vector_bytes)
  add_library(${name} OBJECT
    csrc/isa.cpp csrc/assign.cpp csrc/batch_norm.cpp csrc/convolution.cpp
    csrc/generalised_entropy.cpp csrc/herd.cpp csrc/kmeans.cpp csrc/neighbours.cpp
    csrc/nn_descent.cpp csrc/scores.cpp csrc/shaping.cpp csrc/sparse_kmeans.cpp
    csrc/task_confidence.cpp)
  target_compile_definitions(${name} PRIVATE UCL_ISA=${name} UCL_VECTOR_BYTES=${vector_bytes})
  target_compile_options(${name} PRIVATE
    -Wall -Wextra -Wno-psabi -fno-math-errno -ffp-contract=fast -fopenmp-simd ${ARGN}
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")  # GCC 12's own headers raise these
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_isa(portable 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(vnni_flags -mavx512vnni)
  if(UCL_EMULATE_AVX512)
    set(avx512_flags -DUCL_EMULATE_AVX512)
    set(vnni_flags "")
    target_compile_definitions(_native PRIVATE UCL_EMULATE_AVX512)
  endif()
  add_isa(avx2 32 ${avx2_flags})
  add_isa(avx512 64 ${avx2_flags} ${avx512_flags})
  add_isa(avx512vnni 64 ${avx2_flags} ${avx512_flags} ${vnni_flags} -DUCL_VNNI)
  target_compile_definitions(_native PRIVATE UCL_X86)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon 16 -DUCL_NEON)
  add_isa(neondot 16 -DUCL_NEON -DUCL_NEON_DOT -march=armv8.2-a+dotprod)
  target_compile_definitions(_native PRIVATE UCL_ARM)
endif()

install(TARGETS _native LIBRARY DESTINATION ucl_fast)
