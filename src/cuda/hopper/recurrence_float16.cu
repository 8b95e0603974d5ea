#define GDN_RECOMPUTE_LANE
#include "cuda/hopper/recurrence.cuh"

namespace gdn::cuda::hopper {

template void start_recurrence<Float16, Pass::kForward>(const RecurrenceParams&, const Launch&);
template void start_recurrence<Float16, Pass::kSaving>(const RecurrenceParams&, const Launch&);

}  // namespace gdn::cuda::hopper
