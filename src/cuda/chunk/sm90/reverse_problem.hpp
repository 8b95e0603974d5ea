// A reverse scan takes its tensors in the places of a forward one's.
#pragma once

#include "core/problem.hpp"

namespace gdn::cuda::hopper {

// Without d_o, d_v stands in for it, and is not read.
inline RuleProblem reverse_problem(const BackwardProblem& b) {
  RuleProblem p = b.forward;
  p.v = b.d_o.present() ? b.d_o : b.d_v;
  p.o = b.d_v;
  p.initial_state = b.d_final_state;
  p.final_state = b.d_initial_state;
  p.slots.initial_rows = p.slots.final_rows = p.sequences;
  return p;
}

}  // namespace gdn::cuda::hopper
