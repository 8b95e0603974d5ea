#include "cuda/chunk/sm80/scan/forward.cuh"

namespace gdn::cuda::portable {

void forward_float16(const ForwardParams& params, int64_t blocks, const Launch& launch) {
  start_forward<Float16>(params, blocks, launch);
}

}  // namespace gdn::cuda::portable
