// The matrix product on AMX, for x in bfloat16 and weights of 16 or 8 bits.
//
// Weights are unpacked to bfloat16 a block at a time, as if the checkpoint had been dequantized, and x
// is not rounded. Up to 16 rows cost what one does. 4-bit weights come from memory faster than this
// could unpack them, so quantized.cpp multiplies those as integers.
#if defined(VOLLEY_AMX)
#include "amx.h"

namespace volley {
namespace {

using amx::kLoad, amx::kStore;

constexpr int kPrefetchBlocks = 8;
// The blocks that are unpacked at once for several tiles of rows.
constexpr int kDepth = 32;

// Tiles 0 to 3 hold the sums for a panel, 4 holds x, and 5 to 7 take turns at the weights.
template <amx::Direction D, int V = 0>
VOLLEY_INLINE void move_sums(float* sums) {
  amx::move<D, V>(sums + V * kLanes, kPanel * sizeof(float));
  if constexpr (V + 1 < kTileVectors) move_sums<D, V + 1>(sums);
}

// A block of a panel: a tile for each vector of outputs, with a row for each pair of inputs.
using Unpacked = Words[kTileVectors][kBlock / 2];
using Inputs = BFloat16[kBlock];

// `meanwhile` is given each vector's number, and runs while AMX is busy with that.
template <int V = 0, class Work>
VOLLEY_INLINE void add_products(const Inputs* x, const Unpacked& weights, Work meanwhile) {
  if constexpr (V == 0) amx::move<kLoad, 4>(x, sizeof *x);
  amx::move<kLoad, 5 + V % 3>(weights[V], sizeof(Words));
  amx::multiply<BFloat16, V, 4, 5 + V % 3>();
  meanwhile(V);
  if constexpr (V + 1 < kTileVectors) add_products<V + 1>(x, weights, meanwhile);
}

// The tiles of a block of rows are equally tall, so the last may have rows to spare.
int tile_height(int height) { return ceil_div(height, ceil_div(height, amx::kHeight)); }

int64_t blocks_of(int64_t inputs, const Linear& layer) {
  return layer.format == kOriginal ? ceil_div(inputs, kBlock) : layer.blocks;
}

// Lays x out as [blocks, rows].
void prepare(void* to, const Rows& x, int64_t first, int height, const Linear& layer) {
  const int rows = tile_height(height), padded = ceil_div(height, rows) * rows;
  const amx::Shape by_rows = {uint8_t(rows), 64}, by_pairs = {kBlock / 2, 64};
  amx::shape({by_rows, by_rows, by_rows, by_rows, by_rows, by_pairs, by_pairs, by_pairs});
  for (int r = 0; r < height; ++r)
    for (int64_t block = 0; block < blocks_of(x.width, layer); ++block) {
      float values[kBlock];
      gather(values, row<BFloat16>(x, first + r), x.width, layer.order, block * kBlock, kBlock);
      for (int k = 0; k < kBlock; k += kLanes)
        store_halves(static_cast<Inputs*>(to)[block * padded + r] + k, read<Words>(values + k) >> 16);
    }
}

// An integer code becomes a float by taking the place of this one's second byte, and so adding to it.
template <Format F>
constexpr float kBase = F == kInt8 ? 0x1p15f : 0;

// kBase plus the code in one of a word's bytes.
template <Format F>
VOLLEY_INLINE Vec level(Words words, int byte) {
  if constexpr (F == kFloat8) return tiny_float8(words, byte) * 0x1p120f;
  const __m512i from = _mm512_set4_epi32((12 + byte) << 8, (8 + byte) << 8, (4 + byte) << 8, byte << 8);
  return (Vec)_mm512_mask_shuffle_epi8((__m512i)splat(kBase<F>), 0x2222222222222222, (__m512i)words, from);
}

// Cuts both to bfloat16, and puts `first` in the low half of each lane.
VOLLEY_INLINE Words paired(Vec first, Vec second) {
  return (Words)_mm512_mask_shuffle_epi8((__m512i)second, 0x3333333333333333, (__m512i)first,
                                         _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302));
}

// Cutting loses this share of a value on average, so scales are raised by it. That is nearly as close
// as rounding, in half the instructions, and keeps every value that bfloat16 can hold.
constexpr float kCutShare = 0.0028f;

template <Format F>
struct Panel {
  static constexpr int kRounds = (F == kOriginal ? kBlock / 2 : kWords<F>) / kSlots;  // in a block
  const Linear& layer;
  Layout layout;
  const uint32_t* words;
  const char* scales;

  const uint32_t* at(int64_t block, int word) const {
    return words + (block * kRounds + word / kSlots) * layout.round_stride + word % kSlots * layout.slot_stride;
  }

  VOLLEY_INLINE void fetch(int64_t block, int word) const {
    for (int v = 0; v < kTileVectors; ++v) prefetch(uintptr_t(at(block, word) + v * kLanes));
  }

  // Unpacks one vector of outputs, and prefetches as much of a later block.
  VOLLEY_INLINE void unpack(Unpacked& to, int64_t block, int v) const {
    constexpr int kShare = kRounds * kSlots / kTileVectors;
    VOLLEY_UNROLL
    for (int i = 0; i < kShare; ++i) fetch(block + kPrefetchBlocks, v * kShare + i);
    if constexpr (F == kOriginal) {
      const int stored = (layout.rounds - block * kRounds) * kSlots;
      VOLLEY_UNROLL
      for (int pair = 0; pair < kBlock / 2; ++pair)
        to[v][pair] = pair < stored ? read<Words>(at(block, pair) + v * kLanes) : Words{};
    } else {
      const int group_bytes = kPanel * (layer.has_zeros ? 4 : 2);
      const char* group = scales + uint32_t(block) / uint32_t(layer.group_blocks) * group_bytes;
      prefetch(uintptr_t(group) + kPrefetchBlocks * group_bytes + v * kCacheLine);
      const Vec scale = scales_at(group, v, layer.has_zeros) * (1 + kCutShare);
      const Vec zero = layer.has_zeros ? zeros_at<F>(group, v) : splat(F == kFloat8 ? 0 : kZero<F>);
      const Vec offset = -(zero + kBase<F>) * scale;
      VOLLEY_UNROLL
      for (int pair = 0; pair < kBlock / 2; ++pair) {
        const Words codes = read<Words>(at(block, pair / 2) + v * kLanes);
        to[v][pair] = paired(fma(level<F>(codes, pair % 2 * 2), scale, offset),
                             fma(level<F>(codes, pair % 2 * 2 + 1), scale, offset));
      }
    }
  }
};

template <Format F>
void multiply(float* sums, const void* prepared, int height, int64_t inputs, const Linear& layer,
              int64_t index) {
  constexpr int kRounds = Panel<F>::kRounds;
  const int64_t blocks = blocks_of(inputs, layer);
  const Layout layout(layer.outputs, F == kOriginal ? rounds_of<Pair<BFloat16>>(inputs) : blocks * kRounds,
                      layer.streams);
  const Panel<F> panel = {layer, layout, static_cast<const uint32_t*>(layer.weights) + layout.start(index, 0),
                          F == kOriginal ? nullptr : layer.scales + index * panel_scale_bytes(layer)};
  const int rows = tile_height(height), tiles = ceil_div(height, rows);
  const Inputs* x = static_cast<const Inputs*>(prepared);
  Unpacked unpacked[kDepth];
  // A single tile needs no block again, so two places take turns and stay in L1.
  const int64_t depth = tiles == 1 ? blocks : kDepth, mask = tiles == 1 ? 1 : kDepth - 1;
  for (int64_t first = 0; first < blocks; first += depth) {
    const int64_t end = least(first + depth, blocks);
    // The first tile unpacks. It runs a block ahead, since a load of a tile waits for the stores to it.
    move_sums<kLoad>(sums);
    for (int v = 0; v < kTileVectors; ++v) panel.unpack(unpacked[0], first, v);
    for (int64_t block = first; block < end; ++block)
      add_products(x + block * tiles * rows, unpacked[block & mask], [&](int v) __attribute__((always_inline)) {
        if (block + 1 < end) panel.unpack(unpacked[(block + 1) & mask], block + 1, v);
      });
    move_sums<kStore>(sums);
    // The others share the fetching of the next blocks, so that memory stays busy.
    for (int tile = 1, fetched = 0; tile < tiles; ++tile) {
      move_sums<kLoad>(sums + tile * rows * kPanel);
      for (int64_t block = first; block < end; ++block)
        add_products(x + (block * tiles + tile) * rows, unpacked[block & mask], [&](int v) __attribute__((always_inline)) {
          if (v == 0 && fetched < kDepth * kRounds * kSlots)
            for (int n = 0; n < kRounds * kSlots; n += tiles) panel.fetch(end + kPrefetchBlocks, fetched++);
        });
      move_sums<kStore>(sums + tile * rows * kPanel);
    }
  }
}

}  // namespace

Product amx_product(const Rows& x, const Linear& layer, int64_t weight_bytes) {
  const int64_t row_bytes = blocks_of(x.width, layer) * sizeof(Inputs);
  const Format format = layer.format;
  return {weight_bytes, row_bytes, prepare,
          format == kOriginal ? multiply<kOriginal> : format == kFloat8 ? multiply<kFloat8> : multiply<kInt8>,
          amx::block_rows(row_bytes)};
}

}  // namespace volley
#endif
