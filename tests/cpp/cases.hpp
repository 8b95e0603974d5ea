// Hard inputs that the tests of several operations share.
#pragma once

#include <array>
#include <cmath>

#include "arrays.hpp"

namespace gdn::support {

inline constexpr double kParallelKeysTolerance = 0.04;
inline constexpr double kReflectionTolerance = 0.06;  // the same with beta near 2

inline std::vector<int64_t> random_lengths(int count, int least, int most) {
  Random random(2);
  std::vector<int64_t> lengths(count);
  for (int64_t& length : lengths) length = random.between(least, most);
  return lengths;
}

inline ForwardCase two_heads(int tokens, gdn_dtype dtype = GDN_BFLOAT16) {
  return ForwardCase(dtype, {1, tokens, 1, 2});
}

// Heads take turns: no decay, gone within a chunk, gone within a few chunks, slow.
inline ForwardCase with_mixed_decays(ForwardCase c) {
  constexpr std::array kFactors = {0.0, 20.0, 2.0, 0.02};
  for (int64_t at = 0; at < c.g.size(); ++at) c.g.values[at] *= kFactors[at % c.g.shape[2] % 4];
  return c;
}

inline constexpr int kFlatKeyAxes = 8;

// Keys within the first few axes, so that nothing ever overwrites the rest of the state.
inline void flatten_keys(ForwardCase& c) {
  for (int64_t at = 0; at < c.k.size(); ++at) {
    if (at % c.k.shape[3] >= kFlatKeyAxes) c.k.values[at] = 0;
  }
  c.k = unit_rows(c.k);
}

// q = k = one unit key at every token, with no decay, no initial state and a scale of one.
inline ForwardCase one_key_case(gdn_dtype dtype, int tokens, double beta) {
  ForwardCase c(dtype, {1, tokens, 1, 1});
  fill_with_one_key(c.q);
  fill_with_one_key(c.k);
  fill(c.g, 0);
  fill(c.beta, beta);
  round_to(dtype, c.v);
  c.initial_state = {};
  c.scale = 1;
  return c;
}

// beta = 0, so that the state only decays.
inline ForwardCase decay_only_case(gdn_dtype dtype, int tokens, double gate) {
  ForwardCase c(dtype, {1, tokens, 1, 2});
  fill(c.beta, 0);
  fill(c.g, gate);
  return c;
}

// One token writes sigmoid(0.5), from a bfloat16 beta, to row 3 of a zero state.
inline ForwardCase one_hot_write(gdn_dtype dtype) {
  ForwardCase c(dtype, {1, 1, 1, 1});
  fill(c.k, 0);
  c.k(0, 0, 0, 3) = 1;
  fill(c.v, 1);
  fill(c.beta, 0.5);
  c.initial_state = {};
  c.formats.beta.dtype = GDN_BFLOAT16;
  c.use_beta_sigmoid = true;
  return c;
}

// For four sequences of 1,500 tokens in all.
inline std::vector<std::vector<double>> garbage_offsets(gdn_dtype dtype) {
  std::vector<std::vector<double>> garbage = {{0, 5000, 9000, 20000, 1e9},
                                              {-7, -1e9, 100, -1, 50},
                                              {1500, 1000, 500, 100, 0},
                                              {0, 1500, 0, 1500, 0},
                                              {2147483647, -2147483648.0, 2147483647, 0, 1501}};
  for (auto& offsets : garbage) offsets.back() += dtype == GDN_INT64 ? 0x1p40 : 0;
  return garbage;
}

inline void poison(ForwardCase& c, Rows rows) {
  for (Array* array : {&c.q, &c.k, &c.v, &c.g, &c.beta}) fill_tokens(*array, rows, kNan);
}

inline ForwardCase with_parallel_keys(ForwardCase c, double spread) {
  const Array noise = c.k;
  fill_with_one_key(c.k);
  for (int64_t at = 0; at < noise.size(); ++at) c.k.values[at] += spread * noise.values[at];
  c.k = unit_rows(c.k);
  c.beta = Random(2).uniform(c.beta.shape, 0.9, 1);
  fill(c.g, -1e-3);
  return c;
}

// Each 16th key is 7 times an axis that the others avoid. With beta = 1 it multiplies that row of
// the state by -48, nearly undoing the decay of exp(-4) since the last one.
inline ForwardCase growth_case(gdn_dtype dtype, int tokens) {
  ForwardCase c = two_heads(tokens, dtype);
  c.g = Random(2).uniform(c.g.shape, -0.27, -0.23);
  for (int t = 0; t < tokens; ++t) {
    c.k(0, t, 0, 0) = 0;
    if (t % 16 != 5) continue;
    fill_tokens(c.k, {t, t + 1}, 0);
    fill_tokens(c.beta, {t, t + 1}, 1);
    c.k(0, t, 0, 0) = 7;
  }
  return c;
}

// For a case with four value heads, whose rates of decay run from none to a reset at every token.
inline ForwardCase with_every_fused_option(ForwardCase c) {
  Random random(2);
  c.q = random.gaussian(c.q.shape, 3);
  c.k = random.gaussian(c.k.shape, 3);
  c.g = random.gaussian(c.g.shape);
  c.beta = random.gaussian(c.beta.shape);
  c.dt_bias = random.gaussian({4});
  c.a_log = Array({4});
  c.a_log.values = {-12, -5, -2, std::log(16)};
  c.formats.g.dtype = c.formats.beta.dtype = c.formats.q.dtype;
  c.use_qk_l2norm = c.use_beta_sigmoid = c.allow_neg_eigval = c.state_v_first = true;
  return c;
}

}  // namespace gdn::support
