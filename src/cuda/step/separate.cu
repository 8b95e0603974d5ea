// The step as separate kernels: the convolution, the channel gates, the rule, and the outputs. The
// two small ones are here. Each gives a warp one token and value head.
#include "cuda/backends.hpp"
#include "cuda/layer/vector_access.cuh"
#include "cuda/log/kernel.hpp"
#include "cuda/rule/padding.cuh"
#include "cuda/step/gates.cuh"
#include "cuda/step/separate.hpp"

namespace gdn::cuda::portable {
namespace {

constexpr int kWarps = 4;

struct Row {
  int batch;
  int token;
  int head;

  __device__ __forceinline__ explicit Row(const NormProblem& p) {
    const int row = blockIdx.x * kWarps + warp_id();
    head = row % p.heads;
    token = row / p.heads % p.tokens;
    batch = row / p.heads / p.tokens;
  }

  __device__ __forceinline__ float load(const View<4>& view, int column) const {
    return element_or_zero(view, view.offset(batch, token, head, column), view.present());
  }
  __device__ __forceinline__ void store(const View<4>& view, int column, float value) const {
    store_float(element_address(view, view.offset(batch, token, head, column)), view.dtype, value);
  }
};

__global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    channel_gates_kernel(const __grid_constant__ StepProblem s) {
  const Row row(s.norm);
  if (row.batch >= s.norm.batch) return;
  const ChannelGates& gates = s.channel_gates;
  const float a_log = parameter_of(gates.a_log, row.head);
  for (int key = lane_id(); key < s.rule().key_dim; key += kWarpSize) {
    const float bias = element_or_zero(gates.dt_bias, gates.dt_bias.offset(row.head, key),
                                       gates.dt_bias.present());
    row.store(
        s.recurrent.gk, key,
        activate_gate(row.load(gates.raw, key) + bias, a_log, gates.bounded, gates.lower_bound));
  }
}

// What a row gets if no sequence computes it: zero, or NaN. Otherwise 1.
__device__ __forceinline__ float filling_of(const StepProblem& s, const Row& row) {
  const RuleProblem& p = s.rule();
  if (p.sequences == 0) return padding_value(p);
  const auto [sequence, span] = owner_of(p, row.batch, row.token);
  if (!span.holds(row.token)) return padding_value(p);
  const bool skips_rule = p.slots.read_slot(sequence) == kNoSlot;
  const bool skips_convolution = s.conv.slots.read_slot(sequence) == kNoSlot;
  return skips_rule != skips_convolution ? NAN : skips_rule ? 0.0F : 1.0F;
}

__global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    outputs_kernel(const __grid_constant__ StepProblem s) {
  const NormProblem& p = s.norm;
  const Row row(p);
  if (row.batch >= p.batch) return;
  const float filling = filling_of(s, row);
  if (filling == 0.0F && s.rule().slots.keeps_skipped_rows) return;

  float square = 0;
  for (int column = lane_id(); column < p.width && filling == 1.0F; column += kWarpSize) {
    const float o = row.load(p.x, column);
    square = fmaf(o, o, square);
  }
  const float factor = rsqrtf(warp_sum(square) / p.width + p.epsilon);
  for (int column = lane_id(); column < p.width; column += kWarpSize) {
    float y = row.load(p.x, column);
    const float z = row.load(p.z, column);
    if (s.normalizes()) y *= factor * parameter_of(p.weight, column);
    if (p.z.present()) y *= sigmoid(z) * (p.activation == Activation::kSilu ? z : 1.0F);
    row.store(p.y, column, filling == 1.0F ? y : filling);
  }
}

}  // namespace

void run_separately(const StepParts& parts, const Launch& launch) {
  const StepProblem& s = parts.step;
  const Grid rows{ceil_div(s.norm.rows(), kWarps), kWarps * kWarpSize};
  if (s.convolves()) run(s.conv, launch);
  if (s.channel_gates.present()) start<channel_gates_kernel>(rows, launch, s);
  if (s.log.present()) {
    run_logged(parts.logged(), launch);
  } else {
    run(s.recurrent, launch);
  }
  start<outputs_kernel>(rows, launch, s);
}

}  // namespace gdn::cuda::portable
