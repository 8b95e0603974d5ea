// What the host hands to the kernels that run the recurrence.
#pragma once

#include "cuda/chunk/sm90/pass.hpp"
#include "cuda/chunk/sm90/relay/ring.cuh"
#include "cuda/chunk/sm90/schedule/workspace.cuh"
#include "cuda/decode/short_sequences.hpp"

namespace gdn::cuda::hopper {

// What the reverse pass learns of a chunk's tokens, for the gradient kernel. The symbols are those
// of kernel.cuh.
struct alignas(16) TokenFactors {
  float gate_sum[kChunk];  // c, base 2
  float writer[kChunk];    // beta r
  float query[kChunk];     // scale p
  float reader[kChunk];    // -r, times beta if d_v lacks it
  float beta[kChunk];
};

// The reverse pass stores d_v = beta X, and d_beta needs X back. So where |beta| is below this, it
// stores X itself, and the gradient kernel finishes the row.
inline constexpr float kLeastAppliedBeta = 0x1p-20F;

// A task writes a slot of final_state, or, numbered downwards from -2, one of checkpoint_state.
GDN_HOST_DEVICE inline bool is_apart(int write_slot) { return write_slot < kNoSlot; }
GDN_HOST_DEVICE inline int flip_pool(int slot) { return -2 - slot; }

// In the reverse pass, the problem's v and initial_state are the gradients of o and final_state,
// and its o and final_state are those of v and initial_state.
struct ScanParams {
  Teams teams;
  schedule::Shape shape;
  schedule::Schedule schedule;
  schedule::Costs costs;
  bool knows_lengths;    // all sequences are taken to have T tokens
  int fewest_tokens;     // shorter sequences are left to the recurrent kernel
  bool repairs;          // this launch only redoes the chains whose windows dropped too much
  Workspace* workspace;  // null without cuts
  MixPlan* mix_plan;     // null unless the device may choose a relay
  Rings rings;           // of a relay
  StateImage* stash;     // for each block, the initial state of its cut's chain; null if not needed
  bool reversed;
  bool uses_slots;
  bool zero_values;      // v is not read
  bool aligned_inputs;   // TMA can read q, k and v
  bool aligned_state;    // and the initial state
  bool keys_inner;       // of the states' two axes, that of the keys is contiguous
  DType incoming_dtype;  // of an initial state's image
  RuleProblem problem;

  // Saving: its matrices. Reverse: as `states`, the gradient of the state after each segment.
  Saved saved;
  TokenFactors* factors;  // reverse: [segment, value head, 2]
  int* next_item;         // reverse: the gradient kernel's counter, to be zeroed

  CUtensorMap q, k, v, o;
  CUtensorMap initial_state, final_state, checkpoint_state;

  // Whether the scan does, since there is no plan kernel.
  GDN_HOST_DEVICE bool plans_relay() const { return mix_plan != nullptr && workspace == nullptr; }

  GDN_HOST_DEVICE DType outgoing_dtype(int write_slot) const {
    return is_apart(write_slot) ? problem.checkpoint_state.dtype : problem.final_state.dtype;
  }
};

// The width of a sequence's chains; zero if they have no work.
__device__ __forceinline__ int chain_width(const ScanParams& params, int sequence) {
  const RuleProblem& p = params.problem;
  const int length = span_of(p, sequence).length;
  const int chunks = ceil_div(length, kChunk);
  const bool skipped = p.slots.read_slot(sequence) == kNoSlot || length < params.fewest_tokens;
  return skipped || (chunks == 0 && !p.final_state.present()) ? 0 : chunks + schedule::kChainCost;
}

// The workspace of a pass. Without one, it runs whole sequences.
size_t scan_bytes(const RuleProblem& problem);
ScanParams scan_params(const RuleProblem& problem, const Launch& launch, bool reversed);

void start_plan(const ScanParams& params, const Launch& launch);
void start_clearing_flags(const ScanParams& params, const Launch& launch);

// The files in instances/ define these three. Gradients span more than float16's range, so the
// reverse pass is always in bfloat16, and converts float16 inputs on the way.
template <class P, Pass kPass>
void start_summaries(const ScanParams& params, const Launch& launch);

template <class P, Pass kPass>
void start_scan(const ScanParams& params, const Launch& launch);

template <class P, Pass kPass>
void start_relay(const ScanParams& params, const Launch& launch);

// Each kernel after the first starts before the one ahead of it ends, and outlasts it. So a mix's
// relay, and then the short sequences, take the multiprocessors that the scan leaves.
template <class P, Pass kPass>
void start_pass(ScanParams params, const Launch& launch) {
  if (params.schedule.method == schedule::Method::kRelay) {
    start_clearing_flags(params, launch);
    return start_relay<P, kPass>(params, launch);
  }
  const bool cuts = params.workspace != nullptr;
  if (cuts) {
    start_plan(params, launch);
    start_summaries<P, kPass == Pass::kSaving ? Pass::kForward : kPass>(params, launch);
  }
  start_scan<P, kPass>(params, launch);
  if (params.mix_plan != nullptr) start_relay<P, kPass>(params, launch);
  if (params.fewest_tokens > 0)
    portable::run_short_sequences(params.problem, params.fewest_tokens, launch);
  params.repairs = true;
  if (cuts) start_scan<P, kPass>(params, launch);
}

// Calls function(std::integral_constant<int, kKeyFrags>). Training pads every K to 128, as the
// gradient kernel does.
template <Pass kPass, class Function>
void with_key_frags(const ScanParams& params, Function function) {
  if constexpr (kPass == Pass::kForward) {
    if (params.problem.key_dim <= kTileSide)
      return function(std::integral_constant<int, kTileFrags>{});
  }
  function(std::integral_constant<int, 2 * kTileFrags>{});
}

}  // namespace gdn::cuda::hopper
