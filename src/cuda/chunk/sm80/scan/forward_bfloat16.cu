#include "cuda/chunk/sm80/scan/forward.cuh"

namespace gdn::cuda::portable {

void forward_bfloat16(const ForwardParams& params, int64_t blocks, const Launch& launch) {
  start_forward<BFloat16>(params, blocks, launch);
}

}  // namespace gdn::cuda::portable
