#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace rankdiff {

// Creates an output directory if it is missing. The destructor removes a created directory that is still empty.
class OutputDirectory {
 public:
  explicit OutputDirectory(const std::string& path);
  ~OutputDirectory();
  OutputDirectory(const OutputDirectory&) = delete;
  OutputDirectory& operator=(const OutputDirectory&) = delete;

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  bool was_created_ = false;
};

// The root directory of a new dump. Steps are written to a hidden subdirectory, and commit() moves them into the root.
class DumpDirectory {
 public:
  // Fails if `path` already contains any part of a dump.
  explicit DumpDirectory(const std::string& path);
  ~DumpDirectory();

  // Thread-safe.
  void write_file(int step, int rank, std::string_view file, std::string_view content) const;
  void commit();

 private:
  OutputDirectory root_;
  std::filesystem::path partial_directory_;
};

// Removes write permission for group and others. The TensorBoard plugin rejects files and directories that have it.
void remove_shared_write_permission(const std::filesystem::path& path);

}  // namespace rankdiff
