#pragma once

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

}  // namespace gdn
