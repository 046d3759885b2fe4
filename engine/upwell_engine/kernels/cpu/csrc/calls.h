// What Python asks for. calls.py declares the same structures, field for field.
#pragma once

#include "simd.h"

// Raise this, here and in calls.py, with any change below.
constexpr i64 kInterfaceVersion = 10;

// kRoundingBFloat16 is for weights that may round their inputs to bfloat16 too.
enum class Type : i64 { kFloat32, kFloat16, kBFloat16, kInt8, kInt4, kRoundingBFloat16 };
enum class Activation : i64 { kNone, kSilu, kGelu, kGeluTanh, kRelu };
enum class Kind : i64 {
  kPack, kEmbed, kAddNorm, kLinear, kRopeAndStore, kAttend, kTakeRows, kSample,
  kPackGrouped, kEmbedGrouped, kLinearGrouped, kJoin, kDeltaRule, kSigmoidGate, kExperts, kAddScale,
};

// Calls point at their rows and their batch, so a recorded step is run again by changing only those.
struct Rows {
  const int32_t* indices;  // for the calls that look rows up
  i64 count;
};

struct Batch {
  const int32_t *positions, *slots, *query_offsets, *context_lengths, *page_table;
  i64 sequences, table_width;
  const int32_t *state_reads, *state_writes;  // null unless the model has a recurrent state
};

struct Weights {
  char* data;
  Type type;
  i64 outputs, inputs;  // if gated, there are twice as many rows of weights as outputs
  i64 gated;
  Activation activation;
  const float* bias;
};

// A matrix that came quantised.
struct Grouped {
  Weights layer;  // its type is that of the scales and offsets
  i64 bits, group, block;
  i64 has_offsets, has_multipliers, has_zeros, is_float4;
  const int32_t* order;
};

// An entry of AdapterTable, in kernels/adapters.py.
struct LowRank {
  const void* down;
  const float* scales;
  const void* up;
  const int32_t* firsts;
  i64 ranks, run;
};

struct Adapters {
  const LowRank* table;  // null for none
  i64 capacity;
  Type type;
  const Rows* slots;  // each row's entry, or -1; empty if all are
};

struct Norm {
  const float *weight, *bias;  // no weight: no norm; no bias: RMS norm
  double eps;
};

struct Attention {
  i64 heads, kv_heads, head_dim, window;
  double scale;
  const float* rope;
  i64 rope_positions, rope_width;
  Norm query_norm, key_norm, value_norm;
  double softcap;  // 0 for none
  const float* sinks;
  const int32_t* horizons;  // for each token, where the keys that it sees end; null if just after itself
  i64 stores;
  void* cache;
  Type cache_type;
  i64 pages, page_size;
};

struct Pack {
  Weights weights;
  const void* source;
  Type source_type;
  i64 row_stride, column_stride;
};

struct Embed {
  const Rows* rows;
  Weights table;
  float* y;
};

struct AddNorm {
  const Rows* rows;
  Norm norm;
  i64 width;
  const float *x, *residual;
  float *y, *total;
};

struct Linear {
  const Rows* rows;
  Weights weights;
  const float* x;
  float* y;
  Adapters adapters{};
};

// The arguments of both rope_and_store and attend.
struct AttentionCall {
  const Rows* rows;
  const Batch* batch;
  Attention attention;
  const float* x;
  float* y;
};

struct TakeRows {
  const Rows* rows;
  const Rows* source_rows;
  i64 width;
  const float* x;
  float* y;
};

struct Sample {
  i64 rows, vocabulary;
  const float *logits, *temperature;
  const int32_t* top_k;
  const float *top_p, *min_p;
  const i64* keys;
  int32_t* tokens;
};

struct PackGrouped {
  Grouped matrix;
  const char *codes, *scales, *offsets, *multipliers, *zeros;
};

struct EmbedGrouped {
  const Rows* rows;
  Grouped table;
  float* y;
};

struct LinearGrouped {
  const Rows* rows;
  Grouped weights;
  const float* x;
  float* y;
  Adapters adapters{};
};

struct Join {
  const Rows* rows;
  i64 left_width, right_width, multiply;
  const float *left, *right;
  float* y;
};

struct DeltaRule {
  const Rows* rows;
  const Batch* batch;
  i64 key_heads, value_heads, key_dim, value_dim, taps;
  const float *convolution, *decay_rates, *step_biases;
  Norm norm;
  float* states;
  i64 slots, slot_stride;
  const float *x, *gates;
  float* y;
};

struct SigmoidGate {
  const Rows* rows;
  i64 width;
  const float *x, *gates;
  float* y;
};

struct Mixture {
  i64 count, chosen, normalize;
  Activation activation;
  double alpha, limit;  // with a limit, the clamped SwiGLU takes the activation's place
  const Grouped *up, *down;  // one for each expert; with 0 bits, its `layer` is all there is to it
  const float *router_bias, *scales;
};

struct Experts : Mixture {
  const Rows* rows;
  i64 scores_width;
  const float *x, *scores, *shared;
  float* y;
};

struct AddScale {
  const Rows* rows;
  i64 width;
  double factor, softcap;
  const float *x, *residual;
  float* y;
};

struct Call {
  Kind kind;
  const void* arguments;
};

// Thrown while planning, before anything has run.
struct Refusal { const char* reason; };

inline void require(bool condition, const char* reason) {
  if (!condition) throw Refusal{reason};
}

inline void require_within(const int32_t* values, i64 count, i64 lowest, i64 end, const char* reason) {
  int32_t low = INT32_MAX, high = INT32_MIN;
  for (i64 i = 0; i < count; i++) low = std::min(low, values[i]), high = std::max(high, values[i]);
  require(low >= lowest && high < end, reason);
}

// Calls visit with a value of the C++ type that a floating-point `type` names.
template <class Visit> void with_float_type(Type type, Visit visit) {
  if (type == Type::kFloat16) visit(Half());
  else if (type == Type::kBFloat16) visit(BFloat());
  else visit(float());
}
