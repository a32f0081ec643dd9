// The matrix product for weights in the dtype of x.
//
// A thread takes a panel a chunk at a time: each tile of rows passes over the chunk while it is in
// cache, and prefetches a share of a later one, so memory stays busy however many rows there are.
//
// Each output is one chain of float32 multiply-adds in a fixed order.
#include "packed.h"

namespace volley {
namespace {

constexpr int kPrefetchBytes = 1024;

template <class W>
constexpr bool kPaired = kInputsIn<W> == 2;

// What a panel holds for one input, or one pair.
template <class W, class V>
VOLLEY_INLINE void load_weights(const W* from, V (&to)[kTileVectors]) {
  VOLLEY_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    if constexpr (kPaired<W>) {
      to[v] = read<Ints>(from + v * kLanes);
    } else if constexpr (std::is_same_v<W, BFloat16>) {
      // Packing put both halves of the panel in the same words, so a shift and a mask widen them.
      const Words words = read<Words>(from + v % (kTileVectors / 2) * 2 * kLanes);
      to[v] = (Vec)(v < kTileVectors / 2 ? words << 16 : words & 0xffff0000);
    } else {
      to[v] = load(from + v * kLanes);
    }
  }
}

template <class W>
struct Chunk {
  const W* weights;
  int64_t slot_stride, round_stride;
  int rounds;
};

// sums[Height, kPanel] += x[Height, kChunk] . chunk, prefetching `share` bytes a round from `ahead`
// for each slot.
template <class W, int Height>
__attribute__((noinline)) void accumulate(float* sums, const float* x, const Chunk<W>& chunk,
                                          uintptr_t ahead, int share) {
  Vec sum[Height][kTileVectors];
  const auto each_sum = [&](auto body) __attribute__((always_inline)) {
    VOLLEY_UNROLL
    for (int r = 0; r < Height; ++r) {
      VOLLEY_UNROLL
      for (int v = 0; v < kTileVectors; ++v) body(r, v, sums + r * kPanel + v * kLanes);
    }
  };
  each_sum([&](int r, int v, float* at) { sum[r][v] = load(at); });

  const W* weights = chunk.weights;
  const int64_t slot_stride = chunk.slot_stride, round_stride = chunk.round_stride;
  for (const float *input = x, *end = x + chunk.rounds * kSlots; input < end; input += kSlots) {
#pragma GCC unroll 1  // Unrolled, a tall tile spills its sums.
    for (int slot = 0; slot < kSlots; ++slot) {
      std::conditional_t<kPaired<W>, Ints, Vec> weight[kTileVectors];
      load_weights(weights + slot * slot_stride, weight);
      VOLLEY_UNROLL
      for (size_t line = 0; line < kPanel * sizeof(W); line += kCacheLine)
        prefetch_once(ahead + slot * slot_stride * sizeof(W) + line);
      each_sum([&](int r, int v, float*) {
        const float* value = input + r * kChunk + slot;
        if constexpr (kPaired<W>) {
          sum[r][v] = dot_pairs(read<int32_t>(value) + Ints{}, weight[v], sum[r][v]);
        } else {
          sum[r][v] = fma(splat(*value), weight[v], sum[r][v]);
        }
      });
    }
    weights += round_stride;
    ahead += share;
  }

  each_sum([&](int r, int v, float* at) { store(at, sum[r][v]); });
}

template <class W>
void multiply(float* sums, const void* x, int height, int64_t inputs, const Linear& layer,
              int64_t panel) {
  const Layout layout(layer.outputs, rounds_of<W>(inputs), layer.streams);
  constexpr int kRounds = kChunkRounds<W>;
  const int round_bytes = layout.round_stride * sizeof(W);
  const int share = ceil_div(round_bytes, ceil_div(height, kTileRows));
  for (int64_t c = 0; c < ceil_div(inputs, kChunk); ++c) {
    const Chunk<W> chunk = {static_cast<const W*>(layer.weights) + layout.start(panel, c * kRounds),
                            layout.slot_stride, layout.round_stride,
                            int(least(kRounds, layout.rounds - c * kRounds))};
    const uintptr_t ahead = uintptr_t(chunk.weights) + std::max(kRounds * round_bytes, kPrefetchBytes);
    each_tile(height, [&](int tile, int top, int count) {
      with_tile_rows(count, [&](auto rows) {
        accumulate<W, rows()>(sums + top * kPanel, static_cast<const float*>(x) + (c * height + top) * kChunk,
                              chunk, ahead + tile * share * chunk.rounds, share);
      });
    });
  }
}

// Copies rows of x to floats laid out as [chunks, height, kChunk], the order they are read in.
// For paired weights, two 16-bit inputs share the place of a float.
template <class T>
void widen(void* memory, const Rows& x, int64_t first, int height, const Linear&) {
  float* to = static_cast<float*>(memory);
  for (int64_t begin = 0; begin < x.width; begin += kChunk)
    for (int r = 0; r < height; ++r, to += kChunk) {
      const T* from = row<T>(x, first + r) + begin;
      for (int64_t k = 0, count = x.width - begin; k < kChunk; k += kLanes) {
        const Vec some = k < count ? load(from + k, count - k) : Vec{};
        if constexpr (kPaired<Stored<T>>) store_halves(to + k / 2, (Words)some >> 16);
        else store(to + k, some);
      }
    }
}

}  // namespace

Product plain_product(const Rows& x, const Linear& layer) {
  Product product;
  with_float_type(x.dtype, [&](auto type) {
    using W = Stored<decltype(type)>;
    const int64_t size = ceil_div(layer.outputs, kPanel) * kPanel * rounds_of<W>(x.width) * kSlots;
    product = {size * int64_t(sizeof(W)), ceil_div(x.width, kChunk) * kChunk * int64_t(sizeof(float)),
               widen<decltype(type)>, multiply<W>};
  });
  return product;
}

}  // namespace volley
