// Arithmetic that is compiled for the CPU, for CUDA and for Ascend.
#pragma once

#include <cstdint>

// A backend defines these first: what qualifies a function, and a pointer, on its device.
#ifndef VOLLEY_DEVICE
#define VOLLEY_DEVICE inline
#endif
#ifndef VOLLEY_GLOBAL
#define VOLLEY_GLOBAL
#endif

namespace volley {

VOLLEY_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
VOLLEY_DEVICE constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

}  // namespace volley
