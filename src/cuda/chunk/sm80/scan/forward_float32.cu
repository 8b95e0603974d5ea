#include "cuda/chunk/sm80/scan/forward.cuh"

namespace gdn::cuda::portable {

void forward_float32(const ForwardParams& params, int64_t blocks, const Launch& launch) {
  start_forward<Bf16x2>(params, blocks, launch);
}

}  // namespace gdn::cuda::portable
