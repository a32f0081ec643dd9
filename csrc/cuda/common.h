// Helpers that the kernels share.
#pragma once

#include "api.h"

namespace volley {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

inline const char* describe(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

template <class Job>
const char* launch(void (*kernel)(Job), int64_t blocks, int threads, cudaStream_t stream, Job job) {
  if (blocks == 0) return nullptr;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.stream = stream;
  return describe(cudaLaunchKernelEx(&config, kernel, job));
}

}  // namespace volley
