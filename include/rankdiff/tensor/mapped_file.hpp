#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace rankdiff {

// The contents of a file, at an address that does not change when the object moves. No descriptor stays open.
// If the file is truncated while it is mapped, reading the lost bytes prints the path and exits with status 2.
class MappedFile {
 public:
  explicit MappedFile(const std::string& path);

  std::string_view get_bytes() const { return {data_.get(), data_.get_deleter().size}; }

 private:
  struct Deleter {
    size_t size;
    void operator()(char* data) const;
  };
  std::unique_ptr<char, Deleter> data_;
};

}  // namespace rankdiff
