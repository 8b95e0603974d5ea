// A forward task with outputs takes its chunks in *runs*. A run ends at a segment's border if the
// call saves, and else at a checkpoint; also at the watched token, and at the task's end.
#pragma once

#include "cuda/chunk/sm80/schedule/tasks.cuh"

namespace gdn::cuda::portable {

// The first token of the task after `token` at which a run ends.
__device__ __forceinline__ int end_of_run(const RuleProblem& p, const Task& task, int token) {
  uint32_t end = task.watched > token ? task.watched : task.span.length;
  if (p.saved != nullptr || p.slots.checkpoint_columns > 0) {
    const uint32_t interval = p.saved != nullptr ? kSegment : p.slots.interval_of(task.sequence);
    end = min(end, token + interval - (task.skipped + token) % interval);
  }
  return min(end, task.span.length);
}

// Stores the state after the run from `token` to `end`, if that is a checkpoint or the final state.
template <class State>
__device__ __forceinline__ void store_after_run(State& state, const RuleProblem& p,
                                                const Task& task, int column, int token, int end) {
  int checkpoint = kNoSlot;
  if (p.slots.checkpoint_columns > 0 && end > token) {
    const auto [count, rest] = divide(task.skipped + end, p.slots.interval_of(task.sequence));
    if (rest == 0) checkpoint = p.slots.checkpoint_slot(task.sequence, count - 1);
  }
  const bool ends_sequence =
      end == task.span.length && task.target == Assignment::kFinalState && p.final_state.present();
  const int final_slot = ends_sequence ? p.slots.write_slot(task.sequence) : kNoSlot;
#pragma unroll 1
  for (int i = 0; i < 2; ++i) {
    if (const int slot = i == 0 ? checkpoint : final_slot; slot != kNoSlot)
      state.store(p, i == 0 ? p.checkpoint_state : p.final_state, slot, task, column);
  }
}

}  // namespace gdn::cuda::portable
