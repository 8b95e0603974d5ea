// The whole operator, a chunk at a time. The heads of a task share the work on q and k.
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
        states_(arena.take_floats(smaller(group_size(p), kMostHeads) * state_floats(p))) {}

  void run(const Task& task) {
    const int key_head = p_.key_head_of(task.head);
    for_each_head(task, [&](const Task& one, PanelledState state) {
      state.read(SequenceStates{p_, one}.initial());
    });
    for (int offset = 0; offset < task.span.length; offset += kTokens) {
      const Span span = chunk_of(task.span, offset, kTokens);
      const Span next = chunk_of(task.span, offset + span.length, kTokens);
      chunk_.load_keys(span, key_head, Chunk::kOutputs);
      chunk_.expect(next, task.head, Chunk::kOutputs);
      for_each_head(task, [&](const Task& one, PanelledState state) {
        advance(one, span, next, state);
        state.write(SequenceStates{p_, one}.checkpoint_after(offset + span.length));
      });
    }
    for_each_head(task, [&](const Task& one, PanelledState state) {
      state.write(SequenceStates{p_, one}.last());
    });
  }

 private:
  // Calls visit(the task of one head, its state).
  template <class Visit>
  void for_each_head(Task task, Visit visit) const {
    for (int index = 0; index < task.heads; ++index) {
      visit(task, PanelledState(states_ + index * state_floats(p_), p_.key_dim, task.columns));
      task.head += group_member(p_, 0, 1);
    }
  }

  void advance(const Task& task, Span span, Span next, PanelledState state) {
    const Tile values = values_.column_range(0, state.columns);
    chunk_.apply_gates(span, task.head, Chunk::kOutputs);
    load(task_rows(p_.v, span, task), values);
    chunk_.lookahead.expect(task_rows(p_.o, span, task));
    chunk_.lookahead.expect(task_rows(p_.v, next, task));
    for (int at = 0; at < state.columns; at += kPanel) {
      chunk_.advance<Chunk::kOutputs>(state.panel(at), state.panel(at),
                                      values.column_range(at, kPanel));
    }
    store(values, task_rows(p_.o, span, task));
  }

  const Problem& p_;
  Chunk chunk_;
  Tile values_;
  float* states_;
};

}  // namespace gdn::cpu::GDN_ISA
