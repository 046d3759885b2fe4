// An orthogonal map of each 64 inputs: fixed signs, then a Walsh-Hadamard transform. Applied to both weights
// and activations it changes no dot product, but it spreads outliers, so one int8 scale serves a whole row.
#pragma once

#include "simd.h"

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
