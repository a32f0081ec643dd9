// What a Triton launcher takes from CANN's runtime header, which no package on PyPI has.
#pragma once
#include <cstdint>

#include "profiling/prof_api.h"

using rtError_t = int32_t;
using rtStream_t = void*;
constexpr rtError_t RT_ERROR_NONE = 0;
// torch_npu's copy of the profiling header leaves out the kind of task that a vector kernel is.
constexpr uint32_t MSPROF_GE_TASK_TYPE_AIV = 2;

extern "C" {
rtError_t rtGetC2cCtrlAddr(uint64_t* address, uint32_t* length);
rtError_t rtKernelLaunch(const void* kernel, uint32_t num_blocks, void* arguments, uint32_t size,
                         void* description, rtStream_t stream);
}
