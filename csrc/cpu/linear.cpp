// out = x W^T + bias, reading the weights from memory once for every kBlockRows rows.
//
// A thread takes a panel a chunk at a time: each tile of rows passes over the chunk while it is in
// cache, and prefetches a share of a later one, so memory stays busy however many rows there are.
//
// Each output is one chain of float32 multiply-adds in a fixed order. With int8 weights, x is
// rounded to 16 bits and a chunk is summed in integers, two inputs to an instruction.
#include <omp.h>

#include "packed.h"

namespace volley {
namespace {

constexpr int kBlockRows = 8 * kTileRows;
constexpr int kPrefetchBytes = 1024;
// Roughly how many bytes of weights a thread claims at once. More makes for longer reads, and fewer
// lets the other threads take over from one that was preempted.
constexpr int64_t kSpanBytes = 1 << 20;
// Where a rounded chunk of x keeps its scale, after the pairs.
constexpr int kScaleAt = kChunk / 2;

template <class W>
constexpr bool kScaled = std::is_same_v<W, Pair<int8_t>>;
template <class W>
constexpr bool kPaired = kInputsIn<W> == 2;

// What a panel holds for one input, or one pair.
template <class W, class V>
VOLLEY_INLINE void load_weights(const W* from, V (&to)[kTileVectors]) {
  VOLLEY_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    if constexpr (kScaled<W>) {
      to[v] = load_byte_pairs(from + v * kLanes);
    } else if constexpr (kPaired<W>) {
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
  const float* scales;  // [kPanel], with int8 weights
  int64_t slot_stride, round_stride;
  int rounds;
};

// sums[Height, kPanel] += x[Height, kChunk] . chunk, prefetching `share` bytes a round from `ahead`
// for each slot.
template <class W, int Height>
__attribute__((noinline)) void accumulate(float* sums, const float* x, const Chunk<W>& chunk,
                                          uintptr_t ahead, int share) {
  using V = std::conditional_t<kScaled<W>, Ints, Vec>;
  V sum[Height][kTileVectors] = {};
  const auto each_sum = [&](auto body) __attribute__((always_inline)) {
    VOLLEY_UNROLL
    for (int r = 0; r < Height; ++r) {
      VOLLEY_UNROLL
      for (int v = 0; v < kTileVectors; ++v) body(r, v, sums + r * kPanel + v * kLanes);
    }
  };
  if constexpr (!kScaled<W>) each_sum([&](int r, int v, float* at) { sum[r][v] = load(at); });

  const W* weights = chunk.weights;
  const int64_t slot_stride = chunk.slot_stride, round_stride = chunk.round_stride;
  for (const float *input = x, *end = x + chunk.rounds * kSlots; input < end; input += kSlots) {
#pragma GCC unroll 1  // Unrolled, a tall tile spills its sums.
    for (int slot = 0; slot < kSlots; ++slot) {
      std::conditional_t<kPaired<W>, Ints, Vec> weight[kTileVectors];
      load_weights(weights + slot * slot_stride, weight);
      VOLLEY_UNROLL
      for (size_t line = 0; line < kPanel * sizeof(W); line += kCacheLine)
        prefetch(ahead + slot * slot_stride * sizeof(W) + line);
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

  each_sum([&](int r, int v, float* at) {
    if constexpr (kScaled<W>) {
      const Vec scale = load(chunk.scales + v * kLanes) * x[r * kChunk + kScaleAt];
      store(at, fma(__builtin_convertvector(sum[r][v], Vec), scale, load(at)));
    } else {
      store(at, sum[r][v]);
    }
  });
}

// sums[height, kPanel] = x . panel, with x as `widen` leaves it.
template <class W>
void multiply_panel(float* sums, const float* x, int height, int64_t inputs, const Linear& layer,
                    int64_t panel) {
  const Layout<W> layout(layer.outputs, inputs, layer.streams);
  constexpr int kRounds = kChunk / Layout<W>::kRoundInputs;
  const int round_bytes = layout.round_stride * sizeof(W);
  const int tiles = ceil_div(height, kTileRows), share = ceil_div(round_bytes, tiles);
  const int shortest = height / tiles, num_taller = height % tiles;
  const int64_t chunks = ceil_div(inputs, kChunk);
  std::fill_n(sums, height * kPanel, 0.f);
  for (int64_t c = 0; c < chunks; ++c) {
    Chunk<W> chunk = {static_cast<const W*>(layer.weights) + layout.chunk_start(panel, c), nullptr,
                      layout.slot_stride, layout.round_stride,
                      int(least(kRounds, layout.rounds - c * kRounds))};
    if constexpr (kScaled<W>) {
      chunk.scales = layer.scales + (panel * chunks + c) * kPanel;
      for (size_t line = 0; line < kPanel * sizeof(float); line += kCacheLine)
        prefetch(uintptr_t(chunk.scales + 4 * kPanel) + line);
    }
    uintptr_t ahead = uintptr_t(chunk.weights) + std::max(kRounds * round_bytes, kPrefetchBytes);
    for (int tile = 0, first = 0; tile < tiles; ++tile, ahead += share * chunk.rounds) {
      const int count = shortest + (tile < num_taller);
      with_tile_rows(count, [&](auto rows) {
        accumulate<W, rows()>(sums + first * kPanel, x + (c * height + first) * kChunk, chunk,
                              ahead, share);
      });
      first += count;
    }
  }
}

// Copies rows of x to floats laid out as [chunks, height, kChunk], the order they are read in.
// For paired weights, two 16-bit inputs share the place of a float.
template <class T, class W>
void widen(float* to, const Rows& x, int64_t first, int height) {
  for (int64_t begin = 0; begin < x.width; begin += kChunk)
    for (int r = 0; r < height; ++r, to += kChunk) {
      load_chunk(to, row<T>(x, first + r) + begin, x.width - begin);
      if constexpr (kScaled<W>) to[kScaleAt] = round_chunk(to, 32767);
      if constexpr (std::is_same_v<W, Pair<BFloat16>>)
        for (int k = 0; k < kChunk; k += kLanes) store_halves(to + k / 2, read<Words>(to + k) >> 16);
    }
}

template <class T>
void write_panel(const Rows& out, int64_t first, int height, int64_t panel, const float* sums,
                 const T* bias) {
  const int64_t begin = panel * kPanel, end = std::min(begin + kPanel, out.width);
  for (int r = 0; r < height; ++r)
    for (int64_t n = begin; n < end; n += kLanes) {
      const Vec sum = load(sums + r * kPanel + (n - begin));
      store(row<T>(out, first + r) + n, bias ? sum + load(bias + n, end - n) : sum, end - n);
    }
}

template <class T, class W>
void linear(const Rows& out, const Rows& x, const Linear& layer) {
  const int64_t panels = ceil_div(layer.outputs, kPanel), blocks = ceil_div(x.count, kBlockRows);
  const int64_t bytes = panels * kPanel * x.width * sizeof(W) / kInputsIn<W>;
  const int64_t threads = omp_get_max_threads();
  const int64_t spans = least(2 * panels, std::max(4 * threads, bytes / kSpanBytes));
  // Spans get shorter and shorter, so that the threads end together.
  const auto start = [=](int64_t span) {
    return panels - panels * (spans - span) * (spans - span) / (spans * spans);
  };
#pragma omp parallel if (bytes * x.count > kWorthThreading)
  {
    thread_local Scratch scratch;
    float* wide = scratch.get<float>(kBlockRows * ceil_div(x.width, kChunk) * kChunk);
    alignas(kCacheLine) float sums[kBlockRows * kPanel];
    int64_t widened = -1;
#pragma omp for schedule(dynamic) nowait
    for (int64_t item = 0; item < blocks * spans; ++item) {
      const int64_t block = item / spans, span = item % spans;
      const int64_t first = x.count * block / blocks;
      const int height = x.count * (block + 1) / blocks - first;
      const int64_t begin = start(span), end = start(span + 1);
      if (begin == end) continue;
      if (widened != block) widen<T, W>(wide, x, first, height);
      widened = block;
      for (int64_t panel = begin; panel < end; ++panel) {
        multiply_panel<W>(sums, wide, height, x.width, layer, panel);
        write_panel(out, first, height, panel, sums, static_cast<const T*>(layer.bias));
      }
    }
  }
}

}  // namespace
}  // namespace volley

void volley_linear(const Rows& out, const Rows& x, const Linear& layer) {
  volley::with_float_type(x.dtype, [&](auto type) {
    using T = decltype(type);
    if (layer.dtype == kInt8) return volley::linear<T, volley::Pair<int8_t>>(out, x, layer);
    volley::linear<T, volley::Stored<T>>(out, x, layer);
  });
}

const char* volley_grouped_linear(const Rows& out, const Rows& x, const Linear& first,
                                  const int64_t* starts, int64_t num_groups) {
  using namespace volley;
  if (starts[0] < 0 || starts[num_groups] > x.count || !std::is_sorted(starts, starts + num_groups + 1))
    return "a group is outside the rows";
  int64_t num_busy = 0;
  for (int64_t group = 0; group < num_groups; ++group) num_busy += starts[group + 1] > starts[group];
  with_float_type(x.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t size = ceil_div(first.outputs, kPanel) * kPanel * padded(x.width);
    const auto multiply = [&](int64_t group) {
      const int64_t begin = starts[group], count = starts[group + 1] - begin;
      const auto part = [=](const Rows& rows) {
        return Rows{row<T>(rows, begin), rows.dtype, count, rows.width, rows.stride};
      };
      Linear layer = first;
      layer.weights = static_cast<const T*>(first.weights) + group * size;
      if (count) linear<T, Stored<T>>(part(out), part(x), layer);
    };
    // With enough to go round, each thread takes whole groups, and waits for the others only once.
    // An `if` clause would not do: under an idle region, OpenMP starts new threads for each group.
    if (num_busy >= 4 * omp_get_max_threads()) {
#pragma omp parallel for schedule(dynamic)
      for (int64_t group = 0; group < num_groups; ++group) multiply(group);
    } else {
      for (int64_t group = 0; group < num_groups; ++group) multiply(group);
    }
  });
  return nullptr;
}
