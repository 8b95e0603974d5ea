#include "reference/forward.hpp"

#include <algorithm>
#include <cmath>

#include "reference/token_loop.hpp"

namespace gdn::reference {
namespace {

// S_ij = exp(gk_i + gv_j) S_ij
void decay_channels(const ForwardInputs& in, const Strand& strand, int64_t row, State& state) {
  Columns of_values = strand.columns(in.gv, row);
  for (double& gate : of_values) gate = std::exp(gate);
  for (int64_t i = 0; i < std::ssize(state); ++i) {
    const double of_key = in.gk.present() ? std::exp(in.gk(0, row, strand.head, i)) : 1;
    for (int j = 0; j < kColumns; ++j) state[i][j] *= of_key * of_values[j];
  }
}

void run_strand(const TokenLoop& loop, const Strand& strand, int64_t interval,
                ForwardOutputs& out) {
  const ForwardInputs& in = loop.in;
  const int64_t drafts = in.parents.present() ? in.parents.shape[1] : 0;
  State state = strand.state(in.initial_state, loop.key_dim);
  std::vector<State> history;  // [t + 1] is the state after token t
  for (int64_t row = strand.rows.begin, t = 0; row < strand.rows.end; ++row, ++t) {
    if (t < drafts) {
      history.push_back(state);
      const auto parent = static_cast<int64_t>(in.parents(strand.sequence, t));
      state = history[parent >= 0 && parent < t ? parent + 1 : 0];
    }
    if (in.gk.present() || in.gv.present()) decay_channels(in, strand, row, state);
    Columns o = step(loop.token(strand, row), state, state).readout;
    for (double& value : o) value *= loop.scale;
    strand.store(o, out.o, row);
    if (interval > 0 && (t + 1) % interval == 0) strand.store(state, out.checkpoints[t / interval]);
  }
  strand.store(state, out.final_state);
}

}  // namespace

std::vector<Rows> sequences_of(const Array& tokens, const Array& offsets) {
  std::vector<Rows> sequences;
  for (int64_t n = 0; n + 1 < offsets.size(); ++n) {
    sequences.push_back({static_cast<int64_t>(offsets(n)), static_cast<int64_t>(offsets(n + 1))});
  }
  const int64_t length = tokens.shape[1];
  for (int64_t b = 0; b < tokens.shape[0] && !offsets.present(); ++b) {
    sequences.push_back({b * length, (b + 1) * length});
  }
  return sequences;
}

ForwardOutputs forward(const ForwardInputs& inputs, int64_t checkpoint_interval) {
  const TokenLoop loop(inputs);
  const std::vector<Rows> sequences = sequences_of(inputs);
  const Shape states{std::ssize(sequences), inputs.v.shape[2], loop.key_dim, inputs.v.shape[3]};
  ForwardOutputs out{Array(inputs.v.shape), Array(states)};
  if (checkpoint_interval > 0) {
    int64_t longest = 0;
    for (const Rows rows : sequences) longest = std::max(longest, rows.end - rows.begin);
    out.checkpoints.assign(longest / checkpoint_interval, Array(states));
  }
#pragma omp parallel for schedule(dynamic)
  for (const Strand& strand : loop.strands) run_strand(loop, strand, checkpoint_interval, out);
  return out;
}

}  // namespace gdn::reference
