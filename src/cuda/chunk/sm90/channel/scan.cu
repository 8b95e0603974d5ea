// The host side of the scans with channel gates.
#include <algorithm>

#include "cuda/backends.hpp"
#include "cuda/chunk/sm90/channel/params.hpp"
#include "cuda/chunk/sm90/channel/scan.hpp"
#include "cuda/chunk/sm90/reverse_problem.hpp"
#include "cuda/primitives/sm90/tile.cuh"
#include "cuda/runtime/launch.hpp"

namespace gdn::cuda::hopper {
namespace channel {
namespace {

constexpr int kLongestUnrelayed = 96;  // tokens

// For 64 tokens, measured on an H100.
constexpr schedule::Costs kCosts{.whole_step = 5.0F,
                                 .cuts_start = 0.0F,
                                 .cuts_step = 0.0F,
                                 .relay_start = 5.0F,
                                 .relay_step = 1.65F,
                                 .half_step = 1.15F,
                                 .produce_step = 7.6F,
                                 .producers_in_block = kProducers,
                                 .most_producers = 10};

// The scan starts beside this kernel, and waits for it only to use the counters.
__global__ void clearing_kernel(Counters* counters) {
  cudaTriggerProgrammaticLaunchCompletion();
  counters->rings[threadIdx.x] = {};
  if (threadIdx.x == 0) counters->tickets = 0;
}

int units_in_head(const RuleProblem& p) { return ceil_div(p.value_dim, kUnitColumns); }
int units_in_sequence(const RuleProblem& p) { return p.value_heads * units_in_head(p); }
bool has_tokens(const RuleProblem& p) { return p.batch > 0 && p.tokens > 0; }

schedule::Schedule choose_for_equal(int sequences, int tokens, const schedule::Shape& shape) {
  const int width = ceil_div(tokens, kChunk) + schedule::kChainCost;
  const schedule::Schedule found =
      schedule::choose(sequences, sequences * width, width, shape, kCosts);
  return found.units > kMostRings ? schedule::Schedule{} : found;
}

// Of several packed sequences, one may have nearly all the tokens.
schedule::Shape shape_of(const RuleProblem& p, int device, bool has_workspace) {
  const int blocks = multiprocessors(device);
  const int units = units_in_sequence(p);
  schedule::Shape shape{.blocks = blocks,
                        .team_size = 1,
                        .tracks = units,
                        .may_relay = has_workspace && p.tokens > kLongestUnrelayed,
                        .may_halve = p.value_dim > kTileSide,
                        .may_cut = false};
  const int alike = p.cu_seqlens.present() ? 1 : p.sequences;
  shape.may_relay = choose_for_equal(alike, p.tokens, shape).method == schedule::Method::kRelay;
  if (!shape.may_relay)
    shape.blocks = static_cast<int>(std::clamp<int64_t>(int64_t{p.sequences} * units, 1, blocks));
  return shape;
}

bool needs_counters(const RuleProblem& p, const schedule::Shape& shape) {
  return shape.may_relay || int64_t{p.sequences} * shape.tracks > shape.blocks;
}

const char* declines(const RuleProblem& p, const ChannelGates& gates, int device) {
  if (compute_capability(device) != 90) return "it needs compute capability 9.0";
  if (p.q.dtype != DType::kBFloat16 || p.k.dtype != p.q.dtype || p.v.dtype != p.q.dtype)
    return "with channel gates it needs q, k and v in bfloat16";
  if (gates.raw.dtype == DType::kFloat16) return "it needs channel gates in float32 or bfloat16";
  if (p.key_dim > kChannels) return "it needs K of at most 128";
  if (p.value_dim % 8 != 0) return "it needs V to be a multiple of 8";
  const bool is_aligned =
      tokens_suit_tma(p.q, p, p.key_heads) && tokens_suit_tma(p.k, p, p.key_heads) &&
      tokens_suit_tma(p.v, p, p.value_heads) && tokens_suit_tma(gates.raw, p, p.value_heads) &&
      (!p.o.present() || tokens_suit_tma(p.o, p, p.value_heads));
  if (has_tokens(p) && !is_aligned)
    return "with channel gates it needs the rows of q, k, v, g and o contiguous and aligned to 16 "
           "bytes";
  return nullptr;
}

// Also starts the kernel that clears the counters.
Params prepare(const RuleProblem& p, const ChannelGates& gates, const Launch& launch) {
  Params params{};
  params.problem = p;
  params.gates = gates;
  params.units_in_sequence = Divisor(units_in_sequence(p));
  params.units_in_head = Divisor(units_in_head(p));
  params.siblings = Divisor(p.tiled_heads ? p.key_heads : p.value_heads / p.key_heads);
  params.shape = shape_of(p, launch.device, launch.workspace != nullptr);
  params.costs = kCosts;
  params.knows_lengths = p.knows_lengths();
  params.plan.sequences = p.sequences;
  if (params.knows_lengths && params.shape.may_relay) {
    const int width = ceil_div(p.tokens, kChunk) + schedule::kChainCost;
    params.plan.try_relay(p.sequences, p.sequences * width, width, params.shape, params.costs);
  }
  if (has_tokens(p)) {
    constexpr TokenBox kHalfTile{kTileSide, kTokens, true};
    params.q = map_tokens(p.q, p, p.key_heads, p.key_dim, kHalfTile);
    params.k = map_tokens(p.k, p, p.key_heads, p.key_dim, kHalfTile);
    params.g = map_tokens(gates.raw, p, p.value_heads, p.key_dim, {kChannels, kTokens, false});
    params.v = map_tokens(p.v, p, p.value_heads, p.value_dim, kHalfTile);
    if (p.o.present()) params.o = map_tokens(p.o, p, p.value_heads, p.value_dim, kHalfTile);
  }
  if (launch.workspace != nullptr && needs_counters(p, params.shape)) {
    params.counters = static_cast<Counters*>(launch.workspace);
    start<clearing_kernel>({1, kMostRings}, launch, params.counters);
  }
  return params;
}

}  // namespace

size_t scan_bytes(const RuleProblem& p) {
  const schedule::Shape shape = shape_of(p, current_device(), true);
  if (!needs_counters(p, shape)) return 0;
  const size_t places =
      std::min<int64_t>(int64_t{p.sequences} * shape.tracks * kDeepestRing, kRingPlaces);
  return sizeof(Counters) + (shape.may_relay ? places * kFactorBytes : 0);
}

bool suits_reverse(const ChannelBackwardProblem& problem, int device) {
  const BackwardProblem& b = problem.backward;
  return b.forward.v.dtype == DType::kBFloat16 &&
         declines(reverse_problem(b), problem.gates, device) == nullptr;
}

void start_reverse(const BackwardProblem& b, const ChannelGates& gates, const Saved& out,
                   float* norms, const Launch& launch) {
  Params params = prepare(reverse_problem(b), gates, launch);
  params.zero_values = !b.d_o.present();
  params.saved = out;
  params.norms = norms;
  start_scan<Pass::kReverse>(params, launch);
}

}  // namespace channel

const char* declines(const ChannelRuleProblem& problem, int device) {
  return channel::declines(problem.rule, problem.gates, device);
}

std::string describe(const ChannelRuleProblem& problem, int device) {
  const RuleProblem& p = problem.rule;
  const schedule::Shape shape = channel::shape_of(p, device, true);
  const std::string how = !shape.may_relay ? describe(schedule::Schedule{.units = shape.blocks})
                          : !p.knows_lengths()
                              ? "a relay for the longest sequences, if the lengths call for one"
                              : describe(channel::choose_for_equal(p.sequences, p.tokens, shape));
  return "wgmma and TMA kernels for compute capability 9.0: " + how;
}

size_t workspace_bytes(const ChannelRuleProblem& problem) {
  return channel::scan_bytes(problem.rule);
}

void run(const ChannelRuleProblem& problem, const Launch& launch) {
  const RuleProblem& p = problem.rule;
  channel::Params params = channel::prepare(p, problem.gates, launch);
  if (p.saved == nullptr) return channel::start_scan<Pass::kForward>(params, launch);
  params.saved = saved_matrices(p);
  channel::start_scan<Pass::kSaving>(params, launch);
}

}  // namespace gdn::cuda::hopper
