// Small edits and exact comparisons of test arrays.
#pragma once

#include <algorithm>
#include <bit>
#include <limits>

#include "support/forward_case.hpp"

namespace gdn::support {

inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

inline void fill(Array& array, double value) { array = Array(array.shape, value); }

inline void multiply(Array& array, double factor) {
  for (double& value : array.values) value *= factor;
}

// Tokens of a [1, T, ...] array.
inline void fill_tokens(Array& array, Rows rows, double value) {
  const auto first = array.values.begin();
  std::fill(first + array.offset(0, rows.begin), first + array.offset(0, rows.end), value);
}

// A range of one axis. Every axis before it has length one.
inline Array slice(const Array& array, int axis, Rows rows) {
  Shape shape = array.shape;
  shape[axis] = rows.end - rows.begin;
  Array part(shape);
  const int64_t first = axis == 0 ? array.offset(rows.begin) : array.offset(0, rows.begin);
  std::copy_n(array.values.begin() + first, part.size(), part.values.begin());
  return part;
}

// Some tokens of a case with B = 1, as one sequence with no initial state.
inline ForwardCase slice_tokens(ForwardCase whole, Rows rows) {
  for (Array* array : {&whole.q, &whole.k, &whole.v, &whole.g, &whole.beta}) {
    *array = slice(*array, 1, rows);
  }
  whole.cu_seqlens = whole.initial_state = Array();
  return whole;
}

// Every row becomes a key of exactly unit length in every dtype: 64 entries of plus or minus 1/8.
inline void fill_with_one_key(Array& keys) {
  for (int64_t at = 0; at < keys.size(); ++at) {
    const int64_t column = at % keys.shape[3];
    keys.values[at] = column >= 64 ? 0 : (column % 3 == 0 ? -0.125 : 0.125);
  }
}

inline Verdict same_bits(const char* name, const Array& got, const Array& expected) {
  if (got.shape != expected.shape) return {0, text(name, " has another shape")};
  for (int64_t at = 0; at < got.size(); ++at) {
    if (std::bit_cast<uint64_t>(got.values[at]) == std::bit_cast<uint64_t>(expected.values[at])) {
      continue;
    }
    return {0, text(name, " differs from flat index ", at, " on: ", got.values[at], " by ",
                    got.values[at] - expected.values[at])};
  }
  return {};
}

inline Verdict same_bits(const reference::ForwardOutputs& got,
                         const reference::ForwardOutputs& expected) {
  return same_bits("o", got.o, expected.o) += same_bits("S", got.final_state, expected.final_state);
}

}  // namespace gdn::support
