// The shared memory and barriers of Hopper's sweep; see kernel.cu.
#pragma once

#include "cuda/chunk/sm80/channel/sweep/options.cuh"
#include "cuda/primitives/sm90/bulk.cuh"

namespace gdn::cuda::hopper::channel_sweep {

using namespace portable::sweep;
using portable::kKeys, portable::kQueries, portable::kSides;

inline constexpr int kHelperWarps = 4;

// One token's k, q and gates, in the order of Tensor. Their gradients take their place.
struct alignas(16) TokenRow {
  static constexpr int kKeyBytes = 2 * kHeadSize;
  char bytes[4 * kKeyBytes];
  float d_beta;  // with its padding, it also puts eight rows in different banks
};

using SavedState = PackedFrag[kHeadFrags][kHeadFrags];  // S^T

union alignas(128) Slot {
  TokenRow rows[kTokens];  // by place
  SavedState state;
};

// A chunk's *age* is the number of chunks after it in its segment. On the way forward, a state
// takes the place of the keys and gates that led to it.
//
//   slot   forward                                back
//   0                                             age 0, and later age 3
//   1      age 1                                  the same rows
//   2      age 2, then the state before age 1     age 2
//   3      age 3, then the state before age 2
//   4      the state before the first chunk
inline constexpr int kFirstState = kChunks;
inline constexpr int kSlots = kChunks + 1;

__device__ __forceinline__ int slot_on_way_back(int age) { return age == 3 ? 0 : age; }

// Where the state before the next chunk on the way back is.
__device__ __forceinline__ int slot_of_next_state(int chunk, int age) {
  return chunk <= 1 ? kFirstState : age + 2;
}

struct PostedJob {
  TokenFactors factors;
  TokenNorms norms;
  Job job;  // without tokens if there are no more
  Barrier ready, free;
};

struct Shared {
  Slot slots[kChunks];
  SavedState first_state;
  Stage stages[2];
  BothScores scores;
  RadialParts::Shares radial;
  PostedJob jobs[2];
  Barrier full[kSlots], empty[kSlots], written[kChunks];
  Barrier stage_full[2], stage_empty[2];
  Barrier scores_stored, scores_read;

  __device__ __forceinline__ PackedFrag* state_in(int slot) {
    return reinterpret_cast<PackedFrag*>(reinterpret_cast<char*>(slots) + slot * sizeof(Slot));
  }
};
static_assert(sizeof(Shared) <= 227 * 1024);
static_assert(offsetof(Shared, first_state) == kFirstState * sizeof(Slot));

// The phases that a warp waits for next, at an array of barriers.
class Phases {
 public:
  // Barriers that guard an empty place start as passed.
  __device__ __forceinline__ explicit Phases(bool start_passed) : bits_(start_passed ? ~0U : 0) {}

  __device__ __forceinline__ void wait(Barrier* barriers, int index) {
    barriers[index].wait(bits_ >> index & 1);
    bits_ ^= 1U << index;
  }

 private:
  uint32_t bits_;
};

// Calls function(the posted job) for each of the block's jobs.
template <class Function>
__device__ __forceinline__ void for_each_job(Shared& shared, Function function) {
#pragma unroll 1
  for (uint32_t count = 0;; ++count) {
    PostedJob& posted = shared.jobs[count % 2];
    posted.ready.wait(count / 2 % 2);
    if (posted.job.span.length == 0) return;
    function(posted);
    posted.free.arrive();
  }
}

}  // namespace gdn::cuda::hopper::channel_sweep
