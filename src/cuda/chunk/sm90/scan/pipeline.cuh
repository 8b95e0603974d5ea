// The shared memory of the scan's blocks, and the work that passes through it. kernel.cuh has the
// equations and the table of barriers.
#pragma once

#include "cuda/chunk/sm90/scan/params.hpp"
#include "cuda/chunk/sm90/tensor_maps.hpp"
#include "cuda/rule/gates.cuh"

namespace gdn::cuda::hopper {

inline constexpr int kBuffers = 3;
inline constexpr int kWarpgroups = 4;
inline constexpr int kThreads = kWarpgroups * kWarpgroupThreads;
inline constexpr size_t kSharedMemoryLimit = 227 * 1024;
inline constexpr int kConsumerRegisters = 192;
inline constexpr int kProducerRegisters = 64;

// The warps of a producer that have a second job.
inline constexpr int kGateWarp = 0;
inline constexpr int kCopierWarp = 1;

// Named barriers: one for each buffer's inverse, then one for each producer.
inline constexpr int kInverseBarriers = 1;
inline constexpr int kProducerBarriers = kInverseBarriers + kBuffers;

// What a buffer holds for device memory once the consumers are done with it. kSent: that is on its
// way, and so are the next keys.
enum class Outgoing { kNothing, kOutput, kState, kSent };

struct KeysAndQueries {
  struct {
    Tile k, q;
  } half[2];

  __device__ __forceinline__ TileColumns<2> key_columns() const {
    return TileColumns<2>(&half[0].k);
  }
  __device__ __forceinline__ TileColumns<2> query_columns() const {
    return TileColumns<2>(&half[0].q);
  }
  __device__ __forceinline__ TileRows<2> key_rows() const { return TileRows<2>(&half[0].k); }
  __device__ __forceinline__ TileRows<2> query_rows() const { return TileRows<2>(&half[0].q); }

  // One thread starts the loads, and arrives at `done`.
  template <int kHalves>
  __device__ __forceinline__ void load(const ScanParams& params, Coordinates at, bool with_queries,
                                       Barrier& done, uint64_t policy) {
    done.arrive_expecting((with_queries ? 2 : 1) * kHalves * sizeof(Tile));
#pragma unroll
    for (int i = 0; i < kHalves; ++i, at.at[0] += kTileSide) {
      load_box(&half[i].k, params.k, at, done, policy);
      if (with_queries) load_box(&half[i].q, params.q, at, done, policy);
    }
  }
};

struct alignas(1024) Buffer {
  KeysAndQueries kq;
  Tile v[2];
  ChunkFactors factors;
  alignas(16) Outgoing outgoing;
  Coordinates destination;
  Barrier loaded, t_ready, p_ready, done;
  alignas(1024) Tile scratch_tile;  // for the inverse

  __device__ __forceinline__ Tile& scratch() { return scratch_tile; }
  // A query's factor waits in its row of P, which only the warp that needs it overwrites.
  __device__ __forceinline__ float& query_norm(int token) {
    return reinterpret_cast<float&>(factors.p.piece_at(token, 0));
  }

  __device__ __forceinline__ void await_t(uint32_t parity) { t_ready.wait(parity); }
  __device__ __forceinline__ void await_p(uint32_t parity) { p_ready.wait(parity); }
  // Returns at once. ptxas moves no arithmetic past its branch.
  __device__ __forceinline__ void await_again(uint32_t parity) { p_ready.wait(parity); }

  // Steps that bring no chunk use everything before `outgoing` as a whole.
  __device__ __forceinline__ StateImage& state() { return *reinterpret_cast<StateImage*>(this); }
  __device__ __forceinline__ Summary& summary() { return *reinterpret_cast<Summary*>(this); }
};
static_assert(sizeof(Summary) <= offsetof(Buffer, outgoing));

// The running sums of the gate, base 2, and the betas of a lane's two tokens.
struct alignas(16) LaneGates {
  float2 sums;
  float2 betas;
};

// The elements of g or beta that belong to one sequence and head.
struct GateColumn {
  const char* first;
  int64_t step;  // in bytes
};

struct ParkedGates {
  LaneGates lanes[kWarpSize];
  alignas(16) GateColumn columns[2];  // g, beta
  GateReader reader;
};

// One unit's tokens of one sequence.
struct ChunkSource {
  Unit unit;
  Span span;
  int first_segment;

  // The reverse pass numbers chunks from the sequence's end. This counts from its start.
  __device__ __forceinline__ int place_of(int chunk, bool reversed) const {
    return reversed ? (span.length - 1) / kChunk - chunk : chunk;
  }
};

// One unit's consecutive steps: an exchange of states, some summaries, then some chunks.
struct Task : ChunkSource {
  enum Start : uint8_t { kZero, kIdentity, kNaN, kHeld, kInitialState, kStashed };
  enum Sequel : uint8_t { kNextChain, kSameChain, kNone };

  Start start;
  Sequel sequel;
  bool watches_keys;  // from watched_chunk on, the plan took them to have length one
  uint8_t parity;     // flips with each of a block's tasks
  int16_t first_summary;
  int16_t end_summary;
  int source;  // the slot of kInitialState, or the block whose stash has it
  int sequence;
  int first_chunk;
  int first_output_chunk;
  int end_chunk;

  int watched_chunk;  // where the next block's window starts from zero; 0 if it does not
  int write_slot;     // for the state that the task ends with

  // With kSameChain, end_chunk and write_slot as they were before a checkpoint ended the task.
  struct {
    int end_chunk;
    int write_slot;
  } rest;

  // Where the state goes that the consumers still hold from the task before.
  struct Finished {
    int slot;
    int head;
    int first_value;
  } finished;

  __device__ __forceinline__ bool loads_state() const { return start >= kInitialState; }
  __device__ __forceinline__ bool stores_state() const { return finished.slot != kNoSlot; }
  __device__ __forceinline__ bool exchanges_states() const {
    return loads_state() || stores_state();
  }
};

// Called by a whole warp.
__device__ __forceinline__ void copy_task(Task& to, const Task& from) {
  constexpr int kWords = sizeof(Task) / sizeof(int);
  static_assert(kWords <= kWarpSize);
  __syncwarp();
  if (lane_id() < kWords)
    reinterpret_cast<int*>(&to)[lane_id()] = reinterpret_cast<const int*>(&from)[lane_id()];
  __syncwarp();
}

// Registers are too scarce to hold a task, so each warp from kFirstWarp on keeps its own in shared
// memory.
template <int kFirstWarp = 0>
class TaskSlots {
 public:
  __device__ __forceinline__ const Task& held() { return slot(); }

  __device__ __forceinline__ const Task& hold(const Task& task) {
    Task& mine = slot();
    __syncwarp();
    if (lane_id() == 0) mine = task;
    __syncwarp();
    return mine;
  }

  __device__ __forceinline__ void copy(const Task& shared) { copy_task(slot(), shared); }

 private:
  __device__ __forceinline__ Task& slot() { return slots_[warp_id() - kFirstWarp]; }

  Task slots_[kThreads / kWarpSize - kFirstWarp];
};

// The whole of a sequence, for no unit yet, from a zero state and with no state written.
__device__ __forceinline__ Task sequence_task(const ScanParams& params, int sequence) {
  Task task{};
  task.sequence = sequence;
  task.span = span_of(params.problem, sequence);
  if (params.saved.states.data != nullptr)
    task.first_segment = first_segment(params.problem, sequence);
  task.end_chunk = ceil_div(task.span.length, kChunk);
  task.write_slot = task.finished.slot = kNoSlot;
  return task;
}

// The same for one member of a chain's team.
__device__ __forceinline__ Task chain_task(const ScanParams& params, int chain, int member) {
  const auto [sequence, track] = params.teams.chains_in_sequence.divide(chain);
  Task task = sequence_task(params, sequence);
  task.unit = params.teams.unit(params.problem, track, member);
  return task;
}

// The window that starts in this block's stretch.
__device__ __forceinline__ Window& watched_window(const ScanParams& params) {
  return params.workspace->windows[blockIdx.x + params.teams.size.value()];
}

__device__ __forceinline__ void prefetch_maps(const ScanParams& params) {
  if (warp_id() == 2 && params.aligned_inputs && is_elected()) {
    prefetch_map(params.k);
    prefetch_map(params.q);
    prefetch_map(params.v);
    prefetch_map(params.o);
    if (params.aligned_state) prefetch_map(params.initial_state);
    if (params.problem.final_state.present()) prefetch_map(params.final_state);
  }
  __syncwarp();
}

// A warp's place in the ring of buffers.
class Cursor {
 public:
  __device__ __forceinline__ int index() const { return step_ - kBuffers * parity(); }
  __device__ __forceinline__ uint32_t parity() const { return step_ >= kBuffers; }
  __device__ __forceinline__ int producer() const { return step_ % 2; }
  __device__ __forceinline__ Cursor two_steps_on() const {
    Cursor later;
    later.step_ = step_ + 2 - (step_ + 2 < 2 * kBuffers ? 0 : 2 * kBuffers);
    return later;
  }
  __device__ __forceinline__ void advance() { step_ = step_ == 2 * kBuffers - 1 ? 0 : step_ + 1; }
  __device__ __forceinline__ void advance(int steps) { step_ = (step_ + steps) % (2 * kBuffers); }

 private:
  uint32_t step_ = 0;  // in two rounds
};

}  // namespace gdn::cuda::hopper
