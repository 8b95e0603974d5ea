// Cuts a problem into tasks and deals them to OpenMP threads.
#include "cpu/backend.hpp"

#include <omp.h>

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "core/error.hpp"
#include "cpu/float_mode.hpp"

namespace gdn::cpu {
namespace {

// A task for each (row, head, slab of value columns). A row is a sequence or a chunk.
struct Grid {
  int rows;
  int heads;
  int value_dim;
  int slab_columns;

  int slabs() const { return value_dim == 0 ? 1 : ceil_div(value_dim, slab_columns); }
  int64_t tasks() const { return int64_t{rows} * heads * slabs(); }
};

// Every slab repeats the work on q and k, so columns are split only to occupy idle threads.
Grid recurrent_grid(int sequences, int heads, int value_dim, int threads) {
  const int slabs = ceil_div(threads, std::max(1, sequences * heads));
  const int blocks = ceil_div(value_dim, kColumnBlock);
  return {sequences, heads, value_dim, ceil_div(blocks, slabs) * kColumnBlock};
}

Grid grid_of(const ForwardProblem& p, int threads) {
  return recurrent_grid(p.sequences, p.value_heads, p.value_dim, threads);
}

Grid grid_of(const ChunkStateProblem& p, int threads) {
  return recurrent_grid(p.shape.batch, p.shape.heads, p.shape.value_dim, threads);
}

template <class ChunkwiseProblem>
Grid grid_of(const ChunkwiseProblem& p, int /*threads*/) {
  return {p.shape.batch * p.shape.chunks(), p.shape.heads, p.shape.value_dim, p.shape.value_dim};
}

Span tokens_of(const ForwardProblem& p, int row) { return span_of(p, row); }

Span tokens_of(const ChunkStateProblem& p, int row) { return {row, 0, p.shape.tokens}; }

template <class ChunkwiseProblem>
Span tokens_of(const ChunkwiseProblem& p, int row) {
  const int begin = row % p.shape.chunks() * kChunk;
  return {row / p.shape.chunks(), begin, std::min(kChunk, p.shape.tokens - begin)};
}

template <class Problem>
Task task_at(const Problem& p, const Grid& grid, int64_t index) {
  const int first_column = static_cast<int>(index % grid.slabs()) * grid.slab_columns;
  const int unit = static_cast<int>(index / grid.slabs());
  return {.span = tokens_of(p, unit / grid.heads),
          .sequence = unit / grid.heads,
          .head = unit % grid.heads,
          .first_column = first_column,
          .columns = std::min(grid.slab_columns, grid.value_dim - first_column)};
}

int team_size(const Grid& grid, int threads) {
  return static_cast<int>(std::clamp<int64_t>(grid.tasks(), 1, threads));
}

void zero_output_rows(const ForwardProblem& p, int begin, int end) {
  const size_t bytes = size_of(p.o.dtype);
  const int run = p.o.stride[3] == 1 ? p.value_dim : 1;  // adjacent elements
  for (int token = begin; token < end; ++token) {
    for (int head = 0; head < p.value_heads; ++head) {
      for (int column = 0; column < p.value_dim; column += run) {
        const int64_t at = p.o.offset(0, token, head, column) * size_of(p.o.dtype);
        std::memset(static_cast<char*>(p.o.data) + at, 0, run * bytes);
      }
    }
  }
}

void zero_padding(const ForwardProblem& p) {
  if (!p.cu_seqlens.present()) return;
  zero_output_rows(p, 0, packed_offset(p, 0));
  zero_output_rows(p, packed_offset(p, p.sequences), p.tokens);
}

}  // namespace

Backend::Backend(int threads)
    : instruction_set_(choose_instruction_set()),
      threads_(threads > 0 ? threads : omp_get_max_threads()) {}

template <class Problem>
size_t Backend::workspace_bytes(const Problem& problem) const {
  const Kernel<Problem>& kernel = *instruction_set_.kernels;
  const int team = team_size(grid_of(problem, threads_), threads_);
  return team * kernel.scratch_floats(problem) * sizeof(float);
}

template <class Problem>
void Backend::run(const Problem& problem, void* workspace) const {
  const Kernel<Problem>& kernel = *instruction_set_.kernels;
  const Grid grid = grid_of(problem, threads_);
  const size_t scratch_floats = kernel.scratch_floats(problem);
#pragma omp parallel num_threads(team_size(grid, threads_))
  {
    const KernelFloatMode mode;
    float* scratch = static_cast<float*>(workspace) + omp_get_thread_num() * scratch_floats;
#pragma omp for schedule(dynamic) nowait
    for (int64_t index = 0; index < grid.tasks(); ++index) {
      kernel.run(problem, task_at(problem, grid, index), scratch);
    }
  }
  if constexpr (std::is_same_v<Problem, ForwardProblem>) zero_padding(problem);
}

#define GDN_INSTANTIATE(Problem)                                  \
  template size_t Backend::workspace_bytes(const Problem&) const; \
  template void Backend::run(const Problem&, void*) const

// Not written yet.
template <>
size_t Backend::workspace_bytes(const BackwardProblem&) const {
  fail(GDN_UNSUPPORTED, "no backward yet");
}
template <>
void Backend::run(const BackwardProblem&, void*) const {}
template <>
size_t Backend::workspace_bytes(const RecurrentProblem&) const {
  fail(GDN_UNSUPPORTED, "no decode yet");
}
template <>
void Backend::run(const RecurrentProblem&, void*) const {}

GDN_INSTANTIATE(ForwardProblem);
GDN_INSTANTIATE(CumsumProblem);
GDN_INSTANTIATE(WyMatrixProblem);
GDN_INSTANTIATE(RecomputeWuProblem);
GDN_INSTANTIATE(ChunkStateProblem);
GDN_INSTANTIATE(ChunkOutputProblem);

}  // namespace gdn::cpu
