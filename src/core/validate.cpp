#include "core/validate.hpp"

#include <cmath>

#include "core/error.hpp"

namespace gdn {
namespace {

static_assert(kChunk == GDN_CHUNK_SIZE);
static_assert(DType{GDN_FLOAT32} == DType::kFloat32 && DType{GDN_INT64} == DType::kInt64);

constexpr const char* kPerHead = "[B, T, H]";
constexpr const char* kKeys = "[B, T, H, K]";
constexpr const char* kValues = "[B, T, H, V]";
constexpr const char* kMatrices = "[B, T, H, 64]";
constexpr const char* kChunkStates = "[B, C, H, K, V]";

int size_within(const Argument& source, const char* symbol, int64_t size, int64_t least,
                int64_t most) {
  if (size < least || size > most) {
    reject(source.name, "got ", symbol, " = ", size, ", expected ", least, " to ", most);
  }
  return static_cast<int>(size);
}

// B, T and H: the first three axes of `source`.
StageShape leading_sizes(const Argument& source, int rank, const char* heads_symbol = "H") {
  const int64_t* sizes = shape_of(source, rank);
  const StageShape shape{.batch = size_within(source, "B", sizes[0], 0, kMaxTokens),
                         .tokens = size_within(source, "T", sizes[1], 0, kMaxTokens),
                         .heads = size_within(source, heads_symbol, sizes[2], 1, kMaxHeads)};
  size_within(source, "B * T", sizes[0] * sizes[1], 0, kMaxTokens);
  size_within(source, "B * ceil(T / 64) * heads", sizes[0] * shape.chunks() * sizes[2], 0,
              kMaxHeadUnits);
  return shape;
}

int key_dim_of(const Argument& keys) {
  return size_within(keys, "K", shape_of(keys, 4)[3], 1, GDN_MAX_KEY_DIM);
}

int value_dim_of(const Argument& values) {
  return size_within(values, "V", shape_of(values, 4)[3], 1, GDN_MAX_VALUE_DIM);
}

StageShape stage_shape(const Argument& keys, const Argument& values) {
  StageShape shape = leading_sizes(keys, 4);
  shape.key_dim = key_dim_of(keys);
  shape.value_dim = value_dim_of(values);
  return shape;
}

float scale_or_default(const float* scale, int key_dim) {
  return scale != nullptr ? *scale : static_cast<float>(1 / std::sqrt(key_dim));
}

template <class Problem>
Call<Problem> finish(const Problem& problem, const TensorChecker& check) {
  return {problem, check.device(), check.has_output_elements()};
}

void check_option_pairs(const gdn_chunk_gated_delta_rule_args& args) {
  if (args.A_log != nullptr && args.g == nullptr) {
    reject("g", "got null, expected the raw gate that A_log applies to");
  }
  if (args.dt_bias != nullptr && args.A_log == nullptr) {
    reject("A_log", "got null, expected a tensor [HV] beside dt_bias");
  }
  if (args.allow_neg_eigval != 0 && args.use_beta_sigmoid == 0) {
    reject("allow_neg_eigval", "got it alone, expected it with use_beta_sigmoid");
  }
}

int count_sequences(const Argument& cu_seqlens, int batch) {
  if (cu_seqlens.tensor == nullptr) return batch;
  if (batch != 1) reject(cu_seqlens.name, "got B = ", batch, ", expected B = 1 with packed tokens");
  return size_within(cu_seqlens, "N + 1", shape_of(cu_seqlens, 1)[0], 1, kMaxHeadUnits + 1) - 1;
}

void check_host_offsets(const ForwardProblem& p) {
  const View<1>& offsets = p.cu_seqlens;
  int64_t previous = 0;
  for (int index = 0; index <= p.sequences; ++index) {
    const int64_t offset = offsets.dtype == DType::kInt32
                               ? static_cast<const int32_t*>(offsets.data)[offsets.offset(index)]
                               : static_cast<const int64_t*>(offsets.data)[offsets.offset(index)];
    if (offset < previous || offset > p.tokens) {
      reject("cu_seqlens", "got ", offset, " at index ", index, ", expected ", previous, " to ",
             p.tokens, ": offsets never decrease and lie within [0, T]");
    }
    previous = offset;
  }
}

// From [N, HV, V, K] to [N, HV, K, V], keeping View's rule for axes of length one.
void swap_state_axes(View<4>& state, const ForwardProblem& p) {
  const int64_t value_stride = state.stride[2];
  state.stride[2] = p.key_dim == 1 ? 0 : state.stride[3];
  state.stride[3] = p.value_dim == 1 ? 1 : value_stride;
}

}  // namespace

Call<ForwardProblem> validate(const gdn_chunk_gated_delta_rule_args& args, Purpose purpose) {
  const Argument q{"q", args.q, kKeys};
  const Argument v{"v", args.v, "[B, T, HV, V]"};
  const Argument cu_seqlens{"cu_seqlens", args.cu_seqlens, "[N + 1]"};
  const StageShape of_q = leading_sizes(q, 4);
  const int b = of_q.batch, t = of_q.tokens, h = of_q.heads;
  const int hv = leading_sizes(v, 4, "HV").heads;
  const int n = count_sequences(cu_seqlens, b);
  const int kd = key_dim_of(q), vd = value_dim_of(v);
  if (hv % h != 0) reject("v", "got HV = ", hv, ", expected a multiple of H = ", h);
  size_within(args.cu_seqlens != nullptr ? cu_seqlens : v, "N * HV", int64_t{n} * hv, 0,
              kMaxHeadUnits);
  check_option_pairs(args);

  ForwardProblem p;
  p.batch = b;
  p.tokens = t;
  p.sequences = n;
  p.key_heads = h;
  p.value_heads = hv;
  p.key_dim = kd;
  p.value_dim = vd;
  p.scale = scale_or_default(args.scale, kd);
  p.normalize_qk = args.use_qk_l2norm != 0;
  p.beta_sigmoid = args.use_beta_sigmoid != 0;
  p.beta_factor = args.allow_neg_eigval != 0 ? 2 : 1;
  p.tiled_heads = args.tiled_heads != 0;
  p.batch_invariant = args.batch_invariant != 0;

  const bool v_first = args.state_v_first != 0;
  const char* state_axes = v_first ? "[N, HV, V, K]" : "[N, HV, K, V]";
  const int64_t state_shape[] = {n, hv, v_first ? vd : kd, v_first ? kd : vd};

  TensorChecker check(purpose);
  p.q = check.input(q, {b, t, h, kd});
  p.k = check.input({"k", args.k, kKeys}, {b, t, h, kd});
  p.v = check.input(v, {b, t, hv, vd});
  p.g = check.optional_input({"g", args.g, "[B, T, HV]"}, {b, t, hv});
  p.beta = check.input({"beta", args.beta, "[B, T, HV]"}, {b, t, hv});
  p.a_log = check.optional_input({"A_log", args.A_log, "[HV]"}, {hv});
  p.dt_bias = check.optional_input({"dt_bias", args.dt_bias, "[HV]"}, {hv});
  p.initial_state =
      check.optional_input({"initial_state", args.initial_state, state_axes}, state_shape);
  if (args.cu_seqlens != nullptr) p.cu_seqlens = check.indices(cu_seqlens, {n + 1});
  p.o = check.output({"o", args.o, v.axes}, {b, t, hv, vd}, &q);
  if (args.final_state != nullptr) {
    p.final_state = check.output({"final_state", args.final_state, state_axes}, state_shape,
                                 TensorChecker::kFloat32);
  }

  if (v_first) {
    swap_state_axes(p.initial_state, p);
    swap_state_axes(p.final_state, p);
  }
  if (p.cu_seqlens.present() && purpose == Purpose::kRun && check.device() == GDN_DEVICE_CPU) {
    check_host_offsets(p);
  }
  return finish(p, check);
}

Call<CumsumProblem> validate(const gdn_chunk_cumsum_args& args, Purpose purpose) {
  const Argument g{"g", args.g, kPerHead};
  CumsumProblem p;
  p.shape = leading_sizes(g, 3);
  const int64_t shape[] = {p.shape.batch, p.shape.tokens, p.shape.heads};

  TensorChecker check(purpose);
  p.g = check.input(g, shape);
  p.g_sum = check.output({"g_sum", args.g_sum, kPerHead}, shape, TensorChecker::kFloat32);
  return finish(p, check);
}

Call<WyMatrixProblem> validate(const gdn_chunk_wy_matrix_args& args, Purpose purpose) {
  const Argument k{"k", args.k, kKeys};
  WyMatrixProblem p;
  p.shape = leading_sizes(k, 4);
  p.shape.key_dim = key_dim_of(k);
  const auto [b, t, h, kd, vd] = p.shape;

  TensorChecker check(purpose);
  p.k = check.input(k, {b, t, h, kd});
  p.beta = check.input({"beta", args.beta, kPerHead}, {b, t, h});
  p.g = check.input({"g", args.g, kPerHead}, {b, t, h});
  p.a = check.output({"A", args.A, kMatrices}, {b, t, h, kChunk}, TensorChecker::kFloat32);
  return finish(p, check);
}

Call<RecomputeWuProblem> validate(const gdn_recompute_w_u_args& args, Purpose purpose) {
  const Argument k{"k", args.k, kKeys};
  const Argument v{"v", args.v, kValues};
  RecomputeWuProblem p;
  p.shape = stage_shape(k, v);
  const auto [b, t, h, kd, vd] = p.shape;

  TensorChecker check(purpose);
  p.k = check.input(k, {b, t, h, kd});
  p.v = check.input(v, {b, t, h, vd});
  p.beta = check.input({"beta", args.beta, kPerHead}, {b, t, h});
  p.a = check.input({"A", args.A, kMatrices}, {b, t, h, kChunk});
  p.g = check.input({"g", args.g, kPerHead}, {b, t, h});
  p.w = check.output({"w", args.w, kKeys}, {b, t, h, kd}, &k);
  p.u = check.output({"u", args.u, kValues}, {b, t, h, vd}, &v);
  return finish(p, check);
}

Call<ChunkStateProblem> validate(const gdn_chunk_fwd_h_args& args, Purpose purpose) {
  const Argument k{"k", args.k, kKeys};
  const Argument u{"u", args.u, kValues};
  ChunkStateProblem p;
  p.shape = stage_shape(k, u);
  const auto [b, t, h, kd, vd] = p.shape;

  TensorChecker check(purpose);
  p.k = check.input(k, {b, t, h, kd});
  p.w = check.input({"w", args.w, kKeys}, {b, t, h, kd});
  p.u = check.input(u, {b, t, h, vd});
  p.g = check.input({"g", args.g, kPerHead}, {b, t, h});
  p.h = check.output({"h", args.h, kChunkStates}, {b, p.shape.chunks(), h, kd, vd}, &k);
  p.v_new = check.output({"v_new", args.v_new, kValues}, {b, t, h, vd}, &u);
  return finish(p, check);
}

Call<ChunkOutputProblem> validate(const gdn_chunk_fwd_o_args& args, Purpose purpose) {
  const Argument q{"q", args.q, kKeys};
  const Argument v_new{"v_new", args.v_new, kValues};
  ChunkOutputProblem p;
  p.shape = stage_shape(q, v_new);
  const auto [b, t, h, kd, vd] = p.shape;
  p.scale = scale_or_default(args.scale, kd);

  TensorChecker check(purpose);
  p.q = check.input(q, {b, t, h, kd});
  p.k = check.input({"k", args.k, kKeys}, {b, t, h, kd});
  p.v_new = check.input(v_new, {b, t, h, vd});
  p.h = check.input({"h", args.h, kChunkStates}, {b, p.shape.chunks(), h, kd, vd});
  p.g = check.input({"g", args.g, kPerHead}, {b, t, h});
  p.o = check.output({"o", args.o, kValues}, {b, t, h, vd}, &v_new);
  return finish(p, check);
}

}  // namespace gdn
