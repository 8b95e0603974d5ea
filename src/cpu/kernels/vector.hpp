// The widest float vector of the instruction set that this unit is compiled for.
#pragma once

namespace gdn::cpu::GDN_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

using Vector [[gnu::vector_size(kLanes * sizeof(float)), gnu::may_alias]] = float;

// The vector at an address aligned to its size.
inline Vector& vector_at(float* address) { return *reinterpret_cast<Vector*>(address); }

inline float sum_lanes(Vector vector) {
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) vector[lane] += vector[lane + half];
  }
  return vector[0];
}

}  // namespace gdn::cpu::GDN_ISA
