// Not written yet.
#include "core/error.hpp"
#include "cuda/backends.hpp"

namespace gdn::cuda::portable {
void run(const ConvProblem&, const Launch&) { fail(GDN_UNSUPPORTED, "no kernel yet"); }
void run(const ConvBackwardProblem&, const Launch&) { fail(GDN_UNSUPPORTED, "no kernel yet"); }
void run(const NormProblem&, const Launch&) { fail(GDN_UNSUPPORTED, "no kernel yet"); }
void run(const NormBackwardProblem&, const Launch&) { fail(GDN_UNSUPPORTED, "no kernel yet"); }
size_t workspace_bytes(const ConvBackwardProblem&) { return 0; }
size_t workspace_bytes(const NormBackwardProblem&) { return 0; }
}  // namespace gdn::cuda::portable
