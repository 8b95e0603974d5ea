// What the kernels of a scan with cuts or a mix pass to each other.
// schedule/cost_model.hpp defines units, teams and chains.
#pragma once

#include "cuda/chunk/sm90/state_image.cuh"
#include "cuda/schedule/line.cuh"
#include "cuda/schedule/mix.hpp"

namespace gdn::cuda::hopper {

inline constexpr int kMaxBlocks = 144;  // the multiprocessors of a whole GH100 chip
inline constexpr int kStateWarps = 2 * kWarpgroupWarps;

struct Unit {
  int key_head;
  int head;
  int first_value;
};

struct Teams {
  int count;  // the most that fit
  Divisor size;
  Divisor chains_in_sequence;
  Divisor units_in_head;
  Divisor heads_in_group;

  GDN_HOST_DEVICE int blocks() const { return count * size.value(); }

  __device__ __forceinline__ Unit unit(const RuleProblem& p, int track, int member) const {
    const auto [head, part] = units_in_head.divide(track * size.value() + member);
    const auto [key_head, sibling] = heads_in_group.divide(head);
    return {key_head, p.value_head_of(key_head, sibling), part * kUnitValues};
  }
};

// The squared length of a key that was normalised, and then rounded to 16 bits, is this close to
// one.
inline constexpr float kUnitKeyError = 0x1p-5F;

// The chunks [first_chunk, cut) from which a block finds the state at its cut. Unless the window is
// linked, the state before them is the initial one if first_chunk is 0, and else taken as zero. The
// block before the cut knows the true state, and marks the window if that was a mistake.
struct Window {
  enum Kind : int8_t {
    kReplayed,    // the block runs through them itself; it may be empty
    kSummarised,  // the block folds summaries of them
    kLinked,      // the same, after those of the previous team's window, which ends at first_chunk
  };
  Kind kind;
  bool takes_unit_keys;  // as given; the block before checks that too
  int16_t gain;          // a bound on log2 of what the window leaves of a state
  int first_chunk;
  int drops_too_much;

  __device__ __forceinline__ bool drops_history() const {
    return kind != kLinked && first_chunk > 0;
  }
};

// A run of chunks maps the transposed state as Z -> Z diag(kept) + Z M + N. A key's `kept` is the
// run's decay, or zero if the run has mostly erased that key. M is then the smaller of its two
// possible forms, so that its rounding neither spoils a state that is kept nor keeps an erased one.
// M and N have the operands' type. In float16, every 16 rows of M and every row of N have a power
// of two.
struct Summary {
  using Matrix = PackedFrag[kStateWarps][kMaxKeyDim / kFragSide];
  Matrix m;
  Matrix n;
  float kept[kMaxKeyDim];
  float n_scales[kUnitValues];
  alignas(16) float m_scales[kStateWarps];
};

// The summaries that lead to a block's cut.
struct Folds {
  int first;
  int end;
  bool from_initial_state;
};

// Of a batch with more, the scan finds each block's share on a Line, and none is relayed.
inline constexpr int kMostMixedSequences = 512;

// From the plan kernel, or without one from the scan's last block.
struct MixPlan {
  schedule::Mix mix;
  int sequences[kMaxBlocks];  // those that are relayed
};

// Up to two summaries for each block follow it, or a relay's rings.
struct alignas(256) Workspace {
  MixPlan uncut;
  bool is_uncut;               // from the plan kernel; `uncut` then holds
  Cut cuts[kMaxBlocks + 1];    // for each team; from the plan kernel
  Window windows[kMaxBlocks];  // for each block; from the plan kernel
  Folds folds[kMaxBlocks];     // for each block; from the summary kernel
  // For each block and value column, the exponent of the state where the next window starts.
  int16_t watched[kMaxBlocks][kUnitValues];

  __device__ __forceinline__ Summary* summaries() { return reinterpret_cast<Summary*>(this + 1); }
};

}  // namespace gdn::cuda::hopper
