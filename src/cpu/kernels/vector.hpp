// The widest float vector of the instruction set that this unit is compiled for.
#pragma once

#include <utility>

namespace gdn::cpu::GDN_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

// It needs only a float's alignment, so it also reads the caller's tensors.
using Vector [[gnu::vector_size(kLanes * sizeof(float)), gnu::may_alias, gnu::aligned(4)]] = float;

inline Vector& vector_at(float* address) { return *reinterpret_cast<Vector*>(address); }
inline Vector vector_at(const float* address) { return *reinterpret_cast<const Vector*>(address); }

// Swaps the odd runs of `Run` lanes in a with the even ones in b.
template <int Run, int... Lane>
void swap_runs(Vector& a, Vector& b, std::integer_sequence<int, Lane...> /*lanes*/) {
  const Vector even = __builtin_shufflevector(a, b, (Lane & Run ? kLanes + Lane - Run : Lane)...);
  b = __builtin_shufflevector(a, b, (Lane & Run ? kLanes + Lane : Lane + Run)...);
  a = even;
}

template <int Run = kLanes / 2>
[[gnu::always_inline]] inline void transpose_square(Vector* rows) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (!(i & Run))
      swap_runs<Run>(rows[i], rows[i + Run], std::make_integer_sequence<int, kLanes>{});
  }
  if constexpr (Run > 1) transpose_square<Run / 2>(rows);
}

// The sum of kLanes vectors, which it overwrites: each half is added to the one before it.
template <int Half = kLanes / 2>
[[gnu::always_inline]] inline Vector sum_vectors(Vector* terms) {
#pragma GCC unroll 8
  for (int i = 0; i < Half; ++i) terms[i] += terms[i + Half];
  if constexpr (Half > 1) return sum_vectors<Half / 2>(terms);
  return terms[0];
}

// Lane i is the sum of the lanes of rows[i], added in the order of sum_vectors. Overwrites them.
template <int Half = kLanes / 2>
[[gnu::always_inline]] inline Vector sum_each(Vector* rows) {
#pragma GCC unroll 8
  for (int i = 0; i < Half; ++i) {
    swap_runs<Half>(rows[i], rows[i + Half], std::make_integer_sequence<int, kLanes>{});
    rows[i] += rows[i + Half];
  }
  if constexpr (Half > 1) return sum_each<Half / 2>(rows);
  return rows[0];
}

template <int Half = kLanes / 2>
float sum_lanes(Vector vector) {
  Vector other = vector;
  swap_runs<Half>(vector, other, std::make_integer_sequence<int, kLanes>{});
  if constexpr (Half > 1) return sum_lanes<Half / 2>(vector + other);
  return vector[0] + other[0];
}

}  // namespace gdn::cpu::GDN_ISA
