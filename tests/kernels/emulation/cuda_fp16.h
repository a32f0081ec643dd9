#pragma once

#include <cmath>
#include <cstdint>

inline uint16_t __ushort_as_half(uint16_t bits) { return bits; }

inline float __half2float(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? std::ldexp(fraction, -24)
                                     : std::ldexp(1024 + fraction, exponent - 25);
  return bits >> 15 ? -size : size;
}
