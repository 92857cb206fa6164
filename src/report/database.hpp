#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "rankdiff/core/output_file.hpp"

struct sqlite3;

namespace rankdiff {

// Writes a new SQLite file in a single transaction. Error messages include the file's path.
class Database {
 public:
  using Cell = std::variant<std::nullptr_t, int64_t, double, std::string>;
  using Row = std::vector<Cell>;

  explicit Database(const OutputFile& file);

  void execute_sql(const char* sql);
  // Each row must have one cell per column of `table`.
  void insert_rows(std::string_view table, const std::vector<Row>& rows);
  void commit_transaction() { execute_sql("COMMIT"); }

 private:
  void check_status(int status) const;

  std::string path_;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> connection_;
};

}  // namespace rankdiff
