// Adds each row's LoRA adapter to a layer's output.
//
// Both factors have their outputs side by side, so a sum never crosses lanes. Each is one chain of
// float32 multiply-adds, in the order of the inputs.
#include <vector>

#include "common.h"

namespace volley {
namespace {

constexpr int kColumns = kTileVectors * kLanes;

// Neighbouring rows that have the same adapter.
struct Tile {
  int64_t first, slot;
  int height;
};

// Hands `use` each vector of x[Height, inputs] . matrix[inputs, outputs].
template <int Height, class T, class Use>
VOLLEY_INLINE void multiply(const float* x, int64_t stride, const T* matrix, int64_t inputs,
                            int64_t outputs, Use use) {
  const auto sum_up = [&](int64_t at, auto width, int64_t count) __attribute__((always_inline)) {
    constexpr int kWidth = decltype(width)::value;
    Vec sum[Height][kWidth] = {};
    for (int64_t k = 0; k < inputs; ++k) {
      VOLLEY_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        const Vec weight = load(matrix + k * outputs + at + v * kLanes, count);
        VOLLEY_UNROLL
        for (int r = 0; r < Height; ++r) sum[r][v] = fma(splat(x[r * stride + k]), weight, sum[r][v]);
      }
    }
    for (int r = 0; r < Height; ++r)
      for (int v = 0; v < kWidth; ++v) use(r, at + v * kLanes, sum[r][v], count);
  };
  int64_t at = 0;
  for (; at + kColumns <= outputs; at += kColumns)
    sum_up(at, std::integral_constant<int, kTileVectors>{}, kLanes);
  for (; at < outputs; at += kLanes) sum_up(at, std::integral_constant<int, 1>{}, outputs - at);
}

template <class Out, class T, int Height>
void add(const Rows& out, const Rows& x, const LowRank& layer, const Tile& tile) {
  thread_local Scratch scratch;
  const int64_t stride = ceil_div(std::max(x.width, layer.rank), kLanes) * kLanes;
  float* wide = scratch.get<float>(2 * Height * stride);
  float* narrow = layer.down ? wide + Height * stride : wide;
  for (int r = 0; r < Height; ++r)
    for (int64_t k = 0; k < x.width; k += kLanes)
      store(wide + r * stride + k, load(row<T>(x, tile.first + r) + k, x.width - k));
  if (layer.down)
    multiply<Height>(wide, stride, static_cast<const T*>(layer.down) + tile.slot * x.width * layer.rank,
                     x.width, layer.rank,
                     [&](int r, int64_t at, Vec sum, int64_t) { store(narrow + r * stride + at, sum); });
  multiply<Height>(narrow, stride, static_cast<const T*>(layer.up) + tile.slot * layer.rank * out.width,
                   layer.rank, out.width, [&](int r, int64_t at, Vec sum, int64_t count) {
                     Out* to = row<Out>(out, tile.first + r) + at;
                     store(to, load(to, count) + sum, count);
                   });
}

}  // namespace
}  // namespace volley

const char* volley_add_low_rank(const Rows& out, const Rows& x, const LowRank* parts,
                                int64_t num_parts, const int64_t* slots) {
  using namespace volley;
  std::vector<Tile> tiles;
  for (int64_t r = 0; r < x.count; ++r) {
    if (slots[r] < 0) continue;
    if (slots[r] >= parts->num_slots) return "an adapter is outside the slots";
    if (r && slots[r] == slots[r - 1] && tiles.back().height < kTileRows) ++tiles.back().height;
    else tiles.push_back({r, slots[r], 1});
  }
  const int64_t count = tiles.size() * num_parts;
#pragma omp parallel for schedule(dynamic) if (count > 1)
  for (int64_t item = 0; item < count; ++item) {
    const Tile& tile = tiles[item / num_parts];
    const LowRank& part = parts[item % num_parts];
    const Rows own = columns(out, part.first_output, part.outputs);
    with_float_type(x.dtype, [&](auto type) {
      using T = decltype(type);
      with_tile_rows(tile.height, [&](auto height) {
        if (out.dtype == kFloat32) return add<float, T, height()>(own, x, part, tile);
        add<T, T, height()>(own, x, part, tile);
      });
    });
  }
  return nullptr;
}
