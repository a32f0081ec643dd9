// The sizes of a packed matrix, and what a product of one supplies.
// `Packed` in plugin/ops/linear.py has the layout.
#pragma once

#include "common.h"

namespace volley {

// A panel holds as many outputs as a tile of rows can sum in registers.
constexpr int kPanel = kTileVectors * kLanes;
// The inner loop takes a round of this many inputs, or pairs of them. With four streams (runs of
// memory that are read side by side) each gives one, and a single stream gives all four.
constexpr int kSlots = 4;
// The inputs that all rows pass over while their weights are in cache.
constexpr int kChunk = 128;
// The fewest inputs that share a scale.
constexpr int kBlock = 32;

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

// An even number of rounds' inputs, so that they may go in pairs.
template <class W>
constexpr int64_t rounds_of(int64_t inputs) {
  return ceil_div(inputs, 2 * kSlots) * 2 / kInputsIn<W>;
}

template <class W>
constexpr int kChunkRounds = rounds_of<W>(kChunk);

// Where the weights of a matrix are, counted in its elements.
struct Layout {
  int64_t rounds, slot_stride, round_stride;

  Layout(int64_t outputs, int64_t rounds, int64_t streams)
      : rounds(rounds),
        slot_stride(streams == 1 ? kPanel : ceil_div(outputs, kPanel) * rounds * kPanel),
        round_stride(kSlots / streams * kPanel) {}

  int64_t start(int64_t panel, int64_t round) const { return (panel * rounds + round) * round_stride; }
};

inline int64_t panel_scale_bytes(const Linear& layer) {
  return ceil_div(layer.blocks, layer.group_blocks) * kPanel * (layer.has_zeros ? 4 : 2);
}

// Calls `body` with the number, the first row and the height of each tile, which are near equal.
template <class Body>
VOLLEY_INLINE void each_tile(int height, Body body) {
  const int tiles = ceil_div(height, kTileRows), shortest = height / tiles;
  for (int tile = 0, top = 0; tile < tiles; ++tile) {
    const int count = shortest + (tile < height % tiles);
    body(tile, top, count);
    top += count;
  }
}

struct Product {
  int64_t weight_bytes;
  int64_t row_bytes;  // of x, once prepared
  // Copies `height` rows of x into the form that `multiply` reads.
  void (*prepare)(void* to, const Rows& x, int64_t first, int height, const Linear& layer);
  // sums[height, kPanel] += x . panel
  void (*multiply)(float* sums, const void* x, int height, int64_t inputs, const Linear& layer,
                   int64_t panel);
};

Product plain_product(const Rows& x, const Linear& layer);
Product quantized_product(const Linear& layer);

}  // namespace volley
