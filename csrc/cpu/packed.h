// The sizes of a packed matrix. `Packed` in plugin/ops/linear.py has the layout.
#pragma once

#include "common.h"

namespace volley {

// A panel holds as many outputs as a tile of rows can sum in registers.
constexpr int kPanel = kTileVectors * kLanes;
// Its inputs are dealt in turn to this many parts of the matrix, since a core reads several straight
// lines faster than one.
constexpr int kStreams = 4;
constexpr int kChunk = 128;

// One output's int8 weights for two inputs.
struct BytePair {
  int8_t first, second;
};

// Whole rounds of the streams, also where inputs go in pairs.
constexpr int64_t padded(int64_t inputs) { return ceil_div(inputs, 2 * kStreams) * 2 * kStreams; }

// Loads up to kChunk values as floats, and zeros after them.
template <class T>
VOLLEY_INLINE void load_chunk(float* to, const T* from, int64_t count) {
  for (int k = 0; k < kChunk; k += kLanes) store(to + k, k < count ? load(from + k, count - k) : Vec{});
}

// Rounds a chunk in place to 16-bit integers up to `most`. Returns the scale that restores them.
inline float round_chunk(float* chunk, float most) {
  Vec tops = splat(1e-30f);
  for (int k = 0; k < kChunk; k += kLanes) {
    const Vec size = (Vec)((Words)load(chunk + k) & 0x7fffffff);
    tops = size > tops ? size : tops;
  }
  const float scale = max_lane(tops) / most;
  for (int k = 0; k < kChunk; k += kLanes)
    store_halves(chunk + k / 2, (Words)(load(chunk + k) / scale + kWhole) & 0xffff);
  return scale;
}

}  // namespace volley
