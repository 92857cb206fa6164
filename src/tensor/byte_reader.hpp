#pragma once

#include <cstdint>
#include <string_view>

#include "rankdiff/core/error.hpp"

namespace rankdiff {

// Reads `bytes` sequentially, and throws on a read past the end. `description` names the bytes in that error.
class ByteReader {
 public:
  ByteReader(std::string_view bytes, std::string_view description) : remaining_(bytes), description_(description) {}

  std::string_view get_remaining() const { return remaining_; }

  std::string_view read_bytes(size_t count) {
    if (count > remaining_.size()) fail("{} is truncated", description_);
    const std::string_view consumed = remaining_.substr(0, count);
    remaining_.remove_prefix(count);
    return consumed;
  }

  // Consumes the delimiter too.
  std::string_view read_until(char delimiter) {
    const std::string_view consumed = read_bytes(remaining_.find(delimiter));
    read_bytes(1);
    return consumed;
  }

  uint64_t read_little_endian(size_t byte_count) {
    const std::string_view bytes = read_bytes(byte_count);
    uint64_t number = 0;
    for (size_t i = byte_count; i-- > 0;) number = number << 8 | static_cast<uint8_t>(bytes[i]);
    return number;
  }

 private:
  std::string_view remaining_, description_;
};

}  // namespace rankdiff
