#include "cuda/chunk/sm80/forward.hpp"

#include "cuda/backends.hpp"
#include "cuda/chunk/sm80/gradients/operand.cuh"

namespace gdn::cuda::portable {
namespace {

bool is_vectorizable(const RuleProblem& p) {
  const auto suits = [&](const View<4>& view, int columns) {
    return has_whole_pieces(view, operand_dtype(p), columns);
  };
  return suits(p.q, p.key_dim) && suits(p.k, p.key_dim) && suits(p.v, p.value_dim) &&
         (!p.o.present() || suits(p.o, p.value_dim));
}

ScanTraits traits_of(const RuleProblem& p) {
  return {.writes_states = p.final_state.present(),
          .two_planes = operand_dtype(p) == DType::kFloat32,
          .is_bfloat16 = operand_dtype(p) == DType::kBFloat16};
}

}  // namespace

std::string describe(const RuleProblem& p, int device) {
  return ScanSchedule(p, traits_of(p), device, true).description();
}

size_t workspace_bytes(const RuleProblem& p) {
  return ScanSchedule(p, traits_of(p), current_device(), true).workspace_bytes(p);
}

void run(const RuleProblem& p, const Launch& launch) {
  ForwardParams params{p,
                       is_vectorizable(p),
                       p.o.present() ? p.value_dim : 0,
                       p.saved != nullptr ? saved_matrices(p) : Saved{},
                       {}};
  const DType dtype = operand_dtype(p);
  const auto forward = dtype == DType::kBFloat16  ? forward_bfloat16
                       : dtype == DType::kFloat16 ? forward_float16
                                                  : forward_float32;
  const ScanSchedule schedule(p, traits_of(p), launch.device, launch.workspace != nullptr);
  schedule.start(p, launch, [&](const Division& division, int64_t blocks) {
    params.division = division;
    forward(params, blocks, launch);
  });
}

}  // namespace gdn::cuda::portable
