// Helpers that the kernels share.
#pragma once

#include <algorithm>
#include <memory>
#include <type_traits>

#include "../shared/common.h"
#include "api.h"
#include "simd.h"

namespace volley {

constexpr int kCacheLine = 64;
// The most rows that share one load of a weight, key or value.
constexpr int kTileRows = 6;
// The vectors of sums that each of them has in registers.
constexpr int kTileVectors = kAccumulators / kTileRows;
// Below this many elements, waking the other threads costs more than it saves.
constexpr int64_t kWorthThreading = 1 << 15;

template <class T>
T* row(const Rows& rows, int64_t index) {
  return static_cast<T*>(rows.data) + index * rows.stride;
}

inline int64_t element_size(const Rows& rows) { return rows.dtype == kFloat32 ? 4 : 2; }

inline Rows columns(const Rows& rows, int64_t first, int64_t width) {
  return {static_cast<char*>(rows.data) + first * element_size(rows), rows.dtype, rows.count, width,
          rows.stride};
}

// Calls `body` with a value of the C++ type that `dtype` names.
template <class Body>
void with_float_type(DType dtype, Body body) {
  if (dtype == kBFloat16) return body(BFloat16{});
  if (dtype == kFloat16) return body(Float16{});
  body(float{});
}

// Calls `body` with `count`, from 1 to kTileRows, as a compile-time constant.
template <int Most = kTileRows, class Body>
VOLLEY_INLINE void with_tile_rows(int count, Body body) {
  if constexpr (Most > 1)
    if (count < Most) return with_tile_rows<Most - 1>(count, body);
  body(std::integral_constant<int, Most>{});
}

// Zen 5 streams up to a fifth faster into L1 than into L2. Its build is Zen 4's too.
#if defined(__AVX512BF16__) && !defined(VOLLEY_AMX)
constexpr bool kPrefetchesToL1 = true;
#else
constexpr bool kPrefetchesToL1 = false;
#endif

// Asks for a line to be brought into cache. Harmless on any address.
VOLLEY_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kPrefetchesToL1 ? 3 : 2);
}

// The same for a line that is used soon and then no more, so that it need not displace others.
VOLLEY_INLINE void prefetch_once(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kPrefetchesToL1 ? 0 : 2);
}

// Working memory that is kept between calls, since fresh pages cost a fault each.
class Scratch {
 public:
  template <class T>
  T* get(int64_t count) {
    const int64_t lines = ceil_div(count * sizeof(T), kCacheLine);
    if (lines > capacity_) {
      capacity_ = std::max(lines, capacity_ + capacity_ / 2);
      lines_.reset(new Line[capacity_]);
    }
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  std::unique_ptr<Line[]> lines_;
  int64_t capacity_ = 0;
};

}  // namespace volley
