// The two kernels that run the recurrence. Both are one persistent block for each multiprocessor,
// built from the warp roles of pipeline.cuh.
//
// No block ever waits for another of the same kernel, so any number of them may be resident.
#pragma once

#include "cuda/common/launch.hpp"
#include "cuda/common/padding.cuh"
#include "cuda/hopper/carrier.cuh"
#include "cuda/hopper/pieces.cuh"
#include "cuda/hopper/preparer.cuh"

namespace gdn::cuda::hopper {

// Blocks 2 i and 2 i + 1 find N and M of the same pieces, and so read the same keys together.
class SummaryWork {
 public:
  static constexpr bool kOutputs = false;

  __device__ __forceinline__ void set_up(const ForwardParams& params) {
    cudaGridDependencySynchronize();
    // From here on the plan is complete, and the main kernel may read it without waiting.
    cudaTriggerProgrammaticLaunchCompletion();
    pieces_.plan(params);
  }

  template <class Preparer>
  __device__ __forceinline__ void prepare(const ForwardParams& params, Preparer& preparer) {
    for_each_job([&](int piece, bool is_m) {
      preparer.run(tasks_.hold(pieces_.task(params, piece, is_m)));
    });
  }

  template <class Carrier>
  __device__ __forceinline__ void carry(const ForwardParams& params, Carrier& carrier) {
    for_each_job([&](int piece, bool is_m) {
      const Task& task = tasks_.hold(pieces_.task(params, piece, is_m));
      is_m ? carrier.start_from_identity() : carrier.start_from_zero();
      float decay = 1.0F;
      for (int chunk = task.first_chunk; chunk < task.end_chunk; ++chunk) {
        decay *= carrier.template advance<false>();
      }
      carrier.store_summary(params.workspace->summaries[piece], is_m, decay);
    });
  }

 private:
  template <class Function>
  __device__ __forceinline__ void for_each_job(Function run) const {
    for (int job = blockIdx.x; job < 2 * pieces_.count(); job += gridDim.x)
      run(job / 2, job % 2 == 1);
  }

  Pieces pieces_;
  TaskSlots tasks_;
};

// A block's stretch of the line: outputs and final states.
class MainWork {
 public:
  static constexpr bool kOutputs = true;

  __device__ __forceinline__ void set_up(const ForwardParams& params) {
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

  template <class Preparer>
  __device__ __forceinline__ void prepare(const ForwardParams& params, Preparer& preparer) {
    for_each_task(params, [&](const Task& task) { preparer.run(task); });
    preparer.drain();
    constexpr int kWarps = 2 * kWarpgroupWarps;
    zero_padding_rows(params.problem, blockIdx.x * kWarps + warp_id() % kWarps, gridDim.x * kWarps);
    // The stream's next work must not overtake the summary kernel.
    cudaGridDependencySynchronize();
  }

  template <class Carrier>
  __device__ __forceinline__ void carry(const ForwardParams& params, Carrier& carrier) {
    for_each_task(params, [&](const Task& task) {
      if (task.exchanges_states()) {
        carrier.exchange_states(params.keys_inner, task.start == Task::kInitialState);
      } else {
        carrier.start_from_zero();
      }
      for (int index = task.first_summary; index < task.end_summary; ++index) carrier.fold();
      if (task.first_chunk < task.end_chunk) carrier.fit_operand_range();
      for (int chunk = task.first_chunk; chunk < task.first_output_chunk; ++chunk) {
        carrier.template advance<false>();
      }
      for (int chunk = task.first_output_chunk; chunk < task.end_chunk; ++chunk) {
        carrier.template advance<true>();
      }
    });
  }

 private:
  template <class Function>
  __device__ __forceinline__ void for_each_task(const ForwardParams& params, Function run) {
    for (int chain = cuts_[0].chain;; ++chain) {
      const bool is_first = chain == cuts_[0].chain;
      const bool is_last = chain == cuts_[1].chain;
      // One more task, with nothing to do, takes the last final state away.
      const bool is_past =
          chain > cuts_[1].chain || (is_last && cuts_[1].chunk <= (is_first ? cuts_[0].chunk : 0));
      Task task{};
      if (!is_past) {
        task = chain_task(params, chain, params.teams.size.divide(blockIdx.x).remainder);
        if (is_last) task.end_chunk = cuts_[1].chunk;
        if (is_first) {
          if (!folds_.from_initial_state) task.start = Task::kZero;
          task.first_summary = folds_.first;
          task.end_summary = folds_.end;
          task.first_chunk = first_chunk_;
          task.first_output_chunk = cuts_[0].chunk;
        }
      }
      if (!is_first && params.problem.final_state.present()) {
        const Task& last = tasks_.held();
        task.finished = {last.end_chunk * kChunk >= last.span.length, last.sequence, last.unit.head,
                         last.unit.first_value};
      }
      run(tasks_.hold(task));
      if (chain > cuts_[1].chain || (chain == cuts_[1].chain && tasks_.held().end_chunk == 0))
        return;
    }
  }

  Cut cuts_[2];
  Folds folds_;
  int first_chunk_;
  TaskSlots tasks_;
};

template <class Work>
struct RecurrenceShared {
  Stage stages[kStages];
  GateWarp gates[2];
  Work work;
};

template <class P, int kKeyBlocks, class Work>
__global__ void __launch_bounds__(kThreads, 1)
    recurrence_kernel(const __grid_constant__ ForwardParams params) {
  static_assert(sizeof(RecurrenceShared<Work>) <= 227 * 1024);
  auto& shared = shared_storage<RecurrenceShared<Work>>();
  const int warp = warp_id();
  if (warp == 1 && is_elected()) {
#pragma unroll
    for (Stage& stage : shared.stages) {
      stage.outgoing = Outgoing::kNothing;
      stage.loaded.init(1 + kWarpSize);
      stage.t_ready.init(1 + kWarpgroupThreads);
      stage.p_ready.init(kWarpgroupThreads);
      stage.done.init(kStateWarps * kWarpSize);
    }
    publish_to_async_units();
  }
  if (warp == 2 && params.aligned_inputs && is_elected()) {
    prefetch_map(params.k);
    prefetch_map(params.q);
    prefetch_map(params.v);
    prefetch_map(params.o);
    if (params.aligned_state) prefetch_map(params.initial_state);
  }
  shared.work.set_up(params);

  if (warp < kStateWarps) {
    grow_registers<kCarrierRegisters>();
    Carrier<P, kKeyBlocks> carrier(shared.stages, warp);
    shared.work.carry(params, carrier);
  } else {
    shrink_registers<kPreparerRegisters>();
    Preparer<P, kKeyBlocks, Work::kOutputs> preparer(
        params, shared.stages, shared.gates, warp / kWarpgroupWarps % 2, warp % kWarpgroupWarps);
    shared.work.prepare(params, preparer);
    wait_for_copies<0>();
  }
}

template <class P, int kKeyBlocks>
void start_padded(const ForwardParams& params, const Launch& launch) {
  const int blocks = params.teams.blocks();
  const bool planned = params.workspace != nullptr;
  if (planned) {
    start<recurrence_kernel<P, kKeyBlocks, SummaryWork>>(
        {blocks, kThreads, sizeof(RecurrenceShared<SummaryWork>), true}, launch, params);
  }
  start<recurrence_kernel<P, kKeyBlocks, MainWork>>(
      {blocks, kThreads, sizeof(RecurrenceShared<MainWork>), planned}, launch, params);
}

template <class P>
void start_recurrence(const ForwardParams& params, const Launch& launch) {
  if (params.problem.key_dim <= kTileSide) return start_padded<P, kTileBlocks>(params, launch);
  start_padded<P, 2 * kTileBlocks>(params, launch);
}

}  // namespace gdn::cuda::hopper
