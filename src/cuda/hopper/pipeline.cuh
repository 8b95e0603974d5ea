// The shared memory and barriers of the recurrence kernels, and the work that passes through them.
//
// With c the running sum of the gate in a chunk, G_ij = exp(c_i - c_j) for i >= j, and r and p the
// factors that normalise keys and queries:
//
//   T = r (I + strict_lower(beta r K K^T r . G))^-1 beta        P = scale p Q K^T . G
//   U = T (V - r exp(c) K S)
//   O = scale p exp(c) Q S + P U
//   S = exp(c_last) S + K^T exp(c_last - c) U
//
// A block is four warpgroups. Two *preparers* take every other step: each loads a chunk and forms T
// and P, which do not depend on the state. Two *carriers* take every step, each with 64 value
// columns of the state in its registers. Steps go round three stages:
//
//   barrier   arrivals                                 waits       guards
//   loaded    copier (Q and K bytes), gate warp        everyone    q, k, gates
//   t_ready   copier (V bytes), the preparer's warps   carriers    v, t, read
//   p_ready   the preparer's warps                     carriers    p, query
//   done      the carriers' warps                      preparer    the whole stage; v holds O
//
// The copier is one thread of the preparer. It also stores the O that it finds in a done stage.
// Two other kinds of step use the first eight tiles as a whole. One brings a Summary. The other
// comes between tasks: it brings an initial state and takes a final one away.
#pragma once

#include "cuda/hopper/params.hpp"

namespace gdn::cuda::hopper {

inline constexpr int kStages = 3;
inline constexpr int kThreads = 4 * kWarpgroupThreads;
inline constexpr int kCarrierRegisters = 192;
inline constexpr int kPreparerRegisters = 64;

// Where a sequence's tokens are, as the tensor maps take it.
struct TokenPlace {
  int row;
  int token;
  int last;

  __device__ __forceinline__ static TokenPlace of(const ForwardProblem& p, const Span& span) {
    if (!p.cu_seqlens.present()) return {0, 0, span.batch};
    return {kPackedRows - span.length, span.begin + span.length, kPackedRows};
  }

  __device__ __forceinline__ Coordinates at(int chunk, int head, int column) const {
    return {{column, row + chunk * kChunk, head, token, last}};
  }
};

// A unit's float32 state as TMA lays it out: four boxes of 128 rows, swizzled like tiles.
struct StateImage {
  float box[kUnitValues / kStateBoxWidth][kUnitValues][kStateBoxWidth];

  __device__ __forceinline__ float& at(unsigned outer, unsigned inner) {
    return box[inner / kStateBoxWidth][outer][inner % kStateBoxWidth ^ outer % 8 * 4];
  }
};

// What a stage holds for device memory once the carriers are done with it.
enum class Outgoing { kNothing, kOutput, kState };

struct alignas(1024) Stage {
  Tile k[2], q[2], v[2], t, p;
  Tile scratch;  // for the inverse

  float gate_sum[kChunk];  // c, base 2
  float beta[kChunk];
  float to_block_end[kChunk];  // exp(e - c); e is c at the end of the token's block of 16
  float key_columns[kChunk];   // r to_block_end
  float read[kChunk];          // r exp(c); r alone while T is being formed
  float query[kChunk];         // scale p exp(c)
  float write[kChunk];         // exp(c_last - c)
  Summary::Scales scales;
  float decay;  // exp(c_last)

  alignas(16) Outgoing outgoing;
  Coordinates destination;

  Barrier loaded, t_ready, p_ready, done;

  __device__ __forceinline__ StateImage& state() { return *reinterpret_cast<StateImage*>(k); }
  __device__ __forceinline__ Tile* summary_m() { return k; }
  __device__ __forceinline__ Tile* summary_n() { return v; }
};

// One unit's consecutive steps: an exchange of states, some summaries, then some chunks.
struct Task {
  enum Start { kZero, kInitialState, kIdentity };

  int sequence;
  Unit unit;
  Span span;
  TokenPlace place;
  Start start;
  int first_summary;
  int end_summary;
  int first_chunk;
  int first_output_chunk;
  int end_chunk;

  // Whose final state the carriers still hold from the task before, if anyone's.
  struct Finished {
    bool exists;
    int sequence;
    int head;
    int first_value;
  } finished;

  __device__ __forceinline__ bool exchanges_states() const {
    return start == kInitialState || finished.exists;
  }
};

// Registers are too scarce to hold a task, so each warp keeps its own in shared memory.
class TaskSlots {
 public:
  __device__ __forceinline__ const Task& held() const { return slots_[warp_id()]; }

  __device__ __forceinline__ const Task& hold(const Task& task) {
    Task& slot = slots_[warp_id()];
    __syncwarp();
    if (lane_id() == 0) slot = task;
    __syncwarp();
    return slot;
  }

 private:
  Task slots_[kThreads / kWarpSize];
};

// The whole of a chain, for one member of its team.
__device__ __forceinline__ Task chain_task(const ForwardParams& params, int chain, int member) {
  const Teams& teams = params.teams;
  Task task{};
  const auto [sequence, track] = teams.chains_in_sequence.divide(chain);
  task.sequence = sequence;
  task.unit = teams.unit(params.problem, track, member);
  task.span = span_of(params.problem, task.sequence);
  task.place = TokenPlace::of(params.problem, task.span);
  task.start = params.problem.initial_state.present() ? Task::kInitialState : Task::kZero;
  task.end_chunk = ceil_div(task.span.length, kChunk);
  return task;
}

// A warp's place in the ring of stages.
class Cursor {
 public:
  __device__ __forceinline__ int index() const { return index_; }
  __device__ __forceinline__ uint32_t parity() const { return parity_; }
  // Steps alternate, and three of them make a round.
  __device__ __forceinline__ int preparer() const { return (index_ + parity_) % 2; }

  __device__ __forceinline__ void advance() {
    if (++index_ == kStages) {
      index_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  int index_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace gdn::cuda::hopper
