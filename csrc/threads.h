// Runs a function on several threads. Nothing here is inline, since the kernels are built for
// several instruction sets.
#pragma once

namespace ucl {

// Calls work(context, thread) on up to `threads` threads, and returns when all have finished. The
// caller is thread 0. `work` must not throw.
void run_on_threads(int threads, void (*work)(void* context, int thread), void* context);

}  // namespace ucl
