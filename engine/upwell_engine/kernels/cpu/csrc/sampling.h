// reference.sample without a sort. A token's depth is minus its score: (top logit - logit) / temperature.
#pragma once

#include "calls.h"
#include "schedule.h"

// kLanes consecutive tokens, of which at least one is still in the draw.
struct Candidates {
  Floats depth, weight;
  i64 first_token;
};

// The least depth down to which the weights add up to `target`, by bisecting its bits. If none, infinity.
inline float depth_reaching(float target, const Candidates* candidates, i64 count) {
  uint32_t low = 0, high = 0x7f800000;
  while (low < high) {
    uint32_t middle = (low + high) / 2;
    Floats sum{}, depth = splat(read<float>(&middle));
    for (i64 i = 0; i < count; i++) sum += candidates[i].depth <= depth ? candidates[i].weight : Floats{};
    if (lane_sum(sum) >= target) high = middle;
    else low = middle + 1;
  }
  return read<float>(&low);
}

INLINE Words mix32(Words x) {
  x = (x ^ x >> 16) * 0x21f0aaad;
  x = (x ^ x >> 15) * 0x735a2d97;
  return x ^ x >> 15;
}

class RowSampler {
 public:
  static i64 scratch_bytes(i64 vocabulary) {
    return divide_up(vocabulary, kLanes) * sizeof(Candidates) + round_up(vocabulary, kBlock * kLanes) / kBlock * 4;
  }

  RowSampler(const Sample& call, i64 row, char* scratch) : call_(call), row_(row), kept_((Candidates*)scratch) {}

  int32_t pick() {
    find_block_tops();
    if (call_.temperature[row_] == 0 || std::isinf(top_)) return first_top_token();
    i64 top_k = call_.top_k[row_] < vocabulary_ ? call_.top_k[row_] : 0;
    // The k best blocks hold at least k tokens, so nothing under the top of the last of them can pass.
    float limit = top_k > 0 && top_k <= blocks_ ? depth_of_block(top_k) : INFINITY;
    collect(std::min(limit, kDeepest));
    limit = top_k > 0 ? std::min(depth_reaching(top_k, kept_, count_), kDeepest) : kDeepest;
    Floats mass{};
    for (Candidates* c = kept_; c < kept_ + count_; c++)
      mass += c->weight = c->depth <= limit ? power_of_two(c->depth * -kLog2E) : Floats{};
    if (float top_p = call_.top_p[row_], total = lane_sum(mass); top_p < 1) {
      // Tokens this light cannot add up to half of what top-p cuts off.
      drop_below(std::max(0.f, -std::log((1 - top_p) * total / (2 * vocabulary_))));
      limit = std::min(limit, depth_reaching(top_p * total, kept_, count_));
    }
    return draw(std::min(limit, -std::log(call_.min_p[row_])));
  }

 private:
  static constexpr int kBlock = 128;
  // The noise spans less than 20, and 2^24 tokens this deep weigh nothing in float32.
  static constexpr float kDeepest = 36;

  Floats logits_at(i64 token) const {
    if (token + kLanes <= vocabulary_) return load(logits_ + token);
    return kLaneIndex < int(vocabulary_ - token) ? load(logits_ + token, vocabulary_ - token) : splat(-INFINITY);
  }
  Floats depth(Floats logits) const { return (top_ - logits) / call_.temperature[row_]; }

  void find_block_tops() {
    std::fill(block_tops_ + blocks_, block_tops_ + round_up(blocks_, kLanes), -INFINITY);
    for (i64 block = 0; block < blocks_; block++) {
      Floats top = splat(-INFINITY);
      for (int i = 0; i < kBlock; i += kLanes) top = max(logits_at(block * kBlock + i), top);
      top_ = std::max(top_, block_tops_[block] = lane_max(top));
    }
  }

  int32_t first_top_token() const {
    i64 block = std::find(block_tops_, block_tops_ + blocks_, top_) - block_tops_;
    return (std::find(logits_ + block * kBlock, logits_ + vocabulary_, top_) - logits_) % vocabulary_;
  }

  float depth_of_block(i64 rank) {
    for (i64 i = 0; i < blocks_; i += kLanes) kept_[i / kLanes] = {depth(load(block_tops_ + i)), splat(1), 0};
    return depth_reaching(rank, kept_, divide_up(blocks_, kLanes));
  }

  void collect(float limit) {
    for (i64 first = 0; first < blocks_; first += kLanes)
      for (unsigned left = lanes_at_most(depth(load(block_tops_ + first)), splat(limit)); left; left &= left - 1) {
        i64 start = (first + __builtin_ctz(left)) * kBlock;
        for (i64 token = start; token < std::min(start + kBlock, vocabulary_); token += kLanes) {
          kept_[count_] = {depth(logits_at(token)), splat(1), token};
          count_ += lanes_at_most(kept_[count_].depth, splat(limit)) != 0;
        }
      }
  }

  void drop_below(float limit) {
    auto all_below = [&](const Candidates& c) { return !lanes_at_most(c.depth, splat(limit)); };
    count_ = std::remove_if(kept_, kept_ + count_, all_below) - kept_;
  }

  int32_t draw(float limit) const {
    uint64_t key = call_.keys[row_];
    float best = -INFINITY, reach = 1e30f;
    int32_t winner = 0;
    for (const Candidates* c = kept_; c < kept_ + count_; c++) {
      Words bits = mix32(mix32(Words(kLaneIndex + int(c->first_token)) ^ uint32_t(key)) ^ uint32_t(key >> 32));
      Floats uniform = (to_floats(Ints(bits >> 9)) + 0.5f) * 0x1p-23f;
      // Since -log(u) >= 1 - u, most tokens are seen to lose without a logarithm.
      unsigned left = lanes_at_most(c->depth, splat(limit)) & lanes_at_most(1 - uniform, c->weight * reach);
      for (; left; left &= left - 1) {
        int lane = __builtin_ctz(left);
        float score = -c->depth[lane] - std::log(-std::log(uniform[lane]));
        if (score > best) best = score, reach = 1.001f * std::exp(-score), winner = c->first_token + lane;
      }
    }
    return winner;
  }

  const Sample& call_;
  const i64 row_, vocabulary_ = call_.vocabulary, blocks_ = divide_up(vocabulary_, kBlock);
  const float* const logits_ = call_.logits + row_ * vocabulary_;
  Candidates* const kept_;
  float* const block_tops_ = (float*)(kept_ + divide_up(vocabulary_, kLanes));
  i64 count_ = 0;
  float top_ = -INFINITY;
};

inline void plan(const Sample& call, Schedule& schedule) {
  schedule.reserve_own(RowSampler::scratch_bytes(call.vocabulary));
  schedule.add(call.rows, [&call](i64 row, const Worker& worker) {
    call.tokens[row] = RowSampler(call, row, worker.own).pick();
  });
}
