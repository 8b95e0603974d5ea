// bfloat16 and float16 on the host. Conversions round to nearest even, have no branch that stops a
// loop from vectorising, and are exact whether or not float32 denormals are flushed.
#pragma once

#include <bit>
#include <cstdint>

namespace gdn {

struct Float32 {
  using Storage = float;
  static float decode(float value) { return value; }
  static float encode(float value) { return value; }
};

struct BFloat16 {
  using Storage = uint16_t;

  static float decode(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

  static uint16_t encode(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t rounded = bits + 0x7FFF + ((bits >> 16) & 1);
    const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
    return static_cast<uint16_t>((is_nan ? bits | 0x00400000 : rounded) >> 16);
  }
};

struct Float16 {
  using Storage = uint16_t;

  static constexpr uint32_t kBiasDifference = (127 - 15) << 23;

  static float decode(uint16_t bits) {
    const int32_t magnitude = bits & 0x7FFF;
    const uint32_t shifted = static_cast<uint32_t>(magnitude) << 13;
    const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    const uint32_t finite = magnitude < 0x0400 ? subnormal : shifted + kBiasDifference;
    const uint32_t unsigned_bits = magnitude < 0x7C00 ? finite : shifted | 0x7F800000;
    return std::bit_cast<float>(unsigned_bits | (bits & 0x8000U) << 16);
  }

  static uint16_t encode(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & 0x7FFFFFFF;
    // Floats from 0.5 to 1 are 2^-24 apart, as float16 subnormals are, so this sum rounds for us.
    const uint32_t subnormal =
        std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000;
    const uint32_t normal = (magnitude - kBiasDifference + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    const uint32_t in_range = magnitude < 0x38800000 ? subnormal : normal;  // below 2^-14
    const uint32_t too_large = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;    // NaN or infinity
    const uint32_t unsigned_bits = magnitude < 0x47800000 ? in_range : too_large;  // below 2^16
    return static_cast<uint16_t>(unsigned_bits | ((bits >> 16) & 0x8000));
  }
};

}  // namespace gdn
