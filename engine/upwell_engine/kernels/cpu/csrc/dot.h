// Dot products. In those of integers, a lane of `codes` holds four weights, each stored plus 128, and a lane of
// `inputs` four int8 activations above -128.
#pragma once

#include "simd.h"

// Without an instruction for dot(), the quick way is to add up in 16 bits: see short_dot.
#if defined(UPWELL_VNNI) || defined(UPWELL_AVX512_MODEL) || defined(UPWELL_NEON)
constexpr bool kHasDot = true;
#else
constexpr bool kHasDot = false;
#endif

// Unsigned times signed bytes, added in neighbouring pairs. A pair that is beyond 16 bits has no set result.
INLINE UnsignedShorts pair_products(Words codes, Words inputs) {
#if defined(UPWELL_AVX512)
  return UnsignedShorts(_mm512_maddubs_epi16(__m512i(codes), __m512i(inputs)));
#elif defined(UPWELL_AVX2)
  return UnsignedShorts(_mm256_maddubs_epi16(__m256i(codes), __m256i(inputs)));
#else
  return UnsignedShorts(codes & 0x00ff00ff) * UnsignedShorts(Shorts(inputs << 8) >> 8) +
         (UnsignedShorts(codes) >> 8) * UnsignedShorts(Shorts(inputs) >> 8);
#endif
}

INLINE Words add_halves(Words shorts) {
#if defined(UPWELL_AVX512)
  return Words(_mm512_madd_epi16(__m512i(shorts), _mm512_set1_epi16(1)));
#elif defined(UPWELL_AVX2)
  return Words(_mm256_madd_epi16(__m256i(shorts), _mm256_set1_epi16(1)));
#else
  return Words((Ints(shorts << 16) >> 16) + (Ints(shorts) >> 16));
#endif
}

// Adds up (weight + kDotBias) * activation, exactly.
#if defined(UPWELL_VNNI)
constexpr int kDotBias = 128;
INLINE Words dot(Words sum, Words codes, Words inputs) {
  // GCC 12 surrounds the intrinsic with register moves.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(inputs));
  return sum;
}
#elif defined(UPWELL_AVX512_MODEL)
// VNNI's result on any processor, for the tests of AMX.
constexpr int kDotBias = 128;
INLINE Words dot(Words sum, Words codes, Words inputs) {
  UNROLL for (int bit = 0; bit < 32; bit += 8) sum += (codes >> bit & 255) * Words(Ints(inputs << (24 - bit)) >> 24);
  return sum;
}
#elif defined(UPWELL_I8MM)
constexpr int kDotBias = 128;
INLINE Words dot(Words sum, Words codes, Words inputs) {
  return Words(vusdotq_s32(int32x4_t(sum), uint8x16_t(codes), int8x16_t(inputs)));
}
#elif defined(UPWELL_NEON)
constexpr int kDotBias = 0;
INLINE Words dot(Words sum, Words codes, Words inputs) {
  return Words(vdotq_s32(int32x4_t(sum), int8x16_t(codes ^ 0x80808080), int8x16_t(inputs)));
}
#elif defined(UPWELL_AVX512)
constexpr int kDotBias = 0;
INLINE Words dot(Words sum, Words codes, Words inputs) {
  // Moving the weight's sign to the activation keeps a pair of products inside 16 bits.
  __m512i weights = __m512i(codes ^ 0x80808080), x = __m512i(inputs);
  x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(weights), __m512i{}, x);
  return sum + add_halves(Words(pair_products(Words(_mm512_abs_epi8(weights)), Words(x))));
}
#elif defined(UPWELL_AVX2)
constexpr int kDotBias = 0;
INLINE Words dot(Words sum, Words codes, Words inputs) {
  __m256i weights = __m256i(codes ^ 0x80808080), x = _mm256_sign_epi8(__m256i(inputs), weights);
  return sum + add_halves(Words(pair_products(Words(_mm256_abs_epi8(weights)), Words(x))));
}
#else
constexpr int kDotBias = 0;
INLINE Words dot(Words sum, Words codes, Words inputs) {
  Words weights = codes ^ 0x80808080;
  Shorts even = (Shorts(weights << 8) >> 8) * (Shorts(inputs << 8) >> 8);
  return sum + add_halves(Words(even + (Shorts(weights) >> 8) * (Shorts(inputs) >> 8)));
}
#endif

// Adds up code * activation. Without kHasDot a lane holds two sums of 16 bits, which may wrap on the way but
// must fit by finish_short_dot. That takes half of dot()'s instructions.
INLINE Words short_dot(Words sum, Words codes, Words inputs) {
  if constexpr (kHasDot) return dot(sum, kDotBias ? codes : codes ^ 0x80808080, inputs);
#if defined(UPWELL_AVX512) || defined(UPWELL_AVX2)
  // Given intrinsics, GCC 12 takes all of a tile's products first, and spills the sums.
  Words products;
  asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(codes), "v"(inputs));
  return sum;
#else
  return Words(UnsignedShorts(sum) + pair_products(codes, inputs));
#endif
}
INLINE Words finish_short_dot(Words sum) { return kHasDot ? sum : add_halves(sum); }

// In each lane, the total of the lanes whose products short_dot adds to the same 16 bits.
template <int kDistance = kLanes / 2> INLINE Floats total_by_short(Floats x) {
  if constexpr (kDistance == 2) return x + swapped<1>(x);
  else return total_by_short<kDistance / 2>(x + swapped<kDistance>(x));
}

// Adds the products of a lane's two bfloat16. Only for kHasBFloatDot.
INLINE Floats bfloat_dot(Floats sum, Words weights, Words inputs) {
#ifdef UPWELL_BFLOAT_DOT
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
#endif
  return sum;
}

// Replaces each byte, which must be under 16, by that entry of the table.
INLINE Words look_up(const uint8_t (&table)[16], Words nibbles) {
#if defined(UPWELL_AVX512)
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), __m512i(nibbles)));
#elif defined(UPWELL_AVX2)
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), __m256i(nibbles)));
#elif defined(UPWELL_NEON)
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(nibbles)));
#else
  for (uint8_t* byte = (uint8_t*)&nibbles; byte < (uint8_t*)(&nibbles + 1); byte++) *byte = table[*byte];
  return nibbles;
#endif
}

#if defined(UPWELL_I8MM)
// Eight inputs of two rows, times two outputs, in one instruction.
struct PairsOfOutputs {
  uint8x16_t codes[2];
  INLINE PairsOfOutputs(Words step, Words next)
      : codes{uint8x16_t(vzip1q_u32(uint32x4_t(step), uint32x4_t(next))),
              uint8x16_t(vzip2q_u32(uint32x4_t(step), uint32x4_t(next)))} {}

  // `sums` are [pair of outputs], and each is [output][row].
  INLINE void dot(Words* sums, const char* row, const char* next_row) const {
    int8x16_t inputs = vcombine_s8(read<int8x8_t>(row), read<int8x8_t>(next_row));
    UNROLL for (int i = 0; i < 2; i++) sums[i] = Words(vusmmlaq_s32(int32x4_t(sums[i]), codes[i], inputs));
  }
  static INLINE Words row_of(const Words* sums, bool second) {
    uint32x4_t low = uint32x4_t(sums[0]), high = uint32x4_t(sums[1]);
    return Words(second ? vuzp2q_u32(low, high) : vuzp1q_u32(low, high));
  }
};
#endif
