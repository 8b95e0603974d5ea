// The hopper back end of a build that has no code for compute capability 9.0. It declines every
// problem, so nothing asks it for a workspace or runs it.
#include "core/error.hpp"
#include "cuda/backends.hpp"
#include "cuda/stages/sm90/stages.hpp"

namespace gdn::cuda {
namespace {

constexpr const char* kReason =
    "it needs compute capability 9.0, and this build has no code for that "
    "(CMAKE_CUDA_ARCHITECTURES lacked 90)";

[[noreturn]] void absent() { fail(GDN_UNSUPPORTED, "the hopper back end cannot run: ", kReason); }

}  // namespace

bool hopper::try_stage(const ChunkStateProblem&, const Launch&) { return false; }
bool hopper::try_stage(const ChunkOutputProblem&, const Launch&) { return false; }

std::string hopper::describe(const RuleProblem&, int) { absent(); }
const char* hopper::declines(const RuleProblem&, int) { return kReason; }
size_t hopper::workspace_bytes(const RuleProblem&) { absent(); }
void hopper::run(const RuleProblem&, const Launch&) { absent(); }

std::string hopper::describe(const ChannelRuleProblem&, int) { absent(); }
const char* hopper::declines(const ChannelRuleProblem&, int) { return kReason; }
size_t hopper::workspace_bytes(const ChannelRuleProblem&) { absent(); }
void hopper::run(const ChannelRuleProblem&, const Launch&) { absent(); }

const char* hopper::declines(const BackwardProblem&, int) { return kReason; }
size_t hopper::workspace_bytes(const BackwardProblem&) { absent(); }
void hopper::run(const BackwardProblem&, const Launch&) { absent(); }

std::string hopper::describe(const ChannelBackwardProblem&, int) { absent(); }
const char* hopper::declines(const ChannelBackwardProblem&, int) { return kReason; }
size_t hopper::workspace_bytes(const ChannelBackwardProblem&) { absent(); }
void hopper::run(const ChannelBackwardProblem&, const Launch&) { absent(); }

}  // namespace gdn::cuda
