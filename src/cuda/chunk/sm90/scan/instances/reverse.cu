#define GDN_RECOMPUTE_LANE
#include "cuda/chunk/sm90/scan/kernel.cuh"

namespace gdn::cuda::hopper {

template void start_summaries<BFloat16, Pass::kReverse>(const ScanParams&, const Launch&);
template void start_scan<BFloat16, Pass::kReverse>(const ScanParams&, const Launch&);

}  // namespace gdn::cuda::hopper
