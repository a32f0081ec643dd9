// Many copies in one launch. They are cut into equal tiles, which the blocks take in turn, so a
// large copy is shared by the whole device and small ones do not leave blocks idle.
//
// The sizes are on the device. Every block therefore counts the tiles for itself, a batch of copies
// at a time.
#include "common.h"

namespace volley {
namespace {

constexpr int kThreads = 512;
// As many are launched as run at once, since a block that waited would copy its share alone.
constexpr int kBlocksAnSm = 3;
constexpr int kInFlight = 4;  // loads that a thread issues before its first store
constexpr int64_t kTileBytes = kThreads * kInFlight * sizeof(uint4);

// One block moves a copy, a step at a time. Its two addresses must agree modulo the size of a Word.
template <class Word>
__device__ void move(Copy copy) {
  constexpr int kSize = sizeof(Word), kStep = kThreads * kInFlight * kSize;
  const int thread = threadIdx.x;
  for (int64_t step = 0; step * kStep < copy.size; ++step) {
    const Copy part = copy.step(step, kStep);
    const char* from = reinterpret_cast<const char*>(part.source);
    char* to = reinterpret_cast<char*>(part.destination);
    const int size = part.size;
    const int head = least(size, -copy.destination & (kSize - 1)), words = (size - head) / kSize;
    // Each byte before or after the whole words has a thread.
    const int loose = thread < head ? thread : thread + words * kSize;

    const char byte = loose < size ? from[loose] : 0;
    Word held[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (thread + i * kThreads < words)
        held[i] = reinterpret_cast<const Word*>(from + head)[thread + i * kThreads];
    if (copy.overlaps()) __syncthreads();
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (thread + i * kThreads < words)
        reinterpret_cast<Word*>(to + head)[thread + i * kThreads] = held[i];
    if (loose < size) to[loose] = byte;
  }
}

// The sum of `value` over this thread and those before it.
__device__ int64_t running_sum(int64_t value) {
  __shared__ int64_t totals[kThreads / kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int64_t earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane >= distance) value += earlier;
  }
  if (lane == kWarp - 1) totals[warp] = value;
  __syncthreads();
  for (int earlier = 0; earlier < warp; ++earlier) value += totals[earlier];
  return value;
}

__global__ void __launch_bounds__(kThreads, kBlocksAnSm) batch_memcpy(Copies job) {
  __shared__ Copy copies[kThreads];
  __shared__ int64_t ends[kThreads];  // how many tiles there are up to each copy's end
  int64_t tile = blockIdx.x;
  for (int64_t first = 0; first < job.count; first += kThreads) {
    const int64_t index = first + threadIdx.x;
    Copy own = {};
    if (index < job.count && job.sizes[index] > 0)
      own = {job.sources[index], job.destinations[index], job.sizes[index]};
    // The barrier in this call also means that every thread is done with the batch before.
    const int64_t end = running_sum(own.num_tiles(kTileBytes));
    copies[threadIdx.x] = own;
    ends[threadIdx.x] = end;
    __syncthreads();

    for (; tile < ends[kThreads - 1]; tile += gridDim.x) {
      int owner = 0;
      for (int half = kThreads / 2; half; half /= 2)
        if (ends[owner + half - 1] <= tile) owner += half;
      const Copy copy = copies[owner].tile(tile - (owner ? ends[owner - 1] : 0), kTileBytes);
      const int64_t skew = copy.source ^ copy.destination;
      if (skew % 16 == 0) move<uint4>(copy);
      else if (skew % 4 == 0) move<uint32_t>(copy);
      else move<uint8_t>(copy);
    }
    tile -= ends[kThreads - 1];
  }
}

}  // namespace
}  // namespace volley

const char* volley_batch_memcpy(const Copies& copies, cudaStream_t stream) {
  return volley::launch(volley::batch_memcpy, copies.num_blocks, volley::kThreads, stream, copies);
}
