#define GDN_RECOMPUTE_LANE
#include "cuda/chunk/sm90/channel/kernel.cuh"

namespace gdn::cuda::hopper::channel {

template void start_scan<Pass::kReverse>(const Params&, const Launch&);

}  // namespace gdn::cuda::hopper::channel
