// LoRA in a linear layer. One phase narrows each row to its adapter's ranks. A long run of rows with one adapter is
// widened again as the product finishes each tile. A short run is bound by reading its weights, so a second phase
// widens it from one stream of them. Each sum has one order either way.
#pragma once

#include "formats.h"
#include "schedule.h"

// Of outputs that share a run of ranks. kernels.py has the same.
constexpr int kAdapterGroup = 16;

// Dot products of kRows rows of x with kRanks rows of `down`.
template <class T, int kRows, int kRanks>
__attribute__((noinline))
void narrow_tile(const T* down, const float* scales, const float* x, i64 inputs, const T* ahead, float* y, i64 y_stride) {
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
    UNROLL for (int i = 0; i < kRanks * kLanes; i += kCacheLine / sizeof(T)) prefetch(ahead + kRanks * at + i);
    step(at);
  }
  if (at < inputs) step(at, inputs - at);
  UNROLL for (int row = 0; row < kRows; row++)
    UNROLL for (int rank = 0; rank < kRanks; rank++) y[row * y_stride + rank] = lane_sum(sums[row][rank]) * scales[rank];
}

// Widens kRows rows to kVectors vectors from each of `outputs` on, and calls put(row, part, vector, sum).
// It prefetches as many weights from `ahead` as it reads.
template <class T, int kRows, int kVectors, int kParts, class Put>
INLINE void widen_tile(const LowRank& own, const size_t (&outputs)[kParts], const float* narrowed, i64 stride,
                       const T* ahead, Put put) {
  const T* up[kParts];
  const float* values[kParts];
  const i64 run = own.run;
  UNROLL for (int part = 0; part < kParts; part++) {
    size_t group = outputs[part] / kAdapterGroup;
    up[part] = (const T*)own.up + group * run * kAdapterGroup + outputs[part] % kAdapterGroup;
    values[part] = narrowed + own.firsts[group];
  }
  Floats sums[kRows][kParts][kVectors] = {};
  _Pragma("GCC unroll 2") for (i64 rank = 0; rank < run; rank++) {
    constexpr int kStep = kParts * kVectors * kLanes;
    UNROLL for (int i = 0; i < kStep; i += kCacheLine / sizeof(T)) prefetch(ahead + rank * kStep + i);
    UNROLL for (int part = 0; part < kParts; part++) {
      const T* from = up[part] + rank * kAdapterGroup;
      Floats weights[kVectors];
      UNROLL for (int vector = 0; vector < kVectors; vector++) weights[vector] = load(from + vector * kLanes);
      UNROLL for (int row = 0; row < kRows; row++) {
        Floats value = splat(values[part][row * stride + rank]);
        UNROLL for (int vector = 0; vector < kVectors; vector++)
          sums[row][part][vector] = multiply_add(weights[vector], value, sums[row][part][vector]);
      }
    }
  }
  UNROLL for (int row = 0; row < kRows; row++)
    UNROLL for (int part = 0; part < kParts; part++)
      UNROLL for (int vector = 0; vector < kVectors; vector++) put(row, part, vector, sums[row][part][vector]);
}

// What the adapters add to one call's rows.
class Adaptation {
 public:
  // Plans the phases before the product, whose results follow the first `offset` bytes of the shared space. Null if
  // no row has an adapter here.
  static std::shared_ptr<const Adaptation> plan(const Adapters& adapters, const Weights& layer, const Rows& rows,
                                                const float* x, i64 offset, Schedule& schedule) {
    if (!adapters.table || !adapters.slots->count) return nullptr;
    require(adapters.slots->count == rows.count, "the adapters are for another number of rows");
    require_within(adapters.slots->indices, rows.count, -1, adapters.capacity, "an adapter is outside the table");
    auto self = std::make_shared<Adaptation>(adapters, layer, round_up(offset, kCacheLine));
    if (!self->stride_) return nullptr;
    schedule.reserve_shared(self->narrowed_at_ + rows.count * self->stride_ * sizeof(float));
    schedule.add(self->narrowings_.size(), [self, x](i64 index, const Worker& worker) {
      const Task* task = &self->narrowings_[index];
      self->with_type([&](auto type) { self->narrow<decltype(type)>(*task, task[worker.has_next_chunk], x, worker); });
    });
    schedule.add(self->widenings_.size(), [self](i64 index, const Worker& worker) {
      const Task* task = &self->widenings_[index];
      self->with_type([&](auto type) { self->widen_early<decltype(type)>(*task, task[worker.has_next_chunk], worker); });
    });
    return self;
  }

  Adaptation(const Adapters& adapters, const Weights& layer, i64 offset)
      : layer_(layer), type_(adapters.type), early_at_(offset), rows_(adapters.slots->count) {
    const int32_t *slots = adapters.slots->indices, *last = slots + rows_.size();
    for (i64 first = 0, end; first < i64(rows_.size()); first = end) {
      end = std::find_if(slots + first, last, [&](int32_t slot) { return slot != slots[first]; }) - slots;
      const LowRank* own = slots[first] < 0 ? nullptr : adapters.table + slots[first];
      if (!own || !own->ranks) continue;
      bool is_short = end - first <= kShortRun;
      stride_ = std::max(stride_, own->ranks);
      for (i64 row = first; row < end; row++) rows_[row] = {own, end, is_short ? early_rows_++ : -1};
      for (i64 row = first; row < end; row += kTaskRows)
        for (i64 rank = 0; rank < own->ranks; rank += kTaskRanks)
          narrowings_.push_back({row, std::min(kTaskRows, end - row), rank});
      for (i64 group = 0; is_short && group < groups_; group += kTaskGroups) widenings_.push_back({first, end - first, group});
    }
    narrowed_at_ = early_at_ + groups_ * early_rows_ * kAdapterGroup * sizeof(float);
  }

  // Fills [row][vector] for a panel's two vectors, which start at `left` and `right` among the outputs.
  void widen(i64 first, i64 rows, i64 left, i64 right, const Worker& worker, Floats* out) const {
    // The last panel's second vector may lie past the outputs, and is then stored nowhere.
    right = layer_.gated ? groups_ / 2 * kAdapterGroup + right : right < layer_.outputs ? right : left;
    const float *early_left = early(left, worker), *early_right = early(right, worker);
    for (i64 row = first, count; row < first + rows; row += count, out += 2 * count) {
      const Row& each = rows_[row];
      count = 1;
      if (!each.own) {
        out[0] = out[1] = Floats{};
      } else if (each.early >= 0) {
        out[0] = load(early_left + each.early * kAdapterGroup), out[1] = load(early_right + each.early * kAdapterGroup);
      } else {
        count = std::min({each.run_end - row, first + rows - row, kWideRows});
        with_type([&](auto type) { widen_now<decltype(type)>(row, count, left, right, worker, out); });
      }
    }
  }

 private:
  struct Row { const LowRank* own; i64 run_end, early; };  // `early` is its place among the rows of short runs, or -1
  struct Task { i64 row, rows, first; };  // the first rank or group
  static constexpr i64 kTaskRows = 12, kTaskRanks = 16, kTaskGroups = 128, kShortRun = 3, kWideRows = 6;
  static constexpr int kNarrowRows = kRegisters == 32 ? 4 : 3, kNarrowRanks = 4, kGroupVectors = kAdapterGroup / kLanes;

  template <class Visit> INLINE void with_type(Visit visit) const {
    type_ == Type::kInt8 ? visit(int8_t()) : type_ == Type::kFloat16 ? visit(Half()) : visit(float());
  }

  float* narrowed(i64 row, const Worker& worker) const { return (float*)(worker.shared + narrowed_at_) + row * stride_; }

  // For prefetching, which need not tell the outputs of a group apart.
  template <class T> const T* up(i64 row, i64 output) const {
    return (const T*)rows_[row].own->up + output * rows_[row].own->run;
  }

  // Short runs' results lie as [group][row][output].
  float* early(size_t output, const Worker& worker) const {
    return (float*)(worker.shared + early_at_) + output / kAdapterGroup * early_rows_ * kAdapterGroup + output % kAdapterGroup;
  }

  template <class T> void narrow(const Task& task, const Task& next, const float* x, const Worker& worker) const {
    const LowRank& own = *rows_[task.row].own;
    i64 inputs = layer_.inputs, end = std::min(own.ranks, task.first + kTaskRanks);
    auto down = [&](const Task& whose, i64 rank) { return (const T*)rows_[whose.row].own->down + rank * inputs; };
    for (i64 row = task.row; row < task.row + task.rows; row += kNarrowRows)
      with_constant<kNarrowRows>(std::min<i64>(kNarrowRows, task.row + task.rows - row), [&](auto rows) {
        for (i64 rank = task.first, after; rank < end; rank = after) {
          bool is_whole = rank + kNarrowRanks <= end;
          after = rank + (is_whole ? kNarrowRanks : 1);
          const T* ahead = after < end ? down(task, after) : down(next, next.first);
          auto tile = is_whole ? narrow_tile<T, rows, kNarrowRanks> : narrow_tile<T, rows, 1>;
          tile(down(task, rank), own.scales + rank, x + row * inputs, inputs, ahead, narrowed(row, worker) + rank, stride_);
        }
      });
  }

  template <class T> __attribute__((noinline)) void widen_early(const Task& task, const Task& next, const Worker& worker) const {
    // Enough groups at once that a row's sums do not wait for each other.
    constexpr int kGroups = kGroupVectors < 4 ? 4 : 2, kGroupsAhead = 16;
    i64 end = std::min(groups_, task.first + kTaskGroups);
    for (i64 group = task.first; group < end; group += kGroups)
      for (i64 row = task.row; row < task.row + task.rows; row++) {
        size_t outputs[kGroups];
        UNROLL for (int part = 0; part < kGroups; part++) outputs[part] = std::min(group + part, end - 1) * kAdapterGroup;
        i64 place = rows_[row].early * kAdapterGroup;
        auto put = [&](int, int part, int vector, Floats sum) {
          store(early(outputs[part], worker) + place + vector * kLanes, sum);
        };
        i64 later = group + kGroupsAhead;
        const T* ahead = later < end ? up<T>(row, later * kAdapterGroup)
                                     : up<T>(next.row, (next.first + later - end) * kAdapterGroup);
        widen_tile<T, 1, kGroupVectors>(*rows_[row].own, outputs, narrowed(row, worker), 0, ahead, put);
      }
  }

  template <class T>
  __attribute__((noinline))
  void widen_now(i64 row, i64 rows, size_t left, size_t right, const Worker& worker, Floats* out) const {
    auto put = [out](int row, int part, int vector, Floats sum) { out[2 * row + part + vector] = sum; };
    // A gated layer's halves take turns, since a panel reads only half as much of each.
    size_t half = left / kLanes % 2 ? right - kLanes : left;
    const T* ahead = up<T>(row, layer_.gated ? half + 2 * kPanelWidth : left + kPanelWidth);
    with_constant<kWideRows>(rows, [&](auto count) {
      if (kGroupVectors > 1 && right == left + kLanes && !layer_.gated)
        widen_tile<T, count, 2>(*rows_[row].own, {left}, narrowed(row, worker), stride_, ahead, put);
      else widen_tile<T, count, 1>(*rows_[row].own, {left, right}, narrowed(row, worker), stride_, ahead, put);
    });
  }

  const Weights& layer_;
  const Type type_;
  const i64 groups_ = divide_up(layer_.outputs, kAdapterGroup) * (1 + layer_.gated), early_at_;
  i64 narrowed_at_ = 0, stride_ = 0, early_rows_ = 0;
  std::vector<Row> rows_;
  std::vector<Task> narrowings_, widenings_;
};
