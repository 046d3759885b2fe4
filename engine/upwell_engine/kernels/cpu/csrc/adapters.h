// LoRA in a linear layer. One phase narrows each row to its adapter's ranks, and the product widens them again as
// it finishes a tile. Each sum has one order, whichever rows share a pass over the weights.
#pragma once

#include "calls.h"
#include "schedule.h"

// Of outputs that share a run of ranks. kernels.py has the same.
constexpr int kAdapterGroup = 16;

// Dot products of kRows rows of x with kRanks rows of `down`.
template <class T, int kRows, int kRanks>
__attribute__((noinline))
void narrow_tile(const T* down, const float* scales, const float* x, i64 inputs, float* y, i64 y_stride) {
  Floats sums[kRows][kRanks] = {};
  auto step = [&](i64 at, auto... count) __attribute__((always_inline)) {
    Floats values[kRows];
    UNROLL for (int row = 0; row < kRows; row++) values[row] = load(x + row * inputs + at, count...);
    UNROLL for (int rank = 0; rank < kRanks; rank++) {
      Floats weights = load(down + rank * inputs + at, count...);
      UNROLL for (int row = 0; row < kRows; row++) sums[row][rank] = multiply_add(weights, values[row], sums[row][rank]);
    }
  };
  i64 at = 0;
  for (; at + kLanes <= inputs; at += kLanes) {
    // The next tile's weights, as one stream.
    UNROLL for (int i = 0; i < kRanks * kLanes; i += kCacheLine / sizeof(T)) prefetch(down + kRanks * (inputs + at) + i);
    step(at);
  }
  if (at < inputs) step(at, inputs - at);
  UNROLL for (int row = 0; row < kRows; row++)
    UNROLL for (int rank = 0; rank < kRanks; rank++) y[row * y_stride + rank] = lane_sum(sums[row][rank]) * scales[rank];
}

// Two vectors of outputs for kRows rows. `out` gets [row][vector].
template <class T, int kRows>
__attribute__((noinline))
void widen_tile(const T* const (&up)[2], const float* const (&narrowed)[2], i64 stride, i64 run, i64 ahead, Floats* out) {
  Floats sums[kRows][2] = {};
  for (i64 rank = 0; rank < run; rank++)
    UNROLL for (int vector = 0; vector < 2; vector++) {
      const T* from = up[vector] + rank * kAdapterGroup;
      prefetch(from + ahead);
      Floats weights = load(from);
      UNROLL for (int row = 0; row < kRows; row++)
        sums[row][vector] = multiply_add(weights, splat(narrowed[vector][row * stride + rank]), sums[row][vector]);
    }
  UNROLL for (int i = 0; i < 2 * kRows; i++) out[i] = sums[i / 2][i % 2];
}

// What the adapters add to one call's rows.
class Adaptation {
 public:
  Adaptation() = default;

  // Plans the narrowing, whose results follow the first `offset` bytes of the shared space.
  Adaptation(const Adapters& adapters, const Weights& layer, const Rows& rows, const float* x, i64 offset, Schedule& schedule)
      : adapters_(&adapters), layer_(&layer), offset_(round_up(offset, kCacheLine)) {
    if (!adapters.table || !adapters.slots->count) return;
    require(adapters.slots->count == rows.count, "the adapters are for another number of rows");
    require_within(adapters.slots->indices, rows.count, -1, adapters.capacity, "an adapter is outside the table");
    auto tasks = std::make_shared<std::vector<Task>>();
    for (i64 row = 0, count; row < rows.count; row += count) {
      count = alike(row, std::min(rows.count - row, kTaskRows));
      const LowRank* own = of(row);
      for (i64 rank = 0; own && rank < own->ranks; rank += kTaskRanks) tasks->push_back({row, count, rank});
      if (own) stride_ = std::max(stride_, own->ranks);
    }
    schedule.reserve_shared(offset_ + rows.count * stride_ * sizeof(float));
    schedule.add(tasks->size(), [self = *this, tasks, x](i64 task, const Worker& worker) {
      self.with_type([&](auto type) { self.narrow<decltype(type)>((*tasks)[task], x, worker); });
    });
  }

  // For a panel's two vectors, which start at `left` and `right` among the outputs. Returns `out`, or null for zeros.
  const Floats* widen(i64 first, i64 rows, i64 left, i64 right, const Worker& worker, Floats* out) const {
    if (!stride_) return nullptr;
    // The last panel's second vector may lie past the outputs, and is then stored nowhere.
    right = layer_->gated ? round_up(layer_->outputs, kAdapterGroup) + right : right < layer_->outputs ? right : left;
    for (i64 row = 0, count; row < rows; row += count) {
      count = alike(first + row, std::min<i64>(rows - row, kWideRows));
      if (of(first + row))
        with_type([&](auto type) { widen<decltype(type)>(first + row, count, left, right, worker, out + 2 * row); });
      else std::fill_n(out + 2 * row, 2 * count, Floats{});
    }
    return out;
  }

 private:
  struct Task { i64 row, rows, rank; };
  static constexpr i64 kTaskRows = 12, kTaskRanks = 16;
  static constexpr int kNarrowRows = kRegisters == 32 ? 4 : 3, kNarrowRanks = 4, kWideRows = 6;

  const LowRank* of(i64 row) const {
    i64 slot = adapters_->slots->indices[row];
    return slot >= 0 && adapters_->table[slot].ranks ? adapters_->table + slot : nullptr;
  }

  // How many rows from this one on have its adapter, up to `most`.
  i64 alike(i64 row, i64 most) const {
    const int32_t* slots = adapters_->slots->indices + row;
    i64 count = 1;
    while (count < most && slots[count] == slots[0]) count++;
    return count;
  }

  template <class Visit> INLINE void with_type(Visit visit) const {
    adapters_->type == Type::kFloat16 ? visit(Half()) : visit(float());
  }

  float* narrowed(i64 row, const Worker& worker) const { return (float*)(worker.shared + offset_) + row * stride_; }

  template <class T> void narrow(const Task& task, const float* x, const Worker& worker) const {
    const LowRank& own = *of(task.row);
    i64 inputs = layer_->inputs, end = std::min(own.ranks, task.rank + kTaskRanks);
    for (i64 row = task.row; row < task.row + task.rows; row += kNarrowRows)
      with_constant<kNarrowRows>(std::min<i64>(kNarrowRows, task.row + task.rows - row), [&](auto rows) {
        for (i64 rank = task.rank; rank < end;) {
          bool is_whole = rank + kNarrowRanks <= end;
          auto tile = is_whole ? narrow_tile<T, rows, kNarrowRanks> : narrow_tile<T, rows, 1>;
          tile((const T*)own.down + rank * inputs, own.scales + rank, x + row * inputs, inputs, narrowed(row, worker) + rank, stride_);
          rank += is_whole ? kNarrowRanks : 1;
        }
      });
  }

  template <class T> INLINE void widen(i64 row, i64 rows, i64 left, i64 right, const Worker& worker, Floats* out) const {
    const LowRank& own = *of(row);
    i64 group_size = own.run * kAdapterGroup;
    auto weights = [&](size_t output) { return (const T*)own.up + output / kAdapterGroup * group_size + output % kAdapterGroup; };
    auto values = [&](size_t output) { return narrowed(row, worker) + own.firsts[output / kAdapterGroup]; };
    with_constant<kWideRows>(rows, [&](auto count) {
      widen_tile<T, count>({weights(left), weights(right)}, {values(left), values(right)}, stride_, own.run, 2 * group_size, out);
    });
  }

  const Adapters* adapters_ = nullptr;
  const Weights* layer_ = nullptr;
  i64 offset_ = 0, stride_ = 0;  // no stride: no row has an adapter here
};
