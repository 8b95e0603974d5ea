#define GDN_RECOMPUTE_LANE
#include "cuda/hopper/recurrence.cuh"

namespace gdn::cuda::hopper {

template void start_recurrence<BFloat16>(const ForwardParams& params, const Launch& launch);

}  // namespace gdn::cuda::hopper
