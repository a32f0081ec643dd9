// One float vector type, as wide as the instruction set that this build targets.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define VOLLEY_INLINE inline __attribute__((always_inline))
#define VOLLEY_UNROLL _Pragma("GCC unroll 16")

namespace volley {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// Registers that a kernel may fill with running sums; its operands need the rest.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kAccumulators = 24;
#else
constexpr int kAccumulators = 12;
#endif

#if defined(__AVX512BF16__)
constexpr bool kHasBFloat16Dot = true;
#else
constexpr bool kHasBFloat16Dot = false;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int16_t ShortPairs __attribute__((vector_size(4 * kLanes)));
typedef uint16_t UnsignedPairs __attribute__((vector_size(4 * kLanes)));

// Adding it to a float leaves the nearest integer in the low bits.
constexpr float kWhole = 0x1.8p23f;

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class V>
VOLLEY_INLINE V read(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
VOLLEY_INLINE void write(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

VOLLEY_INLINE Vec splat(float x) { return x - Vec{}; }

VOLLEY_INLINE Vec to_floats(Ints v) { return __builtin_convertvector(v, Vec); }

VOLLEY_INLINE Vec magnitude(Vec v) { return (Vec)((Words)v & 0x7fffffff); }

// `b` if either is a NaN.
VOLLEY_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// Swaps each lane with the one `distance` away, which is a power of two.
VOLLEY_INLINE Vec swapped(Vec v, int distance) {
  Vec others;
  VOLLEY_UNROLL
  for (int i = 0; i < kLanes; ++i) others[i] = v[i ^ distance];
  return others;
}

// These two keep a kernel within its registers. The first stops the compiler from putting off an
// addition, and the second from keeping what it can load again.
template <class V>
VOLLEY_INLINE V settled(V sum) {
#if defined(__x86_64__)
  asm("" : "+v"(sum));
#endif
  return sum;
}

VOLLEY_INLINE void forget_loads() { asm volatile("" ::: "memory"); }

// The build turns contraction off, so this is the only place where a multiply and an add fuse,
// and every instance of a template rounds alike.
VOLLEY_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

VOLLEY_INLINE Words load_halves(const void* from) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu16_epi32(read<__m256i>(from));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32(read<__m128i>(from));
#else
  return __builtin_convertvector(read<Halves>(from), Words);
#endif
}

VOLLEY_INLINE Vec load(const float* from) { return read<Vec>(from); }

VOLLEY_INLINE Vec load(const BFloat16* from) { return (Vec)(load_halves(from) << 16); }

VOLLEY_INLINE Vec load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#else
  const Words half = load_halves(from), magnitude = half & 0x7fff;
  const Words finite = (Words)((Vec)(magnitude << 13) * 0x1p112f);  // moves the exponent's bias
  return (Vec)((magnitude >= 0x7c00 ? finite | 0x7f800000 : finite) | (half & 0x8000) << 16);
#endif
}

// c, plus the products of the low halves and of the high halves of each lane.
VOLLEY_INLINE Ints dot_pairs(Ints a, Ints b, Ints c) {
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));  // With the intrinsic, GCC 12 spills the sums.
#elif defined(__AVX512F__)
  c += (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  c += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__x86_64__)
  c += (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#elif defined(__aarch64__)
  c = vmlal_s16(vmlal_s16(c, vmovn_s32(a), vmovn_s32(b)), vshrn_n_s32(a, 16), vshrn_n_s32(b, 16));
#else
  c += ((Ints)((Words)a << 16) >> 16) * ((Ints)((Words)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
  return c;
}

// c, plus the products of each lane's four bytes. Those of a are unsigned, and those of b signed.
// Without VNNI the first two products must sum to 16 bits, and so must the other two.
VOLLEY_INLINE Ints dot_quads(Ints a, Ints b, Ints c) {
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
#elif defined(__AVX512F__)
  return dot_pairs((Ints)_mm512_maddubs_epi16((__m512i)a, (__m512i)b), Ints{} + 0x10001, c);
#elif defined(__AVX2__)
  return dot_pairs((Ints)_mm256_maddubs_epi16((__m256i)a, (__m256i)b), Ints{} + 0x10001, c);
#else
  c = dot_pairs(a & 0x00ff00ff, (Ints)((ShortPairs)((UnsignedPairs)b << 8) >> 8), c);
  return dot_pairs((Ints)((UnsignedPairs)a >> 8), (Ints)((ShortPairs)b >> 8), c);
#endif
}

// The same for up to eight calls whose a is below 16. Their sum may then stay in 16-bit halves until
// `total_of_small_quads` adds those.
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
constexpr bool kSumsInHalves = true;
VOLLEY_INLINE Ints dot_small_quads(Ints a, Ints b, Ints c) {
#if defined(__AVX512F__)
  return (Ints)((ShortPairs)c + (ShortPairs)_mm512_maddubs_epi16((__m512i)a, (__m512i)b));
#else
  return (Ints)((ShortPairs)c + (ShortPairs)_mm256_maddubs_epi16((__m256i)a, (__m256i)b));
#endif
}
VOLLEY_INLINE Ints total_of_small_quads(Ints c) { return dot_pairs(c, Ints{} + 0x10001, Ints{}); }
#else
constexpr bool kSumsInHalves = false;
VOLLEY_INLINE Ints dot_small_quads(Ints a, Ints b, Ints c) { return dot_quads(a, b, c); }
VOLLEY_INLINE Ints total_of_small_quads(Ints c) { return c; }
#endif

// Replaces each byte, which must be below 16, with its entry in the table.
VOLLEY_INLINE Ints look_up(const uint8_t (&table)[16], Ints bytes) {
#if defined(__AVX512F__)
  return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), (__m512i)bytes);
#elif defined(__AVX2__)
  return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), (__m256i)bytes);
#elif defined(__aarch64__)
  return (Ints)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)bytes);
#else
  uint8_t each[sizeof bytes];
  write(each, bytes);
  for (uint8_t& byte : each) byte = table[byte];
  return read<Ints>(each);
#endif
}

#if defined(__AVX512BF16__)
// As `dot_pairs`, for halves in bfloat16. It rounds as two calls of `fma` do, but takes subnormals as zero.
VOLLEY_INLINE Vec dot_pairs(Ints a, Ints b, Vec c) {
  return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}
#endif

// Every lane must fit in 16 bits.
VOLLEY_INLINE void store_halves(void* to, Words v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i lanes = (__m256i)v;
  write(to, _mm_packus_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1)));
#else
  write(to, __builtin_convertvector(v, Halves));
#endif
}

// The low byte of each lane.
VOLLEY_INLINE void store_bytes(void* to, Words v) {
#if defined(__AVX512F__)
  write(to, _mm512_cvtepi32_epi8((__m512i)v));
#elif defined(__AVX2__)
  __m128i halves;
  store_halves(&halves, v & 0xff);
  write(to, _mm_packus_epi16(halves, halves)[0]);
#else
  for (int i = 0; i < kLanes; ++i) static_cast<uint8_t*>(to)[i] = v[i];
#endif
}

// Drops the low `Bits` bits, rounding to nearest with ties to even.
template <int Bits>
VOLLEY_INLINE Words round_off(Words x) {
  return (x + ((1u << (Bits - 1)) - 1) + (x >> Bits & 1)) >> Bits;
}

VOLLEY_INLINE void store(float* to, Vec v) { write(to, v); }

VOLLEY_INLINE void store(BFloat16* to, Vec v) {
  store_halves(to, v == v ? round_off<16>((Words)v) : Words{} + 0x7fc0);
}

VOLLEY_INLINE void store(Float16* to, Vec v) {
#if defined(__AVX512F__)
  write(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  write(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words magnitude = (Words)v & 0x7fffffff;
  const Vec size = (Vec)magnitude;
  // Floats near 0.5 are spaced like float16's subnormals, so this addition does the rounding.
  const Words subnormal = (Words)(size + 0.5f) - (Words)splat(0.5f);
  Words half = size < 0x1p-14f ? subnormal : round_off<13>(magnitude - (112u << 23));
  half = size >= 0x1p16f ? Words{} + 0x7c00 : half;
  half = v == v ? half : Words{} + 0x7e00;
  store_halves(to, half | ((Words)v >> 16 & 0x8000));
#endif
}

// These two touch no more than `count` elements. Lanes past them load as zero.
template <class T>
VOLLEY_INLINE Vec load(const T* from, int64_t count) {
  if (count >= kLanes) return load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T>
VOLLEY_INLINE void store(T* to, Vec v, int64_t count) {
  if (count >= kLanes) return store(to, v);
  T padded[kLanes];
  store(padded, v);
  std::memcpy(to, padded, count * sizeof(T));
}

template <class T>
VOLLEY_INLINE Vec round_to(Vec v) {
  T rounded[kLanes];
  store(rounded, v);
  return load(rounded);
}

// Combines each lane with the one half a vector away, then a quarter, and so on.
template <class Combine>
VOLLEY_INLINE float fold_lanes(Vec v, Combine combine) {
  VOLLEY_UNROLL
  for (int half = kLanes / 2; half; half /= 2) v = combine(v, swapped(v, half));
  return v[0];
}

VOLLEY_INLINE float sum_lanes(Vec v) { return fold_lanes(v, [](Vec a, Vec b) { return a + b; }); }

VOLLEY_INLINE float max_lane(Vec v) { return fold_lanes(v, [](Vec a, Vec b) { return larger(b, a); }); }

// e^x = 2^n e^r, where |r| <= ln(2) / 2 and seven Taylor terms reach float precision. Exactly 0
// below -87; stops growing at 88.
VOLLEY_INLINE Vec exp(Vec x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0x1.62ep-1f, kLn2Low = 3.19461849e-5f;
  const Vec capped = x > 88.f ? splat(88.f) : x < -87.f ? splat(-87.f) : x;
  const Vec shifted = fma(capped, splat(kLog2E), splat(kWhole)), n = shifted - kWhole;
  const Vec r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), capped));
  Vec series = splat(1.f / 5040);
  constexpr float kTerms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  VOLLEY_UNROLL
  for (float term : kTerms) series = fma(series, r, splat(term));
  return x < -87.f ? Vec{} : series * (Vec)(((Words)shifted + 127) << 23);
}

}  // namespace volley
