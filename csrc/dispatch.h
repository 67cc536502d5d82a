// The choice of instruction set and thread count at run time.
#pragma once

#include <string>
#include <vector>

#include "api.h"

namespace ucl {

std::vector<std::string> supported_isas();  // best first
std::string active_isa();
void set_isa(const std::string& name);
const Kernels& active_kernels();

int usable_threads(int wanted);

}  // namespace ucl
