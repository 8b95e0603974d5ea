// Judges results against the oracle's. NaN and infinity always fail.
#pragma once

#include <sstream>
#include <string>
#include <vector>

#include "reference/array.hpp"
#include "reference/forward.hpp"

namespace gdn::support {

using reference::Array;
using reference::Rows;

// Relative RMS errors.
inline constexpr double kFloat32Tolerance = 1e-4;
inline constexpr double kHalfTolerance = 0.012;

template <class... Part>
std::string text(const Part&... parts) {
  std::ostringstream stream;
  stream.precision(3);
  (stream << ... << parts);
  return stream.str();
}

struct Verdict {
  double error = 0;     // the largest that was seen
  std::string failure;  // one line that locates it; empty if all is well

  Verdict& operator+=(const Verdict& other);
};

// The relative RMS error of each head of each sequence of a [B, T, H, ...] array must be within the
// tolerance. Three times that applies to each run of 64 tokens, so that a fault at one boundary
// cannot hide in a long sequence. Rows outside every sequence must be zero.
Verdict compare_tokens(const std::string& name, const Array& got, const Array& expected,
                       const std::vector<Rows>& sequences, double tolerance);

// The same for each head of each sequence of an [N, H, K, V] array.
Verdict compare_states(const std::string& name, const Array& got, const Array& expected,
                       double tolerance);

// Each element must be within tolerance (1 + |expected|).
Verdict compare_elements(const std::string& name, const Array& got, const Array& expected,
                         double tolerance);

}  // namespace gdn::support
