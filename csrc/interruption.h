// Lets Ctrl-C stop any kernel. A kernel runs without the GIL, so Python cannot raise inside it.
// Each loop of parallel.h calls stop_if_interrupted between its items, and so does any loop that
// can run long within one item. That unwinds the kernel, whose outputs are then thrown away.
//
// Nothing here is inline, since the kernels are built for several instruction sets.
#pragma once

#include <pthread.h>

namespace ucl {

struct Interrupted {};

// Watches for Ctrl-C during one call. Only the calling thread asks Python, ten times a second.
class Interruption {
 public:
  explicit Interruption(bool (*ask)());
  bool has_come();

 private:
  bool (*ask_)();
  const pthread_t caller_;
  double asked_;
  bool seen_ = false;
};

// Makes this thread stop for `interruption`, for as long as the scope lives.
class InterruptibleScope {
 public:
  explicit InterruptibleScope(Interruption* interruption);
  InterruptibleScope(const InterruptibleScope&) = delete;
  ~InterruptibleScope();

 private:
  Interruption* outer_;
};

Interruption* current_interruption();
void stop_if_interrupted();  // throws Interrupted

// Keeps the calling thread watching for Ctrl-C while the others finish their last items.
void watch_until_zero(const int& busy_threads);

}  // namespace ucl
