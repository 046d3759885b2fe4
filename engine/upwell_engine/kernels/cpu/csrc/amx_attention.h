// VectorTiles' work on the matrix unit. Queries and softmax weights are rounded to bfloat16, and scores stay
// float32. Each span is copied into panels once for a task's rows, which also pads it and drops stale values.
#pragma once

#include "amx.h"
#include "attention_tile.h"

class AmxTiles {
 public:
  static constexpr int kRows = 2 * kAmxRows, kTaskRows = 3 * kRows;
  static i64 scratch_bytes(i64 width) { return divide_up(width, kSide) * (3 + 2 * kBlocks) * sizeof(Square); }

  AmxTiles(char* scratch, i64 width) : width_(width), queries_((Square*)scratch) {}

  void put_query(i64 row, const float* from, float scale) const {
    for (i64 i = 0; i < pieces_ * kSide; i += kLanes)
      store(queries_[row / kRows * pieces_ + i / kSide].rows[row % kRows] + i % kSide, load(from + i, width_ - i) * scale);
  }

  void enter(const Span<BFloat>& span, Range slots) const {
    for (i64 group = slots.begin / kSide * 2; group < divide_up(slots.end, kSide) * 2; group++) {
      const BFloat *keys = span.keys[group], *values = keys + span.keys_to_values;
      for (i64 at = 0; at < width_ * kGroupSlots; at += kCacheLine / sizeof(BFloat))
        prefetch(span.next_keys[group] + at), prefetch(span.next_keys[group] + span.keys_to_values + at);
      for (i64 i = 0; i < pieces_ * kSide; i += 2, keys += 2 * kGroupSlots)
        keys_[group / 2 * pieces_ + i / kSide].steps[i % kSide / 2][group % 2] =
            i < width_ ? load_widened(keys) | load_widened(keys + kGroupSlots) << 16 : Words{};
      for (i64 slot = group * kGroupSlots; slot < (group + 1) * kGroupSlots; slot += 2, values += 2 * width_)
        for (i64 i = 0; i < pieces_ * kSide; i += kLanes) {
          auto value = [&](int next) {
            bool is_seen = slot + next >= slots.begin && slot + next < slots.end && i < width_;
            return is_seen ? Words(load(values + next * width_ + i, width_ - i)) : Words{};
          };
          values_[i / kSide * kBlocks + group / 2].steps[slot % kSide / 2][i / kLanes % 2] = value(0) >> 16 | value(1);
        }
    }
  }

  void attend(i64 first, i64 rows, const Span<BFloat>&, const Range* seen, float cap, Partials partials) const {
    alignas(kCacheLine) float scores[kRows][kSpan];
    Square weights[kBlocks];
    Words sums[kRows][2];
    i64 begin = seen[0].begin / kSide, end = divide_up(seen[rows - 1].end, kSide);
    for (i64 block = begin; block < end; block++) {
      multiply(rows, queries_ + first / kRows * pieces_, keys_ + block * pieces_, pieces_, sums[0]);
      for (i64 row = 0; row < rows; row++) std::memcpy(scores[row] + block * kSide, sums[row], sizeof sums[row]);
    }
    for (i64 row = 0; row < rows; row++) {
      weigh(scores[row], {begin * kSide, end * kSide}, seen[row], cap, partials.from(row));
      for (i64 i = begin * kSide; i < end * kSide; i += kLanes)
        store(weights[i / kSide].rows[row] + i % kSide, load(scores[row] + i));
    }
    for (i64 piece = 0; piece < pieces_; piece++) {
      multiply(rows, weights + begin, values_ + piece * kBlocks + begin, end - begin, sums[0]);
      for (i64 row = 0; row < rows; row++)
        for (i64 i = 2 * piece; i < std::min(2 * piece + 2, divide_up(width_, kLanes)); i++)
          partials.from(row).data[i] = Floats(sums[row][i % 2]);
    }
  }

 private:
  static constexpr int kSide = 32, kBlocks = kSpan / kSide;
  // 32 by 32, as rows of inputs or as a panel's steps.
  union Square { BFloat rows[kSide][kSide]; Words steps[kSide / 2][2]; };

  static void multiply(i64 rows, const Square* inputs, const Square* weights, i64 count, Words* out) {
    auto run = [&](auto sums) {
      for (i64 i = 0; i < count; i++) sums.load_weights(weights + i), sums.add(inputs + i);
      sums.store(out);
    };
    rows > kAmxRows ? run(TileSums<false, true>()) : run(TileSums<false, false>());
  }

  const i64 width_, pieces_ = divide_up(width_, kSide);
  Square* const queries_;                        // [tile][piece]
  Square* const keys_ = queries_ + 3 * pieces_;  // [block of slots][piece]
  Square* const values_ = keys_ + kBlocks * pieces_;  // [piece][block of slots]
  TileShapes shapes_;
};
