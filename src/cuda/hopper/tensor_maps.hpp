// The tensor maps of params.hpp, and which tensors can have one.
#pragma once

#include <cuda.h>

#include "core/problem.hpp"

namespace gdn::cuda::hopper {

// q, k, v or o
bool tokens_suit_tma(const View<4>& view, const ForwardProblem& p, int heads);
CUtensorMap map_tokens(const View<4>& view, const ForwardProblem& p, int heads, int columns);

bool states_suit_tma(const View<4>& view, const ForwardProblem& p, bool keys_inner);
CUtensorMap map_states(const View<4>& view, const ForwardProblem& p, bool keys_inner);

}  // namespace gdn::cuda::hopper
