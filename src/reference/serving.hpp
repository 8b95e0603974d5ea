// The token loop between state pools, as gdn_state_slots describes them.
#pragma once

#include <optional>
#include <vector>

#include "reference/forward.hpp"

namespace gdn::reference {

// A row of final_state, which gets the state after so many tokens.
struct StateWrite {
  int64_t row;
  int64_t tokens;
};

struct Slots {
  Array read, write, has_initial_state, checkpoints, accepted;
  int64_t interval = 0;
  std::optional<int64_t> padding;

  bool writes_to_pool() const { return write.present() || checkpoints.present(); }
  bool reads_state(int64_t sequence) const {
    return !has_initial_state.present() || has_initial_state(sequence) != 0;
  }

  // Empty if the sequence is skipped.
  std::optional<int64_t> row_to_read(int64_t sequence, const Array& pool) const;
  std::vector<StateWrite> writes(int64_t sequence, int64_t length, const Array& pool) const;
};

struct Served {
  Served(Array output, Array states, size_t sequences);

  Array o, final_state;
  std::vector<bool> skipped;  // for each sequence
  std::vector<bool> written;  // for each row of final_state
};

// final_state is what that tensor holds before the call. It may be left out.
Served serve(ForwardInputs inputs, const Slots& slots, Array final_state);

}  // namespace gdn::reference
