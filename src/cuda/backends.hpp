// The CUDA back ends as host code sees them; no CUDA header is needed to include this.
//
// For each problem a back end says why it declines (null if it does not), how much workspace it
// needs, and runs it. A problem that reaches run() has at least one output element.
#pragma once

#include <cstddef>
#include <string>

#include "core/layer_problem.hpp"
#include "core/problem.hpp"
#include "cuda/runtime/launch_site.hpp"

namespace gdn {
struct ChannelRuleProblem;
struct ChannelBackwardProblem;
struct ChannelRecurrentProblem;
struct StepProblem;
struct FoldProblem;
struct AcceptProblem;
}  // namespace gdn

namespace gdn::cuda {

// Makes a device current on this thread for the guard's life, and throws if there is none such. If
// the caller's context belongs to that device, it is the one used.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  bool switched_ = false;
  void* callers_context_ = nullptr;
};

// Every operation, on compute capability 8.0 and later.
namespace portable {
const char* declines(int device);
// What a plan says of a problem.
inline std::string describe(const auto& /*problem*/, int /*device*/) {
  return "mma.sync kernels for compute capability 8.0 and later";
}
// An overload for one type of problem takes the place of this.
template <class Problem>
const char* declines(const Problem& /*problem*/, int device) {
  return declines(device);
}
std::string describe(const RuleProblem& problem, int device);
size_t workspace_bytes(const RuleProblem& problem);
void run(const RuleProblem& problem, const Launch& launch);
std::string describe(const BackwardProblem& problem, int device);
size_t workspace_bytes(const BackwardProblem& problem);
void run(const BackwardProblem& problem, const Launch& launch);
inline size_t workspace_bytes(const RecurrentProblem& /*problem*/) { return 0; }
void run(const RecurrentProblem& problem, const Launch& launch);
std::string describe(const ChannelRuleProblem& problem, int device);
size_t workspace_bytes(const ChannelRuleProblem& problem);
void run(const ChannelRuleProblem& problem, const Launch& launch);
size_t workspace_bytes(const ChannelBackwardProblem& problem);
void run(const ChannelBackwardProblem& problem, const Launch& launch);
const char* declines(const ChannelRecurrentProblem& problem, int device);
size_t workspace_bytes(const ChannelRecurrentProblem& problem);
void run(const ChannelRecurrentProblem& problem, const Launch& launch);
inline size_t workspace_bytes(const ConvProblem& /*problem*/) { return 0; }
void run(const ConvProblem& problem, const Launch& launch);
size_t workspace_bytes(const ConvBackwardProblem& problem);
void run(const ConvBackwardProblem& problem, const Launch& launch);
inline size_t workspace_bytes(const NormProblem& /*problem*/) { return 0; }
void run(const NormProblem& problem, const Launch& launch);
size_t workspace_bytes(const NormBackwardProblem& problem);
void run(const NormBackwardProblem& problem, const Launch& launch);
size_t workspace_bytes(const StepProblem& problem);
void run(const StepProblem& problem, const Launch& launch);
inline size_t workspace_bytes(const FoldProblem& /*problem*/) { return 0; }
void run(const FoldProblem& problem, const Launch& launch);
inline size_t workspace_bytes(const AcceptProblem& /*problem*/) { return 0; }
void run(const AcceptProblem& problem, const Launch& launch);
inline size_t workspace_bytes(const CumsumProblem& /*problem*/) { return 0; }
void run(const CumsumProblem& problem, const Launch& launch);
inline size_t workspace_bytes(const WyMatrixProblem& /*problem*/) { return 0; }
void run(const WyMatrixProblem& problem, const Launch& launch);
inline size_t workspace_bytes(const RecomputeWuProblem& /*problem*/) { return 0; }
void run(const RecomputeWuProblem& problem, const Launch& launch);
inline size_t workspace_bytes(const ChunkStateProblem& /*problem*/) { return 0; }
void run(const ChunkStateProblem& problem, const Launch& launch);
inline size_t workspace_bytes(const ChunkOutputProblem& /*problem*/) { return 0; }
void run(const ChunkOutputProblem& problem, const Launch& launch);
}  // namespace portable

// The chunked operator and its backward pass, on compute capability 9.0.
namespace hopper {
std::string describe(const RuleProblem& problem, int device);
inline std::string describe(const BackwardProblem& problem, int device) {
  return describe(problem.forward, device);
}
const char* declines(const RuleProblem& problem, int device);
size_t workspace_bytes(const RuleProblem& problem);
void run(const RuleProblem& problem, const Launch& launch);
const char* declines(const BackwardProblem& problem, int device);
size_t workspace_bytes(const BackwardProblem& problem);
void run(const BackwardProblem& problem, const Launch& launch);
std::string describe(const ChannelRuleProblem& problem, int device);
const char* declines(const ChannelRuleProblem& problem, int device);
size_t workspace_bytes(const ChannelRuleProblem& problem);
void run(const ChannelRuleProblem& problem, const Launch& launch);
std::string describe(const ChannelBackwardProblem& problem, int device);
const char* declines(const ChannelBackwardProblem& problem, int device);
size_t workspace_bytes(const ChannelBackwardProblem& problem);
void run(const ChannelBackwardProblem& problem, const Launch& launch);
}  // namespace hopper

}  // namespace gdn::cuda
