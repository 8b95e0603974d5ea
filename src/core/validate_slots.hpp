// Validation of gdn_state_slots.
#pragma once

#include "core/problem.hpp"
#include "core/tensor_checker.hpp"
#include "gated_delta/gated_delta.h"

namespace gdn {

enum class Operator { kChunked, kRecurrent };

// The caller's slots in this library's layout; all zero for null.
gdn_state_slots read_slots(const gdn_state_slots* given);

bool has_any_tensor(const gdn_state_slots& slots);

inline bool writes_to_pool(const gdn_state_slots& slots) {
  return slots.write_slots != nullptr || slots.checkpoint_slots != nullptr;
}

// Fills what p.slots takes from the struct, for a problem whose sizes are set.
void validate_slots(const gdn_state_slots& given, Operator op, TensorChecker& check,
                    ForwardProblem& p);

}  // namespace gdn
