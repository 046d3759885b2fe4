// Causal attention from the pages in place. Prefill and decode are one kernel.
//
// A row is one query head of one token. The context is cut into spans at fixed positions. A row takes a softmax
// over each span alone and merges those partial results in order, so its bits do not depend on which rows share
// its tile, or on which threads take its spans.
#pragma once

#include "amx_attention.h"

template <class T> class Attend {
  using Tiles = std::conditional_t<kHasAmx && std::is_same_v<T, BFloat>, AmxTiles, VectorTiles<T>>;
  static constexpr int kRows = Tiles::kRows, kTaskRows = Tiles::kTaskRows;

 public:
  static void plan(const AttentionCall& call, Schedule& schedule) {
    auto attend = std::make_shared<Attend>(call, schedule.threads);
    i64 row_bytes = attend->partials(nullptr).vectors * kVectorBytes;
    schedule.reserve_own((kTaskRows + kRows) * row_bytes + Tiles::scratch_bytes(attend->width_));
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
    i64 token = (task.first_row + row) / group_, length = batch_.context_lengths[task.sequence];
    i64 end = length - (batch_.query_offsets[task.sequence + 1] - 1 - token);
    return {attention_.window ? std::max<i64>(end - attention_.window, 0) : 0,
            attention_.horizons ? std::clamp<i64>(attention_.horizons[token], end, length) : end};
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
    const Tiles tiles{(char*)tile.from(kRows).data, width_};
    Range seen[kTaskRows];
    for (i64 row = 0; row < task->rows; row++) {
      seen[row] = seen_by(*task, row);
      totals.from(row).clear(sink_of(*task, row));
      tiles.put_query(row, call_.x + offset_of(*task, row), attention_.scale * kLog2E);
      prefetch_floats<true>(call_.y + offset_of(*task, row), width_);
    }
    for (i64 row = 0; worker.has_next_chunk && row < task[1].rows; row++)
      prefetch_floats<false>(call_.x + offset_of(task[1], row), width_);
    Span<T> span{{}, {}, pages_.keys_to_values};
    find_keys(*task, task->spans.begin, span.next_keys);
    for (i64 index = task->spans.begin; index < task->spans.end; index++) {
      std::copy_n(span.next_keys, kSpanGroups, span.keys);
      if (index + 1 < task->spans.end) find_keys(*task, index + 1, span.next_keys);
      else if (worker.has_next_chunk) find_keys(task[1], task[1].spans.begin, span.next_keys);
      tiles.enter(span, task->keys.in_span(index));
      for (i64 first = 0; first < task->rows; first += kRows) {
        i64 rows = std::min<i64>(kRows, task->rows - first);
        Range slots[kRows];
        for (i64 row = 0; row < rows; row++) slots[row] = seen[first + row].in_span(index);
        if (slots[0].begin >= slots[rows - 1].end) continue;
        if (task->shared_row >= 0) tile.data = partials(worker.shared).from(task->shared_row + first).data;
        tiles.attend(first, rows, span, slots, attention_.softcap * kLog2E, tile);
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
