// The functions that Python calls: one for each operation of the C interface.
// A braced list is evaluated in order, so each struct reads its fields as Python passed them.
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include "call.hpp"
#include "gated_delta/gated_delta.h"

namespace gdn::python {
namespace {

using tvm::ffi::Any;

Any chunk_gated_delta_rule(Call& call) {
  const gdn_chunk_gated_delta_rule_args args{
      .struct_size = sizeof(args),
      .q = call.tensor(),
      .k = call.tensor(),
      .v = call.tensor(),
      .g = call.tensor(),
      .beta = call.tensor(),
      .initial_state = call.tensor(),
      .cu_seqlens = call.tensor(),
      .A_log = call.tensor(),
      .dt_bias = call.tensor(),
      .o = call.tensor(),
      .final_state = call.tensor(),
      .scale = call.scale(),
      .use_qk_l2norm = call.flag(),
      .use_beta_sigmoid = call.flag(),
      .allow_neg_eigval = call.flag(),
      .state_v_first = call.flag(),
      .tiled_heads = call.flag(),
      .batch_invariant = call.flag(),
  };
  return call.finish(args, gdn_chunk_gated_delta_rule_plan, gdn_chunk_gated_delta_rule);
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
  args.scale = call.scale();  // Python passes options after outputs.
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
GDN_EXPORT(chunk_cumsum)
GDN_EXPORT(chunk_wy_matrix)
GDN_EXPORT(recompute_w_u)
GDN_EXPORT(chunk_fwd_h)
GDN_EXPORT(chunk_fwd_o)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(version, version)

}  // namespace gdn::python
