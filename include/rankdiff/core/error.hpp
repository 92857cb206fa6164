#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace rankdiff {

// An error that the user can fix. The message names the file or option, and the exit status is 2.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace rankdiff
