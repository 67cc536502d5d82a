// Implements threads.h on threads of our own, for macOS. There torch brings its own OpenMP runtime,
// and a second one would abort the process.
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "threads.h"

namespace ucl {
namespace {

// Runs one job after another on a thread of its own.
class Worker {
 public:
  explicit Worker(int number) : thread_([this, number] { serve(number); }) {}

  ~Worker() {
    start(nullptr, nullptr);
    thread_.join();
  }

  void start(void (*work)(void*, int), void* context) {
    work_ = work, context_ = context;
    set_busy(true);
  }

  // Loops follow each other closely, so this spins for a moment before it sleeps.
  void wait_until(bool busy) {
    const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
    while (is_busy_ != busy && std::chrono::steady_clock::now() < until) std::this_thread::yield();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return is_busy_ == busy; });
  }

 private:
  void serve(int number) {
    for (wait_until(true); work_; wait_until(true)) work_(context_, number), set_busy(false);
  }

  void set_busy(bool busy) {
    const std::lock_guard lock(mutex_);
    is_busy_ = busy;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> is_busy_{false};
  void (*work_)(void*, int) = nullptr;
  void* context_ = nullptr;
  std::thread thread_;  // last, since it starts at once
};

// Holds the workers of one calling thread, so that callers never wait for each other.
struct Pool {
  ~Pool() {
    if (getpid() == owner) return;
    for (auto& worker : workers) (void)worker.release();  // a fork has no threads to join
  }

  const pid_t owner = getpid();
  std::vector<std::unique_ptr<Worker>> workers;
};

}  // namespace

void run_on_threads(int threads, void (*work)(void*, int), void* context) {
  thread_local Pool pool;
  auto& workers = pool.workers;
  while (int(workers.size()) < threads - 1) workers.push_back(std::make_unique<Worker>(int(workers.size()) + 1));
  for (int i = 0; i < threads - 1; ++i) workers[i]->start(work, context);
  work(context, 0);
  for (int i = 0; i < threads - 1; ++i) workers[i]->wait_until(false);
}

}  // namespace ucl
