// Validation of the stages of the chunked algorithm.
#include "core/sizes.hpp"
#include "core/validate.hpp"

namespace gdn {
namespace {

constexpr const char* kPerHead = "[B, T, H]";
constexpr const char* kValues = "[B, T, H, V]";
constexpr const char* kMatrices = "[B, T, H, 64]";
constexpr const char* kChunkStates = "[B, C, H, K, V]";

StageShape stage_shape(const Argument& keys, const Argument& values) {
  StageShape shape = leading_sizes(keys, 4);
  shape.key_dim = key_dim_of(keys);
  shape.value_dim = value_dim_of(values);
  return shape;
}

template <class Problem>
Call<Problem> finish(const Problem& problem, const TensorChecker& check) {
  return {problem, check.device(), check.has_output_elements()};
}

}  // namespace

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
