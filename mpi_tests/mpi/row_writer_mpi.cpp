#include <fmt/core.h>
#include <gmock/gmock.h>
#include <sys/resource.h>

#include "mpi/world.hpp"
#include "rankdiff/runtime/row_writer.hpp"
#include "rankdiff/store/reader.hpp"
#include "support/files.hpp"

namespace rankdiff {
namespace {
using test::get_world;

// The node count of each block, in two work batches. A chunk has 16,384 rows, so some chunks span several blocks,
// processes and batches.
const std::vector<std::vector<int>> work_batches = {{5, 0, 20'000, 3, 12'760, 1}, {7, 16'400}};
constexpr int node_count = 49'176;
const std::set<int> amended_rows = {0, 16'383, 16'384, node_count - 1};

std::string get_module_name(int row) { return fmt::format("layers.{}", row / 100); }

// Each node has one slot, and is a child of the block's first node.
ColumnBlock make_block(int first_row, int count) {
  Tables tables;
  for (int i = 0; i < count; ++i) {
    tables.nodes.push_back({.parent = i > 0 ? 0 : no_row,
                            .first_slot = static_cast<uint32_t>(i),
                            .slot_count = 1,
                            .module = intern(get_module_name(first_row + i))});
    tables.slots.push_back({.node = static_cast<uint32_t>(i), .error = static_cast<float>(first_row + i)});
  }
  return to_columns(tables);
}

// Returns the expected parent of each row.
std::vector<int64_t> write_work_batches(RowWriter& rows) {
  std::vector<int64_t> parents;
  for (const std::vector<int>& work_batch : work_batches) {
    std::vector<ColumnBlock> local_blocks;
    std::vector<int64_t> starts;
    for (int i = 0; i < std::ssize(work_batch); ++i) {
      const auto first = static_cast<int>(parents.size());
      for (int k = 0; k < work_batch[i]; ++k) parents.push_back(k > 0 ? first : no_row);
      if (i * get_world().size() / std::ssize(work_batch) != get_world().get_process_index()) continue;
      local_blocks.push_back(make_block(first, work_batch[i]));
      starts.push_back(first);
    }
    EXPECT_EQ(rows.append_blocks(std::move(local_blocks)), starts);
  }
  for (const int row : get_world().is_root() ? amended_rows : std::set<int>())
    rows.amend_row({.row = row, .blamed_ranks = intern("3-4")});
  rows.finish_writing();
  return parents;
}

// The parameter is true if process 1 can open the result file.
class DistributedRowWriter : public testing::TestWithParam<bool> {};

TEST_P(DistributedRowWriter, WritesRowsOfAllProcessesInOrder) {
  const test::TemporaryDirectory scratch;
  std::optional<OutputFile> file;
  std::optional<ResultWriter> writer;
  if (get_world().is_root()) writer.emplace(file.emplace(scratch / "result.h5", std::vector<std::string>()));
  Monitor monitor(get_world(), {});
  rlimit original_limit{};
  getrlimit(RLIMIT_NOFILE, &original_limit);
  const rlimit no_more_files = {3, original_limit.rlim_max};
  if (get_world().get_process_index() == 1 && !GetParam()) setrlimit(RLIMIT_NOFILE, &no_more_files);
  RowWriter rows(writer ? &*writer : nullptr, get_world(), monitor);
  setrlimit(RLIMIT_NOFILE, &original_limit);
  const std::vector<int64_t> parents = write_work_batches(rows);
  if (!get_world().is_root()) return;
  Summary summary;
  summary.runs.emplace_back();
  writer->finish_file(summary);
  file->commit();

  const Tables stored_tables = read_result(file->get_path()).tables;
  ASSERT_EQ(stored_tables.nodes.size(), node_count);
  ASSERT_EQ(stored_tables.slots.size(), node_count);
  for (int row = 0; row < node_count; ++row) {
    const NodeRow& node = stored_tables.nodes[row];
    const bool is_amended = amended_rows.contains(row);
    ASSERT_EQ(std::tuple(node.parent, node.first_slot, get_text(node.module), node.status, get_text(node.blamed_ranks),
                         stored_tables.slots[row].node, stored_tables.slots[row].error),
              std::tuple(parents[row], row, get_module_name(row), is_amended ? Status::error : Status::unjudged,
                         is_amended ? "3-4" : "", row, row));
  }
}

INSTANTIATE_TEST_SUITE_P(WithAndWithoutFileAccess, DistributedRowWriter, testing::Bool());

}  // namespace
}  // namespace rankdiff
