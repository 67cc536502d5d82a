// Turns ResNet-32's three widths into constants, so that a loop over the channels unrolls.
#pragma once

#include <stdint.h>

#include <type_traits>

namespace ucl {
namespace {

template <class Work>
void with_width(int64_t channels, Work work) {
  if (channels == 16) return work(std::integral_constant<int, 16>{});
  if (channels == 32) return work(std::integral_constant<int, 32>{});
  work(std::integral_constant<int, 64>{});
}

}  // namespace
}  // namespace ucl
