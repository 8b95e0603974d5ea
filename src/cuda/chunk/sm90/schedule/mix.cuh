// Chooses a mix from the lengths; see schedule/mix.hpp. Every block comes to the same one by
// itself.
#pragma once

#include "cuda/chunk/sm90/scan/pipeline.cuh"
#include "cuda/schedule/mix.hpp"

namespace gdn::cuda::hopper {

// It lives in shared memory. One warp calls each function but note().
class MixPlanner {
 public:
  // Each thread of the block gives the width of the sequence that has its number, or zero. They
  // must then synchronise.
  __device__ __forceinline__ void note(const ScanParams& params, int width) {
    static_assert(kMostMixedSequences == kThreads);
    const RuleProblem& p = params.problem;
    const int sequence = threadIdx.x;
    const bool is_short = width == 0 && params.fewest_tokens > 0 && sequence < p.sequences &&
                          p.slots.read_slot(sequence) != kNoSlot;
    widths_[sequence] = is_short ? kShort : width;
  }

  __device__ __forceinline__ schedule::Mix choose(const ScanParams& params) const {
    const schedule::Shape& shape = params.shape;
    schedule::Tally all{};
    int shorts = 0;
#pragma unroll 1
    for (int sequence = lane_id(); sequence < params.problem.sequences; sequence += kWarpSize) {
      count_in(all, widths_[sequence]);
      shorts += widths_[sequence] == kShort;
    }
    all = schedule::over_warp(all);
    const schedule::Mix plain = schedule::unmixed(all, shape, params.costs);
    if (!schedule::is_worth_mixing(all, shape)) return plain;

    static_assert(schedule::kMixes == kWarpSize);
    const int classes = schedule::classes_in_mix(lane_id());
    schedule::Tally relayed{};
    schedule::Tally rest{};
    for_each_with_work(params, INT32_MAX, [&](int, int width) {
      const bool is_relayed = schedule::class_of(width, all.widest) < classes;
      count_in(relayed, is_relayed ? width : 0);
      count_in(rest, is_relayed ? 0 : width);
    });
    const schedule::Mix mine = schedule::mix_at(
        lane_id(), relayed, rest, __reduce_add_sync(kAllLanes, shorts), shape, params.costs);
    const unsigned time = __float_as_uint(mine.time);
    const unsigned least = __reduce_min_sync(kAllLanes, time);
    if (__uint_as_float(least) >= plain.time) return plain;
    // Of equal times, the last has the most producers.
    return from_lane(mine, kWarpSize - 1 - __clz(__ballot_sync(kAllLanes, time == least)));
  }

  // For later kernels.
  __device__ __forceinline__ void publish(const ScanParams& params, const schedule::Mix& mix,
                                          MixPlan& plan) const {
    plan.mix = mix;
    if (mix.relays()) {
      int place = 0;
      for_each_with_work(params, INT32_MAX, [&](int sequence, int width) {
        if (width > mix.rest.widest) plan.sequences[place++] = sequence;
      });
#pragma unroll 1
      for (int unit = lane_id(); unit < mix.relay.units; unit += kWarpSize)
        params.rings.flags[unit].clear();
    }
  }

  // A team's share of the rest.
  __device__ __forceinline__ schedule::Packing pack(const ScanParams& params,
                                                    const schedule::Mix& mix, int team) const {
    using schedule::Packing;
    static_assert(Packing::kCapacities == kWarpSize);
    const int tracks = params.shape.tracks;
    Packing packing(Packing::capacity_at(lane_id(), mix.rest, tracks, mix.teams), team,
                    params.problem.sequences * tracks);
    for_each_with_work(params, mix.rest.widest, [&](int sequence, int width) {
      packing.add(sequence * tracks, tracks, width);
    });
    const unsigned enough = __ballot_sync(kAllLanes, packing.teams() <= mix.teams);
    return from_lane(packing, __ffs(static_cast<int>(enough)) - 1);
  }

 private:
  static constexpr int kShort = -1;  // left to the recurrent kernel

  __device__ __forceinline__ static void count_in(schedule::Tally& tally, int width) {
    tally = {tally.count + (width > 0), tally.sum + max(width, 0), max(tally.widest, width)};
  }

  template <class Value>
  __device__ __forceinline__ static Value from_lane(Value value, int lane) {
    int words[sizeof(Value) / sizeof(int)];
    memcpy(words, &value, sizeof value);
#pragma unroll
    for (int& word : words) word = __shfl_sync(kAllLanes, word, lane);
    memcpy(&value, words, sizeof value);
    return value;
  }

  // Every lane calls function(sequence, width) for each sequence up to this width.
  template <class Function>
  __device__ __forceinline__ void for_each_with_work(const ScanParams& params, int widest,
                                                     Function function) const {
#pragma unroll 1
    for (int first = 0; first < params.problem.sequences; first += kWarpSize) {
      const int width = widths_[first + lane_id()];
#pragma unroll 1
      for (unsigned left = __ballot_sync(kAllLanes, width > 0 && width <= widest); left != 0;
           left &= left - 1) {
        const int lane = __ffs(static_cast<int>(left)) - 1;
        function(first + lane, __shfl_sync(kAllLanes, width, lane));
      }
    }
  }

  int widths_[kMostMixedSequences];
};

}  // namespace gdn::cuda::hopper
