// The tasks of one block of the main kernel: a task for each chain between the block's two cuts,
// and another after each checkpoint. Every warp works them out for itself.
#pragma once

#include "cuda/hopper/pipeline.cuh"

namespace gdn::cuda::hopper {

// Training has no slots.
template <bool kSlots>
class Stretch {
 public:
  // Called by the whole block.
  __device__ __forceinline__ void set_up(const RecurrenceParams& params) {
    const int team = params.teams.size.divide(blockIdx.x).quotient;
    const int index = threadIdx.x;
    const Workspace* plan = params.workspace;
    if (index < 2) {
      cuts_[index] =
          plan != nullptr
              ? plan->cuts[team + index]
              : Line(params.problem, params.teams).after(team + index, params.teams.count).at_end;
    }
    const Window window = plan != nullptr ? plan->windows[blockIdx.x] : Window{};
    const bool folds = window.kind != Window::kReplayed;
    if (folds) cudaGridDependencySynchronize();
    if (index == 0) {
      folds_ = folds ? plan->folds[blockIdx.x] : Folds{0, 0, window.first_chunk == 0};
      first_chunk_ = folds ? cuts_[0].chunk : window.first_chunk;
    }
    __syncthreads();
  }

  template <class Function>
  __device__ __forceinline__ void for_each_task(const RecurrenceParams& params, Function run) {
    tasks_.hold(idle_task());
    int chain = cuts_[0].chain - 1;
    do {
      const Task& last = tasks_.held();
      Task task;
      if (kSlots && last.sequel == Task::kSameChain) {
        task = rest_of(last);
      } else {
        task = task_of(params, ++chain);
        if (kSlots && params.uses_slots && task.sequel != Task::kNone)
          apply_slots(params.problem.slots, task);
      }
      if (kSlots && params.uses_slots) stop_at_checkpoint(params.problem.slots, task);
      // One step cannot exchange states of two dtypes, so an idle task goes between them.
      if (task.loads_state() && last.write_slot != kNoSlot &&
          params.incoming_dtype != params.problem.final_state.dtype) {
        task = idle_task();
        --chain;
      }
      task.finished = {last.write_slot, last.unit.head, last.unit.first_value};
      run(tasks_.hold(task));
    } while (tasks_.held().sequel != Task::kNone);
  }

 private:
  __device__ __forceinline__ static Task idle_task() {
    Task task{};
    task.write_slot = kNoSlot;
    return task;
  }

  // This block's part of a chain, as if each sequence had a state of its own.
  __device__ __forceinline__ Task task_of(const RecurrenceParams& params, int chain) const {
    const ForwardProblem& p = params.problem;
    const bool is_first = chain == cuts_[0].chain;
    const bool is_last = chain == cuts_[1].chain;
    const int first_output = is_first ? cuts_[0].chunk : 0;
    // One more task, with nothing to do, takes the last final state away.
    if (chain > cuts_[1].chain || (is_last && cuts_[1].chunk <= first_output)) {
      Task task = idle_task();
      task.sequel = Task::kNone;
      return task;
    }
    Task task = chain_task(params, chain, params.teams.size.divide(blockIdx.x).remainder);
    task.source = task.sequence;
    if (p.initial_state.present() && (!is_first || folds_.from_initial_state)) {
      task.start = Task::kInitialState;
      if (params.stash != nullptr && (first_output > 0 || is_last)) {
        task.start = Task::kStashed;
        task.source = blockIdx.x + (first_output > 0 ? 0 : params.teams.size.value());
      }
    }
    if (is_first) {
      task.first_summary = folds_.first;
      task.end_summary = folds_.end;
      task.first_chunk = first_chunk_;
      task.first_output_chunk = first_output;
    }
    if (is_last) {
      task.end_chunk = cuts_[1].chunk;
    } else if (p.final_state.present()) {
      task.write_slot = task.sequence;
    }
    return task;
  }

  __device__ __forceinline__ static void apply_slots(const StateSlots& slots, Task& task) {
    const int read_slot = slots.read_slot(task.sequence);
    if (task.start == Task::kInitialState) task.source = read_slot;
    if (!slots.reads_state(task.sequence)) task.start = Task::kZero;
    if (task.write_slot != kNoSlot) task.write_slot = slots.write_slot(task.sequence);
    if (read_slot == kNoSlot) task = idle_task();
  }

  // What a checkpoint cut off a task.
  __device__ __forceinline__ static Task rest_of(Task task) {
    task.start = Task::kHeld;
    task.sequel = Task::kNextChain;
    task.first_summary = task.end_summary;
    task.first_chunk = task.first_output_chunk = task.end_chunk;
    task.end_chunk = task.rest.end_chunk;
    task.write_slot = task.rest.write_slot;
    return task;
  }

  // Ends the task at the first checkpoint that follows one of its output chunks and has a slot.
  __device__ __forceinline__ static void stop_at_checkpoint(const StateSlots& slots, Task& task) {
    if (slots.checkpoint_columns == 0 || task.first_output_chunk >= task.end_chunk) return;
    const int interval = slots.checkpoint_interval / kChunk;
    const int end = min(divide(min(task.end_chunk, task.span.length / kChunk), interval).quotient,
                        slots.checkpoint_columns);
#pragma unroll 1
    for (int first = divide(task.first_output_chunk, interval).quotient; first < end;
         first += kWarpSize) {
      const int column = first + lane_id();
      const int slot = column < end ? slots.checkpoint_slot(task.sequence, column) : kNoSlot;
      if (const unsigned found = __ballot_sync(kAllLanes, slot != kNoSlot); found != 0) {
        const int lane = __ffs(static_cast<int>(found)) - 1;
        const int stop = (first + lane + 1) * interval;
        if (stop < task.end_chunk || task.write_slot != kNoSlot) task.sequel = Task::kSameChain;
        task.rest = {task.end_chunk, task.write_slot};
        task.end_chunk = stop;
        task.write_slot = __shfl_sync(kAllLanes, slot, lane);
        return;
      }
    }
  }

  Cut cuts_[2];
  Folds folds_;
  int first_chunk_;
  TaskSlots tasks_;
};

}  // namespace gdn::cuda::hopper
