// Intel's AMX, which multiplies two tiles and adds to a third. A tile has up to 16 rows of 64 bytes.
//
// The instructions are given as bytes, since GCC 10 and its assembler do not know them.
#pragma once

#include "packed.h"

namespace volley::amx {

constexpr int kHeight = 16;

struct Shape {
  uint8_t rows, bytes;
};

// Other libraries shape the tiles too, so every product must begin with this.
inline void shape(const Shape (&tiles)[8]) {
  struct {
    uint8_t palette[16];
    uint16_t bytes[16];
    uint8_t rows[16];
  } all = {{1}};
  for (int i = 0; i < 8; ++i) all.rows[i] = tiles[i].rows, all.bytes[i] = tiles[i].bytes;
  asm volatile(".byte 0xc4, 0xe2, 0x78, 0x49, 0x00" ::"a"(&all) : "memory");  // LDTILECFG
}

template <int Tile>
VOLLEY_INLINE void zero() {
  asm volatile(".byte 0xc4, 0xe2, 0x7b, 0x49, %c0" ::"i"(0xc0 | Tile << 3));  // TILEZERO
}

enum Direction { kLoad = 0x7b, kStore = 0x7a };  // TILELOADD and TILESTORED

template <Direction D, int Tile>
VOLLEY_INLINE void move(const void* at, int64_t stride) {
  asm volatile(".byte 0xc4, 0xe2, %c2, 0x4b, %c3, 0x10" ::"a"(at), "d"(stride), "i"(D), "i"(Tile << 3 | 4)
               : "memory");
}

// For pairs of bfloat16 (TDPBF16PS), or for fours of signed bytes (TDPBSSD).
template <class T, int Sums, int X, int Weights>
VOLLEY_INLINE void multiply() {
  constexpr bool kBytes = sizeof(T) == 1;
  asm volatile(".byte 0xc4, 0xe2, %c0, %c1, %c2" ::"i"((15 - Weights) << 3 | (kBytes ? 3 : 2)),
               "i"(kBytes ? 0x5e : 0x5c), "i"(0xc0 | Sums << 3 | X));
}

// As many rows of x as fit in a core's 2 MiB of L2, beside the weights that pass through.
inline int block_rows(int64_t row_bytes) {
  return kHeight * std::clamp<int64_t>((3 << 19) / kHeight / (row_bytes + 1), 3, kMostRows / kHeight);
}

}  // namespace volley::amx
