// Cuts a problem into tasks, and deals them to OpenMP threads.
#pragma once

#include <omp.h>

#include <algorithm>

#include "cpu/float_mode.hpp"
#include "cpu/kernel_table.hpp"

namespace gdn::cpu {

// A task for each (row, head, slab of value columns). A row is a sequence, a segment or a chunk.
struct Grid {
  int rows;
  int heads;
  int value_dim;
  int slab_columns;
  int bundle = 1;  // each of `heads` stands for this many
  // Tasks so short that competing for them would cost more than it gains.
  bool deal_evenly = false;

  int slabs() const { return value_dim == 0 ? 1 : ceil_div(value_dim, slab_columns); }
  int64_t tasks() const { return int64_t{rows} * heads * slabs(); }
  int team_size(int threads) const {
    return static_cast<int>(std::clamp<int64_t>(tasks(), 1, threads));
  }

  // Its `sequence` is the row, and its span is unset.
  Task task(int64_t index) const {
    const int first_column = static_cast<int>(index % slabs()) * slab_columns;
    const int64_t unit = index / slabs();
    return {.span = {},
            .sequence = static_cast<int>(unit / heads),
            .head = static_cast<int>(unit % heads),
            .first_column = first_column,
            .columns = std::min(slab_columns, value_dim - first_column),
            .heads = bundle};
  }
};

// When the last thread finishes, counted in value columns. A task's work on q and k costs about 20.
inline int64_t finish_time(const Grid& grid, int threads) {
  return ceil_div(grid.tasks(), threads) * (grid.bundle * grid.slab_columns + 20);
}

// The slabs that finish soonest.
inline Grid slab_grid(int sequences, int heads, int value_dim, int threads, int bundle = 1) {
  Grid best{sequences, heads / bundle, value_dim, round_up(value_dim, kColumnBlock), bundle};
  for (Grid grid = best; grid.slab_columns > 0; grid.slab_columns -= kColumnBlock) {
    if (finish_time(grid, threads) < finish_time(best, threads)) best = grid;
  }
  return best;
}

// A kernel and the tasks that it will run.
template <class Problem>
struct Phase {
  const Kernel<Problem>& kernel;
  const Problem& problem;
  Grid grid;
  int threads;

  size_t scratch_floats() const { return grid.team_size(threads) * kernel.scratch_floats(problem); }

  // `complete(task)` gives a task of the grid its tokens, and returns whether to run it.
  template <class Complete>
  void run(float* scratch, Complete complete) const {
    const size_t floats_each = kernel.scratch_floats(problem);
    const int64_t tasks = grid.tasks();
#pragma omp parallel num_threads(grid.team_size(threads))
    {
      const KernelFloatMode mode;
      const auto run_task = [&](int64_t index) {
        Task task = grid.task(index);
        if (complete(task)) kernel.run(problem, task, scratch + omp_get_thread_num() * floats_each);
      };
      if (grid.deal_evenly) {
#pragma omp for schedule(static) nowait
        for (int64_t index = 0; index < tasks; ++index) run_task(index);
      } else {
#pragma omp for schedule(dynamic) nowait
        for (int64_t index = 0; index < tasks; ++index) run_task(index);
      }
    }
  }
};

}  // namespace gdn::cpu
