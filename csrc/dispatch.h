// Chooses the instruction set and the thread count at run time.
#pragma once

#include <string>
#include <vector>

#include "api.h"

namespace ucl {

std::vector<std::string> supported_isas();  // best first
std::string active_isa();
void set_isa(const std::string& name);
const Kernels& active_kernels();

// Returns `wanted`, or 1 in a forked child, where OpenMP would hang.
int usable_threads(int wanted);

}  // namespace ucl
