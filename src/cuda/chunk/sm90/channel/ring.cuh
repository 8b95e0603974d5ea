// How other blocks hand a unit's factors to the blocks that carry it: through a ring in the
// workspace, small enough to stay in L2. The chunks of all the ring's chains have consecutive
// *positions*.
//
// Nothing says that the blocks at the other end are resident, so every wait gives up in the end. A
// whole warp calls the functions that wait, and one thread each of the others.
#pragma once

#include "cuda/chunk/sm90/channel/pipeline.cuh"

namespace gdn::cuda::hopper::channel {

// A block forms a ring's first factors itself, sooner than they could come through it.
inline constexpr int kOwnChunks = kProducers;

// The first blocks carry a unit each, or one side of it.
__device__ __forceinline__ int carrying_blocks(const Params& params) {
  return shared().plan.groups * params.units_in_sequence.value() * shared().plan.sides;
}
__device__ __forceinline__ int own_ring() { return blockIdx.x >> (shared().plan.sides - 1); }
__device__ __forceinline__ int own_side() { return blockIdx.x & (shared().plan.sides - 1); }

class Ring {
 public:
  __device__ __forceinline__ Ring(const Params& params, int index)
      : counters_(params.counters), index_(index) {}

  // A trip to L2 takes longer than a step, so one warp does nothing but watch all the places,
  // until the block has no more use for the ring.
  __device__ __forceinline__ void watch() const {
    int position = kOwnChunks;
    cudaGridDependencySynchronize();
#pragma unroll 1
    while (!__any_sync(kAllLanes, shared().has_given_up)) {
      const int mine = position + lane_id();
      const unsigned ready =
          __ballot_sync(kAllLanes, load_acquiring(flags().ready[place_of(mine)]) > mine);
      if (ready % 2 == 0) continue;
      position += __popc(ready & ~(ready + 1));
      __syncwarp();
      order_async_accesses_to_global();
      if (lane_id() == 0) shared().ready_until = position;
    }
  }

  // Returns the first position that cannot be taken yet, which is `position` if it gives up.
  __device__ __forceinline__ static int await_ready(int position) {
#pragma unroll 1
    for (int tries = 0; tries < kTakerTries; ++tries) {
      if (const int until = uniform<int>(shared().ready_until); until > position) return until;
      __nanosleep(kTakerPause);
    }
    shared().has_given_up = true;
    return position;
  }

  __device__ __forceinline__ void take(int position, Buffer& buffer, Barrier& done) const {
    load_bytes(&buffer, address_of(position), kFactorBytes, done);
  }

  // One side has finished with the positions before `finished`.
  __device__ __forceinline__ void report(int side, int finished) const {
    static_cast<volatile int*>(flags().taken)[side] = finished;
  }

  __device__ __forceinline__ bool await_place(int position) const {
    const int earlier = position - shared().plan.depth;
    const volatile int& taken = flags().taken[lane_id() & (shared().plan.sides - 1)];
    cudaGridDependencySynchronize();
#pragma unroll 1
    for (int tries = 0; tries < kGiverTries; ++tries) {
      if (__all_sync(kAllLanes, earlier < 0 || taken > earlier)) return true;
    }
    return false;
  }

  __device__ __forceinline__ void start_giving(int position, const Buffer& buffer) const {
    store_bytes(address_of(position), &buffer, kFactorBytes);
  }

  __device__ __forceinline__ void finish_giving(int position) const {
    wait_until_stores_are_done();
    order_async_accesses_to_global();
    store_releasing(flags().ready[place_of(position)], position + 1);
  }

 private:
  // A taker waits about 100 microseconds. A giver's try is a trip to L2, about a third of one.
  static constexpr int kTakerTries = 1500;
  static constexpr int kTakerPause = 32;  // nanoseconds
  static constexpr int kGiverTries = 1000;

  __device__ __forceinline__ RingFlags& flags() const { return counters_->rings[index_]; }

  __device__ __forceinline__ static int place_of(int position) {
    const Plan& plan = shared().plan;
    return position - plan.depth * __umulhi(position, plan.inverse_depth);
  }

  __device__ __forceinline__ char* address_of(int position) const {
    return reinterpret_cast<char*>(counters_ + 1) +
           (index_ * shared().plan.depth + place_of(position)) * kFactorBytes;
  }

  Counters* counters_;
  int index_;
};

}  // namespace gdn::cuda::hopper::channel
