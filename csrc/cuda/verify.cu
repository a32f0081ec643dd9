// Verification in one reading of the logits. Each block boils a chunk of a row down to 16 bytes,
// which give both its best token and its entropy. A warp for each request then decides.
#include <cuda_fp16.h>

#include <cmath>
#include <cstring>

#include "common.h"

namespace volley {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 4;
// Stands in for -inf in sums, where 0 * -inf would be NaN.
constexpr float kFloor = -1e30f;

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

__device__ float widen(float x) { return x; }
__device__ float widen(BFloat16 x) { return __uint_as_float(uint32_t(x.bits) << 16); }
__device__ float widen(Float16 x) { return __half2float(__ushort_as_half(x.bits)); }

// As in torch's argmax, NaN beats any number.
__device__ float rank(float logit) { return fminf(logit, INFINITY); }

// These two run for every logit, so on a GPU each is one instruction.
__device__ float max_or_nan(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || a > b ? a : b;
#endif
}

__device__ float quick_exp(float x) {
  x *= float(M_LOG2E);
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

template <class T, int Count>
struct alignas(sizeof(T) * Count) Pack {
  T values[Count];
};

__device__ Summary nothing() { return {-INFINITY, INT32_MAX, 0, 0}; }

// The same sums, measured from a higher top.
__device__ void raise_top(Summary& summary, float top) {
  const float drop = fmaxf(summary.top, kFloor) - fmaxf(top, kFloor), scale = quick_exp(drop);
  summary.moment = (summary.moment + summary.mass * drop) * scale;
  summary.mass *= scale;
  summary.top = top;
}

__device__ Summary merge(Summary a, Summary b) {
  const bool first = a.top > b.top || (a.top == b.top && a.token < b.token);
  const float top = first ? a.top : b.top;
  raise_top(a, top);
  raise_top(b, top);
  return {top, first ? a.token : b.token, a.mass + b.mass, a.moment + b.moment};
}

// A thread must add its packs in order of `token`, the first one's id. That id stands for the whole
// pack, and the block finds the best token's own at the end.
template <bool Entropy, class T, int Count>
__device__ void add(Summary& summary, const Pack<T, Count>& pack, int token) {
  float values[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] = widen(pack.values[i]);
  float top = values[0];
#pragma unroll
  for (int i = 1; i < Count; ++i) top = max_or_nan(top, values[i]);
  top = rank(top);
  if (top > summary.top || summary.token == INT32_MAX) {
    if (Entropy) raise_top(summary, top);
    summary.top = top;
    summary.token = token;
  }
  if (Entropy) {
    const float base = fmaxf(summary.top, kFloor);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float drop = max_or_nan(values[i], kFloor) - base, weight = quick_exp(drop);
      summary.mass += weight;
      summary.moment += weight * drop;
    }
  }
}

// Lane 0 gets the result.
__device__ Summary merge_lanes(Summary own) {
  for (int distance = kWarp / 2; distance; distance /= 2)
    own = merge(own, {__shfl_down_sync(kAllLanes, own.top, distance),
                      __shfl_down_sync(kAllLanes, own.token, distance),
                      __shfl_down_sync(kAllLanes, own.mass, distance),
                      __shfl_down_sync(kAllLanes, own.moment, distance)});
  return own;
}

template <class T, bool Entropy>
__global__ void __launch_bounds__(kThreads) summarise(Verification job) {
  constexpr int kCount = sizeof(uint4) / sizeof(T);
  const int thread = threadIdx.x, chunk = blockIdx.x % job.num_chunks;
  const int length = ceil_div(ceil_div(job.vocab_size, job.num_chunks), kCount) * kCount;
  const int begin = least(chunk * length, job.vocab_size);
  const int size = least(length, job.vocab_size - begin);
  const T* logits = static_cast<const T*>(job.logits) + blockIdx.x / job.num_chunks * job.stride + begin;
  const int head = least(size, -reinterpret_cast<uintptr_t>(logits) % sizeof(uint4) / sizeof(T));
  const int num_packs = (size - head) / kCount, tail = head + num_packs * kCount + thread;

  Summary own = nothing();
  if (thread < head) add<Entropy>(own, Pack<T, 1>{{logits[thread]}}, begin + thread);
  for (int first = thread; first < num_packs; first += kInFlight * kThreads) {
    Pack<T, kCount> held[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (first + i * kThreads < num_packs) {
        const uint4 bits = reinterpret_cast<const uint4*>(logits + head)[first + i * kThreads];
        memcpy(&held[i], &bits, sizeof bits);
      }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (first + i * kThreads < num_packs)
        add<Entropy>(own, held[i], begin + head + (first + i * kThreads) * kCount);
  }
  if (tail < size) add<Entropy>(own, Pack<T, 1>{{logits[tail]}}, begin + tail);

  __shared__ Summary warps[kThreads / kWarp];
  own = merge_lanes(own);
  if (thread % kWarp == 0) warps[thread / kWarp] = own;
  __syncthreads();
  if (thread == 0) {
    for (int warp = 1; warp < kThreads / kWarp; ++warp) own = merge(own, warps[warp]);
    if (size > 0)
      while (rank(widen(logits[own.token - begin])) != own.top) ++own.token;
    job.summaries[blockIdx.x] = own;
  }
}

// The token that a row gives, if every draft before it was kept.
template <class T>
__device__ int64_t choose(const Verification& job, int64_t row, int64_t draft, bool typical) {
  if (job.samples && !typical) return job.samples[row];
  Summary all = nothing();
  for (int chunk = 0; chunk < job.num_chunks; ++chunk)
    all = merge(all, job.summaries[row * job.num_chunks + chunk]);
  if (typical && draft >= 0 && draft < job.vocab_size && all.top > kFloor) {
    const float logit = widen(static_cast<const T*>(job.logits)[row * job.stride + draft]);
    // Both sides are probabilities times `mass`. A NaN anywhere in the row makes this false.
    const float bar = fminf(job.threshold * all.mass, job.alpha * expf(all.moment / all.mass));
    if (expf(logit - all.top) > bar) return draft;
  }
  return job.samples ? job.samples[row] : all.token;
}

template <class T>
__global__ void decide(Verification job) {
  const int64_t request = blockIdx.x, start = job.cu_num_logits[request];
  const int64_t end = least(job.cu_num_logits[request + 1], job.num_rows);
  const int64_t count = start < 0 ? 0 : least(end - start, job.width);
  int64_t* tokens = job.sampled + request * job.width;
  for (int64_t depth = threadIdx.x; depth < count; depth += kWarp) {
    const int64_t row = start + depth, draft = depth + 1 < count ? job.inputs[row + 1] : -1;
    tokens[depth] = choose<T>(job, row, draft, job.typical && job.typical[request]);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    int64_t kept = count > 0;
    while (kept < count && tokens[kept - 1] == job.inputs[start + kept]) ++kept;
    job.num_sampled[request] = kept;
    for (; kept < job.width; ++kept) tokens[kept] = -1;
  }
}

template <class T>
const char* verify(const Verification& job, cudaStream_t stream) {
  if (job.typical || !job.samples) {
    const auto kernel = job.typical ? summarise<T, true> : summarise<T, false>;
    if (const char* error = launch(kernel, job.num_rows * job.num_chunks, kThreads, stream, job))
      return error;
  }
  return launch(decide<T>, job.num_reqs, kWarp, stream, job);
}

}  // namespace
}  // namespace volley

const char* volley_verify(const Verification& job, cudaStream_t stream) {
  using namespace volley;
  if (job.dtype == kBFloat16) return verify<BFloat16>(job, stream);
  if (job.dtype == kFloat16) return verify<Float16>(job, stream);
  return verify<float>(job, stream);
}
