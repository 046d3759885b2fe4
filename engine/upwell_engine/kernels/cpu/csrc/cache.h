// The inside of a KV page, and the kernel that fills it.
#pragma once

#include "rowwise.h"

// Slots come in groups of 16. A group's keys are stored as [dimension][slot], so that each lane scores one key
// with no sum across lanes. Its values are [slot][dimension].
constexpr int kGroupSlots = 16;

template <class T> struct Pages {
  const Attention& attention;
  i64 keys_to_values = attention.kv_heads * attention.page_size * attention.head_dim;

  // The keys of the group that holds a page's slot.
  T* keys(i64 page, i64 kv_head, i64 slot) const {
    i64 first_slot = kv_head * attention.page_size + slot / kGroupSlots * kGroupSlots;
    return (T*)attention.cache + 2 * page * keys_to_values + first_slot * attention.head_dim;
  }
};

template <class T> constexpr float kLargest = 0x1.fffffep127f;
template <> constexpr float kLargest<BFloat> = 0x1.fep127f;
template <> constexpr float kLargest<Half> = 65504;

template <class T> INLINE Floats saturate(Floats x) {
  return max(splat(-kLargest<T>), min(splat(kLargest<T>), x));
}

inline void norm_and_turn(const float* x, i64 width, const Norm& norm, const float* rope, i64 turned, float* y) {
  if (norm.weight) normalize(x, width, norm, y), x = y;
  if (turned < width) std::memmove(y + turned, x + turned, (width - turned) * sizeof(float));
  for (i64 i = 0, half = turned / 2; i < half; i += kLanes) {
    i64 count = half - i;
    Floats first = load(x + i, count), second = load(x + half + i, count);
    Floats cos = load(rope + i, count), sin = load(rope + half + i, count);
    store(y + i, first * cos - second * sin, count);
    store(y + half + i, second * cos + first * sin, count);
  }
}

template <class T> void rope_and_store(const AttentionCall& call, i64 token, float* key) {
  const Attention& attention = call.attention;
  const i64 width = attention.head_dim, turned = attention.rope_width, slot = call.batch->slots[token];
  const float* rope = attention.rope ? attention.rope + call.batch->positions[token] * turned : nullptr;
  const float* x = call.x + token * (attention.heads + 2 * attention.stores * attention.kv_heads) * width;
  for (i64 head = 0; head < attention.heads; head++, x += width)
    norm_and_turn(x, width, attention.query_norm, rope, turned, call.y + (token * attention.heads + head) * width);
  if (slot < 0 || !attention.stores) return;
  Pages<T> pages{attention};
  for (i64 head = 0; head < attention.kv_heads; head++, x += width) {
    norm_and_turn(x, width, attention.key_norm, rope, turned, key);
    const float* value = x + attention.kv_heads * width;
    if (attention.value_norm.weight) normalize(value, width, attention.value_norm, key + width), value = key + width;
    T* group = pages.keys(slot / attention.page_size, head, slot % attention.page_size);
    T *keys = group + slot % kGroupSlots, *values = group + pages.keys_to_values + slot % kGroupSlots * width;
    for (i64 i = 0; i < width; i += kLanes) {
      T rounded[kLanes];
      store(rounded, saturate<T>(load(key + i, width - i)));
      for (i64 j = 0; j < std::min<i64>(kLanes, width - i); j++) keys[(i + j) * kGroupSlots] = rounded[j];
      store(values + i, saturate<T>(load(value + i, width - i)), width - i);
    }
  }
}

inline void plan_rope_and_store(const AttentionCall& call, Schedule& schedule) {
  const Attention& attention = call.attention;
  i64 tokens = call.rows->count;
  require_within(call.batch->slots, tokens, -1, attention.pages * attention.page_size,
                 "a slot is outside the cache");
  if (attention.rope)
    require_within(call.batch->positions, tokens, 0, attention.rope_positions,
                   "a position is outside the rope table");
  schedule.reserve_own(2 * attention.head_dim * sizeof(float));
  with_float_type(attention.cache_type, [&](auto element) {
    schedule.add_rows(tokens, [&call](i64 token, const Worker& worker) {
      rope_and_store<decltype(element)>(call, token, (float*)worker.own);
    });
  });
}
