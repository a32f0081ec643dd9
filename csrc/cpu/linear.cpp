// out = x W^T + bias, reading the weights from memory once for every kBlockRows rows.
//
// A panel holds 64 outputs, input after input, so a thread reads memory in one straight line. It
// takes a panel a chunk at a time: each tile of rows passes over the chunk while it is in cache,
// and prefetches a share of the next one, so memory stays busy however many rows there are.
// Each output is one chain of float32 multiply-adds in input order.
#include <omp.h>

#include "common.h"

namespace volley {
namespace {

constexpr int kPanel = 64;
constexpr int kHalfPanel = kPanel / 2;
constexpr int kChunk = 128;
constexpr int kBlockRows = 8 * kTileRows;
// The most that a thread claims at once: a long stream, yet short enough that the other threads
// can cover for one that was interrupted.
constexpr int64_t kSpanBytes = 1 << 20;

// The weights that one input has for the outputs from `column` and from `column` + 32.
template <class W>
VOLLEY_INLINE void load_pair(const W* weights, int column, Vec& low, Vec& high) {
  if constexpr (std::is_same_v<W, BFloat16>) {
    // Packing put both in one word, so a shift and a mask widen them.
    const Words words = read<Words>(weights + 2 * column);
    low = (Vec)(words << 16);
    high = (Vec)(words & 0xffff0000);
  } else {
    low = load(weights + column);
    high = load(weights + column + kHalfPanel);
  }
}

template <class W>
struct Chunk {
  const W* weights;     // [depth, kPanel]
  const float* scales;  // [kPanel], with int8 weights
  int depth;
};

// sums[Height, kPanel] += x[Height, kChunk] . chunk, prefetching `share` bytes an input from `ahead`.
template <class W, int Height>
__attribute__((noinline)) void accumulate(float* sums, const float* x, const Chunk<W>& chunk,
                                          uintptr_t ahead, int share) {
  constexpr bool kScaled = std::is_same_v<W, int8_t>;
  constexpr int kFit = std::min(kAccumulators / (2 * Height), kHalfPanel / kLanes);
  constexpr int kPairs = kFit >= 8 ? 8 : kFit >= 4 ? 4 : kFit >= 2 ? 2 : 1;
  constexpr int kStrips = kHalfPanel / (kPairs * kLanes);
  constexpr int kLines = ceil_div(kPanel * sizeof(W) / kStrips, kCacheLine);
  const int step = ceil_div(share, kStrips);

  for (int strip = 0; strip < kHalfPanel; strip += kPairs * kLanes) {
    const auto column = [=](int v) { return strip + v / 2 * kLanes + v % 2 * kHalfPanel; };
    Vec sum[Height][2 * kPairs];
    VOLLEY_UNROLL
    for (int r = 0; r < Height; ++r) {
      VOLLEY_UNROLL
      for (int v = 0; v < 2 * kPairs; ++v)
        sum[r][v] = kScaled ? Vec{} : load(sums + r * kPanel + column(v));
    }
    const W* weights = chunk.weights;
    for (const float *input = x, *end = x + chunk.depth; input < end; ++input) {
      Vec weight[2 * kPairs];
      VOLLEY_UNROLL
      for (int v = 0; v < 2 * kPairs; v += 2) load_pair(weights, column(v), weight[v], weight[v + 1]);
      VOLLEY_UNROLL
      for (int line = 0; line < kLines; ++line) prefetch(ahead + line * kCacheLine);
      VOLLEY_UNROLL
      for (int r = 0; r < Height; ++r) {
        const Vec value = splat(input[r * kChunk]);
        VOLLEY_UNROLL
        for (int v = 0; v < 2 * kPairs; ++v) sum[r][v] = fma(value, weight[v], sum[r][v]);
      }
      weights += kPanel;
      ahead += step;
    }
    VOLLEY_UNROLL
    for (int r = 0; r < Height; ++r) {
      VOLLEY_UNROLL
      for (int v = 0; v < 2 * kPairs; ++v) {
        float* to = sums + r * kPanel + column(v);
        store(to, kScaled ? fma(sum[r][v], load(chunk.scales + column(v)), load(to)) : sum[r][v]);
      }
    }
  }
}

// sums[height, kPanel] = x . panel, with x as `widen` leaves it.
template <class W>
void multiply_panel(float* sums, const float* x, int height, int64_t inputs, const Linear& layer,
                    int64_t panel) {
  const int tiles = ceil_div(height, kTileRows);
  const int share = ceil_div(kPanel * sizeof(W), tiles);
  const int64_t chunks = ceil_div(inputs, kChunk);
  std::fill_n(sums, height * kPanel, 0.f);
  for (int64_t c = 0; c < chunks; ++c) {
    Chunk<W> chunk = {static_cast<const W*>(layer.weights) + (panel * inputs + c * kChunk) * kPanel,
                      nullptr, int(std::min<int64_t>(kChunk, inputs - c * kChunk))};
    if (layer.scales) {
      chunk.scales = layer.scales + (panel * chunks + c) * kPanel;
      for (int at = 0; at < kPanel; at += kCacheLine / sizeof(float))
        prefetch(uintptr_t(chunk.scales + at));
    }
    uintptr_t ahead = uintptr_t(chunk.weights) + kChunk * kPanel * sizeof(W);
    for (int tile = 0, first = 0; tile < tiles; ++tile, ahead += share * chunk.depth) {
      const int count = ceil_div(height - first, tiles - tile);
      with_tile_rows(count, [&](auto rows) {
        accumulate<W, rows()>(sums + first * kPanel, x + (c * height + first) * kChunk, chunk,
                              ahead, share);
      });
      first += count;
    }
  }
}

// Copies rows of x to floats laid out as [chunks, height, kChunk], the order they are read in.
template <class T>
void widen(float* to, const Rows& x, int64_t first, int height) {
  for (int r = 0; r < height; ++r)
    for (int64_t k = 0; k < x.width; k += kLanes)
      store(to + (k / kChunk * height + r) * kChunk + k % kChunk,
            load(row<T>(x, first + r) + k, x.width - k));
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
  const int64_t threads = omp_get_max_threads(), bytes = panels * kPanel * x.width * sizeof(W);
  const int64_t spans = std::min(panels, threads * ceil_div(bytes, threads * kSpanBytes));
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
      if (widened != block) widen<T>(wide, x, first, height);
      widened = block;
      for (int64_t panel = panels * span / spans; panel < panels * (span + 1) / spans; ++panel) {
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
    if (layer.dtype == kInt8) return volley::linear<T, int8_t>(out, x, layer);
    volley::linear<T, T>(out, x, layer);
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
    const int64_t size = ceil_div(first.outputs, kPanel) * kPanel * x.width;
    const auto multiply = [&](int64_t group) {
      const int64_t begin = starts[group], count = starts[group + 1] - begin;
      const auto part = [=](const Rows& rows) {
        return Rows{row<T>(rows, begin), rows.dtype, count, rows.width, rows.stride};
      };
      Linear layer = first;
      layer.weights = static_cast<const T*>(first.weights) + group * size;
      if (count) linear<T, T>(part(out), part(x), layer);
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
