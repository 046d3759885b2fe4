// An orthogonal map of each 64 inputs: fixed signs, then a Walsh-Hadamard transform. Applied to both weights
// and activations it changes no dot product, but it spreads outliers, so one int8 scale serves a whole row.
#pragma once

#include "dot.h"

constexpr int kRotationWidth = 64;

struct RotationSigns {
  float values[kRotationWidth] = {};
  // Without them, a row's mean would pile up in one element. 1/8 makes the transform keep lengths.
  constexpr RotationSigns() {
    for (int i = 0; i < kRotationWidth; i++) values[i] = 0x9e3779b97f4a7c15 >> i & 1 ? 0.125f : -0.125f;
  }
};
constexpr RotationSigns kRotationSigns;

template <int kDistance = 1> INLINE Floats transform_lanes(Floats x) {
  if constexpr (kDistance == kLanes) return x;
  else {
    Floats signs = (kLaneIndex & kDistance) != 0 ? splat(-1) : splat(1);
    return transform_lanes<2 * kDistance>(multiply_add(x, signs, swapped<kDistance>(x)));
  }
}

// Rotates `count` values, padded with zeros to a multiple of 64, and returns the largest size among them.
template <bool kBack = false> float rotate(const float* from, i64 count, float* to) {
  constexpr int kVectors = kRotationWidth / kLanes;
  Floats largest{};
  for (i64 start = 0; start < count; start += kRotationWidth) {
    Floats x[kVectors];
    UNROLL for (int i = 0; i < kVectors; i++) {
      x[i] = load(from + start + i * kLanes, count - start - i * kLanes);
      x[i] = transform_lanes(kBack ? x[i] : x[i] * load(kRotationSigns.values + i * kLanes));
    }
    UNROLL for (int distance = 1; distance < kVectors; distance *= 2)
      UNROLL for (int i = 0; i < kVectors; i++)
        if (!(i & distance)) {
          Floats sum = x[i] + x[i | distance];
          x[i | distance] = x[i] - x[i | distance];
          x[i] = sum;
        }
    Floats block_largest{};
    UNROLL for (int i = 0; i < kVectors; i++) {
      if (kBack) x[i] *= load(kRotationSigns.values + i * kLanes);
      store(to + start + i * kLanes, x[i]);
      block_largest = max(magnitude(x[i]), block_largest);
    }
    largest = max(block_largest, largest);
  }
  return lane_max(largest);
}

// The step of an int8 grid that reaches `largest`. Its inverse is always finite.
inline float int8_scale(float largest) { return std::max(largest / 127, 1e-30f); }

// Rotates a row, and returns the step of its grid. Without kHasDot, 16 of each 32 products share 16 bits. Their
// sum is at most the product of two lengths, so the grid keeps each such 16 values within `longest` steps.
// Rotated values are near normal, so that costs little. An activation's pair must also fit pair_products.
template <bool kIsActivation> float rotate_to_grid(const float* from, i64 count, float longest, float* to) {
  float scale = int8_scale(rotate(from, count, to));
  if constexpr (kHasDot) return scale;
  Floats squares{}, pairs{}, inverse = splat(1 / scale);
  for (i64 start = 0; start < round_up(count, kRotationWidth); start += 32) {
    Floats sum{};
    UNROLL for (int i = 0; i < 32; i += kLanes) {
      Floats x = load(to + start + i) * inverse;
      sum = multiply_add(x, x, sum);
      if (kIsActivation) pairs = max(magnitude(x + swapped<1>(x)), pairs);
    }
    squares = max(total_by_short(sum), squares);
  }
  return scale * std::max({1.f, lane_max(pairs) / 127, std::sqrt(lane_max(squares)) / longest});
}
