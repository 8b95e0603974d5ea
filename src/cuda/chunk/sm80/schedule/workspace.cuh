// What the kernels of a scan with cuts pass to each other; see schedule.hpp.
#pragma once

#include "core/saved_layout.hpp"
#include "cuda/chunk/sm80/schedule/schedule.hpp"
#include "cuda/schedule/line.cuh"

namespace gdn::cuda::portable {

inline constexpr int kPlanThreads = 256;
inline constexpr int kMostSeats = kPlanThreads - 1;
// A cut lies between two segments, and a window or a piece is a multiple of this many tokens.
inline constexpr int kWindowStep = 32;
inline constexpr int kMostMeasured = kWarpSize;  // sequences; see Division::widening
inline constexpr int kStartCost = 4;             // a chain's width less its chunks

// The tokens from `far` to a seat's cut, from which its state there is found. Both are counted from
// the sequence's first token, so `far` is the larger in a reverse scan.
struct Window {
  enum Kind : int {
    kNone,       // the seat starts at the beginning of a chain
    kFromStart,  // `far` is where the chain begins
    kFromZero,   // the gates have decayed what came before `far`, which is left out
    kLinked,     // `far` is the previous cut
  };
  Kind kind;
  int sequence;
  int head;
  int far;
  int cut;
  int leader;  // the seat that has this head's first cut in the chain
  // Each piece has the images of its M and then those of its N. Only a linked window needs the
  // first piece's M. Folding replaces each N with the state after its piece.
  int first_image;
  int end_image;
};

// A run of one strip.
struct Assignment {
  enum Source : int { kInitialState = -1, kZero = -2, kIdentity = -3, kNaN = -4 };
  enum Target : int { kFinalState = -1, kNowhere = -2 };
  int sequence;
  int head;
  int first_value;  // from the identity, the first key
  int begin;        // tokens of the sequence; `end` may lie past its last
  int end;
  int source;  // a Source or an image
  int target;  // a Target; or an image, and then the run has no outputs
};

// Pieces that follow each other. The first has only an N, and each of the others an M and an N.
struct Folds {
  int first_image;
  int count;  // of the others
};

struct Plan {
  Cut cuts[kMostSeats + 1];    // for each team; from the plan kernel
  Window windows[kMostSeats];  // for each seat; from that and the pieces kernel
  int mistaken[kMostSeats];  // for each block of a leader: a window of its chain left out too much
  int assignment_count;
  int fold_count;
  Folds folds[kMostSeats];
};

// A fragment of an image. In a state or an N it is float32. In an M it is a right operand in
// Bf16x2.
struct ImageFrag {
  uint4 half[2][kWarpSize];

  template <class Registers>
  __device__ __forceinline__ void store(const Registers& registers) {
    uint4 words[2];
    static_assert(sizeof(words) == sizeof(registers));
    memcpy(words, &registers, sizeof(words));
    half[0][lane_id()] = words[0];
    half[1][lane_id()] = words[1];
  }

  template <class Registers>
  __device__ __forceinline__ Registers load() const {
    const uint4 words[] = {half[0][lane_id()], half[1][lane_id()]};
    Registers registers;
    memcpy(&registers, words, sizeof(registers));
    return registers;
  }
};

// A row of fragments, counted from the top of an image. The rows go on through the next images.
__device__ __forceinline__ ImageFrag* image_row(const Division& division, int image, int row) {
  return division.images + image * division.image_frags + row * division.key_frags;
}

// The steps of the busiest block, for whole sequences with this many strips to a head. Their widths
// add up to `sum`.
GDN_HOST_DEVICE inline float load_of_whole(const RuleProblem& p, const Division& division,
                                           int strips, int widest, int64_t sum) {
  const float waves =
      static_cast<float>(p.value_heads * strips) / static_cast<float>(division.shape.blocks);
  const bool are_equal = sum == int64_t{widest} * p.sequences;
  return are_equal ? ceilf(waves * p.sequences - 1e-3F) * widest
                   : fmaxf(ceilf(waves - 1e-3F) * widest, waves * sum);
}

// The same, in narrow steps, if each two strips are joined.
GDN_HOST_DEVICE inline float load_if_widened(const RuleProblem& p, const Division& division,
                                             int widest, int64_t sum) {
  return division.widening * load_of_whole(p, division, ceil_div(division.strips, 2), widest, sum);
}

// Whether they are, which every warp of the scan finds for itself.
__device__ __forceinline__ bool joins_strips(const RuleProblem& p, const Division& division) {
  if (division.widening == 0) return false;
  const int mine =
      lane_id() < p.sequences ? ceil_div(span_of(p, lane_id()).length, kChunk) + kStartCost : 0;
  const int widest = __reduce_max_sync(kAllLanes, mine), sum = __reduce_add_sync(kAllLanes, mine);
  return load_if_widened(p, division, widest, sum) <
         load_of_whole(p, division, division.strips, widest, sum);
}

// The width of a sequence's chains; zero if they have no work.
__device__ __forceinline__ int chain_width(const RuleProblem& p, bool writes_states, int sequence) {
  const int chunks = ceil_div(span_of(p, sequence).length, kChunk);
  const bool skipped = p.slots.read_slot(sequence) == kNoSlot;
  return skipped || (chunks == 0 && !writes_states) ? 0 : chunks + kStartCost;
}

}  // namespace gdn::cuda::portable
