// Chooses the width of the strips, and whether to cut.
#include "cuda/chunk/sm80/schedule/workspace.cuh"

#include <algorithm>

#include "cuda/chunk/sm80/scan/strips.cuh"
#include "cuda/runtime/context.hpp"
#include "cuda/runtime/workspace.hpp"

namespace gdn::cuda::portable {
namespace {

// In microseconds, for K = 128 in 16 bits. Measured on an H100; only their ratios matter.
constexpr float kNarrowStep = 2.2F;
constexpr float kWideStep = 3.2F;
constexpr float kCutsStart = 36.0F;
constexpr float kIdleKernels = 14.0F;  // of a plan that finds no need to cut
// What the summaries add to a stretch, for each strip that summarises one of its strips.
constexpr float kSummaryShare = 0.2F;
// With channel gates a step takes longer, and every window reaches the cut before it.
constexpr float kChannelNarrowStep = 4.45F;
constexpr float kChannelWideStep = 7.3F;
constexpr float kChannelSummaryShare = 0.7F;

Division divide_work(const RuleProblem& p, const ScanTraits& traits, bool wide, int blocks) {
  Division division{};
  division.reversed = traits.reversed;
  division.is_bfloat16 = traits.is_bfloat16;
  division.writes_states = traits.writes_states;
  division.stashes =
      p.slots.in_place || (p.initial_state.present() && p.slots.checkpoints.present());
  division.columns = wide ? 2 * kValueTile : kValueTile;
  division.strips = ceil_div(p.value_dim, division.columns);
  division.key_strips = ceil_div(p.key_dim, division.columns);
  with_padded_key_dim(std::max(p.key_dim, traits.channel_gates ? kWideKeyDim : 0),
                      [&](int key_dim) { division.key_frags = key_dim / kFragSide; });
  division.image_frags = division.columns / kFragSide * division.key_frags;
  division.siblings = std::max(4 / division.strips, 1);
  while (p.value_heads / p.key_heads % division.siblings != 0) --division.siblings;
  division.shape.blocks = std::min(blocks, kMostSeats);
  division.shape.team_size = division.siblings * division.strips;
  division.shape.tracks = p.value_heads / division.siblings;

  const float usual_step = traits.channel_gates ? (wide ? kChannelWideStep : kChannelNarrowStep)
                                                : (wide ? kWideStep : kNarrowStep);
  const float share = traits.channel_gates ? kChannelSummaryShare : kSummaryShare;
  const float step =
      usual_step * (traits.two_planes ? 2.0F : 1.0F) * (p.key_dim > 128 ? 1.5F : 1.0F);
  const float summaries = 1.0F + static_cast<float>(division.key_strips) / division.strips;
  division.costs.whole_step = step;
  division.costs.cuts_start =
      kCutsStart * step / (traits.channel_gates ? kChannelNarrowStep : kNarrowStep);
  division.costs.cuts_step = step * (1.0F + share * summaries);
  return division;
}

// The predicted times of a batch, with whole sequences and with cuts.
struct Times {
  float whole;
  float cuts;
};

// One sequence has `longest` chunks, and the others `each`.
Times predict(const RuleProblem& p, const Division& division, int longest, int each) {
  const schedule::Shape& shape = division.shape;
  const int64_t sum = longest + kStartCost + int64_t{p.sequences - 1} * (each + kStartCost);
  const int64_t length = std::min<int64_t>(sum * shape.tracks, INT32_MAX);
  float load = load_of_whole(p, division, division.strips, longest + kStartCost, sum);
  if (division.widening > 0)
    load = std::min(load, load_if_widened(p, division, longest + kStartCost, sum));
  return {load * division.costs.whole_step,
          schedule::time_of_cuts(static_cast<int>(length), shape, division.costs)};
}

}  // namespace

ScanSchedule::ScanSchedule(const RuleProblem& p, const ScanTraits& traits, int device,
                           bool has_workspace)
    : knows_lengths_(p.knows_lengths()) {
  const int blocks = multiprocessors_of_context(device);
  const int chunks = ceil_div(p.tokens, kChunk);
  const int each = knows_lengths_ ? chunks : ceil_div(chunks, p.sequences);
  const bool may_widen =
      traits.is_bfloat16 && p.key_dim > kWideKeyDim / 2 && p.key_dim <= kWideKeyDim;
  float best = INFINITY;
  for (const bool wide : {false, true}) {
    if (wide && !may_widen) break;
    Division division = divide_work(p, traits, wide, blocks);
    const auto consider = [&](bool cuts, auto time) {
      // Packed sequences may be equal, or one may have all the tokens. The first counts twice, so
      // that a batch of short prompts pays for no plan.
      const float even = time(predict(p, division, each, each));
      const float uneven = knows_lengths_ ? even : time(predict(p, division, chunks, 0));
      if (!(even * even * uneven < best)) return;
      best = even * even * uneven;
      division_ = division;
      cuts_ = cuts;
    };
    // With channel gates, one kernel has both widths.
    if (may_widen && !wide && traits.channel_gates && !knows_lengths_ &&
        p.sequences <= kMostMeasured)
      division.widening = kChannelWideStep / kChannelNarrowStep;
    consider(false, [](const Times& times) { return times.whole; });
    division.widening = 0;
    // Whatever the offsets are, the line's length must fit 31 bits.
    const bool fits =
        int64_t{p.sequences} * division.shape.tracks * (chunks + kStartCost) <= INT32_MAX;
    if (has_workspace && !p.batch_invariant && fits && p.sequences > 0 &&
        division.shape.teams() > 1) {
      consider(true,
               [](const Times& times) { return std::min(times.cuts, times.whole + kIdleKernels); });
    }
  }
  division_.rows = StripGrid(p, device).rows;
  whole_blocks_ = int64_t{division_.rows} * p.value_heads * division_.strips;
}

// A plan sees shapes alone, and so cannot tell whether the states are one tensor.
size_t ScanSchedule::workspace_bytes(const RuleProblem& p) const {
  Division division = division_;
  division.stashes =
      p.initial_state.present() && (p.final_state.present() || p.checkpoint_state.present());
  return cuts_ ? carve(division, nullptr) : 0;
}

std::string ScanSchedule::description() const {
  const int64_t blocks = cuts_ ? division_.blocks() : whole_blocks_;
  return std::string("mma.sync kernels for compute capability 8.0 and later: ") +
         (cuts_ ? "cuts" : "whole sequences") + " on " + std::to_string(blocks) + " blocks of " +
         std::to_string(division_.columns) + " value columns" +
         (division_.widening > 0 ? ", joined in pairs if the lengths favour that" : "") +
         (cuts_ && !knows_lengths_ ? ", if the lengths call for them" : "");
}

size_t ScanSchedule::carve(Division& division, void* workspace) {
  Carving carving;
  const auto take = [&]<class Part>(Part*& part, size_t count) {
    const size_t offset = carving.take(count * sizeof(Part));
    if (workspace != nullptr)
      part = reinterpret_cast<Part*>(static_cast<char*>(workspace) + offset);
  };
  const size_t images = division.all_images();
  take(division.plan, 1);
  take(division.assignments, images);
  take(division.gains, images);
  take(division.images, images * division.image_frags);
  return carving.bytes();
}

}  // namespace gdn::cuda::portable
