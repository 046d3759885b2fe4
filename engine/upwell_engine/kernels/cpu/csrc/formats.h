// How weights are stored.
//
// A matrix is a row of panels, each two vectors of outputs wide, so that every lane sums one output. A panel is
// its scales, if any, and then pieces of 16 steps. One step meets four bytes of an input row: one float, two
// bfloat16 or four int8. In a gated matrix the first vector is the gate and the second is the same outputs of the
// other half.
#pragma once

#include "calls.h"

constexpr int kPanelWidth = 2 * kLanes;
constexpr int kPieceSteps = 16;

template <class T> struct FloatFormat {
  static constexpr bool kQuantized = false;
  static constexpr int kAmxParts = 0;
  static constexpr int kPieceInputs = kPieceSteps, kPieceBytes = kPieceSteps * kPanelWidth * sizeof(T);

  // Reads one vector of one half of a piece.
  struct Reader {
    const T* from;
    Reader(const char* piece, int half, int vector) : from((const T*)piece + (16 * half + vector) * kLanes) {}
    Floats operator[](int step) const { return load(from + step * kPanelWidth); }
  };

  // `values` is [input][vector], here and below.
  static void encode(const Floats* values, char* piece) {
    for (int i = 0; i < 2 * kPieceSteps; i++) store((T*)piece + i * kLanes, values[i]);
  }
};

// A lane holds its output of both vectors.
struct BFloatFormat : FloatFormat<BFloat> {
  struct Reader {
    const char* from;
    int vector;
    Reader(const char* piece, int half, int vector) : from(piece + 8 * half * kVectorBytes), vector(vector) {}
    Floats operator[](int step) const { return half_of(read<Words>(from + step * kVectorBytes), vector); }
  };

  static void encode(const Floats* values, char* piece) {
    for (int i = 0; i < kPieceSteps; i++) write(piece + i * kVectorBytes, paired(values[2 * i], values[2 * i + 1]));
  }
};

// For bfloat16 dot products, where a lane holds two inputs of its output. An activation is split into kParts
// bfloat16: one rounds it as a bfloat16 model does, and three keep all of a float32.
template <int kParts> struct PairedBFloatFormat {
  static constexpr bool kQuantized = false;
  static constexpr int kAmxParts = kHasAmx * kParts;
  static constexpr int kPieceInputs = 2 * kPieceSteps, kPieceBytes = kPieceInputs * kPanelWidth * sizeof(BFloat);

  struct Reader {
    const char* from;
    Reader(const char* piece, int half, int vector) : from(piece + (16 * half + vector) * kVectorBytes) {}
    Words pair(int step) const { return read<Words>(from + 2 * step * kVectorBytes); }
    Floats operator[](int input) const { return half_of(pair(input / 2), input % 2); }
  };

  static void encode(const Floats* values, char* piece) {
    for (int step = 0; step < kPieceSteps; step++)
      for (int vector : {0, 1})
        write(piece + (2 * step + vector) * kVectorBytes, paired(values[4 * step + vector], values[4 * step + 2 + vector]));
  }
};

template <class Format> constexpr int kBFloatParts = 0;
template <int kParts> constexpr int kBFloatParts<PairedBFloatFormat<kParts>> = kParts;

// See rotate_to_grid. Rounding adds up to 2 to a length, or 48 in int4, and the product stays under 2^15.
constexpr float kLongestWeights = 208;

// Both integer formats hold rotated weights (see rotate) as code - 128, times one scale for each output.
struct Int8Format {
  static constexpr bool kQuantized = true;
  static constexpr int kAmxParts = kHasAmx;
  static constexpr int kPieceInputs = 4 * kPieceSteps, kPieceBytes = kPieceInputs * kPanelWidth;
  static constexpr float kLongestInputs = 152;

  struct Reader {
    const char* from;
    Reader(const char* piece, int half, int vector) : from(piece + (16 * half + vector) * kVectorBytes) {}
    Words operator[](int step) const { return read<Words>(from + 2 * step * kVectorBytes); }
  };

  // `values` are codes before rounding, from 1 to 255.
  static void encode(const Floats* values, char* piece) {
    Words codes[kPieceSteps][2] = {};
    for (int input = 0; input < kPieceInputs; input++)
      for (int vector : {0, 1})
        codes[input / 4][vector] |= Words(nearest_ints(values[2 * input + vector]) & 255) << 8 * (input % 4);
    std::memcpy(piece, codes, sizeof codes);
  }
};

// Each 32 weights of an output have a ladder of 16 codes: base + rung * spacing, with an 8-bit base and a
// 4-bit spacing. So they widen to int8 in integers, and need no more float work than int8 does.
struct Int4Format {
  static constexpr bool kQuantized = true;
  static constexpr int kAmxParts = kHasAmx;
  static constexpr int kGroup = 32, kPieceInputs = 2 * kGroup;
  static constexpr int kBasesAt = kGroup * kPanelWidth, kSpacingsAt = kBasesAt + kVectorBytes;
  static constexpr int kPieceBytes = kSpacingsAt + 2 * kLanes;
  static constexpr float kLongestInputs = 124;

  struct Reader {
    const char* from;
    int shift;
    Words base, spacing;
    INLINE Reader(const char* piece, int half, int vector) : from(piece + vector * kVectorBytes), shift(4 * half) {
      int ladder = 2 * half + vector;
      base = (read<Words>(piece + kBasesAt) >> 8 * ladder & 255) * 0x01010101;
      spacing = (load_widened(piece + kSpacingsAt) >> 4 * ladder & 15) + 1;
      spacing |= spacing << 16;
    }
    INLINE Words operator[](int step) const {
      Words rungs = read<Words>(from + 2 * step * kVectorBytes) >> shift & 0x0f0f0f0f;
      return Words(UnsignedShorts(rungs) * UnsignedShorts(spacing)) + base;
    }
  };

  struct Ladder {
    Floats base, spacing, inverse = 1 / spacing;
    Floats rung(Floats value) const { return nearest(min(max((value - base) * inverse, Floats{}), splat(15))); }
  };

  // Tries ladders that just span the group and ones that clip it, and keeps the least squared error.
  static Ladder fit(const Floats* values) {
    Floats low = values[0], high = values[0], least = splat(INFINITY);
    for (int i = 0; i < kGroup; i++) low = min(low, values[2 * i]), high = max(high, values[2 * i]);
    Ladder best{Floats{}, splat(1)};
    for (float narrower : {-1, 0, 1}) {
      Floats spacing = min(max(nearest((high - low) / 15.5f - narrower), splat(1)), splat(16));
      for (float shift : {0.f, -.15f, .15f, -.3f, .3f, -.5f, .5f}) {
        Floats base = nearest((low + high) / 2 + (shift - 7.5f) * spacing), error{};
        Ladder ladder{min(max(base, Floats{}), 255 - 15 * spacing), spacing};
        for (int i = 0; i < kGroup; i++) {
          Floats miss = multiply_add(ladder.rung(values[2 * i]), spacing, ladder.base - values[2 * i]);
          error = multiply_add(miss, miss, error);
        }
        best = {error < least ? ladder.base : best.base, error < least ? spacing : best.spacing};
        least = min(error, least);
      }
    }
    return best;
  }

  static void encode(const Floats* values, char* piece) {
    Words rungs[kGroup / 4][2] = {}, bases{}, spacings{};
    for (int half : {0, 1})
      for (int vector : {0, 1}) {
        const Floats* group = values + 2 * kGroup * half + vector;
        Ladder ladder = fit(group);
        bases |= Words(nearest_ints(ladder.base)) << 8 * (2 * half + vector);
        spacings |= Words(nearest_ints(ladder.spacing - 1)) << 4 * (2 * half + vector);
        for (int i = 0; i < kGroup; i++)
          rungs[i / 4][vector] |= Words(nearest_ints(ladder.rung(group[2 * i]))) << (8 * (i % 4) + 4 * half);
      }
    std::memcpy(piece, rungs, sizeof rungs);
    write(piece + kBasesAt, bases);
    store_narrowed(piece + kSpacingsAt, spacings);
  }
};

template <class Visit> void with_format(Type type, Visit visit) {
  if (type == Type::kInt8) visit(Int8Format());
  else if (type == Type::kInt4) visit(Int4Format());
  else if (type == Type::kBFloat16) visit(std::conditional_t<kHasAmx, PairedBFloatFormat<3>, BFloatFormat>());
  else if (type == Type::kRoundingBFloat16)
    visit(std::conditional_t<kHasAmx || kHasBFloatDot, PairedBFloatFormat<1>, BFloatFormat>());
  else if (type == Type::kFloat16) visit(FloatFormat<Half>());
  else visit(FloatFormat<float>());
}

template <class Format> struct Panels {
  static constexpr int kScaleBytes = Format::kQuantized ? kPanelWidth * sizeof(float) : 0;

  const Weights& weights;
  i64 outputs_each = weights.gated ? kLanes : kPanelWidth;
  i64 count = weights.gated ? divide_up(weights.outputs, kLanes) : divide_up(weights.outputs, kPanelWidth);
  i64 pieces = divide_up(weights.inputs, Format::kPieceInputs);
  i64 padded_inputs = pieces * Format::kPieceInputs;
  i64 bytes_each = round_up(kScaleBytes + pieces * Format::kPieceBytes, kCacheLine);

  char* start(i64 panel) const { return weights.data + panel * bytes_each; }
  float* scales(i64 panel) const { return (float*)start(panel); }
  char* piece(i64 panel, i64 index) const { return start(panel) + kScaleBytes + index * Format::kPieceBytes; }

  // The output of a vector's first lane, and its row in the matrix as it was given.
  i64 output(i64 panel, int vector) const { return panel * outputs_each + (weights.gated ? 0 : vector * kLanes); }
  i64 row(i64 panel, int vector) const { return output(panel, vector) + weights.gated * vector * weights.outputs; }
};
