// The token loop between state pools, as gdn_state_slots describes them.
#pragma once

#include <optional>
#include <vector>

#include "reference/forward.hpp"

namespace gdn::reference {

struct Slots {
  Array read, write, has_initial_state, checkpoints, accepted;
  int64_t interval = 0;
  std::optional<int64_t> padding;

  bool writes_to_pool() const { return write.present() || checkpoints.present(); }
};

struct Served {
  Array o, final_state;
  std::vector<bool> skipped;  // for each sequence
  std::vector<bool> written;  // for each row of final_state
};

// final_state is what that tensor holds before the call. It may be left out.
Served serve(ForwardInputs inputs, const Slots& slots, Array final_state);

}  // namespace gdn::reference
