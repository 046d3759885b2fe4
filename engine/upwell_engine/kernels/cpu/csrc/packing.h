// Into the panels of formats.h, and back out of them for embedding look-ups.
#pragma once

#include "formats.h"
#include "rotation.h"
#include "schedule.h"

template <class T> void read_source_row(const Pack& call, i64 row, float* to) {
  const T* from = (const T*)call.source + row * call.row_stride;
  for (i64 i = 0, inputs = call.weights.inputs; i < inputs; i += kLanes) {
    if (call.column_stride == 1) {
      store(to + i, load(from + i, inputs - i));
      continue;
    }
    T gathered[kLanes] = {};
    for (i64 j = 0; j < kLanes && i + j < inputs; j++) gathered[j] = from[(i + j) * call.column_stride];
    store(to + i, load(gathered));
  }
}

template <class Format> void pack_panel(const Pack& call, i64 panel, float* rows) {
  Panels<Format> panels{call.weights};
  std::fill_n(rows, kPanelWidth * panels.padded_inputs, 0.f);
  for (int column = 0; column < kPanelWidth; column++) {
    int vector = column / kLanes, lane = column % kLanes;
    float* row = rows + column * panels.padded_inputs;
    if (panels.output(panel, vector) + lane < call.weights.outputs)
      with_float_type(call.source_type, [&](auto element) {
        read_source_row<decltype(element)>(call, panels.row(panel, vector) + lane, row);
      });
    if constexpr (Format::kQuantized) {
      float scale = rotate_to_grid<false>(row, panels.padded_inputs, kLongestWeights, row);
      panels.scales(panel)[column] = scale;
      for (i64 i = 0; i < panels.padded_inputs; i += kLanes) store(row + i, load(row + i) * (1 / scale) + 128);
    }
  }
  for (i64 piece = 0; piece < panels.pieces; piece++) {
    Floats values[2 * Format::kPieceInputs];
    for (int column = 0; column < kPanelWidth; column++) {
      const float* from = rows + column * panels.padded_inputs + piece * Format::kPieceInputs;
      for (int i = 0; i < Format::kPieceInputs; i++) write((float*)values + i * kPanelWidth + column, from[i]);
    }
    Format::encode(values, panels.piece(panel, piece));
  }
}

inline void plan(const Pack& call, Schedule& schedule) {
  with_format(call.weights.type, [&](auto format) {
    using Format = decltype(format);
    Panels<Format> panels{call.weights};
    schedule.reserve_own(kPanelWidth * panels.padded_inputs * sizeof(float));
    schedule.add(panels.count, [&call](i64 panel, const Worker& worker) {
      pack_panel<Format>(call, panel, (float*)worker.own);
    });
  });
}

template <class Format> void unpack_row(const Weights& table, i64 row, float* to) {
  Panels<Format> panels{table};
  i64 panel = row / kPanelWidth, column = row % kPanelWidth;
  float* next = to;
  for (i64 piece = 0; piece < panels.pieces; piece++)
    for (int half : {0, 1}) {
      typename Format::Reader reader(panels.piece(panel, piece), half, column / kLanes);
      for (int step = 0; step < Format::kPieceInputs / (Format::kQuantized ? 8 : 2); step++) {
        auto value = reader[step][column % kLanes];
        if constexpr (!Format::kQuantized) *next++ = value;
        else for (int shift : {0, 8, 16, 24})
          *next++ = (int(value >> shift & 255) - 128) * panels.scales(panel)[column];
      }
    }
  if (Format::kQuantized) rotate<true>(to, panels.padded_inputs, to);
}

inline void plan(const Embed& call, Schedule& schedule) {
  require_within(call.rows->indices, call.rows->count, 0, call.table.outputs, "an id is outside its table");
  with_format(call.table.type, [&](auto format) {
    using Format = decltype(format);
    schedule.reserve_own(Panels<Format>{call.table}.padded_inputs * sizeof(float));
    schedule.add_rows(call.rows->count, [&call](i64 row, const Worker& worker) {
      unpack_row<Format>(call.table, call.rows->indices[row], (float*)worker.own);
      std::memcpy(call.y + row * call.table.inputs, worker.own, call.table.inputs * sizeof(float));
    });
  });
}
