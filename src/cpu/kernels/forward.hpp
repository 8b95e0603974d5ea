// The whole operator, a chunk at a time.
#pragma once

#include "cpu/kernel_table.hpp"
#include "cpu/kernels/chunk.hpp"
#include "cpu/kernels/state.hpp"

namespace gdn::cpu::GDN_ISA {

class Forward {
 public:
  using Problem = ForwardProblem;

  Forward(const Problem& p, Arena& arena)
      : p_(p),
        chunk_(p, arena),
        values_(arena.take(kTokens, round_up(p.value_dim, kColumnBlock))),
        state_(arena.take_floats(state_floats(p))) {}

  void run(const Task& task) {
    const SequenceStates states{p_, task};
    const PanelledState state(state_, p_.key_dim, task.columns);
    const Tile values = values_.column_range(0, state.columns);
    state.read(states.initial());
    for (int offset = 0; offset < task.span.length; offset += kTokens) {
      const Span span = chunk_of(task.span, offset, kTokens);
      chunk_.prepare(span, task.head, Chunk::kOutputs);
      load(token_rows(p_.v, span, task.head, task.columns, task.first_column), values);
      const Span next = chunk_of(task.span, offset + span.length, kTokens);
      chunk_.expect(next, task.head, Chunk::kOutputs);
      chunk_.lookahead.expect(token_rows(p_.v, next, task.head, task.columns, task.first_column));
      chunk_.lookahead.expect(token_rows(p_.o, span, task.head, task.columns, task.first_column));
      for (int at = 0; at < state.columns; at += kPanel) {
        chunk_.advance<Chunk::kOutputs>(state.panel(at), state.panel(at),
                                        values.column_range(at, kPanel));
      }
      store(values, token_rows(p_.o, span, task.head, task.columns, task.first_column));
      state.write(states.checkpoint_after(offset + span.length));
    }
    state.write(states.last());
  }

 private:
  const Problem& p_;
  Chunk chunk_;
  Tile values_;
  float* state_;
};

}  // namespace gdn::cpu::GDN_ISA
