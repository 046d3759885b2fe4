// The gated delta rule, with its convolution and gated norm. Prefill and decode are one recurrence, so a token's
// bits do not depend on where a step began.
//
// A slot holds each value head's matrix, then the convolution's last inputs. The columns of a matrix never mix,
// so it is stored as strips, [strip][key dimension][column], each of which stays in L1 through a run of tokens.
#pragma once

#include "matmul.h"
#include "rowwise.h"

constexpr int kStripVectors = 2, kStripColumns = kStripVectors * kLanes;

class Recurrence {
 public:
  static void plan(const DeltaRule& call, Schedule& schedule) {
    const Batch& batch = *call.batch;
    require(batch.state_reads && batch.state_writes, "the batch names no states");
    require(batch.query_offsets[0] == 0 && batch.query_offsets[batch.sequences] == call.rows->count &&
                std::is_sorted(batch.query_offsets, batch.query_offsets + batch.sequences + 1),
            "the query offsets do not cover the tokens");
    require_within(batch.state_reads, batch.sequences, -1, call.slots, "a state is outside the pool");
    require_within(batch.state_writes, call.rows->count, -1, call.slots, "a state is outside the pool");
    schedule.reserve_own(Recurrence(call, 0, nullptr).scratch_floats() * sizeof(float));
    // A key head and its value heads share channels of the convolution with no others.
    schedule.add(batch.sequences * call.key_heads, [&call](i64 chunk, const Worker& worker) {
      Recurrence(call, chunk, (float*)worker.own).run();
    });
  }

 private:
  static constexpr i64 kRun = 32;  // tokens

  Recurrence(const DeltaRule& call, i64 chunk, float* scratch)
      : call_(call), sequence_(chunk / call.key_heads), key_head_(chunk % call.key_heads), scratch_(scratch) {}

  // The scratch space holds the matrices between slots, a run's Q, K and V, then the inputs before the step.
  float* mixed(i64 token) const { return scratch_ + group_ * matrix_ + (token - first_) % kRun * own_channels_; }
  float* history() const { return scratch_ + group_ * matrix_ + kRun * own_channels_; }
  i64 scratch_floats() const { return group_ * matrix_ + (kRun + call_.taps - 1) * own_channels_; }

  float* slot(i64 index) const { return call_.states + index * call_.slot_stride; }
  float* window(i64 index) const { return slot(index) + (call_.value_heads * matrix_) + key_head_ * window_; }
  float* matrices(i64 index) const { return index < 0 ? scratch_ : slot(index) + key_head_ * group_ * matrix_; }
  float* output(i64 token, i64 head) const { return call_.y + (token * call_.value_heads + head) * value_dim_; }

  // Calls visit(channel, own channel, count) for this key head's Q, K and V.
  template <class Visit> INLINE void for_channels(Visit visit) const {
    visit(key_head_ * key_dim_, 0, key_dim_);
    visit((call_.key_heads + key_head_) * key_dim_, key_dim_, key_dim_);
    visit(2 * call_.key_heads * key_dim_ + key_head_ * group_ * value_dim_, 2 * key_dim_, group_ * value_dim_);
  }

  const float* input(i64 token, i64 channel, i64 own) const {
    if (token >= first_) return call_.x + token * width_ + channel;
    return history() + (token - first_ + call_.taps - 1) * own_channels_ + own;
  }

  void run() const {
    if (first_ == end_) return;
    i64 from = call_.batch->state_reads[sequence_];
    if (from < 0) std::fill_n(scratch_, group_ * matrix_, 0.f), std::fill_n(history(), window_, 0.f);
    else std::copy_n(window(from), window_, history());
    for (i64 begin = first_, end; begin < end_; begin = end, from = writes_[end - 1]) {
      end = std::min(begin + kRun, end_);
      for (i64 token = begin; token < end; token++) convolve(token);
      for (i64 member = 0; member < group_; member++) run_head(member, from, begin, end);
    }
  }

  // A dead channel would fill its row or column of a matrix with denormals, which are slow.
  static INLINE Floats silu_or_zero(Floats x) {
    Floats y = times_sigmoid(x, x);
    return magnitude(y) < 0x1p-50f ? Floats{} : y;
  }

  void convolve(i64 token) const {
    const i64 taps = call_.taps;
    float* y = mixed(token);
    for_channels([&](i64 channel, i64 own, i64 count) {
      for (i64 tap = 0; tap < taps; tap++) {
        const float *x = input(token - taps + 1 + tap, channel, own);
        const float* weights = call_.convolution + tap * channels_ + channel;
        for (i64 i = 0; i < count; i += kLanes) {
          Floats sum = tap ? load(y + own + i, count - i) : Floats{};
          sum = multiply_add(load(weights + i, count - i), load(x + i, count - i), sum);
          store(y + own + i, tap + 1 < taps ? sum : silu_or_zero(sum), count - i);
        }
        if (tap && writes_[token] >= 0)
          std::copy_n(x, count, window(writes_[token]) + (tap - 1) * own_channels_ + own);
      }
    });
    set_length(y, 1 / std::sqrt(float(key_dim_)));
    set_length(y + key_dim_, 1);
  }

  void set_length(float* x, float length) const {
    Floats squares{};
    for (i64 i = 0; i < key_dim_; i += kLanes)
      squares = multiply_add(load(x + i, key_dim_ - i), load(x + i, key_dim_ - i), squares);
    float scale = length / std::sqrt(lane_sum(squares) + 1e-6f);
    for (i64 i = 0; i < key_dim_; i += kLanes) store(x + i, load(x + i, key_dim_ - i) * scale, key_dim_ - i);
  }

  struct Gates { float decay, strength; };

  void run_head(i64 member, i64 from, i64 begin, i64 end) const {
    const i64 head = key_head_ * group_ + member;
    Gates gates[kRun];
    for (i64 token = begin; token < end; token++) {
      const float* x = call_.gates + token * 2 * call_.value_heads + head;
      float step = x[call_.value_heads] + call_.step_biases[head];
      step = step > 20 ? step : std::log1p(std::exp(step));
      float decay = std::exp(-call_.decay_rates[head] * step);
      // What is left of the state would be denormal, and slow.
      gates[token - begin] = {decay < 0x1p-60f ? 0 : decay, times_sigmoid(splat(1), splat(x[0]))[0]};
    }
    i64 column = 0;
    for (; column + kStripColumns <= value_dim_; column += kStripColumns)
      run_strip<true>(member, column, from, begin, end, gates);
    if (column < value_dim_) run_strip<false>(member, column, from, begin, end, gates);
    for (i64 token = begin; token < end; token++) {
      const float* gate = call_.x + token * width_ + channels_ + head * value_dim_;
      float* y = output(token, head);
      normalize(y, value_dim_, call_.norm, y);
      for (i64 i = 0, count = value_dim_; count > 0; i += kLanes, count -= kLanes)
        store(y + i, load(y + i, count) * times_sigmoid(load(gate + i, count), load(gate + i, count)), count);
    }
  }

  // One pass over the strip writes a token into it, reads that token's output, and recalls the next one's key.
  template <bool kFull>
  void run_strip(i64 member, i64 column, i64 from, i64 begin, i64 end, const Gates* gates) const {
    const i64 columns = kFull ? kStripColumns : value_dim_ - column, rows = key_dim_;
    const i64 strip = member * matrix_ + column * rows;
    const float *state = matrices(from) + strip, *key = mixed(begin) + rows;
    // Decoding is bound by memory, so the first and the last pass each fetch half of the next strip.
    const float* ahead = state + rows * columns;
    Floats recalled[kStripVectors] = {};
    for (i64 row = 0; row < rows; row++, ahead += columns / 2) {
      prefetch(ahead);
      UNROLL for (int v = 0; v < kStripVectors; v++) {
        Floats cell = load(state + row * columns + v * kLanes, columns - v * kLanes);
        recalled[v] = multiply_add(splat(key[row]), cell, recalled[v]);
      }
    }
    for (i64 token = begin; token < end; token++, gates++) {
      const float *query = mixed(token), *value = query + 2 * rows + member * value_dim_ + column;
      const float* next_key = mixed(std::min(token + 1, end - 1)) + rows;
      float* next_state = matrices(writes_[token]) + strip;
      Floats decay = splat(gates->decay), delta[kStripVectors], read[kStripVectors] = {};
      UNROLL for (int v = 0; v < kStripVectors; v++) {
        delta[v] = (load(value + v * kLanes, columns - v * kLanes) - decay * recalled[v]) * gates->strength;
        recalled[v] = Floats{};
      }
      auto pass = [&](auto is_last) {
        for (i64 row = 0; row < rows; row++) {
          Floats q = splat(query[row]), k = splat(key[row]), next_k = splat(next_key[row]);
          UNROLL for (int v = 0; v < kStripVectors; v++) {
            i64 at = row * columns + v * kLanes, count = columns - v * kLanes;
            Floats cell = multiply_add(k, delta[v], decay * load(state + at, count));
            store(next_state + at, cell, count);
            read[v] = multiply_add(q, cell, read[v]);
            if (!is_last) recalled[v] = multiply_add(next_k, cell, recalled[v]);
          }
          if (is_last) prefetch(ahead + row * (columns / 2));
        }
      };
      if (token + 1 < end) pass(std::false_type());
      else pass(std::true_type());
      float* y = output(token, key_head_ * group_ + member) + column;
      UNROLL for (int v = 0; v < kStripVectors; v++) store(y + v * kLanes, read[v], columns - v * kLanes);
      state = next_state, key = next_key;
    }
  }

  const DeltaRule& call_;
  const i64 sequence_, key_head_;
  float* const scratch_;
  const int32_t* const writes_ = call_.batch->state_writes;
  const i64 first_ = scratch_ ? call_.batch->query_offsets[sequence_] : 0;
  const i64 end_ = scratch_ ? call_.batch->query_offsets[sequence_ + 1] : 0;
  const i64 key_dim_ = call_.key_dim, value_dim_ = call_.value_dim, matrix_ = key_dim_ * value_dim_;
  const i64 group_ = call_.value_heads / call_.key_heads, own_channels_ = 2 * key_dim_ + group_ * value_dim_;
  const i64 window_ = (call_.taps - 1) * own_channels_, channels_ = call_.key_heads * own_channels_;
  const i64 width_ = channels_ + call_.value_heads * value_dim_;
};

inline void plan(const SigmoidGate& call, Schedule& schedule) {
  schedule.add_rows(call.rows->count, [&call](i64 row, const Worker&) {
    for (i64 i = row * call.width, count = call.width; count > 0; i += kLanes, count -= kLanes)
      store(call.y + i, times_sigmoid(load(call.x + i, count), load(call.gates + i, count)), count);
  });
}
