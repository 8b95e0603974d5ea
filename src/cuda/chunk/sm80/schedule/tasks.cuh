// What one block of a scan does, in each phase of schedule.hpp. One warp works out the tasks, each
// while the one before it is loading, and leaves them in shared memory.
#pragma once

#include "cuda/chunk/sm80/scan/strips.cuh"
#include "cuda/chunk/sm80/schedule/workspace.cuh"

namespace gdn::cuda::portable {

inline constexpr int kNoToken = -1;

// An Assignment with its tokens and slot found.
struct Task {
  int sequence;  // negative after the last task
  int head;
  int first_value;
  int source;
  int target;
  int read_slot;
  Span span;    // of the task, not of its sequence
  int skipped;  // the sequence's tokens before the span
  int first_segment;

  // If the next block starts from a window that leaves out history: the token of the span at which
  // that window's `far` lies, a bound on log2 of what the window leaves of a state, and the entry
  // of Plan::mistaken for this strip.
  int watched;
  float gain;
  int mark;

  __device__ __forceinline__ bool has_outputs() const { return target < 0; }
};

// How far a block has got. Each phase gives the cursor a meaning of its own.
struct Progress {
  int cursor;
  bool started;
};

template <bool kReversed>
class TaskFinder {
 public:
  __device__ __forceinline__ TaskFinder(const RuleProblem& p, const Division& division,
                                        Progress progress = {})
      : p_(p), division_(division), started_(progress.started), cursor_(progress.cursor) {}

  __device__ __forceinline__ Progress progress() const { return {cursor_, started_}; }

  // Called by a whole warp.
  __device__ __forceinline__ void find_next(Task& result) {
    Assignment run{
        .end = kToTheEnd, .source = Assignment::kInitialState, .target = Assignment::kFinalState};
    Task task{.sequence = -1, .watched = kNoToken};
    const Phase phase = division_.phase;
    const bool found = phase == Phase::kWhole       ? next_whole(run)
                       : phase == Phase::kSummaries ? next_summary(run)
                       : phase == Phase::kStretches ? next_of_stretch(run, task)
                                                    : next_repair(run);
    started_ = true;
    if (found) resolve(run, task);
    if (lane_id() == 0) result = task;
  }

 private:
  static constexpr int kToTheEnd = kMaxTokens;

  __device__ __forceinline__ Divisor::Result seat_and_strip() const {
    return divide(blockIdx.x, division_.strips);
  }

  __device__ __forceinline__ int initial_source(int leader) const {
    const int block = leader * division_.strips + seat_and_strip().remainder;
    return division_.stashes ? division_.summary_images() + block : Assignment::kInitialState;
  }

  // The cursor has a bit for each sequence that is left.
  __device__ __forceinline__ bool next_whole(Assignment& run) {
    const auto [row, head] = divide(seat_and_strip().quotient, p_.value_heads);
    if (!started_)
      cursor_ = StripGrid::busy_sequences(p_, division_.writes_states, row, division_.rows);
    if (cursor_ == 0) return false;
    run.sequence = row + division_.rows * (__ffs(cursor_) - 1);
    run.head = head;
    run.first_value = seat_and_strip().remainder * division_.columns;
    cursor_ &= cursor_ - 1U;
    return true;
  }

  // The list is dealt out forwards and backwards in turn. The cursor counts those rounds.
  __device__ __forceinline__ bool next_summary(Assignment& run) {
    const int index =
        cursor_ * gridDim.x + (cursor_ % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    ++cursor_;
    run = division_.assignments[min(index, division_.all_images() - 1)];
    return index < division_.plan->assignment_count;
  }

  // The cursor is a chain.
  __device__ __forceinline__ bool next_of_stretch(Assignment& run, Task& task) {
    const Plan& plan = *division_.plan;
    const auto [seat, strip] = seat_and_strip();
    const auto [team, sibling] = divide(seat, division_.siblings);
    const Cut first = plan.cuts[team];
    const Cut last = plan.cuts[team + 1];
    const Window before = plan.windows[seat];
    const Window after = plan.windows[min(seat + division_.siblings, division_.seats() - 1)];
    const int end = last.chain + (last.chunk > 0);
    const int chain = next_with_work(started_ ? cursor_ + 1 : first.chain, end);
    cursor_ = chain;
    if (chain >= end) return false;

    const auto [sequence, track] = divide(chain, division_.shape.tracks);
    run.sequence = sequence;
    run.head = division_.head_of(p_, track, sibling);
    run.first_value = strip * division_.columns;
    if (chain == last.chain) {
      (kReversed ? run.begin : run.end) = after.cut;
      run.source = initial_source(after.leader);
      run.target = Assignment::kNowhere;
    }
    if (chain == first.chain && first.chunk > 0) {
      (kReversed ? run.end : run.begin) = before.cut;
      run.source = before.end_image - division_.strips + strip;
    }
    if (chain == last.chain && after.kind == Window::kFromZero) {
      float gain = 0;
#pragma unroll 1
      for (int image = after.first_image + lane_id(); image < after.end_image; image += kWarpSize)
        gain += division_.gains[image];
      task.watched = after.far - run.begin;
      task.gain = warp_sum(gain);
      task.mark = after.leader * division_.strips + strip;
    }
    return true;
  }

  // The first chain from this one on that has work; at least `end` if none before that has.
  __device__ __forceinline__ int next_with_work(int chain, int end) const {
    const int tracks = division_.shape.tracks;
#pragma unroll 1
    for (int first = divide(chain, tracks).quotient; first * tracks < end; first += kWarpSize) {
      const int mine = first + lane_id();
      const unsigned found = __ballot_sync(
          kAllLanes, mine < p_.sequences && chain_width(p_, division_.writes_states, mine) > 0);
      if (found != 0) return max(chain, (first + __ffs(static_cast<int>(found)) - 1) * tracks);
    }
    return end;
  }

  __device__ __forceinline__ bool next_repair(Assignment& run) const {
    if (started_ || division_.plan->mistaken[blockIdx.x] == 0) return false;
    const auto [seat, strip] = seat_and_strip();
    run.sequence = division_.plan->windows[seat].sequence;
    run.head = division_.plan->windows[seat].head;
    run.first_value = strip * division_.columns;
    run.source = initial_source(seat);
    return true;
  }

  // The plan took the offsets as they are. If they are impossible, the sequence may be shorter.
  __device__ __forceinline__ void resolve(const Assignment& run, Task& task) const {
    CheckedSequence checked{};
    if constexpr (kReversed) {
      checked = {span_of(p_, run.sequence), run.sequence, false};
    } else {
      checked = check_sequence(p_, run.sequence);
    }
    const bool is_padding = checked.read_slot == kNoSlot;
    const int length = is_padding ? 0 : checked.span.length;
    const int begin = min(run.begin, length);
    task.sequence = run.sequence;
    task.head = run.head;
    task.first_value = run.first_value;
    task.source = run.source;
    if (run.source == Assignment::kInitialState &&
        (is_padding || !p_.slots.reads_state(run.sequence)))
      task.source = Assignment::kZero;
    if (checked.broken && run.source != Assignment::kIdentity) task.source = Assignment::kNaN;
    task.target = is_padding ? Assignment::kNowhere : run.target;
    task.read_slot = checked.read_slot;
    task.span = {checked.span.batch, checked.span.begin + begin, min(run.end, length) - begin};
    task.skipped = run.begin;
    task.first_segment = first_segment(p_, run.sequence) + run.begin / kSegment;
  }

  const RuleProblem& p_;
  const Division& division_;
  bool started_;
  int cursor_;
};

// It lives in shared memory. Every task must have a barrier of the whole block, which then also
// publishes the next task, and frees the place of the one before.
class TaskQueue {
 public:
  // The whole work of the warp that finds the tasks.
  template <bool kReversed, class Function>
  __device__ __forceinline__ void lead(const RuleProblem& p, const Division& division,
                                       Function run) {
    TaskFinder<kReversed> finder(p, division);
#pragma unroll 1
    for (int place = -1; place < 0 || entries_[place].task.sequence >= 0; place = after(place)) {
      Entry& next = entries_[after(place)];
      finder.find_next(next.task);
      if (lane_id() == 0) next.next_place = after(after(place));
      place < 0 ? barrier_sync(0, blockDim.x) : run(entries_[place].task);
    }
  }

  // That of each other warp.
  template <class Function>
  __device__ __forceinline__ void follow(Function run) const {
    barrier_sync(0, blockDim.x);
#pragma unroll 1
    for (const Entry* entry = entries_; entry->task.sequence >= 0;
         entry = entries_ + entry->next_place)
      run(entry->task);
  }

 private:
  static constexpr int kPlaces = 3;
  __device__ __forceinline__ static int after(int place) {
    return place == kPlaces - 1 ? 0 : place + 1;
  }

  struct Entry {
    Task task;
    int next_place;  // the state warps have no register to spare for counting
  };
  Entry entries_[kPlaces];
};

}  // namespace gdn::cuda::portable
