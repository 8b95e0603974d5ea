// The whole operator, 16 tokens at a time. With S the state before a chunk, d_i the decay from
// there to token i, and D_ij the decay from token j to token i (zero for j > i):
//
//   u = (I + strict_lower(beta_i k_i.k_j D_ij))^-1 (beta (v - d k S))
//   o = scale (d q S + (q k^T D) u)
//   S = d_last S + (k D_last)^T u
//
// The chunk is short because the work on its square matrices grows with its length. Decays are
// running products of exp(g), so a reset is an exact zero and nothing cancels after it. The state
// is stored in panels of a few columns, each of which stays in the L1 cache through all three
// steps.
#pragma once

#include <cmath>

#include "cpu/kernel_table.hpp"
#include "cpu/kernels/tile.hpp"
#include "cpu/kernels/transfer.hpp"

namespace gdn::cpu::GDN_ISA {

class Forward {
 public:
  using Problem = ForwardProblem;

  Forward(const Problem& p, Arena& arena)
      : p_(p),
        keys_queries_(arena.take(2 * kTokens, p.key_dim)),
        keys_transposed_(arena.take(p.key_dim, kTokens)),
        scores_(arena.take(2 * kTokens, kTokens)),
        reads_(arena.take(2 * kTokens, kColumnBlock).column_range(0, kPanel)),
        values_(arena.take(kTokens, round_up(p.value_dim, kColumnBlock))),
        state_(arena.take(keys_transposed_.rows, values_.columns).data) {}

  void run(const Task& task) {
    const Tile values = values_.column_range(0, round_up(task.columns, kPanel));
    load_state(task);
    for (int offset = 0; offset < task.span.length; offset += kTokens) {
      const Span chunk = chunk_of(task.span, offset, kTokens);
      const Scalars beta = load_beta(chunk, task.head);
      load_keys_and_queries(chunk, p_.key_head_of(task.head));
      apply_decays(load_gate(chunk, task.head), beta);
      load(token_rows(p_.v, chunk, task.head, task.columns, task.first_column), values);
      for (int column = 0; column < task.columns; column += kPanel) {
        advance(state_panel(column), values.column_range(column, kPanel), beta);
      }
      store(values, token_rows(p_.o, chunk, task.head, task.columns, task.first_column));
    }
    if (p_.final_state.present()) store_state(task);
  }

 private:
  static constexpr int kTokens = 16;
  static_assert(kColumnBlock % kPanel == 0);

  using Scalars = TokenScalars<kTokens>;

  Tile state_panel(int column) const {
    const int keys = keys_transposed_.rows;
    return {state_ + ptrdiff_t{column} * keys, keys, kPanel, kPanel};
  }

  Slice state_slice(const View<4>& state, const Task& task, int column) const {
    const int64_t origin = state.offset(task.sequence, task.head, 0, task.first_column + column);
    const int remaining = task.columns - column;
    return state_rows(state, origin, p_.key_dim, remaining < kPanel ? remaining : kPanel);
  }

  void load_state(const Task& task) const {
    for (int column = 0; column < task.columns; column += kPanel) {
      if (p_.initial_state.present()) {
        load(state_slice(p_.initial_state, task, column), state_panel(column));
      } else {
        fill_zero(state_panel(column));
      }
    }
  }

  void store_state(const Task& task) const {
    for (int column = 0; column < task.columns; column += kPanel) {
      store(state_panel(column), state_slice(p_.final_state, task, column));
    }
  }

  Scalars load_beta(Span chunk, int head) const {
    Scalars beta(p_.beta, chunk, head);
    if (!p_.beta_sigmoid) return beta;
    for (int i = 0; i < chunk.length; ++i) beta[i] = p_.beta_factor / (1 + std::exp(-beta[i]));
    return beta;
  }

  Scalars load_gate(Span chunk, int head) const {
    Scalars g(p_.g, chunk, head);
    if (!p_.a_log.present()) return g;
    const float rate = std::exp(load_scalar(p_.a_log, head));
    const float bias = p_.dt_bias.present() ? load_scalar(p_.dt_bias, head) : 0;
    for (int i = 0; i < chunk.length; ++i) {
      const float x = g[i] + bias;
      g[i] = -rate * (x > kSoftplusLinearAbove ? x : std::log1p(std::exp(x)));
    }
    return g;
  }

  void normalize_row(int row) const {
    Vector squares{};
    for (int at = 0; at < keys_queries_.columns; at += kLanes) {
      const Vector x = vector_at(keys_queries_[row] + at);
      squares += x * x;
    }
    scale_row(keys_queries_, row, 1 / std::sqrt(sum_lanes(squares) + kNormEpsilon));
  }

  void load_keys_and_queries(Span chunk, int key_head) const {
    const Tile keys = keys_queries_.row_range(0, kTokens);
    load(token_rows(p_.k, chunk, key_head, p_.key_dim), keys);
    load(token_rows(p_.q, chunk, key_head, p_.key_dim), keys_queries_.row_range(kTokens, kTokens));
    if (p_.normalize_qk) {
      for (int row = 0; row < keys_queries_.rows; ++row) normalize_row(row);
    }
    transpose(keys, keys_transposed_);
    multiply(keys_queries_, keys_transposed_, scores_);
  }

  // Finds d, and folds D into the scores and the transposed keys.
  void apply_decays(const Scalars& g, const Scalars& beta) {
    alignas(Vector) float pair_decay[kTokens] = {};  // row i of D
    double since_start = 1;  // in double, since a bias in it would compound over a sequence
    for (int i = 0; i < kTokens; ++i) {
      const double step = std::exp(double{g[i] < kLowestGate ? kLowestGate : g[i]});
      since_start *= step;
      decay_[i] = static_cast<float>(since_start);
      for (float& decay : pair_decay) decay *= static_cast<float>(step);
      pair_decay[i] = 1;
      for (int j = 0; j < kTokens; j += kLanes) {
        vector_at(scores_[i] + j) *= beta[i] * vector_at(pair_decay + j);
        vector_at(scores_[kTokens + i] + j) *= p_.scale * vector_at(pair_decay + j);
      }
    }
    for (int key = 0; key < keys_transposed_.rows; ++key) {
      for (int j = 0; j < kTokens; j += kLanes) {
        vector_at(keys_transposed_[key] + j) *= vector_at(pair_decay + j);
      }
    }
  }

  // The three steps on one panel. `values` holds v on entry and o on return.
  void advance(Tile state, Tile values, const Scalars& beta) const {
    const Tile u = reads_.row_range(0, kTokens);
    multiply(keys_queries_, state, reads_);
    for (int i = 0; i < kTokens; ++i) {
      for (int at = 0; at < kPanel; at += kLanes) {
        Vector& value = vector_at(values[i] + at);
        vector_at(u[i] + at) = beta[i] * (value - decay_[i] * vector_at(u[i] + at));
        value = decay_[i] * vector_at(reads_[kTokens + i] + at);
      }
    }
    solve_unit_lower(scores_, u);
    multiply_add(scores_.row_range(kTokens, kTokens), u, values, p_.scale);
    multiply_add(keys_transposed_, u, state, decay_[kTokens - 1]);
  }

  const Problem& p_;
  Tile keys_queries_;     // [k; q]
  Tile keys_transposed_;  // k^T, then (k D_last)^T
  Tile scores_;           // [k k^T; q k^T], then [beta k k^T D; scale q k^T D]
  Tile reads_;            // [k S; q S] of one panel; u replaces the first half
  Tile values_;
  float* state_;
  float decay_[kTokens] = {};  // d
};

}  // namespace gdn::cpu::GDN_ISA
