// The library's entry points. setup.py builds this file once for each instruction set, and ctypes loads one.
#include "attention.h"
#include "experts.h"
#include "grouped_matmul.h"
#include "matmul.h"
#include "packing.h"
#include "processor.h"
#include "recurrent.h"
#include "sampling.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT i64 upwell_interface_version() { return kInterfaceVersion; }

EXPORT i64 upwell_has_threads() {
#if defined(_OPENMP) || defined(UPWELL_LIBGOMP)
  return true;
#else
  return false;
#endif
}

EXPORT i64 upwell_instruction_sets() { return count_instruction_sets(); }
EXPORT i64 upwell_has_quick_bfloat_dot() { return has_quick_bfloat_dot(); }
EXPORT i64 upwell_request_tiles() { return request_tiles(); }

EXPORT i64 upwell_packed_bytes(const Weights* weights) {
  i64 bytes = 0;
  with_format(weights->type, [&](auto format) {
    Panels<decltype(format)> panels{*weights};
    bytes = panels.count * panels.bytes_each;
  });
  return bytes;
}

EXPORT i64 upwell_grouped_bytes(const Grouped* matrix) {
  GroupedPanels panels{*matrix};
  return panels.columns.count * panels.bytes_each;
}

// Runs the calls in order. Returns null, or the reason why none of them was run.
EXPORT const char* upwell_run(const Call* calls, i64 count, i64 threads) try {
  Schedule schedule(threads);
  for (const Call* call = calls; call < calls + count; call++) {
    const void* arguments = call->arguments;
    switch (call->kind) {
      case Kind::kPack: plan(*(const Pack*)arguments, schedule); break;
      case Kind::kEmbed: plan(*(const Embed*)arguments, schedule); break;
      case Kind::kAddNorm: plan(*(const AddNorm*)arguments, schedule); break;
      case Kind::kAddScale: plan(*(const AddScale*)arguments, schedule); break;
      case Kind::kLinear: plan(*(const Linear*)arguments, schedule); break;
      case Kind::kRopeAndStore: plan_rope_and_store(*(const AttentionCall*)arguments, schedule); break;
      case Kind::kAttend: plan_attend(*(const AttentionCall*)arguments, schedule); break;
      case Kind::kTakeRows: plan(*(const TakeRows*)arguments, schedule); break;
      case Kind::kSample: plan(*(const Sample*)arguments, schedule); break;
      case Kind::kPackGrouped: plan(*(const PackGrouped*)arguments, schedule); break;
      case Kind::kEmbedGrouped: plan(*(const EmbedGrouped*)arguments, schedule); break;
      case Kind::kLinearGrouped: plan(*(const LinearGrouped*)arguments, schedule); break;
      case Kind::kExperts: plan(*(const Experts*)arguments, schedule); break;
      case Kind::kJoin: plan(*(const Join*)arguments, schedule); break;
      case Kind::kDeltaRule: Recurrence::plan(*(const DeltaRule*)arguments, schedule); break;
      case Kind::kSigmoidGate: plan(*(const SigmoidGate*)arguments, schedule); break;
    }
  }
  schedule.run();
  return nullptr;
} catch (const Refusal& refusal) {
  return refusal.reason;
} catch (const std::bad_alloc&) {
  return "there is not enough memory for its scratch space";
}
