// Reads result files that released versions wrote. The files are never regenerated: every later version must read them.
#include <gmock/gmock.h>

#include "rankdiff/core/file.hpp"
#include "rankdiff/store/reader.hpp"
#include "support/files.hpp"
#include "support/program.hpp"

namespace rankdiff {
namespace {
using testing::HasSubstr;

const std::string statistics_path = test::get_data_path("format_1/statistics.h5"),
                  tensors_path = test::get_data_path("format_1/tensors.h5");

TEST(FormatVersion1, ShowPrintsTheSummaryAndANode) {
  EXPECT_THAT(test::run_rankdiff({"show", statistics_path}).standard_output,
              testing::AllOf(HasSubstr("DIVERGED"), HasSubstr("missing_reduction")));
  EXPECT_THAT(test::run_rankdiff({"show", statistics_path, "decoder.layers.2.mlp.linear_fc2"}).standard_output,
              testing::AllOf(HasSubstr("error, origin"), HasSubstr("rank 3"), HasSubstr("mlp.py")));
  EXPECT_THAT(
      test::run_rankdiff({"show", tensors_path, "decoder.layers.0.self_attention.core_attention"}).standard_output,
      HasSubstr("the dual benchmark fails"));
}

TEST(FormatVersion1, ExportWritesEveryFormat) {
  for (const std::string& file : {statistics_path, tensors_path}) {
    const test::TemporaryDirectory scratch;
    const test::ProcessResult finished =
        test::run_rankdiff({"export", file, "--csv", scratch / "slots.csv", "--html", scratch / "page.html", "--vis-db",
                            scratch / "graph.vis.db", "--dump", scratch / "dump"});
    ASSERT_EQ(finished.exit_status, 0) << finished.standard_error;
    EXPECT_EQ(std::ranges::count(read_file(scratch / "slots.csv"), '\n'),
              1 + ResultFile(file).get_row_count(slots_table));
    EXPECT_THAT(read_file(scratch / "page.html"), HasSubstr("</html>"));
    EXPECT_TRUE(read_file(scratch / "graph.vis.db").starts_with("SQLite format 3"));
    EXPECT_THAT(read_file(scratch / "dump/step0/rank0/dump.json"), HasSubstr("decoder.layers.0.mlp"));
  }
}

TEST(FormatVersion1, ReadsEveryTableCompletely) {
  const Result result = read_result(statistics_path);
  int64_t node_count = 0;
  for (const int64_t count : result.summary.counters.nodes) node_count += count;
  EXPECT_EQ(result.tables.nodes.size(), node_count);
  EXPECT_EQ(result.tables.slots.size(), result.tables.nodes.back().first_slot + result.tables.nodes.back().slot_count);
  EXPECT_EQ(result.tables.ranks.size(), 4 + 1);
  EXPECT_FALSE(result.tables.links.empty() || result.tables.rank_values.empty() || result.tables.modules.empty());
  const Result elementwise = read_result(tensors_path);
  EXPECT_EQ(elementwise.tables.tensors.size(), elementwise.summary.counters.tensors_compared);
}

}  // namespace
}  // namespace rankdiff
