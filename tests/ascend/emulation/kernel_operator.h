// Enough of Ascend C to run csrc/ascend/ on a CPU, with the rules of its API reference.
//
// A copy is only queued: it happens at the next barrier, and loads happen last, so a missing barrier
// gives wrong bytes. Cores run one after another.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define __global__
#define __vector__
#define __aicore__
#define __gm__

enum pipe_t { PIPE_ALL };

namespace AscendC {

inline void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "Ascend C rule broken: %s\n", rule);
  std::abort();
}

constexpr size_t kBufferBytes = 192 << 10, kBlockBytes = 32;
constexpr size_t whole_blocks(size_t size) { return (size + kBlockBytes - 1) / kBlockBytes * kBlockBytes; }

inline struct Core {
  int64_t index, count;
  alignas(kBlockBytes) uint8_t buffer[kBufferBytes];
  size_t used;
  bool scalar_has_written;
  std::vector<std::function<void()>> loads, stores;
} core;

inline int64_t GetBlockIdx() { return core.index; }
inline int64_t GetBlockNum() { return core.count; }

template <pipe_t>
void PipeBarrier() {
  for (auto* queue : {&core.stores, &core.loads}) {
    for (auto& copy : *queue) copy();
    queue->clear();
  }
  core.scalar_has_written = false;
}

template <class T>
struct GlobalTensor {
  T* data = nullptr;
  void SetGlobalBuffer(T* address) { data = address; }
};

template <class T>
struct LocalTensor {
  T* data;
  size_t bytes;
  void SetValue(uint32_t index, T value) {
    require((index + 1) * sizeof(T) <= bytes, "SetValue stays inside its buffer");
    std::memcpy(data + index, &value, sizeof(T));
    core.scalar_has_written = true;
  }
};

enum class TPosition { VECCALC };

template <TPosition>
struct TBuf {
  uint8_t* data = nullptr;
  size_t bytes = 0;
  template <class T>
  LocalTensor<T> Get() {
    require(data, "InitBuffer comes before Get");
    return {reinterpret_cast<T*>(data), bytes};
  }
};

struct TPipe {
  template <TPosition kPosition>
  void InitBuffer(TBuf<kPosition>& buffer, uint32_t bytes) {
    buffer = {core.buffer + core.used, whole_blocks(bytes)};
    require((core.used += buffer.bytes) <= kBufferBytes, "a core has 192 KiB");
  }
};

struct DataCopyExtParams {
  uint16_t blockCount;
  uint32_t blockLen, srcStride, dstStride, rsv;
};

template <class T>
struct DataCopyPadExtParams {
  bool isPad;
  uint8_t leftPadding, rightPadding;
  T paddingValue;
};

template <class T>
void check_copy(const LocalTensor<T>& local, const DataCopyExtParams& extent) {
  require(extent.blockCount == 1, "only one block is emulated");
  require(extent.blockLen <= 2097151 && extent.blockLen % sizeof(T) == 0, "blockLen is in range");
  require(uintptr_t(local.data) % kBlockBytes == 0, "a local address is aligned to 32 bytes");
  require(whole_blocks(extent.blockLen) <= local.bytes, "a copy stays inside its buffer");
  require(!core.scalar_has_written, "a barrier stands between SetValue and a copy");
}

template <class T>
void DataCopyPad(const LocalTensor<T>& to, const GlobalTensor<T>& from,
                 const DataCopyExtParams& extent, const DataCopyPadExtParams<T>& padding) {
  check_copy(to, extent);
  require(!padding.isPad && !padding.leftPadding && !padding.rightPadding, "no padding is emulated");
  require(core.stores.empty(), "a barrier stands between a store and the next load");
  core.loads.push_back([=] {
    std::memset(to.data, 0xa5, whole_blocks(extent.blockLen));  // The rest of its last block is junk.
    std::memcpy(to.data, from.data, extent.blockLen);
  });
}

template <class T>
void DataCopyPad(const GlobalTensor<T>& to, const LocalTensor<T>& from,
                 const DataCopyExtParams& extent) {
  check_copy(from, extent);
  core.stores.push_back([=] { std::memcpy(to.data, from.data, extent.blockLen); });
}

// What the emulated bisheng makes of `kernel<<<count, nullptr, stream>>>(job)`.
template <class Job>
auto launch(void (*kernel)(Job), int64_t count, void*, void*) {
  require(count >= 1 && count <= 65535, "a launch has 1 to 65535 blocks");
  return [=](Job job) {
    for (core.count = count, core.index = count - 1; core.index >= 0; --core.index) {
      core.used = 0;
      std::memset(core.buffer, 0xa5, kBufferBytes);
      kernel(job);
      require(core.loads.empty() && core.stores.empty(), "a kernel waits for its copies");
    }
  };
}

}  // namespace AscendC
