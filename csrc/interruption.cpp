// Implements interruption.h.
#include "interruption.h"

#include <sched.h>
#include <time.h>

namespace ucl {
namespace {

constexpr double kSecondsBetweenQuestions = 0.1;

thread_local Interruption* current = nullptr;

// This clock is read for every item of a loop, and need only be right to a few milliseconds.
#ifdef CLOCK_MONOTONIC_COARSE
constexpr clockid_t kCheapClock = CLOCK_MONOTONIC_COARSE;
#else
constexpr clockid_t kCheapClock = CLOCK_MONOTONIC;
#endif

double now(clockid_t clock = kCheapClock) {
  timespec time;
  clock_gettime(clock, &time);
  return double(time.tv_sec) + 1e-9 * double(time.tv_nsec);
}

}  // namespace

Interruption::Interruption(bool (*ask)()) : ask_(ask), caller_(pthread_self()), asked_(now()) {}

bool Interruption::has_come() {
  if (pthread_equal(pthread_self(), caller_) && !seen_ && now() > asked_ + kSecondsBetweenQuestions) {
    __atomic_store_n(&seen_, ask_(), __ATOMIC_RELAXED);
    asked_ = now();
  }
  return __atomic_load_n(&seen_, __ATOMIC_RELAXED);
}

InterruptibleScope::InterruptibleScope(Interruption* interruption) : outer_(current) { current = interruption; }

InterruptibleScope::~InterruptibleScope() { current = outer_; }

Interruption* current_interruption() { return current; }

void stop_if_interrupted() {
  if (current && current->has_come()) throw Interrupted{};
}

void watch_until_zero(const int& busy_threads) {
  const double start = now(CLOCK_MONOTONIC);
  while (__atomic_load_n(&busy_threads, __ATOMIC_RELAXED) > 0 && current && !current->has_come()) {
    const double waited = now(CLOCK_MONOTONIC) - start;
    const timespec pause = {0, 200'000};
    if (waited > 0.01) nanosleep(&pause, nullptr);
    else if (waited > 1e-4) sched_yield();
  }
}

}  // namespace ucl
