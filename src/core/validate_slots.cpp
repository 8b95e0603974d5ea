#include "core/validate_slots.hpp"

#include <algorithm>

#include "core/sized_struct.hpp"
#include "core/sizes.hpp"

namespace gdn {
namespace {

void validate_reads(const gdn_state_slots& given, Operator op, TensorChecker& check,
                    ForwardProblem& p) {
  const int n = p.sequences;
  if (given.has_initial_state != nullptr) {
    p.slots.has_initial_state =
        check.flags({"has_initial_state", given.has_initial_state, "[N]"}, n);
  }
  if (given.num_accepted_tokens != nullptr) {
    if (op != Operator::kRecurrent) {
      reject("num_accepted_tokens", "got a tensor, expected null outside the recurrent operator");
    }
    const Argument read{"read_slots", given.read_slots, "[N, M] beside num_accepted_tokens"};
    p.slots.read_columns = columns_of(read);
    p.slots.read = check.indices(read, {n, p.slots.read_columns});
    p.slots.accepted =
        check.indices({"num_accepted_tokens", given.num_accepted_tokens, "[N]"}, {n});
  } else if (given.read_slots != nullptr) {
    const View<1> column = check.indices({"read_slots", given.read_slots, "[N]"}, {n});
    p.slots.read = {column.data, column.dtype, {column.stride[0], 1}};
  }
}

void validate_checkpoints(const gdn_state_slots& given, Operator op, TensorChecker& check,
                          ForwardProblem& p) {
  const int64_t interval = given.checkpoint_interval;
  if (given.checkpoint_slots == nullptr) {
    if (interval == 0) return;
    reject("checkpoint_slots", "got null, expected a tensor [N, M] beside checkpoint_interval");
  }
  const int step = op == Operator::kChunked ? kChunk : 1;
  if (interval < step || interval > kMaxTokens) {
    reject("checkpoint_interval", "got ", interval, ", expected ", step, " to ", kMaxTokens);
  }
  if (interval % step != 0) {
    reject("checkpoint_interval", "got ", interval, ", expected a multiple of ", step);
  }
  const Argument checkpoints{"checkpoint_slots", given.checkpoint_slots, "[N, M]"};
  const int columns = columns_of(checkpoints);
  p.slots.checkpoints = check.indices(checkpoints, {p.sequences, columns});
  p.slots.checkpoint_interval = static_cast<int>(interval);
  p.slots.checkpoint_columns = std::min(columns, p.tokens / p.slots.checkpoint_interval);
}

}  // namespace

gdn_state_slots read_slots(const gdn_state_slots* given) {
  return given == nullptr ? gdn_state_slots{} : read_struct("slots", given);
}

bool has_any_tensor(const gdn_state_slots& slots) {
  return writes_to_pool(slots) || slots.read_slots != nullptr ||
         slots.has_initial_state != nullptr || slots.num_accepted_tokens != nullptr;
}

void validate_slots(const gdn_state_slots& given, Operator op, TensorChecker& check,
                    ForwardProblem& p) {
  validate_reads(given, op, check, p);
  validate_checkpoints(given, op, check, p);
  if (given.write_slots != nullptr) {
    p.slots.write = check.indices({"write_slots", given.write_slots, "[N]"}, {p.sequences});
  }
  if (const int64_t* padding = given.padding_slot) {
    p.slots.padding = *padding < 0 || *padding > kMaxSlots ? kNoSlot : static_cast<int>(*padding);
  }
}

}  // namespace gdn
