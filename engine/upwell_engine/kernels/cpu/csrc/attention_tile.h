// A few rows of queries over one span of keys, on the vector unit.
#pragma once

#include "cache.h"

constexpr int kSpan = 128, kSpanGroups = kSpan / kGroupSlots;
constexpr int kQueryRows = 6, kQueryVectors = kLanes == 16 ? 4 : 2;  // a tile of sums in registers

// Positions from `begin` up to `end`.
struct Range {
  i64 begin, end;
  bool empty() const { return begin >= end; }
  Range in_span(i64 span) const {
    return {std::max<i64>(begin - span * kSpan, 0), std::min<i64>(end - span * kSpan, kSpan)};
  }
};

// Scores some keys, whose vectors start at `keys`, against each row, and prefetches their values.
template <class T, int kRows>
void score_keys(const float* queries, i64 width, const T* const* keys, i64 keys_to_values, float* scores) {
  Floats sums[kRows][kQueryVectors] = {};
  for (i64 pair = 0; pair < width; pair += 2) {
    UNROLL for (int v = 0; v < kQueryVectors; v += kGroupSlots / kLanes)
      prefetch(keys[v] + keys_to_values + pair * kGroupSlots);
    UNROLL for (int odd = 0; odd < 2; odd++) {
      Floats key[kQueryVectors];
      UNROLL for (int v = 0; v < kQueryVectors; v++) key[v] = load(keys[v] + (pair + odd) * kGroupSlots);
      UNROLL for (int row = 0; row < kRows; row++) {
        Floats query = splat(queries[(pair + odd) * kQueryRows + row]);
        UNROLL for (int v = 0; v < kQueryVectors; v++) sums[row][v] = multiply_add(query, key[v], sums[row][v]);
      }
    }
  }
  UNROLL for (int row = 0; row < kRows; row++)
    UNROLL for (int v = 0; v < kQueryVectors; v++) store(scores + row * kSpan + v * kLanes, sums[row][v]);
}

// A row's result over some keys, as vectors: its weighted values, its weights' sum by lane, and its top score.
struct Partials {
  Floats* data;
  i64 width;
  i64 vectors = divide_up(width, kLanes) + 2;

  Partials from(i64 row) const { return {data + row * vectors, width}; }
  Floats& weight() const { return data[vectors - 2]; }
  Floats& top() const { return data[vectors - 1]; }

  // A sink is a key with that score, and a value of zero.
  void clear(const float* sink) const {
    std::fill_n(data, vectors - 1, Floats{});
    top() = splat(sink ? *sink * kLog2E : -INFINITY);
    if (sink) weight()[0] = 1;
  }
  INLINE void merge(Partials next) const {
    Floats fade = power_of_two(-magnitude(top() - next.top()));
    Floats mine = top() < next.top() ? fade : splat(1), theirs = top() < next.top() ? splat(1) : fade;
    for (i64 i = 0; i < vectors - 1; i++) data[i] = multiply_add(data[i], mine, next.data[i] * theirs);
    top() = max(top(), next.top());
  }
  void finish(float* y) const {
    float inverse = 1 / lane_sum(weight());
    for (i64 i = 0; i < width; i += kLanes) store(y + i, data[i / kLanes] * inverse, width - i);
  }
};

// Turns a row's scores into weights, which are zero outside `seen`. Stale keys may have scored NaN there.
INLINE void weigh(float* scores, Range all, Range seen, float cap, Partials partial) {
  i64 begin = all.begin / kLanes * kLanes, end = round_up(all.end, kLanes);
  if (cap)
    for (i64 i = begin; i < end; i += kLanes) store(scores + i, soft_cap(load(scores + i), cap));
  if (seen.begin > begin || seen.end < end)
    for (int i = begin; i < end; i += kLanes) {
      Ints visible = (kLaneIndex >= int(seen.begin - i)) & (kLaneIndex < int(seen.end - i));
      store(scores + i, visible ? load(scores + i) : splat(-INFINITY));
    }
  Floats top = splat(-INFINITY), sum{};
  for (i64 i = begin; i < end; i += kLanes) top = max(load(scores + i), top);
  top = splat(lane_max(top));
  for (i64 i = begin; i < end; i += kLanes) {
    Floats weights = power_of_two(load(scores + i) - top);
    store(scores + i, weights);
    sum += weights;
  }
  partial.weight() = sum, partial.top() = top;
}

template <class T> struct Span {
  const T* keys[kSpanGroups];
  const T* next_keys[kSpanGroups];  // to prefetch
  i64 keys_to_values;
};

// Sums kVectors vectors of the values, from `column` on. Zero vectors means a last one that is not full.
template <class T, int kRows, int kVectors>
void mix_values(const float* weights, const Span<T>& span, Range slots, i64 column, Partials partials) {
  constexpr int kCount = std::max(kVectors, 1);
  Floats sums[kRows][kCount] = {};
  for (i64 slot = slots.begin, width = partials.width; slot < slots.end;) {
    i64 group = slot / kGroupSlots, offset = slot % kGroupSlots * width + column;
    const T *values = span.keys[group] + span.keys_to_values + offset, *ahead = span.next_keys[group] + offset;
    for (i64 end = std::min(slots.end, (group + 1) * kGroupSlots); slot < end; slot++) {
      Floats value[kCount];
      UNROLL for (int v = 0; v < kCount; v++) {
        value[v] = kVectors ? load(values + v * kLanes) : load(values, width - column);
        if (v * kLanes * sizeof(T) % kCacheLine == 0) prefetch(ahead + v * kLanes);
      }
      UNROLL for (int row = 0; row < kRows; row++) {
        Floats weight = splat(weights[row * kSpan + slot]);
        UNROLL for (int v = 0; v < kCount; v++) sums[row][v] = multiply_add(weight, value[v], sums[row][v]);
      }
      values += width, ahead += width;
    }
  }
  UNROLL for (int row = 0; row < kRows; row++)
    UNROLL for (int v = 0; v < kCount; v++) partials.from(row).data[column / kLanes + v] = sums[row][v];
}

// Each row's partial result over one span. `seen` holds the slots that each row sees there, in rising order.
template <class T, int kRows>
void attend_tile(const float* queries, const Span<T>& span, const Range* seen, float cap, Partials partials) {
  constexpr int kAtOnce = kQueryVectors * kLanes;
  alignas(kCacheLine) float scores[kRows * kSpan];
  Range all{seen[0].begin, seen[kRows - 1].end};
  i64 width = partials.width, column = 0;
  for (i64 slot = all.begin / kAtOnce * kAtOnce; slot < all.end; slot += kAtOnce) {
    const T* keys[kQueryVectors];
    for (i64 v = 0, at = slot; v < kQueryVectors; v++, at += kLanes)
      keys[v] = span.keys[at / kGroupSlots] + at % kGroupSlots;
    score_keys<T, kRows>(queries, width, keys, span.keys_to_values, scores + slot);
  }
  for (int row = 0; row < kRows; row++) weigh(scores + row * kSpan, all, seen[row], cap, partials.from(row));
  for (; column + kAtOnce <= width; column += kAtOnce)
    mix_values<T, kRows, kQueryVectors>(scores, span, all, column, partials);
  for (; column + kLanes <= width; column += kLanes) mix_values<T, kRows, 1>(scores, span, all, column, partials);
  if (column < width) mix_values<T, kRows, 0>(scores, span, all, column, partials);
}

// The rows of one task, in tiles.
template <class T> struct VectorTiles {
  static constexpr int kRows = kQueryRows, kTaskRows = 8 * kRows;
  static i64 scratch_bytes(i64 width) { return kTaskRows * width * sizeof(float); }

  char* scratch;
  i64 width;
  float* queries = (float*)scratch;  // [tile][dimension][row]

  void put_query(i64 row, const float* from, float scale) const {
    float* to = queries + row / kRows * kRows * width + row % kRows;
    for (i64 i = 0; i < width; i++) to[i * kRows] = from[i] * scale;
  }
  void enter(const Span<T>&, Range) const {}
  void attend(i64 first, i64 rows, const Span<T>& span, const Range* seen, float cap, Partials partials) const {
    with_constant<kRows>(rows, [&](auto count) {
      attend_tile<T, count>(queries + first * width, span, seen, cap, partials);
    });
  }
};
