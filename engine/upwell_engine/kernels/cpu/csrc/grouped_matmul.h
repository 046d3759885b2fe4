// Linear layers on the panels of grouped.h. Each run of inputs is rounded to int8 with a scale of its own and
// summed exactly. An output then adds its runs in order, so no tiling changes its bits.
#pragma once

#include "grouped.h"
#include "matmul.h"

// A row takes two vectors of integer sums and two of totals.
constexpr int kGroupedVectorRows = kRegisters == 32 ? 6 : kLanes == 8 ? 3 : 2;
constexpr int kGroupedRows = kHasAmx ? kAmxRows : kGroupedVectorRows;

enum class Codes { kNibbles, kFloat4, kBytes };
template <Codes kCodes> constexpr int kCodeBits = kCodes == Codes::kBytes ? 8 : 4;

// The input rows are staged as [tile][run][row].
template <int kRun> struct InputRun {
  int8_t codes[kRun];
  float scale, sum;
  uint32_t excess;  // what the weights' centre adds to a dot product

  INLINE void put(const float* x, i64 count, int centre) {
    Floats values[kRun / kLanes], largest{}, total{};
    UNROLL for (int i = 0; i < kRun / kLanes; i++) {
      values[i] = load(x + i * kLanes, count - i * kLanes);
      largest = max(magnitude(values[i]), largest);
    }
    float step = int8_scale(lane_max(largest)), inverse = 1 / step;
    UNROLL for (int i = 0; i < kRun / kLanes; i++) {
      store(codes + i * kLanes, nearest_ints(values[i] * inverse));
      total += nearest(values[i] * inverse);
    }
    float steps = lane_sum(total);
    scale = step, sum = steps * step, excess = nearest_ints(splat(steps * centre))[0];
  }
};

template <Codes kCodes, int kRun, int kRows>
INLINE void sum_run(const char* codes, const InputRun<kRun>* x, Words (&sums)[kRows][2]) {
  constexpr int kBits = kCodeBits<kCodes>;
  constexpr bool kOnAmx = kRows > kGroupedVectorRows;
  [[maybe_unused]] Words wide[kRun / 4][2];
  UNROLL for (int step = 0; step < kRun / 4; step++) {
    const char* from = codes + step * kBits / 8 * 2 * kVectorBytes;
    Words weights[2] = {read<Words>(from), read<Words>(from + kVectorBytes)};
    if (kBits == 4) UNROLL for (Words& each : weights) each = each >> 4 * (step % 2) & 0x0f0f0f0f;
    if (kCodes == Codes::kFloat4) UNROLL for (Words& each : weights) each = look_up(kFloat4Codes, each);
    if (kOnAmx && kBits == 4) wide[step][0] = weights[0], wide[step][1] = weights[1];
    UNROLL for (int row = 0; row < (kOnAmx ? 0 : kRows); row++) {
      Words four = Words{} + read<uint32_t>(x[row].codes + 4 * step);
      UNROLL for (int vector = 0; vector < 2; vector++) {
        Words& sum = sums[row][vector];
        sum = kCodes == Codes::kNibbles ? short_dot(sum, weights[vector], four) : dot(sum, weights[vector], four);
      }
    }
  }
  if constexpr (kOnAmx) {
    TileSums<true, false> tiles;
    tiles.load_weights(kBits == 4 ? (const char*)wide : codes);
    tiles.add(x->codes, sizeof *x);
    tiles.store(sums[0]);
  }
}

template <Codes kCodes, int kRun, int kRows>
__attribute__((noinline))
void multiply_grouped_tile(const GroupedPanels& panels, i64 panel, const InputRun<kRun>* x, Ahead ahead, Floats* out) {
  const char *start = panels.start(panel), *codes = start, *fetched = ahead.address;
  i64 group = 0, block = 0, group_end = panels.matrix.group, block_end = panels.matrix.block;
  Floats totals[kRows][2] = {};
  for (i64 input = 0; input < panels.runs * kRun; input += kRun) {
    ahead.address += ahead.stride;
    if (ahead.passing) for (; fetched < ahead.address; fetched += kCacheLine) prefetch(fetched, true);
    else for (; fetched < ahead.address; fetched += kCacheLine) prefetch(fetched);
    if (input == group_end) group++, group_end += panels.matrix.group;
    if (input == block_end) block++, block_end += panels.matrix.block;

    Words sums[kRows][2] = {};
    sum_run<kCodes>(codes, x, sums);
    Factors factors = panels.factors(start, group, block);
    UNROLL for (int i = 0; i < 2 * kRows; i++) {
      int row = i / 2, vector = i % 2;
      Words sum = (kCodes == Codes::kNibbles ? finish_short_dot(sums[row][vector]) : sums[row][vector]) - x[row].excess;
      Floats scale = factors.scale[vector] * x[row].scale;
      totals[row][vector] = multiply_add(to_floats(Ints(sum)), scale, totals[row][vector]);
    }
    if (!panels.is_symmetric)
      UNROLL for (int i = 0; i < 2 * kRows; i++)
        totals[i / 2][i % 2] = multiply_add(factors.offset[i % 2], splat(x[i / 2].sum), totals[i / 2][i % 2]);
    codes += kPanelWidth * kRun * kCodeBits<kCodes> / 8, x += kGroupedRows;
  }
  UNROLL for (int i = 0; i < 2 * kRows; i++) out[i] = totals[i / 2][i % 2];
}

// Cut into chunks, and prefetched, as a Product is.
template <Codes kCodes, int kRun> struct GroupedProduct {
  static constexpr int kRows = kGroupedRows, kBlockBytes = 320 << 10, kMostRowsInBlock = 192;

  const LinearGrouped& call;
  GroupedPanels panels{call.weights};
  i64 count = panels.columns.count;
  i64 tiles = divide_up(call.rows->count, kRows), tile_bytes = panels.runs * kRows * sizeof(InputRun<kRun>);
  i64 blocks = divide_up(tiles, std::clamp<i64>(kBlockBytes / tile_bytes, 1, kMostRowsInBlock / kRows));

  InputRun<kRun>* inputs(i64 tile, const Worker& worker) const {
    return (InputRun<kRun>*)(worker.shared + tile * tile_bytes);
  }

  void stage(i64 row, const Worker& worker) const {
    i64 width = call.weights.layer.inputs;
    const float* x = call.x + row * width;
    if (const int32_t* order = call.weights.order) {
      for (i64 i = 0; i < width; i++) ((float*)worker.own)[i] = x[order[i]];
      x = (const float*)worker.own;
    }
    InputRun<kRun>* to = inputs(row / kRows, worker) + row % kRows;
    int centre = kCodes == Codes::kNibbles ? panels.centre : kDotBias;
    for (i64 first = 0; first < width; first += kRun, to += kRows) to->put(x + first, width - first, centre);
  }

  void copy(i64 row, const Worker& worker, i64 from_row, const Worker& from) const {
    InputRun<kRun>* to = inputs(row / kRows, worker) + row % kRows;
    const InputRun<kRun>* source = inputs(from_row / kRows, from) + from_row % kRows;
    for (i64 run = 0; run < panels.runs; run++) to[run * kRows] = source[run * kRows];
  }

  void run(i64 chunk, const Worker& worker, const Adaptation* adaptation = nullptr) const {
    i64 block = chunk / count, panel = chunk % count;
    i64 first = tiles * block / blocks, end = tiles * (block + 1) / blocks;
    Ahead ahead{panels.start(panel), divide_up(panels.bytes_each, panels.runs * (end - first)),
                tiles == 1 && kCanPrefetchInPassing};
    if (worker.has_next_chunk) ahead.address = panels.start(panel + 1 < count ? panel + 1 : 0);
    else if (worker.next_weights) ahead.address = worker.next_weights;
#ifdef UPWELL_AMX
    TileShapes shapes(kRun);
#endif
    for (i64 tile = first; tile < end; tile++, ahead.address += ahead.stride * panels.runs) {
      Floats totals[2 * kRows];
      i64 rows = std::min<i64>(kRows, call.rows->count - tile * kRows);
      auto multiply = [&](auto height) {
        multiply_grouped_tile<kCodes, kRun, height>(panels, panel, inputs(tile, worker), ahead, totals);
      };
      // AMX gives the same integers, always for a full tile.
      if (rows > kGroupedVectorRows) multiply(std::integral_constant<int, kRows>());
      else with_constant<kGroupedVectorRows>(rows, multiply);
      if (adaptation) {
        Floats added[2 * kRows];
        adaptation->widen(tile * kRows, rows, panels.columns.output(panel, 0), panels.columns.output(panel, 1), worker, added);
        for (i64 i = 0; i < 2 * rows; i++) totals[i] += added[i];
      }
      finish(totals, rows, tile, panel);
    }
  }

  void finish(const Floats* totals, i64 rows, i64 tile, i64 panel) const {
    const Weights weights = call.weights.layer;
    const auto& columns = panels.columns;
    Floats bias[2] = {};
    if (weights.bias)
      for (int vector : {0, 1})
        bias[vector] = load(weights.bias + columns.row(panel, vector), weights.outputs - columns.output(panel, vector));
    i64 output = columns.output(panel, 0), left = weights.outputs - output;
    float* y = call.y + tile * kRows * weights.outputs + output;
    for (i64 row = 0; row < rows; row++, y += weights.outputs, totals += 2) {
      Floats first = activate(totals[0] + bias[0], weights.activation), second = totals[1] + bias[1];
      if (weights.gated) {
        store(y, first * second, left);
      } else {
        store(y, first, left);
        store(y + kLanes, activate(second, weights.activation), left - kLanes);
      }
    }
  }
};

// Calls visit with a null pointer to the GroupedProduct that runs `matrix`.
template <class Visit> void with_grouped_product(const Grouped& matrix, Visit visit) {
  auto with_run = [&](auto run) {
    if (matrix.is_float4) visit((GroupedProduct<Codes::kFloat4, run>*)nullptr);
    else if (matrix.bits == 4) visit((GroupedProduct<Codes::kNibbles, run>*)nullptr);
    else visit((GroupedProduct<Codes::kBytes, run>*)nullptr);
  };
  if (GroupedPanels{matrix}.run == 16) with_run(std::integral_constant<int, 16>());
  else with_run(std::integral_constant<int, 32>());
}

inline void plan(const LinearGrouped& call, Schedule& schedule) {
  with_grouped_product(call.weights, [&](auto* type) {
    std::remove_pointer_t<decltype(type)> product{call};
    i64 staged_bytes = product.tiles * product.tile_bytes;
    schedule.reserve_shared(staged_bytes);
    schedule.reserve_own(call.weights.layer.inputs * sizeof(float));
    schedule.add_rows(call.rows->count, [product](i64 row, const Worker& worker) { product.stage(row, worker); });
    auto adaptation = Adaptation::plan(call.adapters, call.weights.layer, *call.rows, call.x, staged_bytes, schedule);
    auto run = [product, adaptation](i64 chunk, const Worker& worker) { product.run(chunk, worker, adaptation.get()); };
    schedule.add(product.blocks * product.count, run, {call.weights.layer.data, product.count, product.panels.bytes_each});
  });
}
