// Places the cuts, unless the lengths turn out to suit whole sequences. Block b finds the window of
// seat b: as many tokens as the gates need to decay a state by 2^-24.
//
// Long keys can undo that decay, and the state before a window can be far larger than the one
// after it. The scan sees both, and checks each window; see carried_state.cuh.
#include "cuda/chunk/sm80/schedule/workspace.cuh"
#include "cuda/rule/gates.cuh"
#include "cuda/runtime/launch.hpp"

namespace gdn::cuda::portable {
namespace {

constexpr int kWarps = kPlanThreads / kWarpSize;
constexpr int kStepsInWarp = kWarpSize / kWarps;
constexpr float kNegligible = -24.0F;  // base 2
static_assert(kWindowStep == kWarpSize);

struct Params {
  RuleProblem problem;
  Division division;
};

struct Shared {
  Line<kPlanThreads> line;
  Line<kPlanThreads>::Point points[kPlanThreads];
  Cut cuts[kPlanThreads];
  float step_sums[kWarpSize];
};

// If few teams are left over, each chain gets the same number. Equal chains are then cut at the
// same tokens, and their teams read the interleaved heads together.
__device__ __forceinline__ int count_stretches(int teams, int chains, int length) {
  const int most = max(min(teams, length / schedule::kShortestStretch), 1);
  const int left_over = divide(most, chains).remainder;
  return 12 * left_over <= most ? most - left_over : most;
}

// The nearest border of a segment. A reverse scan starts with the segment that may be short.
__device__ __forceinline__ Cut cut_near(const Line<kPlanThreads>::Point& point) {
  const int segment = max(point.into - kStartCost / 2, 0) / 2;
  const bool is_past_end = segment > 0 && 2 * segment >= point.width - kStartCost;
  return is_past_end ? Cut{point.chain + 1, 0} : Cut{point.chain, 2 * segment};
}

// Fills shared.cuts, which has one more entry than there are teams.
__device__ __forceinline__ void place_cuts(const RuleProblem& p, const Division& division,
                                           Shared& shared) {
  const schedule::Shape& shape = division.shape;
  const auto width = [&](int sequence) { return chain_width(p, division.writes_states, sequence); };
  shared.line.measure(p.sequences, width);
  __syncthreads();
  const int length = shared.line.length() * shape.tracks;
  const int parts = count_stretches(shape.teams(), p.sequences * shape.tracks, length);
  const int index = threadIdx.x;
  const auto point = shared.line.after(p.sequences, shape.tracks, index, parts, width);
  shared.points[index] = point;
  __syncthreads();
  // Whole sequences would move each cut to the nearer end of its chain.
  const int load = index < parts ? length / parts + shared.points[index + 1].to_nearest_chain() -
                                       point.to_nearest_chain()
                                 : 0;
  const bool cuts = __syncthreads_or(schedule::time_of_whole(load, division.costs) >
                                     schedule::time_of_cuts(length, shape, division.costs));
  shared.cuts[index] = cuts ? cut_near(point) : Cut{point.nearest_chain(), 0};
  __syncthreads();
}

// The steps before `cut` that decay a state enough; `reach` if it takes no fewer.
__device__ __forceinline__ int count_memory(const RuleProblem& p, bool reversed, const Span& span,
                                            int head, int cut, int reach, Shared& shared) {
  if (!p.g.present()) return reach;
  const GateReader gates(p, span, head);
  const int64_t origin = p.g.offset(span.batch, span.begin, head);
  const int warp = warp_id();
  float sum = 0;
  for (int seen = 0; seen < reach; seen += kWarpSize) {
    RawGates raw[kStepsInWarp];
#pragma unroll
    for (int i = 0; i < kStepsInWarp; ++i) {
      const int step = seen + i * kWarps + warp;
      const int token = cut + (reversed ? step : -1 - step) * kWindowStep + lane_id();
      raw[i].real = step < reach && token < span.length;
      raw[i].g = load_bits_if(element_address(p.g, origin + token * p.g.stride[1]), p.g.dtype,
                              raw[i].real);
    }
#pragma unroll
    for (int i = 0; i < kStepsInWarp; ++i) {
      const float of_step = warp_sum(gates.log2_decay(p, raw[i]));
      if (lane_id() == 0) shared.step_sums[i * kWarps + warp] = of_step;
    }
    __syncthreads();
    const float total = sum + warp_running_sum(shared.step_sums[lane_id()]);
    __syncthreads();
    if (const unsigned enough = __ballot_sync(kAllLanes, total <= kNegligible); enough != 0)
      return min(seen + __ffs(static_cast<int>(enough)), reach);
    sum = __shfl_sync(kAllLanes, total, kWarpSize - 1);
    // Giving up is always exact. Do so when twice this rate of decay would not be enough.
    if (!(2 * sum * reach <= kNegligible * (seen + kWarpSize))) break;
  }
  return reach;
}

// The block before the cut checks the window, which must therefore lie within its stretch.
__device__ __forceinline__ Window find_window(const RuleProblem& p, const Division& division,
                                              int team, int sibling, Shared& shared) {
  const Cut cut = shared.cuts[team];
  const Cut other = shared.cuts[threadIdx.x];
  const int leading_team = __syncthreads_count(other.chain < cut.chain ||
                                               (other.chain == cut.chain && other.chunk == 0));
  const auto [sequence, track] = divide(cut.chain, division.shape.tracks);
  const Span span = span_of(p, sequence);
  const auto token_of = [&](int chunk) {
    if (!division.reversed) return chunk * kChunk;
    return min(ceil_div(span.length, kSegment) * kSegment - chunk * kChunk,
               ceil_div(span.length, kWindowStep) * kWindowStep);
  };
  const int head = division.head_of(p, track, sibling);
  const int token = token_of(cut.chunk);
  const int previous = token_of(team > leading_team ? shared.cuts[team - 1].chunk : 0);
  const int reach = abs(token - previous) / kWindowStep;
  const int steps = count_memory(p, division.reversed, span, head, token, reach, shared);
  return {steps < reach         ? Window::kFromZero
          : team > leading_team ? Window::kLinked
                                : Window::kFromStart,
          sequence,
          head,
          token + (division.reversed ? steps : -steps) * kWindowStep,
          token,
          leading_team * division.siblings + sibling};
}

__global__ void __launch_bounds__(kPlanThreads, 1)
    plan_kernel(const __grid_constant__ Params params) {
  const Division& division = params.division;
  Shared& shared = shared_storage<Shared>();
  place_cuts(params.problem, division, shared);
  const auto [team, sibling] = divide(blockIdx.x, division.siblings);
  const Window window = shared.cuts[team].chunk == 0
                            ? Window{}
                            : find_window(params.problem, division, team, sibling, shared);
  Plan& plan = *division.plan;
  if (threadIdx.x == 0) plan.windows[blockIdx.x] = window;
  if (blockIdx.x == 0) plan.cuts[threadIdx.x] = shared.cuts[threadIdx.x];
}

}  // namespace

void ScanSchedule::start_plan(const RuleProblem& p, const Division& division,
                              const Launch& launch) {
  cuda::start<plan_kernel>({division.seats(), kPlanThreads, sizeof(Shared)}, launch,
                           Params{p, division});
}

}  // namespace gdn::cuda::portable
