#define GDN_RECOMPUTE_LANE
#include "cuda/chunk/sm90/scan/kernel.cuh"

namespace gdn::cuda::hopper {

template void start_summaries<Float16, Pass::kForward>(const ScanParams&, const Launch&);
template void start_scan<Float16, Pass::kForward>(const ScanParams&, const Launch&);
template void start_scan<Float16, Pass::kSaving>(const ScanParams&, const Launch&);

}  // namespace gdn::cuda::hopper
