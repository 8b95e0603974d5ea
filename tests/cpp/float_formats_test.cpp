// The kernels and the tests share these conversions, so they are checked against their definition.
#include "core/float_formats.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace gdn {
namespace {

template <class Format>
void check_every_value(int fraction_bits, int bias) {
  const int infinity = (2 * bias + 1) << fraction_bits;
  // For the code of infinity, this is the power of two that would come next.
  const auto value_of = [&](int code) {
    const int exponent = code >> fraction_bits, fraction = code & ((1 << fraction_bits) - 1);
    return exponent == 0
               ? std::ldexp(fraction, 1 - bias - fraction_bits)
               : std::ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
  };
  for (int code = 0; code < infinity; ++code) {
    const auto value = static_cast<float>(value_of(code));
    const auto tie = static_cast<float>((value_of(code) + value_of(code + 1)) / 2);
    const bool right = Format::decode(code) == value && Format::decode(code | 0x8000) == -value &&
                       Format::encode(value) == code && Format::encode(-value) == (code | 0x8000) &&
                       Format::encode(std::nextafter(tie, 0.0F)) == code &&
                       Format::encode(tie) == code + code % 2 &&
                       Format::encode(std::nextafter(tie, INFINITY)) == code + 1;
    ASSERT_TRUE(right) << "code " << code;
  }
  EXPECT_EQ(Format::decode(infinity), INFINITY);
  EXPECT_EQ(Format::encode(std::numeric_limits<float>::max()), infinity);
  EXPECT_EQ(Format::encode(-INFINITY), infinity | 0x8000);
  for (const uint32_t nan : {0x7F800001U, 0x7FC00000U, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(Format::decode(Format::encode(std::bit_cast<float>(nan)))));
  }
}

TEST(FloatFormats, BFloat16) { check_every_value<BFloat16>(7, 127); }

TEST(FloatFormats, Float16) { check_every_value<Float16>(10, 15); }

}  // namespace
}  // namespace gdn
