// A mixture of experts. A step's rows are sorted by the experts that they chose, and each expert that has any
// runs as a linear layer on those. A row then adds its results in the order of its scores, whatever its batch.
#pragma once

#include "grouped_matmul.h"
#include "matmul.h"

// One expert's matrix and its rows, with the same face for both ways that weights are stored.
template <class Format> struct PlainExpert {
  Rows rows;
  Linear call;
  Product<Format> product;

  PlainExpert(const Grouped& matrix, i64 count, float* y = nullptr, char* staged = nullptr)
      : rows{nullptr, count}, call{&rows, matrix.layer, nullptr, y}, product{call, staged} {}

  i64 panels() const { return product.panels.count; }
  i64 panel_bytes() const { return product.panels.bytes_each; }
  i64 chunks() const { return product.chunks; }
  i64 staged_bytes() const { return round_up(product.tiles * product.staging.tile_bytes, kCacheLine); }
  i64 scratch_bytes() const { return product.panels.padded_inputs * sizeof(float); }
  void stage(i64 row, const float* x, const Worker& worker) {
    product.staging.put(row, x, call.weights.inputs, (float*)worker.own);
  }
  void copy(i64 row, const Worker&, i64 from_row, const Worker& from) const {
    product.staging.copy(row, {from.shared, product.panels.pieces}, from_row);
  }
};

template <class Kernel> struct GroupedExpert {
  Rows rows;
  LinearGrouped call;
  Kernel product;

  GroupedExpert(const Grouped& matrix, i64 count, float* y = nullptr, char* = nullptr)
      : rows{nullptr, count}, call{&rows, matrix, nullptr, y}, product{call} {}

  i64 panels() const { return product.count; }
  i64 panel_bytes() const { return product.panels.bytes_each; }
  i64 chunks() const { return product.blocks * product.count; }
  i64 staged_bytes() const { return round_up(product.tiles * product.tile_bytes, kCacheLine); }
  i64 scratch_bytes() const { return call.weights.layer.inputs * sizeof(float); }
  void stage(i64 row, const float* x, const Worker& worker) {
    call.x = x - row * call.weights.layer.inputs;
    product.stage(row, worker);
  }
  void copy(i64 row, const Worker& worker, i64 from_row, const Worker& from) const {
    product.copy(row, worker, from_row, from);
  }
};

// Calls visit with a null pointer to the type that runs `matrix`.
template <class Visit> void with_expert(const Grouped& matrix, Visit visit) {
  if (!matrix.bits) with_format(matrix.layer.type, [&](auto format) { visit((PlainExpert<decltype(format)>*)nullptr); });
  else with_grouped_product(matrix, [&](auto* type) { visit((GroupedExpert<std::decay_t<decltype(*type)>>*)nullptr); });
}

// Who goes where in one call. The phases fill it in as they run, since only then are the scores known.
struct Dispatch {
  enum Side { kUp, kDown };
  struct Choice { int32_t expert, place; float weight; };  // its place is among the rows of that expert
  struct Share { i64 rows, first_row, staged_at[2]; };
  struct Run { i64 expert, end; };  // an expert that has rows, and where its chunks end among all experts'

  const Experts& call;
  std::vector<float>& results;  // of the side that ran last, sorted by expert
  i64 rows = call.rows->count, pairs = rows * call.chosen, most_active = std::min(call.count, pairs);
  bool has_orders = std::any_of(call.up, call.up + call.count, [](const Grouped& each) { return each.order; });
  bool shares_one_tile = rows == 1 && !has_orders;  // a lone row needs no copy for each expert
  std::vector<Choice> choices = std::vector<Choice>(pairs);
  std::vector<Share> shares = std::vector<Share>(call.count);
  std::vector<Run> runs[2] = {};
  struct Size { i64 panels, panel_bytes; } sizes[2] = {};

  const Grouped& matrix(Side side, i64 expert) const { return (side == kUp ? call.up : call.down)[expert]; }
  float* result(Side side, i64 expert, i64 place) const {
    return results.data() + (shares[expert].first_row + place) * matrix(side, 0).layer.outputs;
  }
  i64 chunks(Side side) const { return most_active * sizes[side].panels; }

  // The phase's chunks were counted before any expert was chosen, so the true ones are dealt evenly among them.
  i64 first_item(Side side, i64 chunk) const { return runs[side].back().end * chunk / chunks(side); }
  const Run* run_of(Side side, i64 item) const {
    return &*std::partition_point(runs[side].begin(), runs[side].end(), [=](Run run) { return run.end <= item; });
  }
  const char* weights_of(Side side, i64 item) const {
    if (item >= runs[side].back().end) return nullptr;
    return matrix(side, run_of(side, item)->expert).layer.data + item % sizes[side].panels * sizes[side].panel_bytes;
  }

  // The lowest of equal experts wins. Scores of NaN still give a row distinct ones.
  void route(i64 row) {
    const float* scores = call.scores + row * call.scores_width;
    auto score = [&](i64 expert) { return scores[expert] + (call.router_bias ? call.router_bias[expert] : 0); };
    Choice* best = &choices[row * call.chosen];
    for (int32_t expert = 0; expert < call.count; expert++) {
      float value = score(expert);
      i64 at = std::min<i64>(expert, call.chosen);
      for (; at > 0 && value > best[at - 1].weight; at--)
        if (at < call.chosen) best[at] = best[at - 1];
      if (at < call.chosen) best[at] = {expert, 0, value};
    }
    float top = best[0].weight, total = 0;
    for (i64 i = 0; i < (call.normalize ? call.chosen : call.count); i++)
      total += std::exp((call.normalize ? best[i].weight : score(i)) - top);
    for (Choice* each = best; each < best + call.chosen; each++)
      each->weight = std::exp(each->weight - top) / total * (call.scales ? call.scales[each->expert] : 1);
  }

  void sort() {
    for (Choice& choice : choices) choice.place = shares[choice.expert].rows++;
    for (i64 expert = 1; expert < call.count; expert++)
      shares[expert].first_row = shares[expert - 1].first_row + shares[expert - 1].rows;
  }

  template <class Expert> void lay_out(Side side) {
    i64 end = 0, staged = 0;
    for (i64 index = 0; index < call.count; index++) {
      if (!shares[index].rows) continue;
      Expert expert(matrix(side, index), shares[index].rows);
      runs[side].push_back({index, end += expert.chunks()});
      shares[index].staged_at[side] = staged;
      if (side == kDown || !shares_one_tile) staged += expert.staged_bytes();
    }
  }

  // Overwrites the gate with what the second matrix takes.
  const float* activated(const Choice& choice) const {
    i64 width = call.down->layer.inputs;
    float* gates = result(kUp, choice.expert, choice.place);
    Floats limit = splat(call.limit);
    for (i64 i = 0; i < width; i += kLanes) {
      Floats gate = load(gates + i, width - i), up = load(gates + width + i, width - i);
      if (call.limit > 0) {
        gate = min(limit, gate);
        gate = times_sigmoid(gate, gate * float(call.alpha)) * (max(-limit, min(limit, up)) + 1);
      } else {
        gate = activate(gate, call.activation) * up;
      }
      store(gates + i, gate, width - i);
    }
    return gates;
  }

  Worker for_expert(Side side, i64 expert, Worker worker) const {
    worker.shared += shares[expert].staged_at[side];
    return worker;
  }

  // A row is rounded once, unless each expert wants its inputs in an order of its own.
  template <class Expert> void stage_up(i64 row, const Worker& worker) const {
    const Choice* first = &choices[row * call.chosen];
    for (const Choice* each = first; each < first + (shares_one_tile ? 1 : call.chosen); each++) {
      Worker own = for_expert(kUp, each->expert, worker);
      Expert expert(call.up[each->expert], shares[each->expert].rows, nullptr, own.shared);
      if (each == first || has_orders) expert.stage(each->place, call.x + row * call.up->layer.inputs, own);
      else expert.copy(each->place, own, first->place, for_expert(kUp, first->expert, worker));
    }
  }

  template <class Expert> void stage_down(const Choice& choice, const Worker& worker) const {
    Worker own = for_expert(kDown, choice.expert, worker);
    Expert expert(call.down[choice.expert], shares[choice.expert].rows, nullptr, own.shared);
    expert.stage(choice.place, activated(choice), own);
  }

  template <class Expert> void multiply(Side side, i64 chunk, const Worker& worker, i64 threads) const {
    for (i64 item = first_item(side, chunk), end = first_item(side, chunk + 1); item < end; item++) {
      const Run* run = run_of(side, item);
      const Share& share = shares[run->expert];
      Worker own = for_expert(side, run->expert, worker);
      bool goes_on = item + 1 < end || worker.has_next_chunk;
      own.has_next_chunk = goes_on && item + 1 < run->end;
      if (goes_on) {
        if (!own.has_next_chunk) own.next_weights = weights_of(side, item + 1);
      } else if (side == kUp) {
        // This is the end of one thread's share, and the schedule will give it the same share of the next side.
        i64 thread = chunk * threads / chunks(kUp);
        own.next_weights = weights_of(kDown, first_item(kDown, divide_up(chunks(kDown) * thread, threads)));
      }
      Expert expert(matrix(side, run->expert), share.rows, result(side, run->expert, 0), own.shared);
      expert.product.run(item - (run->end - expert.chunks()), own);
    }
  }

  void combine(i64 row) const {
    i64 width = call.down->layer.outputs;
    float* y = call.y + row * width;
    auto add = [=](const float* from, float weight) {
      for (i64 i = 0; i < width; i += kLanes)
        store(y + i, multiply_add(load(from + i, width - i), splat(weight), load(y + i, width - i)), width - i);
    };
    std::fill_n(y, width, 0.f);
    for (i64 pair = row * call.chosen; pair < (row + 1) * call.chosen; pair++)
      add(result(kDown, choices[pair].expert, choices[pair].place), choices[pair].weight);
    if (call.shared)
      add(call.shared + row * width, 1 / (1 + std::exp(-call.scores[row * call.scores_width + call.count])));
  }
};

inline void plan(const Experts& call, Schedule& schedule) {
  if (call.rows->count == 0) return;
  // Not the schedule's shared space, which the next layer fills while other rows are still being combined.
  static thread_local std::vector<float> results;
  std::shared_ptr<Dispatch> owner(new Dispatch{call, results});
  Dispatch* dispatch = owner.get();
  i64 widest = std::max(call.up->layer.outputs, call.down->layer.outputs), threads = schedule.threads;
  results.resize(std::max<size_t>(results.size(), dispatch->pairs * widest));

  schedule.add_rows(dispatch->rows, [dispatch](i64 row, const Worker&) { dispatch->route(row); });
  schedule.add(1, [owner](i64, const Worker&) { owner->sort(); });
  for (auto side : {Dispatch::kUp, Dispatch::kDown})
    with_expert(dispatch->matrix(side, 0), [&](auto* type) {
      using Expert = std::remove_pointer_t<decltype(type)>;
      Expert one(dispatch->matrix(side, 0), 1), all(dispatch->matrix(side, 0), dispatch->pairs);
      dispatch->sizes[side] = {one.panels(), one.panel_bytes()};
      dispatch->runs[side].reserve(dispatch->most_active);
      // Each expert may leave a tile partly empty.
      schedule.reserve_shared(all.staged_bytes() + dispatch->most_active * (one.staged_bytes() + kCacheLine));
      schedule.reserve_own(one.scratch_bytes());
      schedule.add(1, [=](i64, const Worker&) { dispatch->lay_out<Expert>(side); });
    });
  for (auto side : {Dispatch::kUp, Dispatch::kDown})
    with_expert(dispatch->matrix(side, 0), [&](auto* type) {
      using Expert = std::remove_pointer_t<decltype(type)>;
      schedule.add_rows(side == Dispatch::kUp ? dispatch->rows : dispatch->pairs, [=](i64 row, const Worker& worker) {
        if (side == Dispatch::kUp) dispatch->stage_up<Expert>(row, worker);
        else dispatch->stage_down<Expert>(dispatch->choices[row], worker);
      });
      schedule.add(dispatch->chunks(side),
                   [=](i64 chunk, const Worker& worker) { dispatch->multiply<Expert>(side, chunk, worker, threads); });
    });
  schedule.add_rows(dispatch->rows, [dispatch](i64 row, const Worker&) { dispatch->combine(row); });
}
