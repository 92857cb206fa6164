#include "rankdiff/tensor/mapped_file.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <map>
#include <mutex>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/file.hpp"
#include "rankdiff/core/output_file.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

// Smaller files are read into a buffer, which stays in the cache and costs less than mmap, page faults and munmap.
constexpr size_t min_mapped_bytes = size_t{5} << 20;

struct Mapping {
  uintptr_t start;
  std::string error_message;
};

std::mutex mappings_mutex;
std::map<uintptr_t, Mapping> mappings_by_end;
struct sigaction previous_action;

void handle_bus_error(int signal, siginfo_t* signal_info, void* /*context*/) {
  if (signal_info->si_code == BUS_ADRERR) {
    // Locking cannot deadlock: the fault comes from this thread's read, which never happens under the lock.
    const std::lock_guard lock(mappings_mutex);
    const auto address = reinterpret_cast<uintptr_t>(signal_info->si_addr);
    const auto found = mappings_by_end.upper_bound(address);
    if (found != mappings_by_end.end() && found->second.start <= address) {
      remove_partial_outputs();
      const std::string& message = found->second.error_message;
      [[maybe_unused]] const ssize_t ignored = write(STDERR_FILENO, message.data(), message.size());
      _exit(2);
    }
  }
  sigaction(signal, &previous_action, nullptr);
  raise(signal);
}

void register_mapping(const char* data, size_t size, const std::string& path) {
  // The handler is installed on first use, so that it replaces the one that MPI installs.
  [[maybe_unused]] static const int installed = [] {
    struct sigaction action{};
    action.sa_sigaction = handle_bus_error;
    action.sa_flags = SA_SIGINFO;
    return sigaction(SIGBUS, &action, &previous_action);
  }();
  const auto start = reinterpret_cast<uintptr_t>(data);
  std::string message = fmt::format("rankdiff: {}: the file shrank or became unreadable while it was being read\n",
                                    escape_control_characters(path));
  const std::lock_guard lock(mappings_mutex);
  mappings_by_end[start + size] = {start, std::move(message)};
}

}  // namespace

MappedFile::MappedFile(const std::string& path) {
  const InputFile file(path);
  const size_t size = file.size();
  if (size < min_mapped_bytes) {
    data_ = {new char[size], Deleter{size}};
    file.read(0, size, data_.get());
    return;
  }
  void* data = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.get_descriptor(), 0);
  if (data == MAP_FAILED) fail("{}: cannot map the file into memory: {}", path, std::strerror(errno));
  data_ = {static_cast<char*>(data), Deleter{size}};
  register_mapping(data_.get(), size, path);
}

void MappedFile::Deleter::operator()(char* data) const {
  if (size < min_mapped_bytes) {
    delete[] data;
    return;
  }
  {
    const std::lock_guard lock(mappings_mutex);
    mappings_by_end.erase(reinterpret_cast<uintptr_t>(data) + size);
  }
  munmap(data, size);
}

}  // namespace rankdiff
