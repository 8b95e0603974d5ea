// Host helpers for starting kernels.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/problem.hpp"
#include "cuda/runtime/launch_site.hpp"

namespace gdn::cuda {

// Throws a runtime error that names what failed.
void check(cudaError_t status, const char* action);

int current_device();

// Different for every context of the process, even one that has been destroyed.
uint64_t current_context_id();

// A function of the driver, in its form of CUDA 12.4.
void* driver_function(const char* name);

// 10 x major + minor.
int compute_capability(int device);
int multiprocessors(int device);
size_t shared_memory_limit(int device);  // for one block

// Whether every row of a view starts on a multiple of `bytes` and is contiguous.
template <int Rank>
bool has_aligned_rows(const View<Rank>& view, int bytes) {
  bool aligned = view.stride[Rank - 1] == 1 && reinterpret_cast<uintptr_t>(view.data) % bytes == 0;
  for (int axis = 0; axis < Rank - 1; ++axis) {
    aligned = aligned && view.stride[axis] * size_of(view.dtype) % bytes == 0;
  }
  return aligned;
}

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  // The kernel may start before the one ahead of it in the stream ends, and waits for it itself.
  bool overlaps_previous = false;
  int cluster_blocks = 1;  // more need compute capability 9.0
  int most_shared_bytes = shared_bytes;
  int rows = 1;  // the grid's second and third axes
  int layers = 1;
};

// A kernel that needs more shared memory than this must always give the same most_shared_bytes.
inline constexpr int kDefaultSharedBytes = 48 * 1024;

template <auto kKernel, class Params>
void start(const Grid& grid, const Launch& launch, const Params& params) {
  // Where this thread last raised the kernel's shared memory limit, which belongs to a context.
  static thread_local uint64_t prepared_in = 0;
  if (grid.shared_bytes > kDefaultSharedBytes && prepared_in != current_context_id()) {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               grid.most_shared_bytes),
          "preparing a kernel");
    prepared_in = current_context_id();
  }
  cudaLaunchAttribute attributes[2]{};
  unsigned count = 0;
  if (grid.overlaps_previous) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks), grid.rows, grid.layers);
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(launch.stream);
  config.attrs = attributes;
  config.numAttrs = count;
  check(cudaLaunchKernelEx(&config, kKernel, params), "starting a kernel");
}

}  // namespace gdn::cuda
