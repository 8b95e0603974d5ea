// Not written yet.
#include "core/error.hpp"
#include "cuda/backends.hpp"

namespace gdn::cuda::hopper {
const char* declines(const BackwardProblem&, int) { return "no backward yet"; }
size_t workspace_bytes(const BackwardProblem&) { return 0; }
void run(const BackwardProblem&, const Launch&) {}
}  // namespace gdn::cuda::hopper
