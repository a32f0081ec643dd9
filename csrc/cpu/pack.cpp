// Packs a weight matrix at load time, a chunk of a panel at a time.
#include "packed.h"

namespace volley {
namespace {

// Deals a chunk's `count` inputs, or pairs of them, to the streams.
template <class W, int Size>
void deal(W* to, int64_t stream_size, const W (&chunk)[kPanel][Size], int count) {
  for (int k = 0; k < count; ++k)
    for (int place = 0; place < kPanel; ++place) {
      const int output = std::is_same_v<W, BFloat16> ? place / 2 + place % 2 * (kPanel / 2) : place;
      to[k % kStreams * stream_size + k / kStreams * kPanel + place] = chunk[output][k];
    }
}

template <class T>
void pack(void* weights, float* scales, const Rows& matrix) {
  const int64_t panels = ceil_div(matrix.count, kPanel), inputs = padded(matrix.width);
  const int64_t chunks = ceil_div(inputs, kChunk), stream_size = panels * kPanel * inputs / kStreams;
#pragma omp parallel for if (stream_size > kWorthThreading)
  for (int64_t item = 0; item < panels * chunks; ++item) {
    const int64_t first = item / chunks * kPanel, begin = item % chunks * kChunk;
    const int64_t at = (first * inputs + begin * kPanel) / kStreams;
    const int count = least(kChunk, inputs - begin);
    T values[kPanel][kChunk] = {};
    for (int r = 0; r < least(kPanel, matrix.count - first); ++r)
      std::copy_n(row<T>(matrix, first + r) + begin, least(kChunk, matrix.width - begin), values[r]);
    if (!scales) {
      deal(static_cast<T*>(weights) + at, stream_size, values, count);
      continue;
    }
    BytePair pairs[kPanel][kChunk / 2];
    for (int r = 0; r < kPanel; ++r) {
      float rounded[kChunk];
      load_chunk(rounded, values[r], kChunk);
      scales[item * kPanel + r] = round_chunk(rounded, 127);
      for (int k = 0; k < kChunk / 2; ++k) {
        const int32_t both = read<int32_t>(rounded + k);
        pairs[r][k] = {int8_t(both), int8_t(both >> 16)};
      }
    }
    deal(static_cast<BytePair*>(weights) + at / 2, stream_size / 2, pairs, count / 2);
  }
}

}  // namespace
}  // namespace volley

int64_t volley_panel_width() { return volley::kPanel; }

void volley_pack(void* weights, float* scales, const Rows& matrix) {
  volley::with_float_type(matrix.dtype,
                          [&](auto type) { volley::pack<decltype(type)>(weights, scales, matrix); });
}
