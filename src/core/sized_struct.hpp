// Public structs start with their size, so that a caller built against an older or a newer header
// can use this library. Fields are only ever appended, and zero is every field's default.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "core/error.hpp"

namespace gdn {

// No struct will grow past this, so a larger size is an uninitialised field.
inline constexpr size_t kMaxStructSize = 4096;

// The caller's struct in this library's layout. Fields that the caller's header lacks are zero.
template <class Struct>
Struct read_struct(const char* name, const Struct* given) {
  if (given == nullptr) reject(name, "got null, expected a struct");
  size_t size = 0;
  std::memcpy(&size, given, sizeof size);
  if (size == 0 || size % alignof(Struct) != 0 || size > kMaxStructSize) {
    reject(name, "got struct_size = ", size, ", expected the struct's sizeof, ", sizeof(Struct));
  }
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  for (size_t at = sizeof(Struct); at < size; ++at) {
    if (bytes[at] == 0) continue;
    reject(name, "got a field set at byte ", at, ", expected zeros past the ", sizeof(Struct),
           " bytes that this version of the library knows");
  }
  Struct known{};
  std::memcpy(&known, given, std::min(size, sizeof(Struct)));
  return known;
}

// Writes the fields that the caller has. `value` came from read_struct(name, destination).
template <class Struct>
void write_struct(const Struct& value, Struct* destination) {
  std::memcpy(destination, &value, std::min(value.struct_size, sizeof(Struct)));
}

}  // namespace gdn
