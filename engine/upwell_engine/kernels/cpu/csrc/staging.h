// A linear layer's input rows, in the form that the weights meet.
#pragma once

#include "formats.h"
#include "rotation.h"

// As many rows as the registers hold sums for.
template <class Format> constexpr int kTileRows = Format::kAmxParts ? 32 : kRegisters == 32 ? 12 : 6;

// The input rows, copied as [tile][piece][part][row][a cache line] so that a tile reads one stream.
template <class Format> struct Staging {
  static constexpr bool kShortSums = Format::kQuantized && !kHasDot;
  static constexpr int kRows = kTileRows<Format>, kStartsAt = std::max(Format::kAmxParts, 1) * kRows * kCacheLine;
  // Short sums start from minus what the codes' 128 will add. These end a piece, as [row][half].
  static constexpr int kPieceBytes = kStartsAt + kShortSums * round_up(kRows * 8, kCacheLine);
  struct Scaling { float scale; uint32_t bias; };
  static constexpr int kScalingBytes = round_up(kRows * sizeof(Scaling), kCacheLine);

  char* data;
  i64 pieces;
  i64 tile_bytes = kScalingBytes + pieces * kPieceBytes;

  Scaling* scalings(i64 tile) const { return (Scaling*)(data + tile * tile_bytes); }
  char* inputs(i64 tile) const { return data + tile * tile_bytes + kScalingBytes; }

  void put(i64 row, const float* x, i64 count, float* scratch) const {
    char *piece = inputs(row / kRows), *to = piece + row % kRows * kCacheLine;
    if constexpr (Format::kQuantized) {
      float scale = rotate_to_grid<true>(x, count, Format::kLongestInputs, scratch), inverse = 1 / scale;
      char* starts = piece + kStartsAt + row % kRows * 8;
      Ints sums{};
      for (i64 left = pieces; left > 0; left--, to += kPieceBytes, starts += kPieceBytes)
        UNROLL for (int half = 0; half < 2; half++) {
          Ints sum{};
          UNROLL for (int i = 0; i < 32; i += kLanes, scratch += kLanes) {
            Ints codes = nearest_ints(load(scratch) * inverse);
            store((int8_t*)to + 32 * half + i, codes);
            sum = Ints(Words(sum) + Words(codes));
          }
          if constexpr (kShortSums) {
            Words start = Words(nearest_ints(total_by_short(to_floats(sum)) * -128));
            write(starts + 4 * half, (start[0] & 0xffff) | start[2] << 16);
          } else {
            sums = Ints(Words(sums) + Words(sum));
          }
        }
      uint32_t total = 0;
      for (int lane = 0; lane < kLanes; lane++) total += sums[lane];
      scalings(row / kRows)[row % kRows] = {scale, total * kDotBias};
    } else {
      for (i64 start = 0; start < count; start += Format::kPieceInputs, to += kPieceBytes)
        UNROLL for (int i = 0; i < Format::kPieceInputs; i += kLanes) {
          Floats rest = load(x + start + i, count - start - i);
          if (!kBFloatParts<Format>) store((float*)to + i, rest);
          UNROLL for (int part = 0; part < kBFloatParts<Format>; part++) {
            store((BFloat*)(to + part * kRows * kCacheLine) + i, rest);
            rest -= Floats(nearest_bfloat(rest) << 16);
          }
        }
    }
  }

  void copy(i64 row, const Staging& from, i64 from_row) const {
    char* to = inputs(row / kRows);
    const char* source = from.inputs(from_row / kRows);
    i64 place = row % kRows, from_place = from_row % kRows;
    for (i64 left = pieces; left > 0; left--, to += kPieceBytes, source += kPieceBytes) {
      UNROLL for (int part = 0; part < kStartsAt; part += kRows * kCacheLine)
        std::memcpy(to + part + place * kCacheLine, source + part + from_place * kCacheLine, kCacheLine);
      if (kShortSums) std::memcpy(to + kStartsAt + place * 8, source + kStartsAt + from_place * 8, 8);
    }
    scalings(row / kRows)[place] = from.scalings(from_row / kRows)[from_place];
  }
};
