#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace gdn::support {

// Sets an environment variable for its own life.
class ScopedEnvironment {
 public:
  ScopedEnvironment(const char* name, const char* value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    setenv(name, value, /*replace=*/1);
  }

  ~ScopedEnvironment() {
    before_ ? setenv(name_, before_->c_str(), /*replace=*/1) : unsetenv(name_);
  }

  ScopedEnvironment(const ScopedEnvironment&) = delete;
  ScopedEnvironment& operator=(const ScopedEnvironment&) = delete;

 private:
  const char* name_;
  std::optional<std::string> before_;
};

}  // namespace gdn::support
