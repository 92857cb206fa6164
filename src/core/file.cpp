#include "rankdiff/core/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "rankdiff/core/error.hpp"

namespace rankdiff {

InputFile::InputFile(std::string path) : path_(std::move(path)) {
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor_ < 0) fail("{}: cannot open: {}", path_, std::strerror(errno));
  struct stat file_status{};
  if (fstat(descriptor_, &file_status) != 0 || !S_ISREG(file_status.st_mode)) {
    close(descriptor_);
    fail("{}: not a regular file", path_);
  }
  size_ = file_status.st_size;
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(size_t offset, size_t count, char* destination) const {
  for (size_t total_bytes_read = 0; total_bytes_read < count;) {
    const ssize_t bytes_read = pread(descriptor_, destination + total_bytes_read, count - total_bytes_read,
                                     static_cast<off_t>(offset + total_bytes_read));
    if (bytes_read > 0) {
      total_bytes_read += bytes_read;
    } else if (bytes_read == 0) {
      fail("{}: the file shrank to {} bytes while it was read; check that no job is still writing it", path_,
           offset + total_bytes_read);
    } else if (errno != EINTR) {
      fail("{}: cannot read: {}", path_, std::strerror(errno));
    }
  }
}

std::string read_file(const std::string& path, size_t limit_bytes) {
  const InputFile file(path);
  if (file.size() > limit_bytes) fail("{}: larger than the limit of {} MB", path, limit_bytes >> 20);
  std::string text(file.size(), '\0');
  file.read(0, text.size(), text.data());
  return text;
}

}  // namespace rankdiff
