// The C interface of the CUDA kernels. plugin/ops/cuda/native.py mirrors it for ctypes, and the
// torch reference of each op says what its arguments mean.
//
// Python checks shapes and dtypes. A function returns null, or the runtime's error. It only queues
// work on `stream`, with no allocation and no wait, so it is safe to capture in a graph.
#pragma once

#include <cuda_runtime.h>

#define VOLLEY_DEVICE __host__ __device__ inline
#include "../shared/copies.h"
#include "../shared/layout.h"

#define VOLLEY_API extern "C" __attribute__((visibility("default")))

enum DType : int64_t { kFloat32, kBFloat16, kFloat16 };

// What verification needs to know of some logits. With d = logit - top:
struct Summary {
  float top;
  int32_t token;  // the first that has `top`
  float mass;     // the sum of e^d
  float moment;   // the sum of d e^d
};

struct Verification {
  int64_t* sampled;
  int32_t* num_sampled;
  const void* logits;
  const int32_t* inputs;
  const int32_t* cu_num_logits;
  const int64_t* samples;  // or null
  const bool* typical;     // or null
  Summary* summaries;      // scratch, [num_rows, num_chunks]
  int64_t num_reqs, num_rows, width, vocab_size, stride, num_chunks;
  DType dtype;
  double threshold, alpha;
};

// Whether the current device can run these kernels.
VOLLEY_API const char* volley_probe();
VOLLEY_API const char* volley_batch_memcpy(const Copies& copies, cudaStream_t stream);
VOLLEY_API const char* volley_lay_out_draft(const Layout& layout, cudaStream_t stream);
VOLLEY_API const char* volley_verify(const Verification& job, cudaStream_t stream);
