#include "rankdiff/store/shared_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "rankdiff/core/error.hpp"

namespace rankdiff {
namespace {

template <class Number>
Number check_system_call(Number result) {
  if (result < 0) fail("{}", std::strerror(errno));
  return result;
}

}  // namespace

SharedFile::SharedFile(const std::string& path)
    : descriptor_(check_system_call(open(path.c_str(), O_RDWR | O_CLOEXEC))) {}

SharedFile::~SharedFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

void SharedFile::write_bytes(uint64_t offset, std::string_view bytes) const {
  for (size_t written_bytes = 0; written_bytes < bytes.size();) {
    written_bytes += check_system_call(TEMP_FAILURE_RETRY(pwrite(
        descriptor_, &bytes[written_bytes], bytes.size() - written_bytes, static_cast<off_t>(offset + written_bytes))));
  }
}

void SharedFile::read_bytes(uint64_t offset, size_t count, char* output) const {
  std::fill_n(output, count, '\0');
  check_system_call(TEMP_FAILURE_RETRY(pread(descriptor_, output, count, static_cast<off_t>(offset))));
}

void SharedFile::set_size(uint64_t size) const { check_system_call(ftruncate(descriptor_, static_cast<off_t>(size))); }

void SharedFile::close() { check_system_call(::close(std::exchange(descriptor_, -1))); }

}  // namespace rankdiff
