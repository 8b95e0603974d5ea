// Which back end runs a call.
#pragma once

#include <span>

#include "gated_delta/gated_delta.h"

namespace gdn {

// A back end that has this operation for this kind of device.
struct Candidate {
  gdn_backend backend;
  const char* declines;  // why it cannot run this call; null if it can
};

struct Choice {
  const Candidate* chosen;
  const char* forced_by;  // null if it is the fastest candidate that did not decline
};

// Candidates come fastest first, unless they defer. Throws if the forced back end, or every one,
// cannot run the call.
Choice choose_backend(std::span<const Candidate> candidates, gdn_backend requested);

// Writes why that back end runs and no faster one, cut to fit and null-terminated.
void explain(const Choice& choice, std::span<const Candidate> candidates, const char* description,
             std::span<char> text);

}  // namespace gdn
