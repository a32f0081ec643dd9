// Enough of CUDA to run csrc/cuda/ on a CPU.
//
// Blocks run one after another. Each thread is a coroutine that runs until it must wait for others,
// so it gets as far ahead as the barriers allow. Odd blocks take their threads in reverse, which
// shows a missing barrier whichever way it leans.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
inline dim3 threadIdx, blockIdx, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = void*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace emulation {

constexpr unsigned kMaxThreads = 1024, kLanes = 32;

struct Thread {
  ucontext_t context;
  bool done;
  unsigned shuffles;
  uint64_t offered[2];  // a lane may be one shuffle ahead of the lanes that read it
  alignas(16) char stack[1 << 15];
};

struct Barrier {
  unsigned waiting = 0, passed = 0;
};

inline Thread threads[kMaxThreads];
inline Barrier block_barrier, warp_barriers[kMaxThreads / kLanes];
inline ucontext_t scheduler;
inline std::function<void()> kernel;
inline unsigned num_threads;
inline bool progressed;

inline void wait(Barrier& barrier, unsigned count) {
  const unsigned passed = barrier.passed;
  progressed = true;
  if (++barrier.waiting == count) barrier = {0, passed + 1};
  // The last to arrive yields too, so that the order of the threads stays as it was chosen.
  do swapcontext(&threads[threadIdx.x].context, &scheduler);
  while (barrier.passed == passed);
}

inline void run_block() {
  for (unsigned i = 0; i < num_threads; ++i) {
    Thread& thread = threads[i];
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack, 0, sizeof thread.stack};
    thread.context.uc_link = &scheduler;
    thread.done = thread.shuffles = 0;
    makecontext(&thread.context, [] { kernel(), progressed = threads[threadIdx.x].done = true; }, 0);
  }
  // A warp runs on for as long as it can before the next has a turn.
  for (bool running = true; running;) {
    bool any = running = false;
    for (unsigned warp = 0; warp < num_threads; warp += kLanes) do {
        progressed = false;
        for (unsigned i = warp; i < warp + kLanes; ++i) {
          threadIdx = blockIdx.x % 2 ? num_threads - 1 - i : i;
          if (!threads[threadIdx.x].done) swapcontext(&scheduler, &threads[threadIdx.x].context);
        }
        any |= progressed;
      } while (progressed);
    for (unsigned i = 0; i < num_threads; ++i) running |= !threads[i].done;
    if (running && !any) std::fputs("deadlock: a thread missed a barrier\n", stderr), std::abort();
  }
}

template <class T>
T shuffle(unsigned mask, T value, int distance) {
  if (mask != 0xffffffff) std::abort();
  Thread& own = threads[threadIdx.x];
  const unsigned turn = own.shuffles++ % 2;
  std::memcpy(&own.offered[turn], &value, sizeof value);
  wait(warp_barriers[threadIdx.x / kLanes], kLanes);
  if (threadIdx.x % kLanes + distance < kLanes)
    std::memcpy(&value, &(&own)[distance].offered[turn], sizeof value);
  return value;
}

}  // namespace emulation

inline void __syncthreads() { emulation::wait(emulation::block_barrier, emulation::num_threads); }

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
  return emulation::shuffle(mask, value, -distance);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance) {
  return emulation::shuffle(mask, value, distance);
}

inline float __uint_as_float(uint32_t bits) {
  float value;
  return std::memcpy(&value, &bits, sizeof value), value;
}

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

template <class Job>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Job), Job job) {
  const unsigned count = config->blockDim.x;
  if (!config->gridDim.x || count > emulation::kMaxThreads || count % emulation::kLanes)
    return cudaErrorInvalidConfiguration;
  gridDim = config->gridDim;
  emulation::num_threads = count;
  emulation::kernel = [=] { kernel(job); };
  for (blockIdx = 0; blockIdx.x < gridDim.x; ++blockIdx.x) emulation::run_block();
  return cudaSuccess;
}
