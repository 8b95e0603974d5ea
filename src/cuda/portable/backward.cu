// Not written yet.
#include "core/error.hpp"
#include "cuda/backends.hpp"

namespace gdn::cuda::portable {
size_t workspace_bytes(const BackwardProblem&) { return 0; }
void run(const BackwardProblem&, const Launch&) { fail(GDN_UNSUPPORTED, "no backward yet"); }
}  // namespace gdn::cuda::portable
