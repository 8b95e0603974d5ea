#include "reference/forward.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#ifdef __x86_64__
#define GDN_WIDEST_VECTORS [[gnu::target_clones("avx512f", "fma", "default")]]
#else
#define GDN_WIDEST_VECTORS
#endif

namespace gdn::reference {
namespace {

// Value columns evolve independently, so the loop takes as many as keep the state in the L1 cache.
constexpr int kColumns = 32;
using Columns = std::array<double, kColumns>;

// S = decay S;   u = beta (v - S^T k);   S = S + k u^T;   returns S^T q
GDN_WIDEST_VECTORS Columns step(std::vector<Columns>& state, const double* q, const double* k,
                                const Columns& v, double decay, double beta) {
  Columns u{};
  for (size_t i = 0; i < state.size(); ++i) {
    const Columns& row = state[i];
    const double key = k[i];
#pragma omp simd
    for (int j = 0; j < kColumns; ++j) u[j] += row[j] * key;
  }
  for (int j = 0; j < kColumns; ++j) u[j] = beta * (v[j] - decay * u[j]);
  Columns o{};
  for (size_t i = 0; i < state.size(); ++i) {
    Columns& row = state[i];
    const double key = k[i], query = q[i];
#pragma omp simd
    for (int j = 0; j < kColumns; ++j) {
      row[j] = decay * row[j] + key * u[j];
      o[j] += row[j] * query;
    }
  }
  return o;
}

Array l2_normalized(Array x) {
  const int64_t width = x.shape.back();
  for (auto row = x.values.begin(); row != x.values.end(); row += width) {
    double squares = 0;
    for (int64_t i = 0; i < width; ++i) squares += row[i] * row[i];
    const double norm = std::sqrt(squares + 1e-6);
    for (int64_t i = 0; i < width; ++i) row[i] /= norm;
  }
  return x;
}

double gate_at(const ForwardInputs& in, int64_t row, int64_t head) {
  if (!in.g.present()) return 0;
  if (!in.a_log.present()) return in.g(0, row, head);
  const double x = in.g(0, row, head) + (in.dt_bias.present() ? in.dt_bias(head) : 0);
  const double softplus = std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)));
  return -std::exp(in.a_log(head)) * softplus;
}

double beta_at(const ForwardInputs& in, int64_t row, int64_t head) {
  const double beta = in.beta(0, row, head);
  return in.use_beta_sigmoid ? (in.allow_neg_eigval ? 2 : 1) / (1 + std::exp(-beta)) : beta;
}

// Some columns of one head of one sequence.
struct Strand {
  int64_t sequence;
  Rows rows;
  int64_t head;
  int64_t column;
};

void run_strand(const ForwardInputs& in, const Array& q, const Array& k, const Strand& strand,
                ForwardOutputs& out) {
  const auto [sequence, rows, head, column] = strand;
  const int64_t key_heads = q.shape[2], key_dim = q.shape[3];
  const int64_t key_head = in.tiled_heads ? head % key_heads : head / (in.v.shape[2] / key_heads);
  const int64_t width = std::min<int64_t>(kColumns, in.v.shape[3] - column);
  const double scale = in.scale ? *in.scale : 1 / std::sqrt(key_dim);

  std::vector<Columns> state(key_dim);
  for (int64_t i = 0; i < key_dim && in.initial_state.present(); ++i) {
    std::copy_n(&in.initial_state(sequence, head, i, column), width, state[i].begin());
  }
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    Columns v{};
    std::copy_n(&in.v(0, row, head, column), width, v.begin());
    const Columns o = step(state, &q(0, row, key_head), &k(0, row, key_head), v,
                           std::exp(gate_at(in, row, head)), beta_at(in, row, head));
    double* o_row = &out.o(0, row, head, column);
    for (int64_t j = 0; j < width; ++j) o_row[j] = scale * o[j];
  }
  for (int64_t i = 0; i < key_dim; ++i) {
    std::copy_n(state[i].begin(), width, &out.final_state(sequence, head, i, column));
  }
}

ForwardOutputs run_strands(const ForwardInputs& in, const Array& q, const Array& k) {
  const std::vector<Rows> sequences = sequences_of(in);
  const int64_t count = std::ssize(sequences), heads = in.v.shape[2], value_dim = in.v.shape[3];
  ForwardOutputs out{Array(in.v.shape), Array({count, heads, q.shape[3], value_dim})};
#pragma omp parallel for collapse(3) schedule(dynamic)
  for (int64_t sequence = 0; sequence < count; ++sequence) {
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t column = 0; column < value_dim; column += kColumns) {
        run_strand(in, q, k, {sequence, sequences[sequence], head, column}, out);
      }
    }
  }
  return out;
}

}  // namespace

std::vector<Rows> sequences_of(const ForwardInputs& inputs) {
  std::vector<Rows> sequences;
  const Array& offsets = inputs.cu_seqlens;
  for (int64_t n = 0; n + 1 < offsets.size(); ++n) {
    sequences.push_back({static_cast<int64_t>(offsets(n)), static_cast<int64_t>(offsets(n + 1))});
  }
  const int64_t tokens = inputs.q.shape[1];
  for (int64_t b = 0; b < inputs.q.shape[0] && !offsets.present(); ++b) {
    sequences.push_back({b * tokens, (b + 1) * tokens});
  }
  return sequences;
}

ForwardOutputs forward(const ForwardInputs& inputs) {
  if (!inputs.use_qk_l2norm) return run_strands(inputs, inputs.q, inputs.k);
  return run_strands(inputs, l2_normalized(inputs.q), l2_normalized(inputs.k));
}

}  // namespace gdn::reference
