// One panel of weights times one tile of staged rows, on the vector unit or the matrix unit.
#pragma once

#include <vector>

#include "amx.h"
#include "staging.h"

// Weights to prefetch during a tile, so many bytes at each step.
struct Ahead { const char* address; i64 stride; bool passing; };

template <class Format, int kRows>
__attribute__((noinline))
void multiply_tile(const char* piece, const char* x, i64 pieces, Ahead ahead, Words* out) {
  using Staged = Staging<Format>;
  std::conditional_t<Format::kQuantized, Words, Floats> sums[kRows][2] = {};
  if (Staged::kShortSums) std::fill_n(out, 2 * kRows, Words{});
  for (; pieces > 0; pieces--, piece += Format::kPieceBytes, x += Staged::kPieceBytes)
    _Pragma("GCC unroll 2") for (int half = 0; half < 2; half++) {
      typename Format::Reader left(piece, half, 0), right(piece, half, 1);
      if constexpr (Staged::kShortSums)
        UNROLL for (int row = 0; row < kRows; row++)
          sums[row][0] = sums[row][1] = Words{} + read<uint32_t>(x + Staged::kStartsAt + 8 * row + 4 * half);
      _Pragma("GCC unroll 1") for (int step = 0; step < kPieceSteps / 2; step++) {
        // A full tile is bound by arithmetic, and spares itself the branch.
        bool passing = kRows < kTileRows<Format> && ahead.passing;
        prefetch(ahead.address, passing);
        if (Format::kPieceBytes > kPieceSteps * kCacheLine) prefetch(ahead.address + ahead.stride / 2, passing);
        ahead.address += ahead.stride;
        if constexpr (kLanes == 16 && kRows > 4) {
          // At this width the processor's own prefetching leaves a tile waiting for the L2 cache.
          constexpr int kStepBytes = Format::kPieceBytes / kPieceSteps;
          int line = kPieceSteps / 2 * half + step;
          __builtin_prefetch(x + Staged::kPieceBytes + line * kCacheLine);
          UNROLL for (int at = 0; at + kCacheLine <= kStepBytes; at += kCacheLine)
            __builtin_prefetch(piece + Format::kPieceBytes + line * kStepBytes + at);
        }
        auto first = left[step], second = right[step];
        UNROLL for (int row = 0; row < kRows; row++) {
          const char* input = x + row * kCacheLine + 32 * half + 4 * step;
          if constexpr (Format::kQuantized) {
            Words four = Words{} + read<uint32_t>(input);
            sums[row][0] = (kHasDot ? dot : short_dot)(sums[row][0], first, four);
            sums[row][1] = (kHasDot ? dot : short_dot)(sums[row][1], second, four);
          } else if constexpr (kBFloatParts<Format> > 0) {
            Words two = Words{} + read<uint32_t>(input);
            sums[row][0] = bfloat_dot(sums[row][0], left.pair(step), two);
            sums[row][1] = bfloat_dot(sums[row][1], right.pair(step), two);
          } else {
            Floats one = splat(read<float>(input));
            sums[row][0] = multiply_add(first, one, sums[row][0]);
            sums[row][1] = multiply_add(second, one, sums[row][1]);
          }
        }
      }
      if constexpr (Staged::kShortSums)
        _Pragma("GCC unroll 24") for (int i = 0; i < 2 * kRows; i++) out[i] += add_halves(sums[i / 2][i % 2]);
    }
  if (!Staged::kShortSums) _Pragma("GCC unroll 24") for (int i = 0; i < 2 * kRows; i++) out[i] = Words(sums[i / 2][i % 2]);
}

#ifdef UPWELL_I8MM
// The same integers, for rows in pairs. An odd row's partner holds stale bytes, whose sums nobody reads.
template <class Format, int kPairs>
__attribute__((noinline))
void multiply_pairs(const char* piece, const char* x, i64 pieces, Ahead ahead, Words* out) {
  Words sums[kPairs][2][2] = {};
  for (; pieces > 0; pieces--, piece += Format::kPieceBytes, x += Staging<Format>::kPieceBytes)
    _Pragma("GCC unroll 2") for (int half = 0; half < 2; half++) {
      typename Format::Reader left(piece, half, 0), right(piece, half, 1);
      _Pragma("GCC unroll 1") for (int step = 0; step < kPieceSteps / 2; step += 2) {
        prefetch(ahead.address), ahead.address += 2 * ahead.stride;
        PairsOfOutputs first(left[step], left[step + 1]), second(right[step], right[step + 1]);
        UNROLL for (int pair = 0; pair < kPairs; pair++) {
          const char* input = x + 2 * pair * kCacheLine + 32 * half + 4 * step;
          first.dot(sums[pair][0], input, input + kCacheLine);
          second.dot(sums[pair][1], input, input + kCacheLine);
        }
      }
    }
  _Pragma("GCC unroll 24") for (int i = 0; i < 4 * kPairs; i++) out[i] = PairsOfOutputs::row_of(sums[i / 4][i % 2], i / 2 % 2);
}
#endif

// Multiplies one panel by the tiles of a chunk. `out` gets [row][vector], and has room for a full tile.
template <class Format, bool kOnAmx = (Format::kAmxParts > 0)> struct Multiplier {
  const char* weights;
  i64 pieces;

  void operator()(i64 rows, const char* x, Ahead ahead, Words* out) const {
#ifdef UPWELL_I8MM
    if constexpr (Format::kQuantized)
      if (rows > 1)
        return with_constant<kTileRows<Format> / 2>(divide_up(rows, 2), [&](auto pairs) {
          multiply_pairs<Format, pairs>(weights, x, pieces, ahead, out);
        });
#endif
    with_constant<kTileRows<Format>>(rows, [&](auto count) {
      multiply_tile<Format, count>(weights, x, pieces, ahead, out);
    });
  }
};

template <class Format> struct Multiplier<Format, true> {
  // Integer sums are the same on either unit, and few rows are quicker on vectors. Float sums would differ.
  static constexpr int kMostOnVectors = Format::kQuantized ? 4 : 0, kWideBytes = 2 * kPieceSteps * kVectorBytes;

  const char* weights;
  i64 pieces;
  const char* wide = Format::kPieceBytes == kWideBytes ? weights : nullptr;
  TileShapes shapes{};

  void operator()(i64 rows, const char* x, Ahead ahead, Words* out) {
    if constexpr (kMostOnVectors > 0)
      if (rows <= kMostOnVectors)
        return with_constant<kMostOnVectors>(rows, [&](auto count) {
          multiply_tile<Format, count>(weights, x, pieces, ahead, out);
        });
    if (!wide) widen();
    rows > kAmxRows ? multiply<true>(x, ahead, out) : multiply<false>(x, ahead, out);
  }

 private:
  // A tile loads only from memory, so int4 goes there as int8, once for all of the chunk's rows.
  void widen() {
    static thread_local std::vector<Words> codes;
    codes.resize(std::max<size_t>(codes.size(), pieces * 2 * kPieceSteps));
    Words* to = codes.data();
    for (i64 piece = 0; piece < pieces; piece++)
      UNROLL for (int half = 0; half < 2; half++) {
        const char* from = weights + piece * Format::kPieceBytes;
        typename Format::Reader left(from, half, 0), right(from, half, 1);
        UNROLL for (int step = 0; step < kPieceSteps / 2; step++) *to++ = Words(left[step]), *to++ = Words(right[step]);
      }
    wide = (const char*)codes.data();
  }

  template <bool kSecondRows> void multiply(const char* x, Ahead ahead, Words* out) const {
    TileSums<Format::kQuantized, kSecondRows> sums;
    const char* fetched = ahead.address;
    for (i64 piece = 0; piece < pieces; piece++) {
      sums.load_weights(wide + piece * kWideBytes);
      UNROLL for (int part = 0; part < Format::kAmxParts; part++, x += kTileRows<Format> * kCacheLine) sums.add(x);
      for (ahead.address += kPieceSteps * ahead.stride; fetched < ahead.address; fetched += kCacheLine) prefetch(fetched);
    }
    sums.store(out);
  }
};
