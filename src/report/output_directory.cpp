#include "rankdiff/report/output_directory.hpp"

#include <unistd.h>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/output_file.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {
namespace fs = std::filesystem;

bool make_output_directories(const fs::path& path) {
  std::error_code error;
  const bool was_created = fs::create_directories(path, error);
  if (error) fail("{}: cannot create directory: {}", path.string(), error.message());
  return was_created;
}

bool is_part_of_dump(std::string_view name) {
  const auto is_numbered = [&](std::string_view prefix) {
    return name.starts_with(prefix) && parse_integer(name.substr(prefix.size()));
  };
  return name.starts_with("dump.json") || is_numbered("step") || is_numbered("rank") || is_numbered("proc");
}

}  // namespace

OutputDirectory::OutputDirectory(const std::string& path) : path_(path) {
  if (path.empty()) fail("an output path is empty");
  was_created_ = make_output_directories(path_);
  if (was_created_) remove_shared_write_permission(path_);
}

OutputDirectory::~OutputDirectory() {
  if (was_created_) rmdir(path_.c_str());
}

DumpDirectory::DumpDirectory(const std::string& path)
    : root_(path), partial_directory_(root_.path() / fmt::format(".rankdiff-{}.partial", getpid())) {
  for (const fs::directory_entry& entry : fs::directory_iterator(root_.path())) {
    const std::string name = entry.path().filename();
    if (is_part_of_dump(name)) fail("{}: already holds a dump ({}); choose another output directory", path, name);
  }
  make_output_directories(partial_directory_);
}

DumpDirectory::~DumpDirectory() {
  std::error_code ignored;
  fs::remove_all(partial_directory_, ignored);
}

void DumpDirectory::write_file(int step, int rank, std::string_view file, std::string_view content) const {
  const fs::path directory = partial_directory_ / fmt::format("step{}/rank{}", step, rank);
  make_output_directories(directory);
  OutputFile output(directory / file, {});
  output.append(content);
  output.commit();
}

void DumpDirectory::commit() {
  for (const fs::path& step :
       std::vector<fs::path>(fs::directory_iterator(partial_directory_), fs::directory_iterator()))
    fs::rename(step, root_.path() / step.filename());
}

void remove_shared_write_permission(const fs::path& path) {
  std::error_code ignored;  // some file systems have no permissions
  fs::permissions(path, fs::perms::group_write | fs::perms::others_write, fs::perm_options::remove, ignored);
}

}  // namespace rankdiff
