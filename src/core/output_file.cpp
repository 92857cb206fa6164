#include "rankdiff/core/output_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <mutex>
#include <random>
#include <set>

#include "rankdiff/core/compressed_file.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/core/run_path.hpp"

namespace rankdiff {
namespace {
namespace fs = std::filesystem;

std::array<std::atomic<const char*>, 64> partial_paths;

std::mutex final_paths_mutex;
std::set<std::string> final_paths;  // of the open OutputFile objects

bool is_dump_file(const fs::path& path) {
  const std::string name = strip_compression_suffix(path.filename());
  return name == "dump.json" || name == "construct.json" || name == "stack.json" || name == trace_file_name ||
         name == "sketches.bin" || path.parent_path().filename() == "dump_tensor_data";
}

void reject_input_path(const std::string& path, const fs::path& resolved, const std::vector<std::string>& inputs) {
  std::error_code ignored;
  for (const std::string& input : inputs) {
    const fs::path root = fs::weakly_canonical(get_run_directory(input), ignored);
    const bool is_inside_root =
        std::mismatch(root.begin(), root.end(), resolved.begin(), resolved.end()).first == root.end();
    // A run's directories may be symlinks to any location, so treat every existing dump file as an input.
    const bool is_run_file =
        fs::is_directory(root, ignored) && is_dump_file(resolved) && (is_inside_root || fs::exists(resolved, ignored));
    if (is_run_file || fs::equivalent(input, resolved, ignored))
      fail("{}: is an input file and cannot be overwritten; choose another output path", path);
  }
}

void write_all(int descriptor, std::string_view bytes, std::string_view name) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor, bytes.data(), bytes.size());
    if (written < 0 && errno == EPIPE) return;  // the reader closed the pipe, as `head` does: not an error
    if (written < 0 && errno != EINTR) fail("{}: cannot write: {}", name, std::strerror(errno));
    if (written > 0) bytes.remove_prefix(written);
  }
}

}  // namespace

OutputFile::OutputFile(std::string path, const std::vector<std::string>& inputs) : path_(std::move(path)) {
  if (path_.empty()) fail("an output path is empty");
  std::error_code ignored;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(path_, ignored), ignored);
  reject_input_path(path_, resolved, inputs);
  if (fs::exists(path_, ignored) && !fs::is_regular_file(path_, ignored)) fail("{}: not a regular file", path_);
  final_path_ = resolved;
  const std::lock_guard lock(final_paths_mutex);
  if (final_paths.contains(final_path_)) fail("{}: is given for two outputs; use a different path for each", path_);
  partial_path_ = resolved.parent_path() / fmt::format(".rankdiff-{}-{:08x}.partial", getpid(), std::random_device()());
  descriptor_ = open(partial_path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail("{}: cannot write: {}", path_, std::strerror(errno));
  final_paths.insert(final_path_);
  for (size_t i = 0; i < partial_paths.size() && registry_index_ < 0; ++i) {
    const char* expected = nullptr;
    if (partial_paths[i].compare_exchange_strong(expected, partial_path_.c_str()))
      registry_index_ = static_cast<int>(i);
  }
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) close(descriptor_);
  unlink(partial_path_.c_str());
  if (registry_index_ >= 0) partial_paths[registry_index_] = nullptr;
  const std::lock_guard lock(final_paths_mutex);
  final_paths.erase(final_path_);
}

void OutputFile::append(std::string_view bytes) { write_all(descriptor_, bytes, path_); }

void OutputFile::commit() {
  // Network file systems report a full disk only when the file is closed.
  if (close(std::exchange(descriptor_, -1)) != 0 || rename(partial_path_.c_str(), final_path_.c_str()) != 0) {
    fail("{}: cannot write: {}", path_, std::strerror(errno));
  }
}

void remove_partial_outputs() {
  for (const auto& entry : partial_paths) {
    if (const char* path = entry.load()) unlink(path);
  }
}

void print_text(std::string_view text) { write_all(STDOUT_FILENO, text, "standard output"); }

}  // namespace rankdiff
