// How a relay's producers hand a unit's factors to its consumers: through a ring in device memory,
// small enough to stay in L2.
//
// Nothing says that the blocks at the other end are resident, so every wait gives up in the end. A
// whole warp calls the functions that wait, and one thread each of the others.
#pragma once

#include "cuda/chunk/sm90/scan/factors.hpp"

namespace gdn::cuda::hopper {

inline constexpr int kRingChunks = 8;

// Each end polls a cache line that only the other writes.
struct RingFlags {
  alignas(128) int ready[kRingChunks];  // one more than the chunk that each place holds
  alignas(128) int taken[2];            // each side has finished with so many chunks
  int quitters;                         // the sides that now form their own factors

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int& flag : ready) flag = 0;
    taken[0] = taken[1] = quitters = 0;
  }
};

struct alignas(128) RingPlace {
  ChunkFactors factors;
};

// In the workspace, the flags of all units come first. An earlier kernel zeroes them.
struct Rings {
  RingFlags* flags;
  RingPlace* places;

  static Rings at(char* first, int units) {
    return {reinterpret_cast<RingFlags*>(first),
            reinterpret_cast<RingPlace*>(first + flag_bytes(units))};
  }
  static size_t bytes(int units) {
    return flag_bytes(units) + units * kRingChunks * sizeof(RingPlace);
  }
  static size_t flag_bytes(int units) { return units * sizeof(RingFlags); }
};

// The halves of a unit's value columns that a consumers' block carries: one, or both.
struct Sides {
  int first;
  int last;
};

class Ring {
 public:
  __device__ __forceinline__ Ring(const Rings& rings, int unit)
      : flags_(rings.flags[unit]), places_(rings.places + unit * kRingChunks) {}

  // For the consumers' blocks.

  // How many chunks from this one on are ready; none if the wait is given up.
  __device__ __forceinline__ int await_ready(int chunk) const {
    const int mine = chunk + lane_id() % kRingChunks;
#pragma unroll 1
    for (int tries = 0; tries < kConsumerTries; ++tries) {
      const bool is_ready = load_acquiring(flags_.ready[mine % kRingChunks]) > mine;
      const unsigned missing = __ballot_sync(kAllLanes, !is_ready) | 1 << kRingChunks;
      if (missing % 2 == 0) {
        __syncwarp();
        order_async_accesses_to_global();
        return __ffs(static_cast<int>(missing)) - 1;
      }
    }
    return 0;
  }

  // Arrives at `loaded` for the whole warpgroup. The sides have finished with the chunks before
  // `finished`.
  __device__ __forceinline__ void take(int chunk, ChunkFactors& factors, Barrier& loaded,
                                       Sides sides, int finished) const {
    loaded.expect(kConsumedBytes);
    loaded.arrive_for(kWarpgroupThreads);
    load_bytes(&factors, places_ + chunk % kRingChunks, kConsumedBytes, loaded);
    report(sides, finished);
  }

  __device__ __forceinline__ void quit(Sides sides) const {
    report(sides, INT32_MAX);
    atomicAdd(&flags_.quitters, sides.last + 1 - sides.first);
  }

  // For the producers.

  // False if nobody wants the chunk any more.
  __device__ __forceinline__ bool await_place(int chunk) const {
    const volatile RingFlags& seen = flags_;
#pragma unroll 1
    for (int tries = 0; tries < kProducerTries && chunk >= kRingChunks; ++tries) {
      const int taken = min(seen.taken[0], seen.taken[1]);
      if (__any_sync(kAllLanes, seen.quitters == 2)) return false;
      if (__all_sync(kAllLanes, taken > chunk - kRingChunks)) return true;
    }
    return chunk < kRingChunks;
  }

  __device__ __forceinline__ void start_giving(int chunk, const ChunkFactors& factors) const {
    store_bytes(places_ + chunk % kRingChunks, &factors, kConsumedBytes);
  }

  __device__ __forceinline__ void finish_giving(int chunk) const {
    wait_until_stores_are_done();
    order_async_accesses_to_global();
    store_releasing(flags_.ready[chunk % kRingChunks], chunk + 1);
  }

 private:
  __device__ __forceinline__ void report(Sides sides, int finished) const {
    volatile int* taken = flags_.taken;
    taken[sides.first] = finished;
    taken[sides.last] = finished;
  }

  // A try is a trip to L2, about a third of a microsecond.
  static constexpr int kConsumerTries = 200;
  static constexpr int kProducerTries = 1000;

  RingFlags& flags_;
  RingPlace* places_;
};

}  // namespace gdn::cuda::hopper
