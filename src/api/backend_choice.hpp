// Which back end runs a call.
#pragma once

#include <array>
#include <span>

#include "gated_delta/gated_delta.h"

namespace gdn {

inline constexpr std::array kBackendNames = {"auto", "cpu", "portable", "hopper"};

// A back end that has this operation for this kind of device.
struct Candidate {
  gdn_backend backend;
  const char* description;
  const char* declines;  // why it cannot run this call; null if it can
};

struct Choice {
  const Candidate* chosen;
  const char* forced_by;  // null if it is the first candidate that did not decline
};

// Candidates come fastest first. Throws if the forced back end, or every one, cannot run the call.
Choice choose_backend(std::span<const Candidate> candidates, gdn_backend requested);

// Writes why that back end runs and no faster one, cut to fit and null-terminated.
void explain(const Choice& choice, std::span<const Candidate> candidates, std::span<char> text);

}  // namespace gdn
