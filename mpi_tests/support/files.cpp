#include "support/files.hpp"

#include <cstdlib>
#include <fstream>
#include <stdexcept>

namespace rankdiff::test {
namespace fs = std::filesystem;

fs::path get_data_path(std::string_view name) { return fs::path(RANKDIFF_TEST_DATA) / name; }

fs::path get_source_path(std::string_view name) { return fs::path(RANKDIFF_SOURCE) / name; }

TemporaryDirectory::TemporaryDirectory() {
  std::string pattern = fs::temp_directory_path() / "rankdiff-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot create " + pattern);
  directory_ = pattern;
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  fs::remove_all(directory_, ignored);
}

fs::path TemporaryDirectory::write_file(std::string_view name, std::string_view content) const {
  fs::path path = directory_ / name;
  fs::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << content;
  return path;
}

}  // namespace rankdiff::test
