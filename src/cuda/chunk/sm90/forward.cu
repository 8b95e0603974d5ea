// The host side of the Hopper forward pass.
#include <algorithm>

#include "cuda/backends.hpp"
#include "cuda/chunk/sm90/costs.hpp"
#include "cuda/chunk/sm90/scan/params.hpp"
#include "cuda/chunk/sm90/tensor_maps.hpp"
#include "cuda/runtime/launch.hpp"

namespace gdn::cuda::hopper {
namespace {

bool has_keys_inner(const RuleProblem& p) {
  const View<4>& written = p.final_state.present() ? p.final_state : p.checkpoint_state;
  return (written.present() ? written : p.initial_state).stride[3] != 1;
}

Teams form_teams(const RuleProblem& p, int blocks) {
  const int units_in_head = ceil_div(p.value_dim, kUnitValues);
  const int siblings = p.value_heads / p.key_heads * units_in_head;
  int size = 4;
  while (siblings % size != 0) --size;
  return {std::max(blocks / size, 1), Divisor(size), Divisor(p.value_heads * units_in_head / size),
          Divisor(units_in_head), Divisor(p.value_heads / p.key_heads)};
}

bool has_aligned_inputs(const RuleProblem& p) {
  return p.batch > 0 && p.tokens > 0 && tokens_suit_tma(p.q, p, p.key_heads) &&
         tokens_suit_tma(p.k, p, p.key_heads) && tokens_suit_tma(p.v, p, p.value_heads);
}

bool has_aligned_state(const RuleProblem& p) {
  return p.initial_state.present() && p.slots.initial_rows > 0 &&
         states_suit_tma(p.initial_state, p, p.slots.initial_rows, has_keys_inner(p));
}

// A relay has no gather and no conversion from float16 in reverse.
bool suits_relay(const RuleProblem& p, bool reversed) {
  return has_aligned_inputs(p) && (!p.initial_state.present() || has_aligned_state(p)) &&
         !(reversed && p.k.dtype == DType::kFloat16);
}

// Whether the recurrent kernel can take the shortest sequences. It saves nothing for training.
bool suits_division(const RuleProblem& p, bool reversed) {
  return !reversed && p.saved == nullptr && p.o.present() && portable::can_run_short_sequences(p);
}

const schedule::Costs& costs_of(const RuleProblem& p, bool reversed) {
  return reversed || p.saved != nullptr ? kTrainingCosts : kCosts;
}

// A scan's schedule, as far as the host can tell. With cuts, the plan kernel has the last word.
struct Outlook {
  Outlook(const RuleProblem& p, int device, const schedule::Costs& costs, bool may_relay,
          bool may_divide, bool has_workspace = true)
      : teams(form_teams(p, std::min(multiprocessors(device), kMaxBlocks))),
        shape{.blocks = std::min(multiprocessors(device), kMaxBlocks),
              .team_size = teams.size.value(),
              .tracks = teams.chains_in_sequence.value(),
              .may_relay = may_relay && has_workspace,
              .may_halve = p.value_dim > kTileSide,
              .may_cut = !p.batch_invariant && has_workspace} {
    const int chunks = ceil_div(p.tokens, kChunk);
    const int widest = chunks + schedule::kChainCost;
    if (p.knows_lengths()) {
      schedule = schedule::choose(p.sequences, p.sequences * widest, widest, shape, costs);
      shape.may_relay = false;
      return;
    }
    shape.may_relay = shape.may_relay && p.sequences <= kMostMixedSequences;
    const auto [blind, may_mix] = schedule::choose_blindly(p.sequences, widest, shape, costs);
    schedule = blind;
    shape.may_relay = may_mix;
    if (may_divide && !p.batch_invariant && schedule.method != schedule::Method::kRelay &&
        schedule::is_worth_dividing(p.sequences, chunks, shape)) {
      fewest_tokens = kFewestChunkedTokens;
    }
  }

  // Each needs a block, and a producer.
  int most_relayed_units() const {
    return shape.blocks * kCosts.producers_in_block / (kCosts.producers_in_block + 1);
  }

  size_t stash_offset() const { return sizeof(Workspace) + 2 * teams.blocks() * sizeof(Summary); }

  size_t bytes(bool may_be_in_place) const {
    if (schedule.method == schedule::Method::kRelay) return Rings::bytes(schedule.units);
    const size_t of_mix =
        shape.may_relay ? sizeof(Workspace) + Rings::bytes(most_relayed_units()) : 0;
    if (schedule.method == schedule::Method::kWhole) return of_mix;
    return std::max(stash_offset() + (may_be_in_place ? teams.blocks() * sizeof(StateImage) : 0),
                    of_mix);
  }

  Teams teams;
  schedule::Shape shape;  // its may_relay says whether the device may choose a mix
  schedule::Schedule schedule;
  int fewest_tokens = 0;  // in a sequence that the scan takes
};

// A plan knows neither whether the inputs will be aligned for a relay, nor whether the call saves.
size_t most_bytes(const RuleProblem& p, bool may_be_in_place) {
  const int device = current_device();
  const auto bytes = [&](const schedule::Costs& costs, bool may_relay) {
    return Outlook(p, device, costs, may_relay, false).bytes(may_be_in_place);
  };
  // The costs of training differ only in a relay.
  return std::max({bytes(kCosts, false), bytes(kCosts, true), bytes(kTrainingCosts, true)});
}

}  // namespace

const char* declines(const RuleProblem& p, int device) {
  if (compute_capability(device) != 90) return "it needs compute capability 9.0";
  if (p.q.dtype == DType::kFloat32 || p.k.dtype != p.q.dtype || p.v.dtype != p.q.dtype) {
    return "it needs q, k and v all bfloat16 or all float16";
  }
  if (p.key_dim > kMaxKeyDim) return "it needs K of at most 128";
  if (p.value_dim % 8 != 0) return "it needs V to be a multiple of 8";
  if (p.o.present() && p.batch > 0 && p.tokens > 0 && !tokens_suit_tma(p.o, p, p.value_heads)) {
    return "it needs the rows of o contiguous and aligned to 16 bytes";
  }
  if (p.final_state.present() &&
      !states_suit_tma(p.final_state, p, p.slots.final_rows, has_keys_inner(p))) {
    return "it needs the rows of final_state contiguous and aligned to 16 bytes";
  }
  if (p.slots.checkpoints_apart &&
      !states_suit_tma(p.checkpoint_state, p, p.slots.checkpoint_rows, has_keys_inner(p))) {
    return "it needs the rows of checkpoint_state contiguous and aligned to 16 bytes";
  }
  return nullptr;
}

size_t scan_bytes(const RuleProblem& p) { return most_bytes(p, false); }

std::string describe(const RuleProblem& p, int device) {
  const Outlook outlook(p, device, costs_of(p, false), suits_relay(p, false),
                        suits_division(p, false));
  const bool is_open = outlook.schedule.method == schedule::Method::kCuts && !p.knows_lengths();
  return "wgmma and TMA kernels for compute capability 9.0: " + describe(outlook.schedule) +
         (is_open ? ", if the lengths call for them" : "") +
         (outlook.shape.may_relay ? "; the longest sequences may be relayed" : "") +
         (outlook.fewest_tokens > 0 ? "; the shortest sequences go token by token" : "");
}

ScanParams scan_params(const RuleProblem& p, const Launch& launch, bool reversed) {
  ScanParams params{};
  params.problem = p;
  params.reversed = reversed;
  params.aligned_inputs = has_aligned_inputs(p);
  const Outlook outlook(p, launch.device, costs_of(p, reversed), suits_relay(p, reversed),
                        suits_division(p, reversed), launch.workspace != nullptr);
  params.teams = outlook.teams;
  params.shape = outlook.shape;
  params.knows_lengths = p.knows_lengths();
  params.schedule = outlook.schedule;
  params.costs = costs_of(p, reversed);
  params.fewest_tokens = outlook.fewest_tokens;

  if (p.batch > 0 && p.tokens > 0) params.o = map_tokens(p.o, p, p.value_heads, p.value_dim);
  if (params.aligned_inputs) {
    params.q = map_tokens(p.q, p, p.key_heads, p.key_dim);
    params.k = map_tokens(p.k, p, p.key_heads, p.key_dim);
    params.v = map_tokens(p.v, p, p.value_heads, p.value_dim);
  }
  const StateSlots& slots = p.slots;
  params.uses_slots = slots.read.present() || slots.write.present() ||
                      slots.checkpoints.present() || slots.has_initial_state.present();
  params.keys_inner = has_keys_inner(p);
  params.aligned_state = has_aligned_state(p);
  params.incoming_dtype = params.aligned_state ? p.initial_state.dtype : DType::kFloat32;
  if (params.aligned_state) {
    params.initial_state = map_states(p.initial_state, p, p.slots.initial_rows, params.keys_inner);
  }
  if (p.final_state.present() && p.slots.final_rows > 0) {
    params.final_state = map_states(p.final_state, p, p.slots.final_rows, params.keys_inner);
  }
  if (slots.checkpoints_apart && slots.checkpoint_rows > 0) {
    params.checkpoint_state =
        map_states(p.checkpoint_state, p, slots.checkpoint_rows, params.keys_inner);
  }
  char* const workspace = static_cast<char*>(launch.workspace);
  if (params.schedule.method == schedule::Method::kRelay) {
    params.rings = Rings::at(workspace, params.schedule.units);
  } else if (params.schedule.method == schedule::Method::kCuts) {
    params.workspace = reinterpret_cast<Workspace*>(workspace);
    if (p.slots.in_place && params.aligned_state)
      params.stash = reinterpret_cast<StateImage*>(workspace + outlook.stash_offset());
  }
  if (params.shape.may_relay) {
    params.mix_plan = &reinterpret_cast<Workspace*>(workspace)->uncut;
    params.rings = Rings::at(workspace + sizeof(Workspace), outlook.most_relayed_units());
  }
  return params;
}

size_t workspace_bytes(const RuleProblem& p) {
  return most_bytes(p, p.initial_state.present() && p.final_state.present());
}

void run(const RuleProblem& p, const Launch& launch) {
  ScanParams params = scan_params(p, launch, false);
  if (p.saved != nullptr) params.saved = saved_matrices(p);
  const auto start_in = [&]<class P>(P) {
    p.saved == nullptr ? start_pass<P, Pass::kForward>(params, launch)
                       : start_pass<P, Pass::kSaving>(params, launch);
  };
  p.q.dtype == DType::kFloat16 ? start_in(Float16{}) : start_in(BFloat16{});
}

}  // namespace gdn::cuda::hopper
