// How a portable scan is spread over the GPU. schedule/cost_model.hpp defines units, teams and
// chains. A unit here is a strip: 64 value columns of one head, or 128 if it is *wide*. A team has
// all the strips of a few sibling heads, and a *seat* is the blocks of a team that serve one head.
//
// Whole sequences take one launch of the scan. Cuts take six kernels:
//
//   plan.cu     places the cuts, and finds the window before each from the gates
//   pieces.cu   divides the windows into pieces, and lists the runs that summarise them
//   the scan    Phase::kSummaries: runs those, each into an *image* of a strip's state
//   fold.cu     folds the summaries into the state at each cut
//   the scan    Phase::kStretches: runs from cut to cut, and checks what each window left out
//   the scan    Phase::kRepairs: redoes without cuts each strip that failed that check
#pragma once

#include <string>

#include "cuda/runtime/launch_site.hpp"
#include "cuda/schedule/cost_model.hpp"

namespace gdn::cuda::portable {

struct Plan;

inline constexpr int kWideKeyDim = 128;  // what wide strips pad K to

enum class Phase { kWhole, kSummaries, kStretches, kRepairs };

// What the kernels of one scan know of its schedule.
struct Division {
  Phase phase;
  bool reversed;
  bool writes_states;  // so that even an empty sequence has work
  bool stashes;        // a chain may overwrite its initial state, so cut ones read a copy
  bool is_bfloat16;    // the products are
  // Above zero, a block may join its strip to the next if the lengths favour wide ones. It is then
  // a wide step's time over a narrow one's.
  float widening;
  int columns;      // of a strip
  int strips;       // of a head
  int key_strips;   // that hold a K x K matrix
  int image_frags;  // in an image
  int key_frags;    // in a row of an image
  int siblings;     // seats in a team
  int rows;         // of a StripGrid, for whole sequences
  schedule::Shape shape;
  schedule::Costs costs;

  // The workspace; null for whole sequences.
  Plan* plan;
  struct Assignment* assignments;  // the runs of Phase::kSummaries
  float* gains;                    // for each image; see Task::gain
  struct ImageFrag* images;

  GDN_HOST_DEVICE int seats() const { return shape.teams() * siblings; }
  GDN_HOST_DEVICE int blocks() const { return seats() * strips; }
  // Room for one piece of every window, and half as many again. The stash follows, with an image
  // for each block.
  GDN_HOST_DEVICE int summary_images() const { return seats() * (strips + key_strips) * 3 / 2; }
  GDN_HOST_DEVICE int all_images() const { return summary_images() + (stashes ? blocks() : 0); }

  GDN_HOST_DEVICE int head_of(const RuleProblem& p, int track, int sibling) const {
    const int index = track * siblings + sibling;
    const int group = p.value_heads / p.key_heads;
    return p.value_head_of(index / group, index % group);
  }
};

// What the choice of a schedule needs to know beside the problem.
struct ScanTraits {
  bool reversed = false;
  bool writes_states = false;
  bool two_planes = false;   // products are Bf16x2
  bool is_bfloat16 = false;  // they are BFloat16, as a wide strip needs
  bool channel_gates = false;
};

class ScanSchedule {
 public:
  ScanSchedule(const RuleProblem& p, const ScanTraits& traits, int device, bool has_workspace);

  size_t workspace_bytes(const RuleProblem& p) const;
  std::string description() const;

  // start_scan(division, blocks) starts the scan's kernel.
  template <class Function>
  void start(const RuleProblem& p, const Launch& launch, Function start_scan) const {
    Division division = division_;
    const auto start_phase = [&](Phase phase, int64_t blocks) {
      division.phase = phase;
      start_scan(division, blocks);
    };
    if (!cuts_) return start_phase(Phase::kWhole, whole_blocks_);
    carve(division, launch.workspace);
    start_plan(p, division, launch);
    start_pieces(division, launch);
    start_phase(Phase::kSummaries, division.shape.blocks);
    start_folds(p, division, launch);
    start_phase(Phase::kStretches, division.blocks());
    start_phase(Phase::kRepairs, division.blocks());
  }

 private:
  // Points the division into the workspace, and returns the bytes that it takes.
  static size_t carve(Division& division, void* workspace);

  static void start_plan(const RuleProblem& p, const Division& division, const Launch& launch);
  static void start_pieces(const Division& division, const Launch& launch);
  static void start_folds(const RuleProblem& p, const Division& division, const Launch& launch);

  Division division_{};
  bool cuts_ = false;
  bool knows_lengths_;
  int64_t whole_blocks_;
};

}  // namespace gdn::cuda::portable
