// Provides scratch memory and parallel loops.
#pragma once

#include <stdlib.h>
#include <sys/mman.h>

#include "api.h"
#include "interruption.h"
#include "simd.h"
#include "threads.h"

namespace ucl {
namespace {

// Owns uninitialised memory that is aligned to a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : data_((T*)aligned_alloc(64, round_up(count * sizeof(T) + 1, 64))) {
    if (!data_) throw_out_of_memory();
#ifdef MADV_HUGEPAGE
    // Large pages spare a large buffer most of its page faults.
    if (const size_t size = count * sizeof(T); size >= 1 << 22)
      madvise((void*)round_up((intptr_t)data_, 4096), size - 4096, MADV_HUGEPAGE);
#endif
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { free(data_); }
  operator T*() const { return data_; }
  T* get() const { return data_; }

 private:
  T* data_;
};

// Owns an object that is made later, or never.
template <class T>
class Lazy {
 public:
  Lazy() = default;
  Lazy(const Lazy&) = delete;
  ~Lazy() { delete object_; }
  template <class... Arguments>
  void make(Arguments&&... arguments) {
    delete object_, object_ = nullptr;
    object_ = new T(arguments...);
  }
  explicit operator bool() const { return object_; }
  T& operator*() const { return *object_; }
  T* operator->() const { return object_; }

 private:
  T* object_ = nullptr;
};

template <class T>
void fill(T* to, int64_t count, T value) {
  for (int64_t i = 0; i < count; ++i) to[i] = value;
}

// Waking a thread costs a few microseconds, so each must get about this many vector instructions.
constexpr double kWorkPerThread = 12000;

inline int threads_for(double work, int threads) {
  return int(max(1.0, min(double(threads), work / kWorkPerThread)));
}

// Hands out the items of a loop. A thread starts on its own share, which keeps the same rows in the
// same core's cache from one loop to the next, and then takes what is left of the others'.
class Items {
 public:
  static constexpr int kShares = 64;
  struct alignas(64) Share {
    int64_t next, end;
  };

  Items(Share* shares, int count, int thread) : shares_(shares), count_(count), at_(thread % count) {}

  bool next(int64_t& item) {
    stop_if_interrupted();
    for (; emptied_ < count_; ++emptied_, at_ = (at_ + 1) % count_) {
      item = __atomic_fetch_add(&shares_[at_].next, 1, __ATOMIC_RELAXED);
      if (item < shares_[at_].end) return true;
    }
    return false;
  }

 private:
  Share* shares_;
  int count_, at_, emptied_ = 0;
};

// Calls work(items) once on each thread; `work` sets up its scratch and then drains the items.
// A result must never depend on which thread took an item.
template <class Work>
void parallel(int threads, int64_t count, Work work) {
  threads = int(max<int64_t>(1, min<int64_t>(threads, count)));
  Items::Share shares[Items::kShares];
  const int n_shares = min(threads, Items::kShares);
  for (int s = 0; s < n_shares; ++s) shares[s] = {count * s / n_shares, count * (s + 1) / n_shares};
  if (threads == 1) return work(Items(shares, n_shares, 0));
  Interruption* const interruption = current_interruption();
  bool failed = false;
  int busy = 0;
  auto on_each = [&](int thread) {
    const InterruptibleScope scope(interruption);
    __atomic_fetch_add(&busy, 1, __ATOMIC_RELAXED);
    try {
      work(Items(shares, n_shares, thread));
    } catch (...) {  // no exception may leave a thread
      __atomic_store_n(&failed, true, __ATOMIC_RELAXED);
    }
    __atomic_fetch_sub(&busy, 1, __ATOMIC_RELAXED);
    if (thread == 0) watch_until_zero(busy);
  };
  run_on_threads(threads, [](void* call, int thread) { (*(decltype(on_each)*)call)(thread); }, &on_each);
  stop_if_interrupted();
  if (failed) throw_out_of_memory();  // nothing else throws
}

// Holds a lock for as long as it lives. It spins, so it suits only short, rare sections.
class SpinLock {
 public:
  explicit SpinLock(bool& flag) : flag_(flag) {
    while (__atomic_test_and_set(&flag_, __ATOMIC_ACQUIRE)) {
    }
  }
  ~SpinLock() { __atomic_clear(&flag_, __ATOMIC_RELEASE); }

 private:
  bool& flag_;
};

}  // namespace
}  // namespace ucl
