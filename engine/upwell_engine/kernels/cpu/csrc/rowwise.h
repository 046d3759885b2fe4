// Norms, scaling, row selection and joins.
#pragma once

#include "calls.h"
#include "schedule.h"

// `y` may be `x`.
inline void normalize(const float* x, i64 width, const Norm norm, float* y) {
  Floats sum{}, squares{};
  if (norm.bias)
    for (i64 i = 0; i < width; i += kLanes) sum += load(x + i, width - i);
  float mean = lane_sum(sum) / width;
  for (i64 i = 0; i < width; i += kLanes) {
    Floats centred = kLaneIndex < int(width - i) ? load(x + i, width - i) - mean : Floats{};
    squares = multiply_add(centred, centred, squares);
  }
  float scale = 1 / std::sqrt(lane_sum(squares) / width + float(norm.eps));
  for (i64 i = 0; i < width; i += kLanes) {
    Floats scaled = (load(x + i, width - i) - mean) * scale * load(norm.weight + i, width - i);
    store(y + i, norm.bias ? scaled + load(norm.bias + i, width - i) : scaled, width - i);
  }
}

inline void plan(const AddNorm& call, Schedule& schedule) {
  schedule.add_rows(call.rows->count, [&call](i64 row, const Worker&) {
    i64 width = call.width;
    const float *x = call.x + row * width, *residual = call.residual ? call.residual + row * width : nullptr;
    float* total = call.total + row * width;
    for (i64 i = 0; i < width; i += kLanes) {
      Floats value = load(x + i, width - i);
      store(total + i, residual ? value + load(residual + i, width - i) : value, width - i);
    }
    normalize(total, width, call.norm, call.y + row * width);
  });
}

// cap * tanh(x / cap)
INLINE Floats soft_cap(Floats x, float cap) {
  Floats decay = power_of_two(magnitude(x) * (-2 * kLog2E / cap)), size = cap * (1 - decay) / (1 + decay);
  return x < 0 ? -size : size;
}

inline void plan(const AddScale& call, Schedule& schedule) {
  schedule.add_rows(call.rows->count, [&call](i64 row, const Worker&) {
    const float factor = call.factor, cap = call.softcap;
    for (i64 i = row * call.width, end = i + call.width; i < end; i += kLanes) {
      Floats value = load(call.x + i, end - i);
      value = (call.residual ? value + load(call.residual + i, end - i) : value) * factor;
      store(call.y + i, cap ? soft_cap(value, cap) : value, end - i);
    }
  });
}

inline void plan(const TakeRows& call, Schedule& schedule) {
  require_within(call.rows->indices, call.rows->count, 0, call.source_rows->count, "a row is outside the batch");
  schedule.add(call.rows->count, [&call](i64 row, const Worker&) {
    std::copy_n(call.x + call.rows->indices[row] * call.width, call.width, call.y + row * call.width);
  });
}

inline void plan(const Join& call, Schedule& schedule) {
  schedule.add_rows(call.rows->count, [&call](i64 row, const Worker&) {
    const float *left = call.left + row * call.left_width, *right = call.right + row * call.right_width;
    if (call.multiply) {
      std::transform(left, left + call.left_width, right, call.y + row * call.left_width, std::multiplies<float>());
    } else {
      float* y = call.y + row * (call.left_width + call.right_width);
      std::copy_n(right, call.right_width, std::copy_n(left, call.left_width, y));
    }
  });
}
