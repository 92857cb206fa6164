#include "report/database.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sqlite3.h>

#include "rankdiff/core/error.hpp"

namespace rankdiff {
namespace {

struct SqliteBinder {
  sqlite3_stmt* statement;
  int index;

  int operator()(std::nullptr_t) const { return sqlite3_bind_null(statement, index); }
  int operator()(int64_t number) const { return sqlite3_bind_int64(statement, index, number); }
  int operator()(double number) const { return sqlite3_bind_double(statement, index, number); }
  int operator()(const std::string& text) const {
    return sqlite3_bind_text64(statement, index, text.data(), text.size(), SQLITE_STATIC, SQLITE_UTF8);
  }
};

}  // namespace

Database::Database(const OutputFile& file) : path_(file.get_path()), connection_(nullptr, sqlite3_close) {
  sqlite3* connection = nullptr;
  // "unix-none" disables locking: no other process knows the temporary path, and cluster file systems often lack locks.
  const int status = sqlite3_open_v2(file.get_partial_path().c_str(), &connection,
                                     SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX, "unix-none");
  connection_.reset(connection);
  check_status(status);
  execute_sql(
      "PRAGMA page_size = 32768; PRAGMA cache_size = -32768; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
      "PRAGMA temp_store = MEMORY; BEGIN");
}

void Database::execute_sql(const char* sql) {
  check_status(sqlite3_exec(connection_.get(), sql, nullptr, nullptr, nullptr));
}

void Database::insert_rows(std::string_view table, const std::vector<Row>& rows) {
  if (rows.empty()) return;
  const std::string sql =
      fmt::format("INSERT INTO {} VALUES ({})", table, fmt::join(std::vector(rows[0].size(), '?'), ","));
  sqlite3_stmt* statement = nullptr;
  check_status(sqlite3_prepare_v2(connection_.get(), sql.c_str(), -1, &statement, nullptr));
  const std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> statement_guard(statement, sqlite3_finalize);
  for (const Row& row : rows) {
    int index = 0;
    for (const Cell& cell : row) check_status(std::visit(SqliteBinder{statement, ++index}, cell));
    check_status(sqlite3_step(statement));
    check_status(sqlite3_reset(statement));
  }
}

void Database::check_status(int status) const {
  if (status != SQLITE_OK && status != SQLITE_DONE)
    fail("{}: cannot write: {}", path_, sqlite3_errmsg(connection_.get()));
}

}  // namespace rankdiff
