// A short convolution and Gated DeltaNet, one token after another.
//
// Prompts take the same path as decoding, since a chunked form would round differently. A head's
// state stays in cache from row to row, so this is a few percent of a prompt's time.
#include <cmath>

#include "common.h"

namespace volley {
namespace {

constexpr int kMostTaps = 8;
constexpr int64_t kChannelsAtOnce = 512;
constexpr float kUnitEpsilon = 1e-6f;

struct Request {
  int64_t begin, end, resume, saved;
  const int32_t* blocks;

  Request(const StateBatch& batch, int64_t index)
      : begin(batch.query_start_loc[index]),
        end(batch.query_start_loc[index + 1]),
        resume(batch.resumes[index]),
        saved(batch.num_saved[index]),
        blocks(batch.blocks + index * batch.width) {}

  bool is_skipped() const { return begin == end || blocks[0] == 0; }
};

// `most` is how many states a request has room for, and `used` how many of its blocks hold them.
const char* check(const StateBatch& batch, int64_t num_rows, int64_t num_blocks, int64_t most,
                  int64_t used) {
  for (int64_t r = 0; r < batch.num_reqs; ++r) {
    const Request it(batch, r);
    if (it.begin < 0 || it.end < it.begin || it.end > num_rows) return "query_start_loc is outside the rows";
    if (it.is_skipped()) continue;
    if (it.resume >= most || it.saved < 1 || it.saved > least(most, it.end - it.begin))
      return "a request has no room for its states";
    for (int64_t b = 0; b < least(used, std::max(it.saved, it.resume + 1)); ++b)
      if (it.blocks[b] < 0 || it.blocks[b] >= num_blocks) return "a block is outside the states";
  }
  return nullptr;
}

VOLLEY_INLINE Vec silu(Vec x) { return x / (1.f + exp(-x)); }

// One vector of channels, from `at`. `count` is how many of its lanes exist.
template <class T>
VOLLEY_INLINE void convolve(const Rows& out, const Rows& x, const Rows& weight, const T* bias,
                            bool with_silu, T* state, const Request& it, int64_t at, int64_t count) {
  const int reach = weight.count - 1;
  Vec taps[kMostTaps], window[kMostTaps] = {};
  for (int t = 0; t <= reach; ++t) taps[t] = load(row<T>(weight, t) + at, count);
  for (int t = 0; t < reach && it.resume >= 0; ++t)
    window[t] = load(state + (it.resume + t) * x.width + at, count);
  for (int64_t r = it.begin; r < it.end; ++r) {
    window[reach] = load(row<T>(x, r) + at, count);
    Vec sum = bias ? load(bias + at, count) : Vec{};
    for (int t = 0; t <= reach; ++t) sum = fma(window[t], taps[t], sum);
    store(row<T>(out, r) + at, with_silu ? silu(sum) : sum, count);
    const int64_t number = r - (it.end - it.saved);
    for (int t = 0; t < reach; ++t) {
      window[t] = window[t + 1];
      if (number >= 0) store(state + (number + t) * x.width + at, window[t], count);
    }
  }
}

template <class T>
void to_length(float* to, const T* from, int64_t size, float length) {
  Vec squares = {};
  for (int64_t d = 0; d < size; d += kLanes) {
    const Vec value = load(from + d, size - d);
    squares = fma(value, value, squares);
  }
  const float scale = length / std::sqrt(sum_lanes(squares) + kUnitEpsilon);
  for (int64_t d = 0; d < size; d += kLanes) store(to + d, load(from + d, size - d) * scale);
}

// One head of one row.
struct Token {
  const float *query, *key;
  float decay, strength;
};

// Moves `Width` vectors of a state's columns on by one token, and reads them with its query.
template <int Width, class T>
VOLLEY_INLINE void advance(float* read, float* to, const float* from, const T* value, const Token& token,
                           const DeltaLayer& layer, int64_t count) {
  const int64_t key_size = layer.key_size, stride = layer.value_size;
  const Vec decay = splat(token.decay);
  Vec change[Width] = {}, sum[Width] = {};
  for (int64_t d = 0; d < key_size; ++d) {
    VOLLEY_UNROLL
    for (int v = 0; v < Width; ++v)
      change[v] = fma(load(from + d * stride + v * kLanes, count), splat(token.key[d]), change[v]);
  }
  VOLLEY_UNROLL
  for (int v = 0; v < Width; ++v)
    change[v] = (load(value + v * kLanes, count) - change[v] * decay) * token.strength;
  for (int64_t d = 0; d < key_size; ++d) {
    const Vec key = splat(token.key[d]), query = splat(token.query[d]);
    VOLLEY_UNROLL
    for (int v = 0; v < Width; ++v) {
      const Vec state = fma(key, change[v], load(from + d * stride + v * kLanes, count) * decay);
      store(to + d * stride + v * kLanes, state, count);
      sum[v] = fma(state, query, sum[v]);
    }
  }
  VOLLEY_UNROLL
  for (int v = 0; v < Width; ++v) store(read + v * kLanes, sum[v]);
}

template <class T>
void run_head(const Rows& out, const Rows& qkv, const Rows& gate, const Rows& strength, const Rows& step,
              const DeltaLayer& layer, const Rows& states, const Request& it, int64_t head) {
  constexpr int kWidth = kAccumulators / 3;
  const int64_t key_size = layer.key_size, size = layer.value_size, keys = (qkv.width - out.width) / 2;
  const int64_t own_key = head / (strength.width * key_size / keys) * key_size;
  thread_local Scratch scratch;
  float* query = scratch.get<float>(2 * key_size + size + 3 * kLanes);
  float *key = query + key_size + kLanes, *read = key + key_size + kLanes;
  const auto state = [&](int64_t number) {
    return row<float>(states, it.blocks[std::max<int64_t>(number, 0)]) + head * key_size * size;
  };
  float* from = state(it.resume);
  if (it.resume < 0) std::fill_n(from, key_size * size, 0.f);

  for (int64_t r = it.begin; r < it.end; ++r) {
    const T *inputs = row<T>(qkv, r), *value = inputs + 2 * keys + head * size;
    to_length(query, inputs + own_key, key_size, 1 / std::sqrt(float(key_size)));
    to_length(key, inputs + keys + own_key, key_size, 1);
    const float time = load(row<T>(step, r) + head, 1)[0] + layer.step_bias[head];
    const float softplus = time > 20 ? time : std::log1p(std::exp(time));
    const Token token = {query, key, std::exp(-std::exp(layer.log_rate[head]) * softplus),
                         1 / (1 + std::exp(-load(row<T>(strength, r) + head, 1)[0]))};
    float* to = state(r - (it.end - it.saved));
    int64_t d = 0;
    for (; d + kWidth * kLanes <= size; d += kWidth * kLanes)
      advance<kWidth>(read + d, to + d, from + d, value + d, token, layer, kLanes);
    for (; d < size; d += kLanes) advance<1>(read + d, to + d, from + d, value + d, token, layer, size - d);
    from = to;

    Vec squares = {};
    for (d = 0; d < size; d += kLanes) squares = fma(load(read + d), load(read + d), squares);
    const float scale = 1 / std::sqrt(sum_lanes(squares) / size + float(layer.epsilon));
    for (d = 0; d < size; d += kLanes) {
      const int64_t at = head * size + d, count = size - d;
      const Vec normed = load(read + d) * scale * load(static_cast<const T*>(layer.norm_weight) + d, count);
      store(row<T>(out, r) + at, normed * silu(load(row<T>(gate, r) + at, count)), count);
    }
  }
}

}  // namespace
}  // namespace volley

using namespace volley;

const char* volley_causal_conv(const Rows& out, const Rows& x, const Rows& weight, const void* bias,
                               int64_t with_silu, const Rows& states, const StateBatch& batch) {
  if (weight.count < 2 || weight.count > kMostTaps) return "a convolution takes 2 to 8 taps";
  const int64_t most = states.width / x.width - (weight.count - 2);
  if (const char* error = check(batch, x.count, states.count, most, 1)) return error;
  const int64_t parts = ceil_div(x.width, kChannelsAtOnce);
  with_float_type(x.dtype, [&](auto type) {
    using T = decltype(type);
#pragma omp parallel for schedule(dynamic) if (x.count * x.width > kWorthThreading)
    for (int64_t item = 0; item < batch.num_reqs * parts; ++item) {
      const Request it(batch, item / parts);
      const int64_t first = item % parts * kChannelsAtOnce, end = least(first + kChannelsAtOnce, x.width);
      for (int64_t at = first; at < end && !it.is_skipped(); at += kLanes)
        convolve(out, x, weight, static_cast<const T*>(bias), with_silu, row<T>(states, it.blocks[0]), it,
                 at, end - at);
    }
  });
  return nullptr;
}

const char* volley_gated_delta_rule(const Rows& out, const Rows& qkv, const Rows& gate,
                                    const Rows& strength, const Rows& step, const DeltaLayer& layer,
                                    const Rows& states, const StateBatch& batch) {
  if (const char* error = check(batch, out.count, states.count, batch.width, batch.width)) return error;
  const int64_t heads = strength.width;
  with_float_type(out.dtype, [&](auto type) {
#pragma omp parallel for schedule(dynamic)
    for (int64_t item = 0; item < batch.num_reqs * heads; ++item) {
      const Request it(batch, item / heads);
      if (!it.is_skipped())
        run_head<decltype(type)>(out, qkv, gate, strength, step, layer, states, it, item % heads);
    }
  });
  return nullptr;
}
