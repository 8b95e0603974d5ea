// The functions that Python calls: one for each op of the package.
// A braced list is evaluated in order, so each struct reads its fields as Python passed them.
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <initializer_list>

#include "call.hpp"
#include "gated_delta/gated_delta.h"

namespace gdn::python {
namespace {

using tvm::ffi::Any;

using ConvArgs = gdn_causal_conv1d_args;

// These templates serve the chunked and the recurrent operator, whose structs share field names.
template <typename Args>
Args rule_inputs(Call& call) {
  Args args{};
  args.struct_size = sizeof(args);
  for (const gdn_tensor** input :
       {&args.q, &args.k, &args.v, &args.g, &args.beta, &args.initial_state, &args.cu_seqlens,
        &args.A_log, &args.dt_bias}) {
    *input = call.tensor();
  }
  return args;
}

template <typename Args>
void read_outputs(Call& call, Args& args) {
  args.o = call.tensor();
  args.final_state = call.tensor();
}

template <typename Args>
void read_options(Call& call, Args& args) {
  args.scale = call.number();
  args.use_qk_l2norm = call.flag();
  args.use_beta_sigmoid = call.flag();
  args.allow_neg_eigval = call.flag();
  args.state_v_first = call.flag();
  args.tiled_heads = call.flag();
  if constexpr (requires { args.batch_invariant; }) {
    args.batch_invariant = call.flag();
  }
}

void read_outputs(Call& call, ConvArgs& args) {
  args.y = call.tensor();
  args.final_state = call.tensor();
}

gdn_activation read_activation(Call& call) { return static_cast<gdn_activation>(call.integer()); }

void read_options(Call& call, ConvArgs& args) { args.activation = read_activation(call); }

// What follows the other inputs of a call that may use state pools. `args` points into `slots`.
template <typename Args>
void read_pooled(Call& call, Args& args, gdn_state_slots& slots) {
  slots.struct_size = sizeof(slots);
  for (const gdn_tensor** input : {&slots.read_slots, &slots.write_slots, &slots.has_initial_state,
                                   &slots.checkpoint_slots, &slots.num_accepted_tokens}) {
    *input = call.tensor();
    if (*input != nullptr) args.slots = &slots;
  }
  read_outputs(call, args);
  read_options(call, args);
  slots.checkpoint_interval = call.integer();
  slots.padding_slot = call.slot();
}

Any finish(Call& call, const gdn_chunk_gated_delta_rule_args& args) {
  return call.finish(args, gdn_chunk_gated_delta_rule_plan, gdn_chunk_gated_delta_rule);
}

Any chunk_gated_delta_rule(Call& call) {
  auto args = rule_inputs<gdn_chunk_gated_delta_rule_args>(call);
  read_outputs(call, args);
  read_options(call, args);
  return finish(call, args);
}

Any chunk_saving(Call& call) {
  auto args = rule_inputs<gdn_chunk_gated_delta_rule_args>(call);
  read_outputs(call, args);
  args.saved = call.tensor();
  read_options(call, args);
  return finish(call, args);
}

Any chunk_pooled(Call& call) {
  auto args = rule_inputs<gdn_chunk_gated_delta_rule_args>(call);
  gdn_state_slots slots{};
  read_pooled(call, args, slots);
  return finish(call, args);
}

Any chunk_backward(Call& call) {
  auto forward = rule_inputs<gdn_chunk_gated_delta_rule_args>(call);
  forward.saved = call.tensor();
  const gdn_chunk_gated_delta_rule_backward_args args{
      .struct_size = sizeof(args),
      .forward = &forward,
      .d_o = call.tensor(),
      .d_final_state = call.tensor(),
      .d_q = call.tensor(),
      .d_k = call.tensor(),
      .d_v = call.tensor(),
      .d_beta = call.tensor(),
      .d_g = call.tensor(),
      .d_initial_state = call.tensor(),
      .d_A_log = call.tensor(),
      .d_dt_bias = call.tensor(),
  };
  read_options(call, forward);
  return call.finish(args, gdn_chunk_gated_delta_rule_backward_plan,
                     gdn_chunk_gated_delta_rule_backward);
}

Any fused_recurrent(Call& call) {
  auto args = rule_inputs<gdn_fused_recurrent_gated_delta_rule_args>(call);
  args.gk = call.tensor();
  args.gv = call.tensor();
  args.parents = call.tensor();
  gdn_state_slots slots{};
  read_pooled(call, args, slots);
  return call.finish(args, gdn_fused_recurrent_gated_delta_rule_plan,
                     gdn_fused_recurrent_gated_delta_rule);
}

ConvArgs conv_inputs(Call& call) {
  ConvArgs args{};
  args.struct_size = sizeof(args);
  for (const gdn_tensor** input :
       {&args.x, &args.weight, &args.bias, &args.initial_state, &args.cu_seqlens}) {
    *input = call.tensor();
  }
  return args;
}

Any causal_conv1d(Call& call) {
  ConvArgs args = conv_inputs(call);
  read_outputs(call, args);
  read_options(call, args);
  return call.finish(args, gdn_causal_conv1d_plan, gdn_causal_conv1d);
}

Any causal_conv1d_pooled(Call& call) {
  ConvArgs args = conv_inputs(call);
  gdn_state_slots slots{};
  read_pooled(call, args, slots);
  return call.finish(args, gdn_causal_conv1d_plan, gdn_causal_conv1d);
}

Any causal_conv1d_backward(Call& call) {
  ConvArgs forward = conv_inputs(call);
  const gdn_causal_conv1d_backward_args args{
      .struct_size = sizeof(args),
      .forward = &forward,
      .d_y = call.tensor(),
      .d_final_state = call.tensor(),
      .d_x = call.tensor(),
      .d_weight = call.tensor(),
      .d_bias = call.tensor(),
      .d_initial_state = call.tensor(),
  };
  read_options(call, forward);
  return call.finish(args, gdn_causal_conv1d_backward_plan, gdn_causal_conv1d_backward);
}

gdn_gated_rms_norm_args norm_inputs(Call& call) {
  gdn_gated_rms_norm_args args{};
  args.struct_size = sizeof(args);
  args.x = call.rows();
  args.z = call.rows();
  args.weight = call.tensor();
  return args;
}

void read_norm_options(Call& call, gdn_gated_rms_norm_args& args) {
  args.epsilon = call.number();
  args.activation = read_activation(call);
}

Any gated_rms_norm(Call& call) {
  auto args = norm_inputs(call);
  args.y = call.rows();
  read_norm_options(call, args);
  return call.finish(args, gdn_gated_rms_norm_plan, gdn_gated_rms_norm);
}

Any gated_rms_norm_backward(Call& call) {
  auto forward = norm_inputs(call);
  const gdn_gated_rms_norm_backward_args args{
      .struct_size = sizeof(args),
      .forward = &forward,
      .d_y = call.rows(),
      .d_x = call.rows(),
      .d_z = call.rows(),
      .d_weight = call.tensor(),
  };
  read_norm_options(call, forward);
  return call.finish(args, gdn_gated_rms_norm_backward_plan, gdn_gated_rms_norm_backward);
}

Any chunk_cumsum(Call& call) {
  const gdn_chunk_cumsum_args args{
      .struct_size = sizeof(args),
      .g = call.tensor(),
      .g_sum = call.tensor(),
  };
  return call.finish(args, gdn_chunk_cumsum_plan, gdn_chunk_cumsum);
}

Any chunk_wy_matrix(Call& call) {
  const gdn_chunk_wy_matrix_args args{
      .struct_size = sizeof(args),
      .k = call.tensor(),
      .beta = call.tensor(),
      .g = call.tensor(),
      .A = call.tensor(),
  };
  return call.finish(args, gdn_chunk_wy_matrix_plan, gdn_chunk_wy_matrix);
}

Any recompute_w_u(Call& call) {
  const gdn_recompute_w_u_args args{
      .struct_size = sizeof(args),
      .k = call.tensor(),
      .v = call.tensor(),
      .beta = call.tensor(),
      .A = call.tensor(),
      .g = call.tensor(),
      .w = call.tensor(),
      .u = call.tensor(),
  };
  return call.finish(args, gdn_recompute_w_u_plan, gdn_recompute_w_u);
}

Any chunk_fwd_h(Call& call) {
  const gdn_chunk_fwd_h_args args{
      .struct_size = sizeof(args),
      .k = call.tensor(),
      .w = call.tensor(),
      .u = call.tensor(),
      .g = call.tensor(),
      .h = call.tensor(),
      .v_new = call.tensor(),
  };
  return call.finish(args, gdn_chunk_fwd_h_plan, gdn_chunk_fwd_h);
}

Any chunk_fwd_o(Call& call) {
  gdn_chunk_fwd_o_args args{
      .struct_size = sizeof(args),
      .q = call.tensor(),
      .k = call.tensor(),
      .v_new = call.tensor(),
      .h = call.tensor(),
      .g = call.tensor(),
      .scale = nullptr,
      .o = call.tensor(),
  };
  args.scale = call.number();  // Python passes options after outputs.
  return call.finish(args, gdn_chunk_fwd_o_plan, gdn_chunk_fwd_o);
}

tvm::ffi::String version() { return gdn_version(); }

// tvm-ffi's calling convention: a C++ exception becomes a status and a raised error.
int invoke(Any (*operation)(Call&), const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  TVM_FFI_SAFE_CALL_BEGIN();
  Call call(tvm::ffi::PackedArgs(reinterpret_cast<const tvm::ffi::AnyView*>(arguments), count));
  *reinterpret_cast<Any*>(result) = operation(call);
  TVM_FFI_SAFE_CALL_END();
}

}  // namespace

#define GDN_EXPORT(name)                                                                  \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void* /*self*/, const TVMFFIAny* in, \
                                                     int32_t count, TVMFFIAny* result) {  \
    return invoke(name, in, count, result);                                               \
  }

GDN_EXPORT(chunk_gated_delta_rule)
GDN_EXPORT(chunk_saving)
GDN_EXPORT(chunk_pooled)
GDN_EXPORT(chunk_backward)
GDN_EXPORT(fused_recurrent)
GDN_EXPORT(causal_conv1d)
GDN_EXPORT(causal_conv1d_pooled)
GDN_EXPORT(causal_conv1d_backward)
GDN_EXPORT(gated_rms_norm)
GDN_EXPORT(gated_rms_norm_backward)
GDN_EXPORT(chunk_cumsum)
GDN_EXPORT(chunk_wy_matrix)
GDN_EXPORT(recompute_w_u)
GDN_EXPORT(chunk_fwd_h)
GDN_EXPORT(chunk_fwd_o)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(version, version)

}  // namespace gdn::python
