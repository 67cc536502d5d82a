// Detects the processor's instruction sets, and keeps the one whose kernels run.
#include "dispatch.h"

#include <pthread.h>

#if defined(UCL_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include <atomic>
#include <new>
#include <stdexcept>

namespace ucl {

namespace avx512vnni { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace neondot { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
namespace portable { extern const Kernels kernels; }

namespace {

struct Isa {
  const char* name;
  const Kernels* kernels;
};

std::vector<Isa> detect() {
  std::vector<Isa> found;
#ifdef UCL_X86
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C too.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef UCL_EMULATE_AVX512
  const bool has_avx512 = has_avx2, has_vnni = has_avx2;
#else
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
#endif
  if (has_vnni) found.push_back({"avx512vnni", &avx512vnni::kernels});
  if (has_avx512) found.push_back({"avx512", &avx512::kernels});
  if (has_avx2) found.push_back({"avx2", &avx2::kernels});
#elif defined(UCL_ARM)
#if defined(__linux__)
  const bool has_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  const bool has_dot = true;  // since the M1
#else
  const bool has_dot = false;
#endif
  if (has_dot) found.push_back({"neondot", &neondot::kernels});
  found.push_back({"neon", &neon::kernels});
#endif
  found.push_back({"portable", &portable::kernels});
  return found;
}

const std::vector<Isa> isas = detect();
std::atomic<const Isa*> active{&isas.front()};

// Threads do not survive a fork, and a child that asks for them waits for ever.
std::atomic<bool> forked{false};
[[maybe_unused]] const int fork_watch = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : isas) names.emplace_back(isa.name);
  return names;
}

std::string active_isa() { return active.load()->name; }

void set_isa(const std::string& name) {
  std::string known;
  for (const Isa& isa : isas) {
    if (name == isa.name) {
      active = &isa;
      return;
    }
    known += (known.empty() ? "" : ", ") + std::string(isa.name);
  }
  throw std::invalid_argument("instruction set '" + name + "' is not one of this processor's: " + known);
}

const Kernels& active_kernels() { return *active.load()->kernels; }

int usable_threads(int wanted) { return forked || wanted < 1 ? 1 : wanted; }

void throw_out_of_memory() { throw std::bad_alloc(); }

}  // namespace ucl
