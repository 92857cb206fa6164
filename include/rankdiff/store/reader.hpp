#pragma once

#include <memory>
#include <string>

#include "rankdiff/analysis/result/summary.hpp"
#include "rankdiff/store/schema.hpp"

namespace rankdiff {

// Reads a result file. Every returned row is validated: the rows, enum names and strings that it refers to exist.
// Error messages include the path.
class ResultFile {
 public:
  explicit ResultFile(const std::string& path);
  ~ResultFile();

  const Summary& get_summary() const;
  uint64_t get_row_count(TableIndex table) const;
  // Replaces `table` in `output` by `count` rows of the file, starting at `first_row`. References to other rows keep
  // the file's row indices.
  void read_table(TableIndex table, uint64_t first_row, uint64_t count, Tables& output) const;
  void read_table(TableIndex table, Tables& output) const { read_table(table, 0, get_row_count(table), output); }

 private:
  class State;
  std::string path_;
  std::unique_ptr<State> state_;
};

Result read_result(const std::string& path);

}  // namespace rankdiff
