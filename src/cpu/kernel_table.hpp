// What the scheduler in backend.cpp and the kernels of one instruction set agree on.
#pragma once

#include <cstddef>

#include "core/problem.hpp"

namespace gdn::cpu {

// Value columns are dealt to tasks in multiples of this.
inline constexpr int kColumnBlock = 32;

// The work of one thread at one time: some tokens and value columns of one head. No output's bits
// depend on how the columns are dealt.
struct Task {
  Span span;  // a whole sequence, or one chunk for a stage that carries no state
  int sequence = 0;
  int head = 0;
  int first_column = 0;
  int columns = 0;
};

template <class Problem>
struct Kernel {
  size_t (*scratch_floats)(const Problem& problem);
  void (*run)(const Problem& problem, const Task& task, float* scratch);
};

struct KernelTable : Kernel<ForwardProblem>,
                     Kernel<CumsumProblem>,
                     Kernel<WyMatrixProblem>,
                     Kernel<RecomputeWuProblem>,
                     Kernel<ChunkStateProblem>,
                     Kernel<ChunkOutputProblem> {};

namespace baseline {
extern const KernelTable kKernels;
}
namespace avx2 {
extern const KernelTable kKernels;
}
namespace avx512 {
extern const KernelTable kKernels;
}

}  // namespace gdn::cpu
