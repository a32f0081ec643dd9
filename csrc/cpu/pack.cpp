// Packs a weight matrix at load time, a chunk of a panel at a time.
#include "packed.h"

namespace volley {
namespace {

// Moves a chunk of a panel, given as [kPanel, kChunk inputs], to its place in the matrix.
template <class W>
void place(void* weights, const Rows& matrix, int64_t streams, int64_t panel, int64_t chunk,
           const void* values) {
  constexpr int kDepth = kChunk / kInputsIn<W>;
  const Layout layout(matrix.count, rounds_of<W>(matrix.width), streams);
  W* to = static_cast<W*>(weights) + layout.start(panel, chunk * kChunkRounds<W>);
  for (int k = 0; k < least(kDepth, layout.rounds * kSlots - chunk * kDepth); ++k)
    for (int at = 0; at < kPanel; ++at) {
      const int output = std::is_same_v<W, BFloat16> ? at / 2 + at % 2 * (kPanel / 2) : at;
      to[k % kSlots * layout.slot_stride + k / kSlots * layout.round_stride + at] =
          read<W>(static_cast<const W*>(values) + output * kDepth + k);
    }
}

template <class T>
void pack(void* weights, const Rows& matrix, int64_t streams) {
  const int64_t panels = ceil_div(matrix.count, kPanel), chunks = ceil_div(matrix.width, kChunk);
#pragma omp parallel for if (matrix.count * matrix.width > 4 * kWorthThreading)
  for (int64_t item = 0; item < panels * chunks; ++item) {
    const int64_t panel = item / chunks, chunk = item % chunks;
    const int64_t first = panel * kPanel, begin = chunk * kChunk;
    T values[kPanel][kChunk] = {};
    for (int r = 0; r < least(kPanel, matrix.count - first); ++r)
      std::copy_n(row<T>(matrix, first + r) + begin, least(kChunk, matrix.width - begin), values[r]);
    place<Stored<T>>(weights, matrix, streams, panel, chunk, values);
  }
}

}  // namespace
}  // namespace volley

int64_t volley_panel_width() { return volley::kPanel; }

int64_t volley_inputs_together(DType dtype) {
  return dtype == kBFloat16 && volley::kHasBFloat16Dot ? 2 : 1;
}

void volley_pack(void* weights, const Rows& matrix, int64_t streams) {
  volley::with_float_type(matrix.dtype, [&](auto type) {
    volley::pack<decltype(type)>(weights, matrix, streams);
  });
}
