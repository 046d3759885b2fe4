// How the matrices of quantised checkpoints are stored: with their own codes and scales, which are only moved.
//
// A panel has the outputs that it has in formats.h. It holds up to five arrays, each [index][output]: words of
// codes, scales, offsets, multipliers and zeros. `Quantized` in quantization.py says what they mean.
#pragma once

#include "formats.h"
#include "schedule.h"

// Four-bit floats, doubled, as the 8-bit codes that they widen to.
constexpr uint8_t kFloat4Codes[16] = {128, 129, 130, 131, 132, 134, 136, 140, 128, 127, 126, 125, 124, 122, 120, 116};

// For both vectors of a panel. A weight is (code - centre) * scale + offset.
struct Factors { Floats scale[2], offset[2]; };

struct GroupedPanels {
  const Grouped& matrix;
  Panels<FloatFormat<float>> columns{matrix.layer};
  // The inputs that are summed in integers. They share all their factors.
  i64 run = matrix.group % 32 ? 16 : 32, runs = divide_up(matrix.layer.inputs, run);
  i64 words = runs * run * matrix.bits / 32;
  i64 groups = divide_up(matrix.layer.inputs, matrix.group), blocks = divide_up(matrix.layer.inputs, matrix.block);
  i64 float_bytes = matrix.layer.type == Type::kFloat32 ? 4 : 2;
  i64 scales_at = kPanelWidth * words * 4;
  i64 offsets_at = scales_at + kPanelWidth * blocks * float_bytes;
  i64 multipliers_at = offsets_at + kPanelWidth * blocks * float_bytes * matrix.has_offsets;
  i64 zeros_at = multipliers_at + kPanelWidth * groups * matrix.has_multipliers;
  i64 bytes_each = round_up(zeros_at + kPanelWidth * groups * matrix.has_zeros, kCacheLine);
  bool is_symmetric = !matrix.has_offsets && !matrix.has_zeros;
  // Codes are unsigned here.
  int centre = matrix.bits == 8 || matrix.is_float4 ? 128 : is_symmetric ? 8 : 0;

  char* start(i64 panel) const { return matrix.layer.data + panel * bytes_each; }

  INLINE Factors factors(const char* start, i64 group, i64 block) const {
    Factors result;
    load_floats(start + scales_at, block, result.scale);
    if (matrix.has_offsets) load_floats(start + offsets_at, block, result.offset);
    else result.offset[0] = -result.scale[0], result.offset[1] = -result.scale[1];
    if (matrix.has_multipliers) multiply(start + multipliers_at, group, result.scale);
    if (matrix.has_zeros) multiply(start + zeros_at, group, result.offset);
    return result;
  }

 private:
  template <class T> static INLINE void load_pair(const T* from, Floats* to) {
    to[0] = load(from), to[1] = load(from + kLanes);
  }

  INLINE void load_floats(const char* array, i64 index, Floats* to) const {
    if (matrix.layer.type == Type::kFloat16) load_pair((const Half*)array + index * kPanelWidth, to);
    else if (matrix.layer.type == Type::kBFloat16) load_pair((const BFloat*)array + index * kPanelWidth, to);
    else load_pair((const float*)array + index * kPanelWidth, to);
  }

  static INLINE void multiply(const char* array, i64 index, Floats* values) {
    Floats by[2];
    load_pair((const int8_t*)array + index * kPanelWidth, by);
    values[0] *= by[0], values[1] *= by[1];
  }
};

// Byte i of the result holds code i, and above it code i + 4. So each half lines up with four inputs in a row.
inline uint32_t interleave_nibbles(uint32_t word) {
  word = (word & 0xff0000ff) | (word << 8 & 0x00ff0000) | (word >> 8 & 0x0000ff00);
  return (word & 0xf00ff00f) | (word << 4 & 0x0f000f00) | (word >> 4 & 0x00f000f0);
}

// Makes a row of a source array a column of a panel's.
template <class T> void put_column(const char* source, i64 row, i64 count, char* array, int column) {
  if (!source) return;
  for (i64 i = 0; i < count; i++) ((T*)array)[i * kPanelWidth + column] = ((const T*)source)[row * count + i];
}

inline void pack_grouped_row(const PackGrouped& call, const GroupedPanels& panels, i64 row, char* start, int column) {
  const char* codes = call.codes + row * panels.groups * call.matrix.group * call.matrix.bits / 8;
  for (i64 i = 0; i < panels.words; i++) {
    uint32_t word = read<uint32_t>(codes + 4 * i);
    write(start + 4 * (i * kPanelWidth + column), call.matrix.bits == 8 ? word ^ 0x80808080 : interleave_nibbles(word));
  }
  auto put_floats = panels.float_bytes == 4 ? put_column<uint32_t> : put_column<uint16_t>;
  put_floats(call.scales, row, panels.blocks, start + panels.scales_at, column);
  put_floats(call.offsets, row, panels.blocks, start + panels.offsets_at, column);
  put_column<int8_t>(call.multipliers, row, panels.groups, start + panels.multipliers_at, column);
  put_column<int8_t>(call.zeros, row, panels.groups, start + panels.zeros_at, column);
}

// The panels start as zeros, which the columns past the last output keep.
inline void plan(const PackGrouped& call, Schedule& schedule) {
  GroupedPanels panels{call.matrix};
  schedule.add(panels.columns.count, [&call, panels](i64 panel, const Worker&) {
    for (int column = 0; column < kPanelWidth; column++) {
      int vector = column / kLanes, lane = column % kLanes;
      if (panels.columns.output(panel, vector) + lane < call.matrix.layer.outputs)
        pack_grouped_row(call, panels, panels.columns.row(panel, vector) + lane, panels.start(panel), column);
    }
  });
}

inline void unpack_grouped_row(const GroupedPanels& panels, i64 row, float* to) {
  const Grouped& table = panels.matrix;
  const char* start = panels.start(row / kPanelWidth);
  int column = row % kPanelWidth, vector = column / kLanes, lane = column % kLanes;
  for (i64 first = 0; first < table.layer.inputs; first += panels.run) {
    Factors factors = panels.factors(start, first / table.group, first / table.block);
    float scale = factors.scale[vector][lane], offset = panels.is_symmetric ? 0 : factors.offset[vector][lane];
    for (i64 i = first; i < std::min(first + panels.run, table.layer.inputs); i++) {
      int code = uint8_t(start[4 * (i * table.bits / 32 * kPanelWidth + column) + i % 4]);
      if (table.bits == 4) code = code >> (i & 4) & 15;
      if (table.is_float4) code = kFloat4Codes[code];
      to[table.order ? table.order[i] : i] = (code - panels.centre) * scale + offset;
    }
  }
}

inline void plan(const EmbedGrouped& call, Schedule& schedule) {
  const Weights& table = call.table.layer;
  require_within(call.rows->indices, call.rows->count, 0, table.outputs, "an id is outside its table");
  schedule.add_rows(call.rows->count, [&call, &table](i64 row, const Worker&) {
    unpack_grouped_row(GroupedPanels{call.table}, call.rows->indices[row], call.y + row * table.inputs);
  });
}
