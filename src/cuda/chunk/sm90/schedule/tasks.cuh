// The tasks of one block of the scan: a task for each chain between the block's two cuts,
// and another after each checkpoint. Each of the producers' warps works them out, and one passes
// them to the consumers.
#pragma once

#include "cuda/chunk/sm90/schedule/mix.cuh"

namespace gdn::cuda::hopper {

// What a block needs only to find its stretch.
struct Planning {
  MixPlanner planner;
  schedule::Mix mix;
  Line<kThreads> line;
};

// Training has no slots.
template <bool kSlots>
class Tasks {
 public:
  // Called by the whole block. `planning` lies where TMA will write afterwards. False if the block
  // has nothing to do.
  __device__ __forceinline__ bool set_up(const ScanParams& params, Planning& planning) {
    const int team = params.teams.size.divide(blockIdx.x).quotient;
    if (threadIdx.x == 0) {
      folds_ = {0, 0, true};
      first_chunk_ = watched_chunk_ = 0;
      watches_keys_ = false;
      fills_padding_ = !params.repairs;
      widest_ = INT32_MAX;
    }
    if (params.repairs) return set_up_repair(params, team);
    bool has_work = true;
    if (params.workspace == nullptr || !set_up_cuts(params, team))
      has_work = set_up_uncut(params, planning, team);
    publish_to_async_units();
    if (!has_work) cudaGridDependencySynchronize();
    return has_work;
  }

  // After the barrier that follows set_up(), so that no producer waits for the fence.
  __device__ __forceinline__ static void admit_relay(const ScanParams& params) {
    if (!is_publisher(params) || warp_id() != 0) return;
    __threadfence();
    __syncwarp();
    cudaTriggerProgrammaticLaunchCompletion();
  }

  // Of the outputs that no sequence computes. In a mix, the relay does.
  __device__ __forceinline__ bool fills_padding() const { return fills_padding_; }

  __device__ __forceinline__ void init_barriers() {
    passed_.init(kWarpSize);
    taken_.init(kStateWarps * kWarpSize);
  }

  // For the consumers. Calls begin(task) and then finish(task) for each, and finish() also for an
  // idle task before them.
  //
  // The two differ only in where their code lies: finish() first, and begin() last. That puts the
  // loops of producers and consumers side by side, which makes float16 faster.
  template <class Begin, class Finish>
  __device__ __forceinline__ void take_each(Begin begin, Finish finish) {
    tasks_.hold(idle_task());
    while (true) {
      const Task& last = tasks_.held();
      finish(last);
      if (last.sequel == Task::kNone) return;
      passed_.wait(last.parity);
      tasks_.copy(passing_);
      taken_.arrive();
      begin(tasks_.held());
    }
  }

  // For the producers. A barrier must come between set_up() and this.
  template <class Function>
  __device__ __forceinline__ void find_each(const ScanParams& params, Function run) {
    tasks_.hold(idle_task());
    Task none{};
    none.sequence = -1;
    sequences_.hold(none);
    int chain = cuts_[0].chain - 1;
    while (true) {
      const Task& last = tasks_.held();
      if (last.sequel == Task::kNone) return;
      Task task =
          kSlots && last.sequel == Task::kSameChain ? rest_of(last) : task_of(params, ++chain);
      if (kSlots && params.uses_slots) stop_at_checkpoint(params.problem.slots, task);
      // One step cannot exchange states of two dtypes, so an idle task goes between them.
      if (task.loads_state() && last.write_slot != kNoSlot &&
          params.incoming_dtype != params.outgoing_dtype(last.write_slot)) {
        task = idle_task();
        --chain;
      }
      task.finished = {last.write_slot, last.unit.head, last.unit.first_value};
      task.parity = last.parity ^ 1;
      const Task& held = tasks_.hold(task);
      if (warp_id() == kPassingWarp) {
        taken_.wait(held.parity);
        copy_task(passing_, held);
        passed_.arrive();
      }
      run(held);
    }
  }

 private:
  static constexpr int kPassingWarp = kStateWarps + 2;

  // Whether this block tells the relay its plan. In a mix, the last block has nothing else to do.
  __device__ __forceinline__ static bool is_publisher(const ScanParams& params) {
    return params.plans_relay() && blockIdx.x == gridDim.x - 1;
  }

  // False if the plan kernel has made none.
  __device__ __forceinline__ bool set_up_cuts(const ScanParams& params, int team) {
    const Workspace& plan = *params.workspace;
    const Cut cut = plan.cuts[team + threadIdx.x % 2];
    const Window window = plan.windows[blockIdx.x];
    const bool is_followed = team + 1 < params.teams.count;
    const Window next = is_followed ? watched_window(params) : Window{};
    if (plan.is_uncut) return false;
    if (threadIdx.x < 2) cuts_[threadIdx.x] = cut;
    const bool folds = window.kind != Window::kReplayed;
    if (folds) cudaGridDependencySynchronize();
    if (threadIdx.x == 0) {
      folds_ = folds ? plan.folds[blockIdx.x] : Folds{0, 0, window.first_chunk == 0};
      first_chunk_ = folds ? cut.chunk : window.first_chunk;
      watched_chunk_ = next.drops_history() ? next.first_chunk : 0;
      watches_keys_ = next.drops_history() && next.takes_unit_keys;
    }
    return true;
  }

  // Whole sequences, less those that a mix relays. False if the relay has this team's
  // multiprocessors.
  __device__ __forceinline__ bool set_up_uncut(const ScanParams& params, Planning& planning,
                                               int team) {
    const int sequences = params.problem.sequences;
    const int tracks = params.shape.tracks;
    const int index = threadIdx.x;
    if (params.knows_lengths) {
      const int each =
          divide(sequences * tracks + params.teams.count - 1, params.teams.count).quotient;
      if (index < 2) cuts_[index] = {min((team + index) * each, sequences * tracks), 0};
      return true;
    }
    if (params.workspace != nullptr && team >= params.workspace->uncut.mix.teams) return false;
    int widest = INT32_MAX;
    int teams = params.teams.count;
    int mine = 0;  // the width of this thread's sequence, if it has only one
    const auto width = [&](int sequence) {
      mine = chain_width(params, sequence);
      return mine <= widest ? mine : 0;
    };
    planning.line.measure(sequences, width);
    __syncthreads();
    // Each thread asks whether the batch could gain from the planner, were its sequence the widest.
    const schedule::Tally bound{sequences, planning.line.length(), mine};
    const bool stands_out = schedule::is_worth_planning(bound, params.shape);
    if (__syncthreads_or(stands_out && sequences <= kMostMixedSequences) != 0) {
      const schedule::Mix& mix = find_mix(params, planning, mine);
      if (team >= mix.teams) return false;
      if (schedule::is_worth_packing(mix.rest)) {
        if (warp_id() == 0) {
          const schedule::Packing packing = planning.planner.pack(params, mix, team);
          if (index < 2) cuts_[index] = {index == 0 ? packing.first() : packing.end(), 0};
        }
        return true;
      }
      widest = mix.rest.widest;
      teams = mix.teams;
      planning.line.measure(sequences, [&](int) { return mine <= widest ? mine : 0; });
      __syncthreads();
    } else if (is_publisher(params)) {
      if (index == 0) params.mix_plan->mix.relay.blocks = 0;
    } else if (params.plans_relay()) {
      cudaTriggerProgrammaticLaunchCompletion();
    }
    if (index < 2)
      cuts_[index] = {
          planning.line.after(sequences, tracks, team + index, teams, width).nearest_chain(), 0};
    return true;
  }

  __device__ __forceinline__ const schedule::Mix& find_mix(const ScanParams& params,
                                                           Planning& planning, int width) {
    planning.planner.note(params, width);
    __syncthreads();
    if (warp_id() == 0) {
      const Workspace* plan = params.workspace;
      const schedule::Mix mix = plan != nullptr ? plan->uncut.mix : planning.planner.choose(params);
      if (is_publisher(params)) planning.planner.publish(params, mix, *params.mix_plan);
      if (lane_id() == 0) {
        planning.mix = mix;
        widest_ = mix.rest.widest;
        fills_padding_ = !mix.relays();
      }
    }
    __syncthreads();
    if (params.plans_relay() && !is_publisher(params)) cudaTriggerProgrammaticLaunchCompletion();
    return planning.mix;
  }

  // The block after a chain's first mistaken window redoes the whole chain.
  __device__ __forceinline__ bool set_up_repair(const ScanParams& params, int team) {
    const Workspace& plan = *params.workspace;
    cudaGridDependencySynchronize();
    if (plan.windows[blockIdx.x].drops_too_much == 0) return false;
    const int chain = plan.cuts[team].chain;
#pragma unroll 1
    for (int back = 1; back < team && plan.cuts[team - back].chain == chain; ++back) {
      if (plan.windows[blockIdx.x - back * params.teams.size.value()].drops_too_much != 0)
        return false;
    }
    if (threadIdx.x == 0) {
      cuts_[0] = {chain, 0};
      cuts_[1] = {chain + 1, 0};
    }
    return true;
  }

  __device__ __forceinline__ static Task idle_task() {
    Task task{};
    task.write_slot = kNoSlot;
    return task;
  }

  // A whole sequence with its states. Its source is kNoSlot if it has no work.
  __device__ __forceinline__ Task with_states(const ScanParams& params, int sequence) const {
    const RuleProblem& p = params.problem;
    const bool pooled = kSlots && params.uses_slots;
    Task task = sequence_task(params, sequence);
    const CheckedSequence checked = check_sequence(p, sequence);
    const bool is_elsewhere = (kSlots && task.span.length < params.fewest_tokens) ||
                              task.end_chunk + schedule::kChainCost > widest_;
    task.span = checked.span;
    task.end_chunk = ceil_div(task.span.length, kChunk);
    task.source = is_elsewhere || (task.end_chunk == 0 && !p.final_state.present())
                      ? kNoSlot
                      : checked.read_slot;
    if (p.initial_state.present() && (!pooled || p.slots.reads_state(sequence)))
      task.start = Task::kInitialState;
    if (checked.broken) task.start = Task::kNaN;
    if (p.final_state.present()) task.write_slot = pooled ? p.slots.write_slot(sequence) : sequence;
    return task;
  }

  // The first sequence from this one on that has work, or one past this block's stretch.
  __device__ __forceinline__ int next_with_work(const ScanParams& params, int sequence) const {
    const int end = min(params.teams.chains_in_sequence.divide(cuts_[1].chain).quotient + 1,
                        params.problem.sequences);
#pragma unroll 1
    for (; sequence < end; sequence += kWarpSize) {
      const int mine = sequence + lane_id();
      const int width = mine < end ? chain_width(params, mine) : 0;
      // With a branch here, ptxas takes the producers' loop to diverge, and runs out of registers.
      const unsigned found = __ballot_sync(kAllLanes, (width > 0) & (width <= widest_));
      if (found != 0) return sequence + __ffs(static_cast<int>(found)) - 1;
    }
    return end;
  }

  // This block's part of a chain. If it has no work, `chain` moves past those like it.
  __device__ __forceinline__ Task task_of(const ScanParams& params, int& chain) {
    const Teams& teams = params.teams;
    const bool is_first = chain == cuts_[0].chain;
    const bool is_last = chain == cuts_[1].chain;
    const int first_output = is_first ? cuts_[0].chunk : 0;
    // One more task, with nothing to do, takes the last final state away.
    if (chain > cuts_[1].chain || (is_last && cuts_[1].chunk <= first_output)) {
      Task task = idle_task();
      task.sequel = Task::kNone;
      return task;
    }
    const auto [sequence, track] = teams.chains_in_sequence.divide(chain);
    if (sequence != sequences_.held().sequence) sequences_.hold(with_states(params, sequence));
    Task task = sequences_.held();
    if (task.source == kNoSlot) {
      chain = next_with_work(params, sequence + 1) * teams.chains_in_sequence.value() - 1;
      return idle_task();
    }
    task.unit = teams.unit(params.problem, track, teams.size.divide(blockIdx.x).remainder);
    // The plan took the offsets as they are. If they are impossible, the chain may be shorter.
    const int chunks = task.end_chunk;
    if (is_first) {
      if (!folds_.from_initial_state && task.start != Task::kNaN) task.start = Task::kZero;
      task.first_summary = folds_.first;
      task.end_summary = folds_.end;
      task.first_chunk = min(first_chunk_, chunks);
      task.first_output_chunk = min(first_output, chunks);
    }
    if (is_last) {
      task.end_chunk = min(cuts_[1].chunk, chunks);
      task.write_slot = kNoSlot;
      task.watched_chunk = watched_chunk_;
      task.watches_keys = watches_keys_;
    }
    const bool follows_cut = first_output > 0 || params.repairs;
    if (task.loads_state() && params.stash != nullptr && (follows_cut || is_last)) {
      task.start = Task::kStashed;
      task.source = blockIdx.x + (follows_cut ? 0 : teams.size.value());
    }
    return task;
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
    const int interval = slots.interval_of(task.sequence) / kChunk;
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
        task.write_slot =
            __shfl_sync(kAllLanes, slots.checkpoints_apart ? flip_pool(slot) : slot, lane);
        return;
      }
    }
  }

  Cut cuts_[2];
  Folds folds_;
  int first_chunk_;
  int watched_chunk_;
  int widest_;  // wider sequences are relayed
  bool watches_keys_;
  bool fills_padding_;
  TaskSlots<> tasks_;
  // Offsets and slots come from device memory, and consecutive chains mostly share them.
  TaskSlots<kStateWarps> sequences_;
  Task passing_;
  Barrier passed_, taken_;
};

}  // namespace gdn::cuda::hopper
