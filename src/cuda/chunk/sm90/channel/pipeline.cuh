// A block's shared memory, and the work that passes through it. kernel.cuh has the symbols and the
// table of barriers.
#pragma once

#include "cuda/chunk/sm90/channel/params.hpp"
#include "cuda/primitives/sm90/tile.cuh"

namespace gdn::cuda::hopper::channel {

inline constexpr int kBuffers = 5;
inline constexpr int kStepSlots = 8;  // more than can be under way, so that no phase is mistaken
inline constexpr int kTaskSlots = 4;
inline constexpr int kStorers = 2;
inline constexpr int kChunkFrags = kTokens / kFragSide;
inline constexpr int kKeyFrags = kChannels / kFragSide;
inline constexpr int kDoneArrivals = 2 * kWarpgroupWarps;

// A chunk fills half of a tile's rows. This is the tile that starts with half 0 or half 1.
__device__ __forceinline__ Tile* from_half(Tile* tile, int half) {
  return reinterpret_cast<Tile*>(tile->piece[half * kTokens]);
}

// One chunk. A pair of tiles holds two matrices of 32 x 128, one above the other:
//
//              as loaded   for the Gram matrices   the factors
//   kq, upper  K                                   W
//   kq, lower  Q                                   Q'
//   rest       the gates   K and Q, scaled         K' above; below, T and P, the decays and beta
struct alignas(1024) Buffer {
  Tile kq[2];
  Tile rest[2];
  Tile values;  // each consumer's 64 columns in one half; they become the outputs

  __device__ __forceinline__ Tile* t_and_p() { return from_half(rest, 1); }
  // The columns that hold P, which starts at row kTokens.
  __device__ __forceinline__ const Tile* p(int first_row) {
    return reinterpret_cast<const Tile*>(&rest[0].piece[first_row][2 * kChunkFrags]);
  }
  // exp(c_last). The four that a lane needs of each fragment's columns lie together.
  __device__ __forceinline__ float* decays() {
    return reinterpret_cast<float*>(from_half(rest + 1, 1));
  }
  __device__ __forceinline__ float* betas() { return decays() + kChannels; }
};
static_assert(kFactorBytes == 7 * sizeof(Tile) / 2 + (kChannels + kTokens) * sizeof(float));

// One unit's chunks of one sequence, or those of half of its value columns.
struct alignas(16) Chain {
  Span span;
  int first_segment;
  int head;
  int first_value;
  int consumers;  // each takes 64 value columns
  int chunks;     // none if the sequence is skipped
};

// What the consumers do next.
struct alignas(16) Task {
  Chain chain;  // without consumers, it ends their work
  int sequence;
  int read_slot;
  int write_slot;
  int interval;  // between checkpoints, in chunks
  uint32_t first_step;
  bool broken;
};

// What the producers and the storers do in a step.
struct alignas(16) Job {
  enum Kind : int {
    kOwn,   // the block forms a chunk's factors and uses them
    kTake,  // they come from a ring
    kGive,  // they go to a ring
    kStop
  };

  Chain chain;
  Kind kind;
  int place;  // of the chunk, from its sequence's start
  int ring;
  int position;  // among all the chunks that pass through that ring
};

// The words that hold a chunk's beta and its head's parameters. A 16-bit one may be either half.
struct alignas(16) Scalars {
  uint32_t bias[kChannels];
  uint32_t beta[kTokens];
  uint32_t a_log;
};

// What a producer's warps tell each other.
struct alignas(16) ProducerNotes {
  float totals[kWarpgroupWarps][kChannels];  // of each warp's gates, base 2
  float squares[2 * kTokens];                // |k|^2 and |q|^2
  float reads[kTokens];                      // -r, and in reverse -beta r
  float writes[kTokens];                     // beta r, and in reverse r
  float queries[kTokens];                    // scale p
  float betas[kTokens];
};

struct StepSlot {
  Job job;
  Barrier loaded, ready, done, free;
};

struct TaskSlot {
  Task task;
  Barrier posted, finished;
};

struct Shared {
  Buffer buffers[kBuffers];
  Tile scratch[2];  // each producer has one half of both
  Scalars scalars[kBuffers];
  ProducerNotes notes[kProducers];
  StepSlot steps[kStepSlots];
  TaskSlot tasks[kTaskSlots];
  Plan plan;
  volatile int ready_until;    // the positions of the block's ring before this one can be taken
  volatile bool has_given_up;  // on the rings, or has finished with them
};

__device__ __forceinline__ Shared& shared() { return shared_storage<Shared>(); }

// A block numbers its chunks in the order in which it loads them.
struct Step {
  uint32_t number;

  __device__ __forceinline__ Buffer& buffer() const { return shared().buffers[number % kBuffers]; }
  __device__ __forceinline__ Scalars& scalars() const {
    return shared().scalars[number % kBuffers];
  }
  __device__ __forceinline__ StepSlot& slot() const { return shared().steps[number % kStepSlots]; }
  __device__ __forceinline__ uint32_t parity() const { return number / kStepSlots % 2; }
};

// Tells the compiler that all lanes have one value.
template <class Value>
__device__ __forceinline__ Value uniform(Value value) {
  return __shfl_sync(kAllLanes, value, 0);
}

template <class Function>
__device__ __forceinline__ void in_one_lane(Function function) {
  __syncwarp();
  if (is_elected()) function();
  __syncwarp();
}

// The first of a chunk's tiles of values or outputs.
__device__ __forceinline__ Coordinates values_at(const RuleProblem& p, const Job& job) {
  return tile_at<kTokens>(p, job.chain.span, job.place, job.chain.head, job.chain.first_value);
}

}  // namespace gdn::cuda::hopper::channel
