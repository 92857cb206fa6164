#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace rankdiff {

// An existing file that several processes and threads write concurrently, at disjoint offsets.
// Error messages contain only the strerror text, so the caller adds the path.
class SharedFile {
 public:
  explicit SharedFile(const std::string& path);
  ~SharedFile();
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;

  void write_bytes(uint64_t offset, std::string_view bytes) const;
  // Bytes past the end of the file read as zeros.
  void read_bytes(uint64_t offset, size_t count, char* output) const;
  void set_size(uint64_t size) const;
  // A network file system may not flush the writes, and so not report a full disk, until this call.
  void close();

 private:
  int descriptor_;
};

}  // namespace rankdiff
