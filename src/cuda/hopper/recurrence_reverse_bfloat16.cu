#define GDN_RECOMPUTE_LANE
#include "cuda/hopper/recurrence.cuh"

namespace gdn::cuda::hopper {

template void start_recurrence<BFloat16, Pass::kReverse>(const RecurrenceParams&, const Launch&);

}  // namespace gdn::cuda::hopper
