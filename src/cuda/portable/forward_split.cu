#include "cuda/portable/forward.cuh"

namespace gdn::cuda::portable {

void forward_split(const ForwardParams& params, const Launch& launch) {
  start_forward<Split>(params, launch);
}

}  // namespace gdn::cuda::portable
