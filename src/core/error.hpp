#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "gated_delta/gated_delta.h"

namespace gdn {

// Thrown inside the library, and turned into a status and a message at the C boundary.
class Error : public std::runtime_error {
 public:
  Error(gdn_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  gdn_status status() const { return status_; }

 private:
  gdn_status status_;
};

// Throws an Error whose message is the parts, printed one after another.
template <class... Part>
[[noreturn, gnu::cold, gnu::noinline]] void fail(gdn_status status, Part... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(status, message.str());
}

// Refuses an argument. The parts say what came and what was expected.
template <class... Part>
[[noreturn]] void reject(const char* argument, Part... parts) {
  fail(GDN_INVALID_ARGUMENT, argument, ": ", parts...);
}

}  // namespace gdn
