// Zeroes a relay's flags. The relay starts beside this kernel, and waits for it only to use them.
#include "cuda/chunk/sm90/scan/params.hpp"
#include "cuda/runtime/launch.hpp"

namespace gdn::cuda::hopper {
namespace {

__global__ void clearing_kernel(RingFlags* flags) {
  cudaTriggerProgrammaticLaunchCompletion();
  flags[threadIdx.x].clear();
}

}  // namespace

void start_clearing_flags(const ScanParams& params, const Launch& launch) {
  start<clearing_kernel>({1, params.schedule.units}, launch, params.rings.flags);
}

}  // namespace gdn::cuda::hopper
