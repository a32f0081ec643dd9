// out = x W^T + bias, reading the weights from memory once for each block of rows.
//
// This shares the work among threads. plain.cpp, quantized.cpp and amx.cpp do the arithmetic.
#include <omp.h>

#include <cmath>
#include <vector>

#include "packed.h"
#include "shares.h"

namespace volley {
namespace {

Product product_for(const Rows& x, const Linear& layer) {
  const Product product = layer.format == kOriginal ? plain_product(x, layer) : quantized_product(x, layer);
#if defined(VOLLEY_AMX)
  if (x.dtype == kBFloat16 && layer.format != kInt4 && layer.format != kFloat4)
    return amx_product(x, layer, product.weight_bytes);
#endif
  return product;
}

template <class Out, class T>
void write_panel(const Rows& out, int64_t first, int height, int64_t panel, const float* sums,
                 const T* bias) {
  const int64_t begin = panel * kPanel, end = std::min(begin + kPanel, out.width);
  for (int r = 0; r < height; ++r)
    for (int64_t n = begin; n < end; n += kLanes) {
      const Vec sum = load(sums + r * kPanel + (n - begin));
      store(row<Out>(out, first + r) + n, bias ? sum + load(bias + n, end - n) : sum, end - n);
    }
}

// `inputs` is those rows of x, prepared.
void fill_panel(const Rows& out, const Rows& x, const Linear& layer, const Product& product,
                const void* inputs, int64_t first, int height, int64_t panel) {
  alignas(kCacheLine) float sums[kMostRows * kPanel];
  std::fill_n(sums, height * kPanel, 0.f);
  product.multiply(sums, inputs, height, x.width, layer, panel);
  with_float_type(x.dtype, [&](auto type) {
    const auto* bias = static_cast<const decltype(type)*>(layer.bias);
    if (out.dtype == kFloat32) return write_panel<float>(out, first, height, panel, sums, bias);
    write_panel<decltype(type)>(out, first, height, panel, sums, bias);
  });
}

// Each panel's largest value, and its number. A NaN counts for nothing.
std::vector<std::pair<float, int64_t>> tops_of_panels(const float* values, int64_t width) {
  std::vector<std::pair<float, int64_t>> tops(ceil_div(width, kPanel));
  for (size_t panel = 0; panel < tops.size(); ++panel) {
    const int64_t end = least((panel + 1) * kPanel, width);
    Vec top = splat(-INFINITY);
    int64_t at = panel * kPanel;
    for (; at + kLanes <= end; at += kLanes) top = larger(load(values + at), top);
    for (; at < end; ++at) top = larger(splat(values[at]), top);
    tops[panel] = {max_lane(top), panel};
  }
  return tops;
}

// The matrix that lies `index` places after `first`, in a stack of them.
Linear in_stack(const Linear& first, int64_t index, int64_t weight_bytes) {
  Linear layer = first;
  layer.weights = static_cast<const char*>(first.weights) + index * weight_bytes;
  if (first.scales) layer.scales += index * ceil_div(first.outputs, kPanel) * panel_scale_bytes(first);
  if (first.order) layer.order += index * first.blocks * kBlock;
  return layer;
}

}  // namespace
}  // namespace volley

void volley_linear(const Rows& out, const Rows& x, const Linear& layer) {
  using namespace volley;
  const Product product = product_for(x, layer);
  const int64_t panels = ceil_div(layer.outputs, kPanel), blocks = ceil_div(x.count, product.block_rows);
  Shares shares(blocks * panels);
#pragma omp parallel if (product.weight_bytes * x.count > kWorthThreading)
  {
    thread_local Scratch scratch;
    void* inputs = scratch.get<char>(product.block_rows * product.row_bytes);
    int64_t prepared = -1;
    shares.take([&](int64_t item) {
      const int64_t block = item / panels, first = x.count * block / blocks;
      const int height = x.count * (block + 1) / blocks - first;
      if (prepared != block) product.prepare(inputs, x, first, height, layer);
      prepared = block;
      fill_panel(out, x, layer, product, inputs, first, height, item % panels);
    });
  }
}

void volley_refine(const Rows& out, const Rows& x, const Linear& layer, int64_t num_panels) {
  using namespace volley;
  const Product product = product_for({x.data, x.dtype, 1, x.width, x.stride}, layer);
#pragma omp parallel for if (x.count > 1)
  for (int64_t r = 0; r < x.count; ++r) {
    auto tops = tops_of_panels(row<float>(out, r), out.width);
    const auto last = tops.begin() + least(num_panels, tops.size());
    std::partial_sort(tops.begin(), last, tops.end(), std::greater<>());
    thread_local Scratch scratch;
    void* inputs = scratch.get<char>(product.block_rows * product.row_bytes);
    product.prepare(inputs, x, r, 1, layer);
    for (auto it = tops.begin(); it < last; ++it) fill_panel(out, x, layer, product, inputs, r, 1, it->second);
  }
}

const char* volley_grouped_linear(const Rows& out, const Rows& x, const Linear& first,
                                  const int64_t* starts, int64_t num_groups) {
  using namespace volley;
  if (starts[0] < 0 || starts[num_groups] > x.count || !std::is_sorted(starts, starts + num_groups + 1))
    return "a group is outside the rows";
  int64_t num_busy = 0;
  for (int64_t group = 0; group < num_groups; ++group) num_busy += starts[group + 1] > starts[group];
  const int64_t weight_bytes = product_for(x, first).weight_bytes;
  const auto multiply = [&](int64_t group) {
    const int64_t begin = starts[group], count = starts[group + 1] - begin;
    const auto part = [=](const Rows& rows) {
      char* data = static_cast<char*>(rows.data) + begin * rows.stride * element_size(rows);
      return Rows{data, rows.dtype, count, rows.width, rows.stride};
    };
    if (count) volley_linear(part(out), part(x), in_stack(first, group, weight_bytes));
  };
  // With enough to go round, each thread takes whole groups, and waits for the others only once.
  // An `if` clause would not do: under an idle region, OpenMP starts new threads for each group.
  if (num_busy >= 4 * omp_get_max_threads()) {
#pragma omp parallel for schedule(dynamic)
    for (int64_t group = 0; group < num_groups; ++group) multiply(group);
  } else {
    for (int64_t group = 0; group < num_groups; ++group) multiply(group);
  }
  return nullptr;
}
