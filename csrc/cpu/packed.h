// The sizes of a packed matrix. `Packed` in plugin/ops/linear.py has the layout.
#pragma once

#include "common.h"

namespace volley {

// A panel holds as many outputs as a tile of rows can sum in registers.
constexpr int kPanel = kTileVectors * kLanes;
// The inner loop takes a round of this many inputs, or pairs of them. With four streams (runs of
// memory that are read side by side) each gives one, and a single stream gives all four.
constexpr int kSlots = 4;
// The inputs that share an int8 scale, and that all rows pass over while their weights are in cache.
constexpr int kChunk = 128;

// One output's weights for two inputs.
template <class T>
struct Pair {
  T first, second;
};

// What a matrix of T is stored as.
template <class T>
using Stored = std::conditional_t<kHasBFloat16Dot && std::is_same_v<T, BFloat16>, Pair<T>, T>;

template <class W>
constexpr int kInputsIn = 1;
template <class T>
constexpr int kInputsIn<Pair<T>> = 2;

// Whole rounds, also where inputs go in pairs.
constexpr int64_t padded(int64_t inputs) { return ceil_div(inputs, 2 * kSlots) * 2 * kSlots; }

// Where the weights of a matrix are, counted in W.
template <class W>
struct Layout {
  static constexpr int kRoundInputs = kSlots * kInputsIn<W>;
  int64_t rounds, slot_stride, round_stride;

  Layout(int64_t outputs, int64_t inputs, int64_t streams)
      : rounds(padded(inputs) / kRoundInputs),
        slot_stride(streams == 1 ? kPanel : ceil_div(outputs, kPanel) * rounds * kPanel),
        round_stride(kSlots / streams * kPanel) {}

  int64_t chunk_start(int64_t panel, int64_t chunk) const {
    return (panel * rounds + chunk * (kChunk / kRoundInputs)) * round_stride;
  }
};

// Loads up to kChunk values as floats, and zeros after them.
template <class T>
VOLLEY_INLINE void load_chunk(float* to, const T* from, int64_t count) {
  for (int k = 0; k < kChunk; k += kLanes) store(to + k, k < count ? load(from + k, count - k) : Vec{});
}

// Rounds a chunk in place to 16-bit integers up to `most`. Returns the scale that restores them.
inline float round_chunk(float* chunk, float most) {
  Vec tops = splat(1e-30f), faults = {};
  for (int k = 0; k < kChunk; k += kLanes) {
    const Vec size = (Vec)((Words)load(chunk + k) & 0x7fffffff);
    tops = size > tops ? size : tops;
    faults += size * 0.f;  // Integers cannot carry a NaN or an infinity, so the scale must.
  }
  const float scale = max_lane(tops) / most + sum_lanes(faults);
  for (int k = 0; k < kChunk; k += kLanes)
    store_halves(chunk + k / 2, (Words)(load(chunk + k) / scale + kWhole) & 0xffff);
  return scale;
}

}  // namespace volley
