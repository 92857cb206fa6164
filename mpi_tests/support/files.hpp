#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace rankdiff::test {

// The path of a file or directory unpacked from the archives in mpi_tests/data.
std::filesystem::path get_data_path(std::string_view name);

// The path of a file or directory in the source tree.
std::filesystem::path get_source_path(std::string_view name);

// An empty temporary directory, which the destructor removes.
class TemporaryDirectory {
 public:
  TemporaryDirectory();
  ~TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;

  std::filesystem::path operator/(std::string_view name) const { return directory_ / name; }
  // Creates missing parent directories.
  std::filesystem::path write_file(std::string_view name, std::string_view content) const;

 private:
  std::filesystem::path directory_;
};

}  // namespace rankdiff::test
