// Norm, activation and rotary embedding: float32 arithmetic on one row at a time.
#include <cmath>

#include "common.h"

namespace volley {
namespace {

template <class Body>
void for_each_row(const Rows& rows, Body body) {
  const bool threaded = rows.count > 1 && rows.count * rows.width > kWorthThreading;
  with_float_type(rows.dtype, [&](auto type) {
    if (!threaded) {
      for (int64_t r = 0; r < rows.count; ++r) body(type, r);
      return;
    }
#pragma omp parallel for
    for (int64_t r = 0; r < rows.count; ++r) body(type, r);
  });
}

// `out` may be `x`.
template <class T>
void rms_norm(T* out, const T* x, T* residual, const T* weight, int64_t width, float epsilon,
              bool plus_one) {
  const auto input = [=](int64_t i) {
    return residual ? load(x + i, width - i) + load(residual + i, width - i) : load(x + i, width - i);
  };
  Vec squares = {};
  for (int64_t i = 0; i < width; i += kLanes) squares = fma(input(i), input(i), squares);
  const float scale = 1 / std::sqrt(sum_lanes(squares) / width + epsilon);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec value = input(i);
    if (residual) store(residual + i, value, width - i);
    const Vec normed = value * scale, gain = load(weight + i, width - i);
    store(out + i, plus_one ? normed * (1.f + gain) : round_to<T>(normed) * gain, width - i);
  }
}

template <class T>
void silu_and_mul(T* out, const T* x, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec gate = load(x + i, width - i), up = load(x + width + i, width - i);
    store(out + i, gate / (1.f + exp(-gate)) * up, width - i);
  }
}

template <class T>
void rotate(T* head, const T* cos_sin, int64_t half) {
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t left = half - i;
    const Vec cos = load(cos_sin + i, left), sin = load(cos_sin + half + i, left);
    const Vec a = load(head + i, left), b = load(head + half + i, left);
    store(head + i, a * cos - b * sin, left);
    store(head + half + i, b * cos + a * sin, left);
  }
}

}  // namespace
}  // namespace volley

using namespace volley;

void volley_rms_norm(const Rows& out, const Rows& x, const Rows* residual, const void* weight,
                     double epsilon, int64_t plus_one) {
  for_each_row(x, [&](auto type, int64_t r) {
    using T = decltype(type);
    rms_norm(row<T>(out, r), row<T>(x, r), residual ? row<T>(*residual, r) : nullptr,
             static_cast<const T*>(weight), x.width, epsilon, plus_one);
  });
}

void volley_silu_and_mul(const Rows& out, const Rows& x) {
  for_each_row(x, [&](auto type, int64_t r) {
    using T = decltype(type);
    silu_and_mul(row<T>(out, r), row<T>(x, r), out.width);
  });
}

const char* volley_rotary(const Rows& x, const int64_t* positions, const Rows& cos_sin,
                          int64_t head_size) {
  for (int64_t r = 0; r < x.count; ++r)
    if (positions[r] < 0 || positions[r] >= cos_sin.count)
      return "a position is outside the rotary table";
  for_each_row(x, [&](auto type, int64_t r) {
    using T = decltype(type);
    for (int64_t head = 0; head < x.width; head += head_size)
      rotate(row<T>(x, r) + head, row<T>(cos_sin, positions[r]), cos_sin.width / 2);
  });
  return nullptr;
}
