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

template <Format F>
constexpr bool kHasNibbles = F == kInt4 || F == kFloat4;
// The 32-bit words that hold an output's codes for a block.
template <Format F>
constexpr int kWords = kHasNibbles<F> ? kBlock / 8 : kBlock / 4;
// The code that stands for 0 once it is decoded, unless a matrix has zero points of its own.
template <Format F>
constexpr int kZero = F == kInt8 || F == kFineInt8 ? 128 : F == kInt4 ? 8 : 12;

// The scales of a group's v-th vector of outputs.
VOLLEY_INLINE Vec scales_at(const char* group, int v, bool has_zeros) {
  return has_zeros ? (Vec)(read<Words>(group + v * sizeof(Words)) & 0xffffff00)
                   : load(reinterpret_cast<const BFloat16*>(group) + v * kLanes);
}

// A zero point is its scale's low byte.
template <Format F>
VOLLEY_INLINE Vec zeros_at(const char* group, int v) {
  return to_floats((Ints)(read<Words>(group + v * sizeof(Words)) & 0xff)) * (F == kInt4 ? 0x1p-4f : 1);
}

// The value of one of a word's bytes, 2^120 times too small. The sign stays on top, and the other
// seven bits straddle float32's exponent and fraction.
VOLLEY_INLINE Vec tiny_float8(Words words, int byte) {
  return (Vec)((Words)((Ints)(words << (24 - 8 * byte)) >> 4) & 0x87f00000);
}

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

// Reads `count` inputs from `begin`, in the matrix's order. Its padding is zeros.
template <class T>
void gather(float* to, const T* x, int64_t width, const int32_t* order, int64_t begin, int count) {
  for (int64_t k = begin; k < begin + count; k += kLanes, to += kLanes) {
    if (order) {
      T chosen[kLanes];
      for (int i = 0; i < kLanes; ++i) chosen[i] = uint32_t(order[k + i]) < width ? x[order[k + i]] : T{};
      store(to, load(chosen));
    } else {
      store(to, k < width ? load(x + k, width - k) : Vec{});
    }
  }
}

// The most rows that share one reading of the weights.
constexpr int kMostRows = 256;

struct Product {
  int64_t weight_bytes;
  int64_t row_bytes;  // of x, once prepared
  // Copies `height` rows of x into the form that `multiply` reads.
  void (*prepare)(void* to, const Rows& x, int64_t first, int height, const Linear& layer);
  // sums[height, kPanel] += x . panel
  void (*multiply)(float* sums, const void* x, int height, int64_t inputs, const Linear& layer,
                   int64_t panel);
  int block_rows = 8 * kTileRows;
};

Product plain_product(const Rows& x, const Linear& layer);
Product quantized_product(const Rows& x, const Linear& layer);
Product amx_product(const Rows& x, const Linear& layer, int64_t weight_bytes);

}  // namespace volley
