#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

namespace rankdiff {

struct ZipMember {
  std::string_view bytes;
  uint32_t crc32 = 0;  // as the archive states it
};

// A ZIP archive in memory, whose members are uncompressed and lie in at most one top-level directory.
class ZipArchive {
 public:
  explicit ZipArchive(std::string_view file_bytes);
  ZipArchive(const ZipArchive&) = delete;
  ZipArchive& operator=(const ZipArchive&) = delete;

  // Returns the member's bytes without copying them. `name` omits the top-level directory.
  std::optional<std::string_view> find(std::string_view name);
  std::optional<ZipMember> find_member(std::string_view name);

 private:
  struct Stream;
  std::optional<ZipMember> find_from_current(std::string_view name);

  std::string_view file_bytes_;
  size_t position_ = 0;
  std::unique_ptr<void, int (*)(void*)> archive_;
};

}  // namespace rankdiff
