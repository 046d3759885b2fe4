// Linear layers. Each output is one running sum over the inputs in order, so no tiling changes its bits.
#pragma once

#include "adapters.h"
#include "multiply.h"
#include "schedule.h"

INLINE Floats times_sigmoid(Floats x, Floats of) { return x / (1 + power_of_two(of * -kLog2E)); }

INLINE Floats activate(Floats x, Activation activation) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kSilu) return times_sigmoid(x, x);
  if (activation == Activation::kRelu) return max(Floats{}, x);
  if (activation == Activation::kGeluTanh) return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
  // The normal distribution's tail, by formula 26.2.17 of Abramowitz and Stegun.
  Floats t = 1 / (1 + 0.2316419f * magnitude(x)), series{};
  for (float term : {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
    series = (series + term) * t;
  Floats tail = 0.39894228f * series * power_of_two(x * x * (-kLog2E / 2));
  return x * (x < 0 ? tail : 1 - tail);
}

// A block of tiles stays in the L2 cache, unless so few rows fit there that reading the weights would cost more.
inline i64 count_blocks(i64 tiles, i64 tile_rows, i64 tile_bytes) {
  constexpr i64 kBlockBytes = (kHasAmx ? 1024 : kLanes == 16 ? 512 : 320) << 10, kFewestRows = 48, kMostRows = 192;
  return divide_up(tiles, std::clamp(kBlockBytes / tile_bytes, divide_up(kFewestRows, tile_rows), kMostRows / tile_rows));
}

// A chunk is one panel times one block of tiles.
template <class Format> struct Product {
  static constexpr int kRows = kTileRows<Format>;
  // What is fetched in passing must be used while it is still in the L1 cache.
  static constexpr int kPassingBytes = 8 << 10;

  const Linear& call;
  char* shared;
  Panels<Format> panels{call.weights};
  Staging<Format> staging{shared, panels.pieces};
  i64 tiles = divide_up(call.rows->count, kRows);
  i64 blocks = count_blocks(tiles, kRows, staging.tile_bytes);
  i64 chunks = blocks * panels.count;

  void run(i64 chunk, const Worker& worker, const Adaptation* adaptation = nullptr) const {
    i64 block = chunk / panels.count, panel = chunk % panels.count;
    i64 first = tiles * block / blocks, end = tiles * (block + 1) / blocks;
    // The next panel's reads are spread over all of this one's tiles, which keeps the memory busy throughout.
    Ahead ahead{panels.start(panel), divide_up(Format::kPieceBytes, kPieceSteps * (end - first)),
                tiles == 1 && kCanPrefetchInPassing};
    if (ahead.passing) ahead.address += kPassingBytes;
    else if (worker.has_next_chunk) ahead.address = panels.start(panel + 1 < panels.count ? panel + 1 : 0);
    else if (worker.next_weights) ahead.address = worker.next_weights;
    Multiplier<Format> multiply{panels.piece(panel, 0), panels.pieces};
    for (i64 tile = first; tile < end; tile++) {
      Words sums[2 * kRows];
      i64 rows = std::min<i64>(kRows, call.rows->count - tile * kRows);
      for (i64 row = tile * kRows; row < tile * kRows + rows; row++)
        prefetch_floats<true>(call.y + row * call.weights.outputs + panels.output(panel, 0), panels.outputs_each);
      multiply(rows, staging.inputs(tile), ahead, sums);
      ahead.address += ahead.stride * kPieceSteps * panels.pieces;
      Floats added[2 * kRows];
      if (adaptation) adaptation->widen(tile * kRows, rows, panels.output(panel, 0), panels.output(panel, 1), worker, added);
      finish(sums, adaptation ? added : nullptr, rows, tile, panel);
    }
  }

  void finish(const Words* sums, const Floats* added, i64 rows, i64 tile, i64 panel) const {
    const Weights weights = call.weights;
    i64 output = panels.output(panel, 0), left = weights.outputs - output;
    Floats bias[2] = {}, scales[2] = {};
    UNROLL for (int vector = 0; vector < 2; vector++) {
      i64 count = weights.outputs - panels.output(panel, vector);
      if (weights.bias) bias[vector] = load(weights.bias + panels.row(panel, vector), count);
      if (Format::kQuantized) scales[vector] = load(panels.scales(panel) + vector * kLanes);
    }
    const auto* scaling = staging.scalings(tile);
    float* y = call.y + tile * kRows * weights.outputs + output;
    for (i64 row = 0; row < rows; row++, y += weights.outputs, sums += 2, scaling++) {
      auto value = [&](int vector) {
        Floats start = added ? bias[vector] + added[2 * row + vector] : bias[vector];
        if constexpr (!Format::kQuantized) return Floats(sums[vector]) + start;
        Floats sum = to_floats(Ints(sums[vector] - scaling->bias));
        return multiply_add(sum * scaling->scale, scales[vector], start);
      };
      Floats first = activate(value(0), weights.activation);
      if (weights.gated) {
        store(y, first * value(1), left);
      } else {
        store(y, first, left);
        store(y + kLanes, activate(value(1), weights.activation), left - kLanes);
      }
    }
  }
};

inline void plan(const Linear& call, Schedule& schedule) {
  with_format(call.weights.type, [&](auto format) {
    using Format = decltype(format);
    Product<Format> product{call, nullptr};
    i64 staged_bytes = product.tiles * product.staging.tile_bytes;
    schedule.reserve_shared(staged_bytes);
    schedule.reserve_own(product.panels.padded_inputs * sizeof(float));
    schedule.add_rows(call.rows->count, [&call](i64 row, const Worker& worker) {
      Staging<Format> staging{worker.shared, Panels<Format>{call.weights}.pieces};
      staging.put(row, call.x + row * call.weights.inputs, call.weights.inputs, (float*)worker.own);
    });
    auto adaptation = Adaptation::plan(call.adapters, call.weights, *call.rows, call.x, staged_bytes, schedule);
    auto run = [&call, adaptation](i64 chunk, const Worker& worker) {
      Product<Format>{call, worker.shared}.run(chunk, worker, adaptation.get());
    };
    schedule.add(product.chunks, run, {call.weights.data, product.panels.count, product.panels.bytes_each});
  });
}
