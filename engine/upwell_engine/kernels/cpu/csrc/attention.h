// Causal attention from the pages in place. Prefill and decode are one kernel.
//
// A row is one query head of one token. The context is cut into spans at fixed positions. A row takes a softmax
// over each span alone and merges those partial results in order, so its bits do not depend on which rows share
// its tile, or on which threads take its spans.
#pragma once

#include "cache.h"

constexpr int kSpan = 128, kSpanGroups = kSpan / kGroupSlots;
constexpr int kQueryRows = 6, kQueryVectors = kLanes == 16 ? 4 : 2;  // a tile of sums in registers
constexpr int kTaskRows = 8 * kQueryRows;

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

template <class T> class Attend {
 public:
  static void plan(const AttentionCall& call, Schedule& schedule) {
    auto attend = std::make_shared<Attend>(call, schedule.threads);
    i64 row_bytes = attend->partials(nullptr).vectors * kVectorBytes;
    schedule.reserve_own((2 * kTaskRows + kQueryRows) * row_bytes);
    schedule.reserve_shared(attend->shared_rows_ * row_bytes);
    const std::vector<Task>& tasks = attend->pieces_.empty() ? attend->tasks_ : attend->pieces_;
    schedule.add(tasks.size(), [attend, first = tasks.data()](i64 chunk, const Worker& worker) {
      attend->run(first + chunk, worker);
    });
    if (attend->pieces_.empty()) return;
    // A small merge is quicker on one thread, which goes on to the next operation without a wait.
    i64 chunks = attend->shared_rows_ <= 256 ? 1 : attend->tasks_.size();
    schedule.add(chunks, [attend, chunks](i64 chunk, const Worker& worker) {
      for (size_t i = chunk; i < attend->tasks_.size(); i += chunks) attend->gather(attend->tasks_[i], worker);
    });
  }

  Attend(const AttentionCall& call, int threads) : call_(call) {
    // By head first, so that a prefix which sequences share is still in the L2 cache for the next of them.
    for (i64 kv_head = 0; kv_head < attention_.kv_heads; kv_head++)
      for (i64 sequence = 0; sequence < batch_.sequences; sequence++) {
        i64 end = batch_.query_offsets[sequence + 1] * group_;
        for (i64 row = batch_.query_offsets[sequence] * group_; row < end; row += kTaskRows) {
          Task task{sequence, kv_head, row, std::min<i64>(kTaskRows, end - row), {}, {}, -1};
          task.keys = {seen_by(task, 0).begin, seen_by(task, task.rows - 1).end};
          task.spans = {task.keys.begin / kSpan, divide_up(task.keys.end, kSpan)};
          tasks_.push_back(task);
        }
      }
    if (threads > 1 && i64(tasks_.size()) < 4 * threads) cut_into_spans();
  }

 private:
  // Some rows of one sequence that share a KV head. Rows are numbered token * group + head in the group.
  struct Task {
    i64 sequence, kv_head, first_row, rows;
    Range keys, spans;
    i64 shared_row;  // where the partial results of a task cut into spans go; otherwise -1
  };

  void cut_into_spans() {
    constexpr i64 kMostSharedRows = 1 << 14;
    i64 rows = 0;
    for (const Task& task : tasks_) rows += task.rows * (task.spans.end - task.spans.begin);
    if (rows > kMostSharedRows || rows == call_.rows->count * attention_.heads) return;
    for (Task& task : tasks_) {
      task.shared_row = shared_rows_;
      for (i64 span = task.spans.begin; span < task.spans.end; span++, shared_rows_ += task.rows) {
        pieces_.push_back(task);
        pieces_.back().spans = {span, span + 1}, pieces_.back().shared_row = shared_rows_;
      }
    }
  }

  Partials partials(char* memory) const { return {(Floats*)memory, width_}; }

  Range seen_by(const Task& task, i64 row) const {
    i64 later_tokens = batch_.query_offsets[task.sequence + 1] - 1 - (task.first_row + row) / group_;
    i64 end = batch_.context_lengths[task.sequence] - later_tokens;
    return {attention_.window ? std::max<i64>(end - attention_.window, 0) : 0, end};
  }

  i64 offset_of(const Task& task, i64 row) const {
    i64 token = (task.first_row + row) / group_, head = task.kv_head * group_ + (task.first_row + row) % group_;
    return (token * attention_.heads + head) * width_;
  }

  const float* sink_of(const Task& task, i64 row) const {
    return attention_.sinks ? attention_.sinks + task.kv_head * group_ + (task.first_row + row) % group_ : nullptr;
  }

  // A group that the task does not see is replaced by one that it does, since its page may not exist.
  void find_keys(const Task& task, i64 span, const T** keys) const {
    const int32_t* table = batch_.page_table + task.sequence * batch_.table_width;
    for (i64 group = 0; group < kSpanGroups; group++) {
      uint32_t position = std::clamp(span * kSpan + group * kGroupSlots, task.keys.begin, task.keys.end - 1);
      uint32_t page_size = attention_.page_size;
      keys[group] = pages_.keys(table[position / page_size], task.kv_head, position % page_size);
    }
  }

  void run(const Task* task, const Worker& worker) const {
    Partials totals = partials(worker.own), tile = totals.from(kTaskRows);
    float* queries = (float*)tile.from(kQueryRows).data;  // [tile][dimension][row]
    Range seen[kTaskRows];
    for (i64 row = 0; row < task->rows; row++) {
      seen[row] = seen_by(*task, row);
      totals.from(row).clear(sink_of(*task, row));
      const float *from = call_.x + offset_of(*task, row), scale = attention_.scale * kLog2E;
      float* to = queries + row / kQueryRows * kQueryRows * width_ + row % kQueryRows;
      for (i64 i = 0; i < width_; i++) to[i * kQueryRows] = from[i] * scale;
    }
    Span<T> span{{}, {}, pages_.keys_to_values};
    find_keys(*task, task->spans.begin, span.next_keys);
    for (i64 index = task->spans.begin; index < task->spans.end; index++) {
      std::copy_n(span.next_keys, kSpanGroups, span.keys);
      if (index + 1 < task->spans.end) find_keys(*task, index + 1, span.next_keys);
      else if (worker.has_next_chunk) find_keys(task[1], task[1].spans.begin, span.next_keys);
      for (i64 first = 0; first < task->rows; first += kQueryRows) {
        i64 rows = std::min<i64>(kQueryRows, task->rows - first);
        Range slots[kQueryRows];
        for (i64 row = 0; row < rows; row++) slots[row] = seen[first + row].in_span(index);
        if (slots[0].begin >= slots[rows - 1].end) continue;
        if (task->shared_row >= 0) tile.data = partials(worker.shared).from(task->shared_row + first).data;
        with_constant<kQueryRows>(rows, [&](auto count) {
          attend_tile<T, count>(queries + first * width_, span, slots, attention_.softcap * kLog2E, tile);
        });
        for (i64 row = 0; row < rows && task->shared_row < 0; row++)
          if (!slots[row].empty()) totals.from(first + row).merge(tile.from(row));
      }
    }
    for (i64 row = 0; row < task->rows && task->shared_row < 0; row++)
      totals.from(row).finish(call_.y + offset_of(*task, row));
  }

  void gather(const Task& task, const Worker& worker) const {
    Partials total = partials(worker.own), pieces = partials(worker.shared).from(task.shared_row);
    for (i64 row = 0; row < task.rows; row++) {
      Range seen = seen_by(task, row);
      total.clear(sink_of(task, row));
      for (i64 span = seen.begin / kSpan; span * kSpan < seen.end; span++)
        total.merge(pieces.from((span - task.spans.begin) * task.rows + row));
      total.finish(call_.y + offset_of(task, row));
    }
  }

  const AttentionCall& call_;
  const Attention& attention_ = call_.attention;
  const Batch& batch_ = *call_.batch;
  const Pages<T> pages_{attention_};
  const i64 width_ = attention_.head_dim, group_ = attention_.heads / attention_.kv_heads;
  std::vector<Task> tasks_, pieces_;
  i64 shared_rows_ = 0;
};

inline void plan_attend(const AttentionCall& call, Schedule& schedule) {
  const Batch& batch = *call.batch;
  const Attention& attention = call.attention;
  require(batch.query_offsets[0] == 0 && batch.query_offsets[batch.sequences] == call.rows->count,
          "the query offsets do not cover the tokens");
  for (i64 sequence = 0; sequence < batch.sequences; sequence++) {
    i64 tokens = batch.query_offsets[sequence + 1] - batch.query_offsets[sequence];
    i64 length = batch.context_lengths[sequence], pages = divide_up(length, attention.page_size);
    require(0 <= tokens && tokens <= length && pages <= batch.table_width,
            "a context length does not fit its sequence");
    require_within(batch.page_table + sequence * batch.table_width, pages, 0, attention.pages,
                   "a page is outside the cache");
  }
  with_float_type(attention.cache_type, [&](auto element) { Attend<decltype(element)>::plan(call, schedule); });
}
