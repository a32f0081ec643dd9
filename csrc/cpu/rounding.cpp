// Quantizes a weight matrix at load time. Each group tries several scales, one in each lane, and
// keeps the one with the least squared error. A miss counts for far more on an outlier, since
// clipping one costs the model more than its share of the error.
#include <cmath>

#include "packed.h"

namespace volley {
namespace {

constexpr int kTries = 16;

// The code of each lane's nearest level.
VOLLEY_INLINE Vec nearest(Vec values, Vec inverse, Vec zero, float top) {
  const Vec code = larger(values * inverse + zero, Vec{});
  return ((code < top ? code : splat(top)) + kWhole) - kWhole;
}

void round_group(uint8_t* codes, float* best_scale, float* best_zero, const float* values, int count,
                 int bits) {
  Vec lows = {}, highs = {}, faults = {}, squares = {};
  for (int k = 0; k < count; k += kLanes) {
    const Vec some = load(values + k);
    lows = larger(lows, -some), highs = larger(highs, some);
    squares += some * some;
    faults += some * 0.f;  // Integers cannot carry a NaN or an infinity, so the scale must.
  }
  const float low = -max_lane(lows), high = max_lane(highs) + 1e-30f, top = (1 << bits) - 1;
  const float middle = 1 << (bits - 1), mean_square = sum_lanes(squares) / count + 1e-30f;
  float scale = 0, zero = middle, least_error = INFINITY;
  if (bits == 8) {  // A search would gain little. The margin covers the scale's own rounding.
    scale = round_to<BFloat16>(splat(std::max(high, -low) / 126.9f))[0];
  }
  for (int first = 0; bits == 4 && first < kTries; first += kLanes) {
    Vec levels, zeros = splat(middle), errors = {};
    for (int i = 0; i < kLanes; ++i) levels[i] = 0.125f * (first + i);
    // Codes reach further below the middle than above, so a scale's sign sends the largest there.
    const Vec scales = round_to<BFloat16>(best_zero ? (high - low) / (14.75f + levels)
                                                    : (high > -low ? -high : -low) / (7.f + levels));
    const Vec inverses = 1.f / scales;
    if (best_zero) {
      const Vec centred = splat(16 * top / 2) - 8 * (high + low) * inverses;
      zeros = nearest(centred, splat(1), Vec{}, 255) / 16.f;
    }
    for (int k = 0; k < count; ++k) {
      const Vec miss = (nearest(splat(values[k]), inverses, zeros, top) - zeros) * scales - values[k];
      const float size = values[k] * values[k] / mean_square;
      errors += miss * miss * (1 + size * size / 4);
    }
    for (int i = 0; i < kLanes; ++i)
      if (errors[i] < least_error || first + i == 0) least_error = errors[i], scale = scales[i], zero = zeros[i];
  }
  alignas(kCacheLine) uint32_t wide[kChunk];
  for (int k = 0; k < count; k += kLanes)
    write(wide + k, nearest(load(values + k), splat(1 / scale), splat(zero), top) + kWhole);
  for (int k = 0; k < count; ++k) codes[k] = wide[k];
  *best_scale = scale + sum_lanes(faults);
  if (best_zero) *best_zero = zero;
}

}  // namespace
}  // namespace volley

void volley_quantize(uint8_t* codes, float* scales, float* zeros, const Rows& matrix, int64_t bits,
                     int64_t group_size) {
  using namespace volley;
  const int64_t groups = ceil_div(matrix.width, group_size);
#pragma omp parallel for if (matrix.count * matrix.width > kWorthThreading)
  for (int64_t r = 0; r < matrix.count; ++r)
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t begin = group * group_size, at = r * groups + group;
      const int count = least(group_size, matrix.width - begin);
      float values[kChunk];
      with_float_type(matrix.dtype, [&](auto type) {
        const auto* from = row<decltype(type)>(matrix, r) + begin;
        for (int k = 0; k < count; k += kLanes) store(values + k, load(from + k, count - k));
      });
      round_group(codes + r * matrix.width + begin, scales + at, zeros ? zeros + at : nullptr, values,
                  count, bits);
    }
}
