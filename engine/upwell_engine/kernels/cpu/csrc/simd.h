// The vector type that every kernel is written in. Only this file, dot.h and amx.h know the instruction set.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#ifdef __SSE2__
#include <immintrin.h>
#elif defined(UPWELL_NEON)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using i64 = int64_t;

#if defined(UPWELL_AVX512) || defined(UPWELL_AVX512_MODEL)
constexpr int kLanes = 16;
#elif defined(UPWELL_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
#if defined(UPWELL_AVX512) || defined(UPWELL_AVX512_MODEL) || defined(UPWELL_NEON)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
#ifdef UPWELL_AMX
constexpr bool kHasAmx = true;
#else
constexpr bool kHasAmx = false;
#endif
#ifdef UPWELL_BFLOAT_DOT
constexpr bool kHasBFloatDot = true;
#else
constexpr bool kHasBFloatDot = false;
#endif
constexpr int kVectorBytes = 4 * kLanes;
constexpr int kCacheLine = 64;
constexpr float kLog2E = 1.44269504089f;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(kVectorBytes)));
using NarrowWords = uint16_t __attribute__((vector_size(2 * kLanes)));
using NarrowBytes = int8_t __attribute__((vector_size(kLanes)));

struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };

constexpr i64 divide_up(i64 n, i64 by) { return (n + by - 1) / by; }
constexpr i64 round_up(i64 n, i64 to) { return divide_up(n, to) * to; }

template <class T> INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class T> INLINE void write(void* to, T value) { std::memcpy(to, &value, sizeof value); }

// Data fetched in passing leaves the L3 cache to the KV pages and to Python.
INLINE void prefetch(const void* address, bool passing = false) {
  if (passing) __builtin_prefetch(address, 0, 0);
  else __builtin_prefetch(address, 0, 2);
}

// For activations, whose lines another core has often touched last.
template <bool kToWrite> INLINE void prefetch_floats(const float* from, i64 count) {
  for (i64 at = 0; at < count; at += kCacheLine / sizeof(float)) __builtin_prefetch(from + at, kToWrite);
}

// Intel's processors keep such data in L1 alone, which a panel of weights outgrows.
#ifdef __x86_64__
static const bool kCanPrefetchInPassing = (__builtin_cpu_init(), __builtin_cpu_is("amd"));
#else
constexpr bool kCanPrefetchInPassing = false;
#endif

// For the body of a loop that waits for another thread.
INLINE void relax() {
#ifdef __SSE2__
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Arithmetic

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }  // b if either is NaN
INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffff); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// The library is built without contraction, so a product is fused only here, and alike in every tile shape.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(UPWELL_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(UPWELL_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(UPWELL_NEON)
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#else
  return a * b + c;
#endif
}

// Adding this leaves a float's nearest integer in its low bits.
constexpr float kRounder = 12582912.f;
INLINE Floats nearest(Floats x) { return (x + kRounder) - kRounder; }
INLINE Ints nearest_ints(Floats x) { return Ints(Words(x + kRounder) - Words(splat(kRounder))); }

// 2^x to within 2e-7 of its size, and exactly 0 below -100, which keeps denormals out of later products.
INLINE Floats power_of_two(Floats x) {
  Floats shifted = min(splat(126), x) + kRounder, fraction = min(splat(126), x) - (shifted - kRounder);
  Floats y = splat(1.32647272e-3f);
  for (float term : {9.67151264e-3f, 5.55073374e-2f, 2.40222421e-1f, 6.93146978e-1f, 1.f})
    y = multiply_add(y, fraction, splat(term));
  return x < -100.f ? Floats{} : y * Floats((Words(shifted) + 127) << 23);
}

// Across lanes

template <size_t... kLane> constexpr Ints count_up(std::index_sequence<kLane...>) { return Ints{kLane...}; }
constexpr Ints kLaneIndex = count_up(std::make_index_sequence<kLanes>());

template <int kDistance, size_t... kLane> INLINE Floats swapped(Floats x, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, (kLane ^ kDistance)...);
#else
  return __builtin_shuffle(x, Ints{(kLane ^ kDistance)...});
#endif
}
// Lane i of the result is lane i ^ kDistance of x.
template <int kDistance> INLINE Floats swapped(Floats x) {
  return swapped<kDistance>(x, std::make_index_sequence<kLanes>());
}

template <int kDistance = kLanes / 2> INLINE float lane_sum(Floats x) {
  if constexpr (kDistance == 0) return x[0];
  else return lane_sum<kDistance / 2>(x + swapped<kDistance>(x));
}
template <int kDistance = kLanes / 2> INLINE float lane_max(Floats x) {
  if constexpr (kDistance == 0) return x[0];
  else return lane_max<kDistance / 2>(max(x, swapped<kDistance>(x)));
}

// Bit i is set if a[i] <= b[i].
INLINE unsigned lanes_at_most(Floats a, Floats b) {
#if defined(UPWELL_AVX512)
  return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ);
#elif defined(UPWELL_AVX2)
  return _mm256_movemask_ps(Floats(a <= b));
#else
  Ints bits = (a <= b) & (1 << kLaneIndex);
  unsigned all = 0;
  UNROLL for (int lane = 0; lane < kLanes; lane++) all |= bits[lane];
  return all;
#endif
}

// Loads and stores, which convert to and from float32

INLINE Words load_widened(const void* shorts) {
#if defined(UPWELL_AVX512)
  return Words(_mm512_cvtepu16_epi32(read<__m256i>(shorts)));
#elif defined(UPWELL_AVX2)
  return Words(_mm256_cvtepu16_epi32(read<__m128i>(shorts)));
#else
  return __builtin_convertvector(read<NarrowWords>(shorts), Words);
#endif
}
INLINE void store_narrowed(void* shorts, Words x) { write(shorts, __builtin_convertvector(x, NarrowWords)); }

INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Floats load(const BFloat* from) { return Floats(load_widened(from) << 16); }
INLINE Floats load(const Half* from) {
#if defined(UPWELL_AVX512)
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(UPWELL_AVX2)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(UPWELL_NEON)
  return Floats(vcvt_f32_f16(read<float16x4_t>(from)));
#else
  Words bits = load_widened(from);
  Floats size = Floats((bits & 0x7fff) << 13) * 0x1p112f;
  return Floats(Words(size) | (Words(size >= 65536.f) & 0x7f800000) | (bits & 0x8000) << 16);
#endif
}

INLINE Floats load(const int8_t* from) {
#if defined(UPWELL_AVX512)
  return to_floats(Ints(_mm512_cvtepi8_epi32(read<__m128i>(from))));
#elif defined(UPWELL_AVX2)
  return to_floats(Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<i64>(from)))));
#else
  return to_floats(__builtin_convertvector(read<NarrowBytes>(from), Ints));
#endif
}

INLINE void store(float* to, Floats x) { write(to, x); }
INLINE Words nearest_bfloat(Floats x) { return (Words(x) + 0x7fff + (Words(x) >> 16 & 1)) >> 16; }
INLINE void store(BFloat* to, Floats x) { store_narrowed(to, nearest_bfloat(x)); }
INLINE void store(Half* to, Floats x) {
#if defined(UPWELL_AVX512)
  write(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(UPWELL_AVX2)
  write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(UPWELL_NEON)
  write(to, vcvt_f16_f32(float32x4_t(x)));
#else
  Floats size = magnitude(x);
  Words normal = (Words(size) - (112 << 23) + 0xfff + (Words(size) >> 13 & 1)) >> 13;
  Words denormal = Words(size + 0.5f) - Words(splat(0.5f));
  Words bits = size < 0x1p-14f ? denormal : size < 65536.f ? normal : Words{} + 0x7e00;
  store_narrowed(to, bits | (Words(x) >> 16 & 0x8000));
#endif
}

// Two bfloat16 in each lane. Either takes one instruction to widen, where load() takes two.
INLINE Words paired(Floats low, Floats high) { return nearest_bfloat(low) | nearest_bfloat(high) << 16; }
INLINE Floats half_of(Words pairs, bool high) { return Floats(high ? pairs & 0xffff0000 : pairs << 16); }

// Each lane must fit an int8.
INLINE void store(int8_t* to, Ints x) {
#if defined(UPWELL_AVX512)
  write(to, _mm512_cvtepi32_epi8(__m512i(x)));
#elif defined(UPWELL_AVX2)
  __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  write(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
#else
  write(to, __builtin_convertvector(x, NarrowBytes));
#endif
}

// These two touch only the first `count` elements. The other lanes load as zero.
template <class T> INLINE Floats load(const T* from, i64 count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  T padded[kLanes] = {};
  for (i64 i = 0; i < count; i++) padded[i] = from[i];
  return load(padded);
}
template <class T> INLINE void store(T* to, Floats x, i64 count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, x);
  T padded[kLanes];
  store(padded, x);
  for (i64 i = 0; i < count; i++) to[i] = padded[i];
}

// Calls visit(std::integral_constant<int, count>), for a count from 1 to kMost.
template <int kMost, class Visit> INLINE void with_constant(i64 count, Visit visit) {
  if (count == kMost) visit(std::integral_constant<int, kMost>());
  else if constexpr (kMost > 1) with_constant<kMost - 1>(count, visit);
}
