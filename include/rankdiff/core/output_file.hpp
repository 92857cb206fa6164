#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace rankdiff {

// An atomically written file: the data goes to a temporary file in the same directory, which commit() renames.
// Construct it before the work starts, so that an unwritable directory is reported early.
class OutputFile {
 public:
  // Throws Error if `path` is one of `inputs`, a dump file of one of them, or the path of another open OutputFile.
  OutputFile(std::string path, const std::vector<std::string>& inputs);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  const std::string& get_path() const { return path_; }
  // The temporary file, for libraries that open files by name. The constructor creates it empty.
  const std::string& get_partial_path() const { return partial_path_; }
  // Unbuffered: pass large chunks.
  void append(std::string_view bytes);
  void commit();

 private:
  std::string path_, final_path_, partial_path_;
  int descriptor_ = -1;
  int registry_index_ = -1;
};

// Deletes the temporary files of all open outputs. Async-signal-safe.
void remove_partial_outputs();

// Writes `text` to standard output. Throws Error if the write fails.
void print_text(std::string_view text);

}  // namespace rankdiff
