// Causal attention over the paged cache: one kernel for prefill, decode and verification.
//
// A query is one head of one token. The queries of a request that share a KV head are taken a tile
// at a time. Keys are stored transposed, so scoring needs no sum across lanes.
#include <cmath>
#include <vector>

#include "shares.h"

namespace volley {
namespace {

constexpr int kKeysAtOnce = kTileVectors * kLanes;

template <class T>
T* page(const Cache& cache, int64_t block, int64_t head) {
  return static_cast<T*>(cache.data) + block * cache.block_stride +
         head * 2 * cache.block_size * cache.head_size;
}

// One KV head of one request.
template <class T>
struct Context {
  const Cache& cache;
  const int32_t* blocks;
  int64_t head;

  // Dimension d of the key is d * block_size further on.
  const T* key(int position) const {
    const int size = cache.block_size;
    return page<T>(cache, blocks[position / size], head) + position % size;
  }
  const T* value(int position) const {
    const int size = cache.block_size;
    return page<T>(cache, blocks[position / size], head) + (size + position % size) * cache.head_size;
  }
};

// The positions that a query sees.
struct Span {
  int begin, end;
};

Span visible(int position, int seq_len, const Scoring& scoring) {
  const int64_t reach = scoring.window ? scoring.window : seq_len;
  const int64_t end = std::min<int64_t>(position + (scoring.causal ? 1 : reach), seq_len);
  return {int(std::max<int64_t>(0, position + 1 - reach)), int(end)};
}

// scores[r, p] = queries[r] . key(origin + p), for positions up to `end`; junk after that.
template <class T, int Height>
void score(float* scores, int64_t stride, const float* queries, int64_t query_stride,
           const Context<T>& context, int origin, int end) {
  const int64_t head_size = context.cache.head_size, block_size = context.cache.block_size;
  const int last = (end - 1) / kLanes * kLanes;
  // Finding a key's page costs a division, so the address that was prefetched is used again.
  const T* next_keys[kTileVectors];
  for (int v = 0; v < kTileVectors; ++v)
    next_keys[v] = context.key(std::min(origin + v * kLanes, last));
  for (int at = origin; at < end; at += kKeysAtOnce) {
    const T* keys[kTileVectors];
    uintptr_t values[kTileVectors];
    VOLLEY_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      keys[v] = next_keys[v];
      values[v] = uintptr_t(context.value(std::min(at + v * kLanes, last)));
      next_keys[v] = context.key(std::min(at + kKeysAtOnce + v * kLanes, last));
    }
    Vec sum[Height][kTileVectors] = {};
    for (int64_t d = 0; d < head_size; ++d) {
      Vec key[kTileVectors];
      VOLLEY_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        key[v] = load(keys[v] + d * block_size);
        prefetch(uintptr_t(next_keys[v]) + d * block_size * sizeof(T));
        prefetch(values[v] + d * kLanes * sizeof(T));
      }
      VOLLEY_UNROLL
      for (int r = 0; r < Height; ++r) {
        const Vec query = splat(queries[r * query_stride + d]);
        VOLLEY_UNROLL
        for (int v = 0; v < kTileVectors; ++v) sum[r][v] = fma(query, key[v], sum[r][v]);
      }
    }
    VOLLEY_UNROLL
    for (int r = 0; r < Height; ++r) {
      VOLLEY_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        store(scores + r * stride + (at - origin) + v * kLanes, sum[r][v]);
    }
  }
}

// Turns scores into softmax's numerators, zero outside `seen`, and returns its denominator. A
// position always falls in the same lane, so the sum does not depend on where the tile starts or ends.
float softmax(float* scores, int64_t length, Span seen, float soft_cap, float sink) {
  if (soft_cap)
    for (int p = seen.begin; p < seen.end; ++p) scores[p] = soft_cap * std::tanh(scores[p] / soft_cap);
  std::fill(scores, scores + seen.begin, -INFINITY);
  std::fill(scores + seen.end, scores + length, -INFINITY);
  Vec tops = splat(sink), total = {};
  for (int64_t p = 0; p < length; p += kLanes) {
    const Vec value = load(scores + p);
    tops = value > tops ? value : tops;
  }
  const float top = max_lane(tops);
  for (int64_t p = 0; p < length; p += kLanes) {
    const Vec weight = exp(load(scores + p) - top);
    store(scores + p, weight);
    total += weight;
  }
  return sum_lanes(total) + exp(splat(sink - top))[0];
}

// Writes `Width` vectors of each output from dimension `from`: the weighted mean of the values.
// `count` is how many lanes of a vector exist.
//
// A query must skip the positions that it does not see. A weight of zero is not enough: zero times
// infinity is NaN, so one overflowing draft would spoil the accepted tokens before it. The tile's
// queries differ only in the few positions at each end, so only those are tested.
template <class T, int Height, int Width>
VOLLEY_INLINE void mix(T* const* outs, const float* weights, int64_t stride, const float* totals,
                       const Context<T>& context, int origin, const Span* seen, int64_t from,
                       int64_t count) {
  const int head_size = context.cache.head_size, block_size = context.cache.block_size;
  // The next head's keys follow these values, and are what the thread reads next.
  const int64_t to_next_keys = context.head + 1 < context.cache.num_heads ? block_size * head_size : 0;
  Vec sum[Height][Width] = {};
  const auto add = [&](int begin, int end, auto seen_by_all) __attribute__((always_inline)) {
    for (int p = begin; p < end;) {
      const int block_end = std::min(end, (p / block_size + 1) * block_size);
      for (const T* values = context.value(p); p < block_end; ++p, values += head_size) {
        Vec value[Width];
        VOLLEY_UNROLL
        for (int v = 0; v < Width; ++v) value[v] = load(values + from + v * kLanes, count);
        VOLLEY_UNROLL
        for (size_t line = 0; line < Width * kLanes * sizeof(T); line += kCacheLine)
          prefetch(uintptr_t(values + to_next_keys + from) + line);
        VOLLEY_UNROLL
        for (int r = 0; r < Height; ++r) {
          if (!seen_by_all && (p < seen[r].begin || p >= seen[r].end)) continue;
          const Vec weight = splat(weights[r * stride + (p - origin)]);
          VOLLEY_UNROLL
          for (int v = 0; v < Width; ++v) sum[r][v] = fma(weight, value[v], sum[r][v]);
        }
      }
    }
  };
  const Span first = seen[0], last = seen[Height - 1];
  const Span shared = {std::min(last.begin, first.end), first.end};
  if constexpr (Height > 1) add(first.begin, shared.begin, std::false_type{});
  add(shared.begin, shared.end, std::true_type{});
  if constexpr (Height > 1) add(shared.end, last.end, std::false_type{});
  VOLLEY_UNROLL
  for (int r = 0; r < Height; ++r) {
    VOLLEY_UNROLL
    for (int v = 0; v < Width; ++v) store(outs[r] + from + v * kLanes, sum[r][v] / totals[r], count);
  }
}

// `first` and `height` count the request's queries for `head`, token by token.
struct Tile {
  int request, head, first, height;
};

template <class T, int Height>
void attend(const Rows& out, const Rows& query, const Cache& cache, const Batch& batch,
            const Scoring& scoring, const Tile& tile, Scratch& scratch) {
  const int64_t head_size = cache.head_size, group = query.width / head_size / cache.num_heads;
  const int32_t* rows = batch.query_start_loc + tile.request;
  const int seq_len = batch.seq_lens[tile.request], num_cached = seq_len - (rows[1] - rows[0]);
  Span seen[Height];
  for (int r = 0; r < Height; ++r)
    seen[r] = visible(num_cached + (tile.first + r) / group, seq_len, scoring);
  const Context<T> context = {cache, batch.block_table + tile.request * batch.table_stride, tile.head};
  const Span span = {seen[0].begin, seen[Height - 1].end};
  const int origin = span.begin / kLanes * kLanes;
  const int64_t length = ceil_div(span.end - origin, kKeysAtOnce) * kKeysAtOnce;
  const int64_t query_stride = ceil_div(head_size, kLanes) * kLanes;
  float* queries = scratch.get<float>(Height * (query_stride + length));
  float* scores = queries + Height * query_stride;

  T* outs[Height];
  for (int r = 0; r < Height; ++r) {
    const int64_t token = rows[0] + (tile.first + r) / group;
    const int64_t column = (tile.head * group + (tile.first + r) % group) * head_size;
    outs[r] = row<T>(out, token) + column;
    for (int64_t d = 0; d < head_size; d += kLanes)
      store(queries + r * query_stride + d,
            load(row<T>(query, token) + column + d, head_size - d) * float(scoring.scale));
  }
  score<T, Height>(scores, length, queries, query_stride, context, origin, span.end);
  float totals[Height];
  for (int r = 0; r < Height; ++r) {
    const int64_t head = tile.head * group + (tile.first + r) % group;
    totals[r] = softmax(scores + r * length, length, {seen[r].begin - origin, seen[r].end - origin},
                        scoring.soft_cap, scoring.sinks ? scoring.sinks[head] : -INFINITY);
  }
  int64_t d = 0;
  for (; d + kTileVectors * kLanes <= head_size; d += kTileVectors * kLanes)
    mix<T, Height, kTileVectors>(outs, scores, length, totals, context, origin, seen, d, kLanes);
  for (; d < head_size; d += kLanes)
    mix<T, Height, 1>(outs, scores, length, totals, context, origin, seen, d, head_size - d);
}

const char* check(const Batch& batch, const Cache& cache, const Scoring& scoring, int64_t num_rows) {
  for (int64_t r = 0; r < batch.num_reqs; ++r) {
    const int64_t begin = batch.query_start_loc[r], end = batch.query_start_loc[r + 1];
    if (begin < 0 || end < begin || end > num_rows) return "query_start_loc is outside the queries";
    if (begin == end) continue;
    const int64_t seq_len = batch.seq_lens[r], blocks = ceil_div(seq_len, cache.block_size);
    if (seq_len < end - begin) return "a sequence is shorter than its query";
    if (blocks > batch.table_width) return "a sequence is longer than its block table";
    const int32_t* table = batch.block_table + r * batch.table_stride;
    const int64_t first = visible(seq_len - (end - begin), seq_len, scoring).begin / cache.block_size;
    for (int64_t b = first; b < blocks; ++b)
      if (table[b] < 0 || table[b] >= cache.num_blocks) return "a block is outside the cache";
  }
  return nullptr;
}

}  // namespace
}  // namespace volley

using namespace volley;

const char* volley_paged_attention(const Rows& out, const Rows& query, const Cache& cache,
                                   const Batch& batch, const Scoring& scoring) {
  if (const char* error = check(batch, cache, scoring, query.count)) return error;
  const int group = query.width / cache.head_size / cache.num_heads;
  std::vector<Tile> tiles;
  for (int request = 0; request < batch.num_reqs; ++request) {
    const int count = (batch.query_start_loc[request + 1] - batch.query_start_loc[request]) * group;
    for (int head = 0; head < cache.num_heads; ++head)
      for (int first = 0; first < count; first += kTileRows)
        tiles.push_back({request, head, first, std::min(kTileRows, count - first)});
  }
  Shares shares(tiles.size());
#pragma omp parallel
  shares.take([&](int64_t i) {
    thread_local Scratch scratch;
    with_float_type(query.dtype, [&](auto type) {
      with_tile_rows(tiles[i].height, [&](auto height) {
        attend<decltype(type), height()>(out, query, cache, batch, scoring, tiles[i], scratch);
      });
    });
  });
  return nullptr;
}

// A negative slot marks a padding row, which is skipped.
const char* volley_write_kv(const Cache& cache, const Rows& key, const Rows& value,
                            const int64_t* slot_mapping) {
  const int64_t head_size = cache.head_size, block_size = cache.block_size;
  for (int64_t r = 0; r < key.count; ++r)
    if (slot_mapping[r] >= cache.num_blocks * block_size) return "a slot is outside the cache";
  with_float_type(key.dtype, [&](auto type) {
    using T = decltype(type);
#pragma omp parallel for if (key.count * key.width > kWorthThreading / 16)
    for (int64_t head = 0; head < cache.num_heads; ++head)
      for (int64_t r = 0; r < key.count; ++r) {
        if (slot_mapping[r] < 0) continue;
        const int64_t offset = slot_mapping[r] % block_size;
        T* to = page<T>(cache, slot_mapping[r] / block_size, head);
        const T* from = row<T>(key, r) + head * head_size;
        for (int64_t d = 0; d < head_size; ++d) to[d * block_size + offset] = from[d];
        std::copy_n(row<T>(value, r) + head * head_size, head_size,
                    to + (block_size + offset) * head_size);
      }
  });
  return nullptr;
}
