// The exception that becomes a status and a message at the C boundary.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "ridgeline/core.h"

namespace rl {

// Visible, because a back end throws it and the runtime catches it.
class __attribute__((visibility("default"))) Error : public std::runtime_error {
 public:
  Error(rl_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  rl_status status() const { return status_; }

 private:
  rl_status status_;
};

std::string text(const auto&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

// The boundary puts the operator's name in front of the message.
[[noreturn, gnu::cold, gnu::noinline]] void fail(rl_status status, const auto&... parts) {
  throw Error(status, text(parts...));
}

// The parts are only formatted on failure.
void require(bool condition, const auto&... parts) {
  if (!condition) fail(RL_ERROR_ARGUMENT, parts...);
}

}  // namespace rl
