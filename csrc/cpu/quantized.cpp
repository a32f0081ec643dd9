// The matrix product for weights of 8 or 4 bits. `Packed` in plugin/ops/linear.py has the layout.
//
// A weight is scale * (code - zero). For integer codes, each span of a row of x is rounded to
// integers with a scale of its own, and summed exactly. Its share of the output is then
//
//   scale * x's scale * (sum(code * x's integers) - zero * sum(x's integers)).
//
// Spans are added in float32, in order. A tile of rows passes over a whole panel at a time.
#include <numeric>

#include "packed.h"
#if defined(VOLLEY_AMX)
#include "amx.h"
#endif

namespace volley {
namespace {

// How far ahead scales are prefetched, and weights, which is at most 8 KiB.
constexpr int kPrefetchBytes = 1024, kRoundsAhead = std::min(16, 512 / kPanel);

// A word is multiplied in parts: of four bytes, of two 16-bit integers, or of one float.
template <Format F>
constexpr int kParts = F == kFloat8 ? 4 : F == kFineInt8 ? 1 : 2;

template <Format F>
constexpr bool kTakesBytes = kHasNibbles<F> || F == kFineInt8;

// A block of one row of x. The last two are its span's: `offset` is -kZero * sum(x's integers).
template <Format F>
struct Inputs {
  int32_t parts[kWords<F>][kParts<F>];
  float scale;
  int32_t offset;
};

// The blocks in a span. 8-bit inputs need a scale for each, and a longer span could overflow.
template <Format F>
int span_of(const Linear& layer) {
  return kTakesBytes<F> ? 1 : std::gcd(layer.group_blocks, int64_t(kChunk / kBlock));
}

// Fills a span's blocks, which lie `stride` apart. An infinity or a NaN ends up in `scale`.
template <Format F>
void round_span(Inputs<F>* to, int stride, const float* values, int blocks) {
  alignas(kCacheLine) uint32_t bits[kChunk];
  float scale = 0x1p60f;
  int32_t offset = 0;
  if constexpr (F == kFloat8) {
    // `decode` leaves a weight 2^120 times too small. Half of that is made up here.
    for (int k = 0; k < blocks * kBlock; k += kLanes) write(bits + k, load(values + k) * scale);
  } else {
    Vec tops = splat(1e-30f), totals = {};
    for (int k = 0; k < blocks * kBlock; k += kLanes) {
      const Vec some = load(values + k);
      tops = larger(tops, magnitude(some));
      // Each pair's sum fits a byte too, so that `dot_quads` can take whole bytes as weights.
      if constexpr (F == kFineInt8) tops = larger(tops, magnitude(some + swapped(some, 1)));
    }
    scale = max_lane(tops) / (kTakesBytes<F> ? 127 : 32767);
    for (int k = 0; k < blocks * kBlock; k += kLanes) {
      const Vec shifted = load(values + k) / scale + kWhole;
      write(bits + k, shifted);
      totals += shifted - kWhole;
    }
    if constexpr (F == kFloat4) scale /= 2;  // `decode` doubles a weight.
    const float total = sum_lanes(totals);
    if (total == total) offset = -kZero<F> * int32_t(total);
    else scale = total;
  }
  for (const uint32_t* from = bits; from < bits + blocks * kBlock; from += kBlock, to += stride) {
    if constexpr (F == kFloat8) {
      std::memcpy(to->parts, from, sizeof to->parts);
    } else if constexpr (F == kInt8) {
      // Of each four inputs, a word's first part has the even two, and its second the odd two.
      for (int k = 0; k < kBlock; k += kLanes) {
        const Words some = read<Words>(from + k) & 0xffff;
        Words paired;
        VOLLEY_UNROLL
        for (int i = 0; i < kLanes; ++i) paired[i] = some[i / 4 * 4 + i % 2 * 2 + i / 2 % 2];
        store_halves(reinterpret_cast<char*>(to->parts) + 2 * k, paired);
      }
    } else {
      for (int k = 0; k < kBlock; k += kLanes)
        store_bytes(reinterpret_cast<char*>(to->parts) + k, read<Words>(from + k));
    }
    to->scale = scale, to->offset = offset;
  }
}

template <Format F>
void prepare_row(Inputs<F>* to, int stride, const Rows& x, int64_t index, const Linear& layer) {
  const int span = span_of<F>(layer);
  for (int64_t block = 0; block < layer.blocks; block += span) {
    const int blocks = least(span, layer.blocks - block);
    float values[kChunk];
    with_float_type(x.dtype, [&](auto type) {
      gather(values, row<decltype(type)>(x, index), x.width, layer.order, block * kBlock, blocks * kBlock);
    });
    round_span(to + block * stride, stride, values, blocks);
  }
}

// Lays x out as [tiles, blocks, the tile's rows], the order that it is read in.
template <Format F>
void prepare(void* to, const Rows& x, int64_t first, int height, const Linear& layer) {
  each_tile(height, [&](int, int top, int count) {
    for (int r = 0; r < count; ++r)
      prepare_row(static_cast<Inputs<F>*>(to) + top * layer.blocks + r, count, x, first + top + r, layer);
  });
}

template <Format F>
VOLLEY_INLINE auto decode(Words words, int part) {
  if constexpr (F == kFloat8) {
    return tiny_float8(words, part);
  } else if constexpr (F == kFineInt8) {
    return (Ints)words;
  } else if constexpr (F == kInt8) {
    return (Ints)(part ? (Words)((UnsignedPairs)words >> 8) : words & 0x00ff00ff);
  } else {
    const Ints nibbles = (Ints)(words >> 4 * part & 0x0f0f0f0f);
    // Twice each value, plus 12, so that they are unsigned integers too.
    constexpr uint8_t kLevels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return F == kFloat4 ? look_up(kLevels, nibbles) : nibbles;
  }
}

template <Format F, class Sum>
VOLLEY_INLINE Sum add_products(Sum weights, const int32_t* part, Sum sum) {
  if constexpr (F == kFloat8) return fma(splat(read<float>(part)), weights, sum);
  else if constexpr (F == kInt8) return dot_pairs(*part + Ints{}, weights, sum);
  else if constexpr (F == kInt4) return dot_small_quads(weights, *part + Ints{}, sum);
  else return dot_quads(weights, *part + Ints{}, sum);
}

struct Panel {
  const uint32_t* words;
  const char* scales;
  int64_t slot_stride, round_stride, scale_bytes;
  int blocks, group_blocks, span;
  bool has_zeros;
};

template <Format F>
Panel panel_of(const Linear& layer, int64_t index) {
  const Layout layout(layer.outputs, layer.blocks * kWords<F> / kSlots, layer.streams);
  return {static_cast<const uint32_t*>(layer.weights) + layout.start(index, 0),
          layer.scales + index * panel_scale_bytes(layer),
          layout.slot_stride,
          layout.round_stride,
          panel_scale_bytes(layer),
          int(layer.blocks),
          int(layer.group_blocks),
          span_of<F>(layer),
          layer.has_zeros != 0};
}

// Times a span's offset, it corrects the span's share, which took kZero for the zero point.
template <Format F>
VOLLEY_INLINE Vec shift_at(const char* scales, int v) {
  return (zeros_at<F>(scales, v) / float(kZero<F>) - 1.f) * scales_at(scales, v, true);
}

template <Format F, int Height>
VOLLEY_INLINE void shift_to_zeros(float* sums, const Inputs<F>* x, const char* scales) {
  for (int v = 0; v < kTileVectors; ++v) {
    const Vec shift = shift_at<F>(scales, v);
    for (int r = 0; r < Height; ++r) {
      float* at = sums + r * kPanel + v * kLanes;
      store(at, fma(shift, splat(x[r].offset * x[r].scale), load(at)));
    }
  }
}

// sums[Height, kPanel] += x . panel, prefetching `share` bytes a round from `ahead` for each slot.
template <Format F, int Height>
__attribute__((noinline)) void multiply_tile(float* sums, const Inputs<F>* x, const Panel panel,
                                             uintptr_t ahead, int share) {
  using Sum = decltype(decode<F>(Words{}, 0));
  const uint32_t* words = panel.words;
  const char* scales = panel.scales;
  for (int left = panel.blocks, left_in_group = panel.group_blocks; left > 0;) {
    const int span = kTakesBytes<F> ? 1 : std::min(panel.span, left);
    Sum sum[Height][kTileVectors] = {};
    // 16-bit halves have no room for the offset, so they get it afterwards.
    constexpr bool kStartsAtOffset = F != kFloat8 && !(F == kInt4 && kSumsInHalves);
    if constexpr (kStartsAtOffset) {
      VOLLEY_UNROLL
      for (int r = 0; r < Height; ++r) {
        VOLLEY_UNROLL
        for (int v = 0; v < kTileVectors; ++v) sum[r][v] += x[r].offset;
      }
    }
    for (const Inputs<F>* end = x + span * Height; x < end; x += Height) {
#pragma GCC unroll 1
      for (int round = 0; round < kWords<F> / kSlots; ++round) {
        VOLLEY_UNROLL
        for (int slot = 0; slot < kSlots; ++slot) {
          VOLLEY_UNROLL
          for (size_t line = 0; line < kPanel * sizeof *words; line += kCacheLine)
            prefetch(ahead + slot * panel.slot_stride * sizeof *words + line);
          VOLLEY_UNROLL
          for (int part = 0; part < kParts<F>; ++part) {
            Sum weights[kTileVectors];
            VOLLEY_UNROLL
            for (int v = 0; v < kTileVectors; ++v)
              weights[v] = decode<F>(read<Words>(words + slot * panel.slot_stride + v * kLanes), part);
            VOLLEY_UNROLL
            for (int r = 0; r < Height; ++r) {
              VOLLEY_UNROLL
              for (int v = 0; v < kTileVectors; ++v) {
                const int32_t* inputs = &x[r].parts[round * kSlots + slot][part];
                sum[r][v] = settled(add_products<F>(weights[v], inputs, sum[r][v]));
              }
            }
            if constexpr (Height > 3) forget_loads();
          }
        }
        words += panel.round_stride;
        ahead += share;
      }
    }

    const Inputs<F>* last = x - Height;
    VOLLEY_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const Vec scale = scales_at(scales, v, panel.has_zeros);
      VOLLEY_UNROLL
      for (int r = 0; r < Height; ++r) {
        Vec total;
        if constexpr (F == kFloat8) total = sum[r][v];
        else if constexpr (kStartsAtOffset) total = to_floats(sum[r][v]);
        else total = to_floats(total_of_small_quads(sum[r][v]) + last[r].offset);
        float* at = sums + r * kPanel + v * kLanes;
        store(at, fma(total * last[r].scale, scale, load(at)));
      }
    }
    if constexpr (F != kFloat8 && F != kFloat4)
      if (panel.has_zeros) shift_to_zeros<F, Height>(sums, last, scales);
    left -= span;
    if (!(left_in_group -= span)) {
      left_in_group = panel.group_blocks;
      scales += kPanel * (panel.has_zeros ? 4 : 2);
      for (int line = 0; line < kPanel * 4; line += kCacheLine) prefetch(uintptr_t(scales) + kPrefetchBytes + line);
    }
  }
}

template <Format F>
void multiply(float* sums, const void* x, int height, int64_t, const Linear& layer, int64_t index) {
  const int rounds = layer.blocks * kWords<F> / kSlots, tiles = ceil_div(height, kTileRows);
  const Panel panel = panel_of<F>(layer, index);
  // Several tiles share the fetching of the next panel, so that memory stays busy.
  const int round_bytes = panel.round_stride * sizeof(uint32_t), share = ceil_div(round_bytes, tiles);
  const uintptr_t ahead = uintptr_t(panel.words) + (tiles > 1 ? rounds : kRoundsAhead) * round_bytes;
  each_tile(height, [&](int tile, int top, int count) {
    with_tile_rows(count, [&](auto rows) {
      multiply_tile<F, rows()>(sums + top * kPanel, static_cast<const Inputs<F>*>(x) + top * layer.blocks,
                               panel, ahead + tile * share * rounds, share);
    });
  });
}

#if defined(VOLLEY_AMX)
// With more rows than one tile of registers holds, AMX takes the integer sums of 4-bit weights. They
// are exact, and the rest is done as above, so a row has the same bits either way.

// 8, 12 or 16. The last tile may have rows to spare.
int amx_rows(int height) { return 4 * std::max<int>(2, ceil_div(height, 4 * ceil_div(height, amx::kHeight))); }

template <Format F>
void prepare_for_amx(void* to, const Rows& x, int64_t first, int height, const Linear& layer) {
  const int rows = amx_rows(height);
  const amx::Shape sums = {uint8_t(rows), 64}, inputs = {uint8_t(rows), kBlock}, weights = {kBlock / 4, 64};
  amx::shape({sums, inputs, weights, sums, inputs, weights});
  for (int r = 0; r < ceil_div(height, rows) * rows; ++r)
    prepare_row(static_cast<Inputs<F>*>(to) + r / rows * rows * layer.blocks + r % rows, rows, x,
                first + std::min(r, height - 1), layer);
}

// sums[Height, the v-th vector] += x . panel, prefetching `share` bytes a block from `ahead` for each slot.
template <Format F, int Height>
__attribute__((noinline)) void multiply_on_amx(float* sums, const Inputs<F>* x, const Panel panel, int v,
                                               uintptr_t ahead, int share) {
  typedef int8_t Bytes __attribute__((vector_size(sizeof(Ints))));
  Bytes weights[2][kSlots][2];
  Ints totals[2][Height];
  Vec sum[Height];
  VOLLEY_UNROLL
  for (int r = 0; r < Height; ++r) sum[r] = load(sums + r * kPanel);
  const char* scales = panel.scales;
  int left_in_group = panel.group_blocks;
  // Each stage is slow to finish, so four blocks are under way at once: one is decoded, one
  // multiplied, one stored and one scaled.
  const auto step = [&](int block, auto odd) __attribute__((always_inline)) {
    if (block < panel.blocks) {
      VOLLEY_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        prefetch(ahead + block * share + slot * panel.slot_stride * sizeof(uint32_t));
        const auto words = read<Words>(panel.words + block * panel.round_stride + slot * panel.slot_stride + v * kLanes);
        for (int part = 0; part < 2; ++part) weights[odd][slot][part] = (Bytes)decode<F>(words, part) - kZero<F>;
      }
    }
    if (block >= 1 && block <= panel.blocks) {
      constexpr int kSums = 3 * odd(), kX = kSums + 1, kWeights = kSums + 2;
      amx::zero<kSums>();
      amx::move<amx::kLoad, kX>(x + (block - 1) * Height, sizeof *x);
      amx::move<amx::kLoad, kWeights>(weights[!odd], sizeof(Bytes));
      amx::multiply<int8_t, kSums, kX, kWeights>();
    }
    amx::move<amx::kStore, 3 * !odd()>(totals[!odd], sizeof(Ints));
    if (block < 3 || block >= panel.blocks + 3) return;
    const Inputs<F>* inputs = x + (block - 3) * Height;
    const Vec scale = scales_at(scales, v, panel.has_zeros);
    VOLLEY_UNROLL
    for (int r = 0; r < Height; ++r) sum[r] = fma(to_floats(totals[odd][r]) * inputs[r].scale, scale, sum[r]);
    forget_loads();
    if (F == kInt4 && panel.has_zeros) {
      const Vec shift = shift_at<F>(scales, v);
      VOLLEY_UNROLL
      for (int r = 0; r < Height; ++r) sum[r] = fma(shift, splat(inputs[r].offset * inputs[r].scale), sum[r]);
    }
    if (--left_in_group) return;
    left_in_group = panel.group_blocks;
    scales += kPanel * (panel.has_zeros ? 4 : 2);
    prefetch(uintptr_t(scales) + panel.scale_bytes + v * kCacheLine);
  };
  for (int block = 0; block < panel.blocks + 3; block += 2)
    step(block, std::false_type{}), step(block + 1, std::true_type{});
  VOLLEY_UNROLL
  for (int r = 0; r < Height; ++r) store(sums + r * kPanel, sum[r]);
}

template <Format F>
void multiply_on_amx(float* sums, const void* x, int height, int64_t, const Linear& layer, int64_t index) {
  const Panel panel = panel_of<F>(layer, index);
  const int rows = amx_rows(height), round_bytes = panel.round_stride * sizeof(uint32_t);
  const auto multiply_tile = rows == 8 ? multiply_on_amx<F, 8> : rows == 12 ? multiply_on_amx<F, 12> : multiply_on_amx<F, 16>;
  const int passes = ceil_div(height, rows) * kTileVectors, share = ceil_div(round_bytes, passes);
  for (int pass = 0; pass < passes; ++pass) {
    const int top = pass / kTileVectors * rows, v = pass % kTileVectors;
    multiply_tile(sums + top * kPanel + v * kLanes, static_cast<const Inputs<F>*>(x) + top * layer.blocks, panel, v,
                  uintptr_t(panel.words) + panel.blocks * (round_bytes + pass * share), share);
  }
}
#endif

template <Format F>
Product product(const Rows& x, const Linear& layer) {
  const int64_t words = ceil_div(layer.outputs, kPanel) * kPanel * layer.blocks * kWords<F>;
  const int64_t row_bytes = layer.blocks * sizeof(Inputs<F>);
#if defined(VOLLEY_AMX)
  if constexpr (kHasNibbles<F>)
    if (x.count > kTileRows)
      return {words * 4, row_bytes, prepare_for_amx<F>, multiply_on_amx<F>, amx::block_rows(row_bytes)};
#endif
  return {words * 4, row_bytes, prepare<F>, multiply<F>};
}

}  // namespace

Product quantized_product(const Rows& x, const Linear& layer) {
  if (layer.format == kInt8) return product<kInt8>(x, layer);
  if (layer.format == kFineInt8) return product<kFineInt8>(x, layer);
  if (layer.format == kInt4) return product<kInt4>(x, layer);
  return layer.format == kFloat8 ? product<kFloat8>(x, layer) : product<kFloat4>(x, layer);
}

}  // namespace volley
