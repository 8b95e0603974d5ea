// Not written yet.
#include "core/error.hpp"
#include "cuda/backends.hpp"

namespace gdn::cuda::portable {
void run(const RecurrentProblem&, const Launch&) { fail(GDN_UNSUPPORTED, "no decode yet"); }
}  // namespace gdn::cuda::portable
