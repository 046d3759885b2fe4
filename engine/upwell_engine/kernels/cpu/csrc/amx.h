// Intel's matrix unit: eight tiles, each up to 16 rows of 64 bytes. Sums go in 0 to 3, inputs in 4 and 5, and
// weights in 6 and 7. A row of weights has four bytes of input for each of 16 outputs, as a panel's step does.
#pragma once

#include "simd.h"

// The tests put a model of these seven in their place. GCC 12's intrinsics hide their reads of memory.
#ifndef UPWELL_AMX_MODEL
INLINE void configure_tiles(const void* shapes) { asm volatile("ldtilecfg (%0)" ::"r"(shapes) : "memory"); }
INLINE void release_tiles() { asm volatile("tilerelease"); }
template <int kTile> INLINE void zero_tile() { asm volatile("tilezero %%tmm%c0" ::"i"(kTile)); }
template <int kTile> INLINE void load_tile(const void* from, i64 stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}
template <int kTile> INLINE void store_tile(void* to, i64 stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}
template <int kSums, int kSigned, int kUnsigned> INLINE void dot_byte_tiles() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kSigned), "i"(kUnsigned));
}
template <int kSums, int kInputs, int kWeights> INLINE void dot_bfloat_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs), "i"(kWeights));
}
#endif

constexpr int kAmxRows = 16;

// The shapes belong to a thread, and torch sets its own on the same threads. So each chunk sets them anew.
class TileShapes {
 public:
  explicit TileShapes(int input_bytes = 64) {
    struct alignas(64) { uint8_t palette = 1, unused[15] = {}; uint16_t bytes[16] = {}; uint8_t rows[16] = {}; } all;
    for (int tile = 0; tile < 8; tile++) {
      all.bytes[tile] = tile == 4 || tile == 5 ? input_bytes : 64;
      all.rows[tile] = tile >= 6 ? input_bytes / 4 : kAmxRows;
    }
    configure_tiles(&all);
  }
  TileShapes(const TileShapes&) = delete;
  ~TileShapes() { release_tiles(); }
};

// Weights are [step][vector] and inputs [row][64 bytes]. Sums are [row][vector], and no row affects another.
template <bool kBytes, bool kSecondRows> struct TileSums {
  INLINE TileSums() { zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>(); }

  INLINE void load_weights(const void* from) {
    load_tile<6>(from, 2 * kVectorBytes);
    load_tile<7>((const char*)from + kVectorBytes, 2 * kVectorBytes);
  }
  INLINE void add(const void* inputs, i64 stride = kCacheLine) {
    load_tile<4>(inputs, stride), dot<0, 4, 6>(), dot<1, 4, 7>();
    if (kSecondRows) load_tile<5>((const char*)inputs + kAmxRows * stride, stride), dot<2, 5, 6>(), dot<3, 5, 7>();
  }
  INLINE void store(Words* sums) {
    constexpr i64 kStride = 2 * kVectorBytes;
    store_tile<0>(sums, kStride), store_tile<1>(sums + 1, kStride);
    if (kSecondRows) store_tile<2>(sums + 2 * kAmxRows, kStride), store_tile<3>(sums + 2 * kAmxRows + 1, kStride);
  }

 private:
  template <int kSums, int kInputs, int kWeights> static INLINE void dot() {
    if constexpr (kBytes) dot_byte_tiles<kSums, kInputs, kWeights>();
    else dot_bfloat_tiles<kSums, kInputs, kWeights>();
  }
};
