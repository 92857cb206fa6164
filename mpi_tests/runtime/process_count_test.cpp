#include <gtest/gtest.h>

#include "rankdiff/store/reader.hpp"
#include "support/files.hpp"
#include "support/program.hpp"

namespace rankdiff {
namespace {

class ProcessCount : public testing::TestWithParam<int> {};

std::vector<std::string> read_result_content(const std::string& path) {
  const Result result = read_result(path);
  std::vector<std::string> content = {to_json(result.summary)};
  for (const ColumnTable& table : to_columns(result.tables))
    content.insert(content.end(), table.columns.begin(), table.columns.end());
  return content;
}

TEST_P(ProcessCount, DoesNotChangeResult) {
  const std::vector<std::vector<std::string>> jobs = {
      {"compare", test::get_data_path("fault_sp_grad_unsynced"), test::get_data_path("steps_1")},
      {"compare", test::get_data_path("gpt_tp2_pp2_dp2"), test::get_data_path("fault_no_allreduce")},
      {"compare", test::get_data_path("tiny_tp2_cp2_sp"), test::get_data_path("tiny_1"), "--tp", "2", "1", "--cp", "2",
       "1"},
      {"merge", test::get_data_path("moe_ep2")},
  };
  for (const std::vector<std::string>& job : jobs) {
    const test::TemporaryDirectory scratch;
    const auto run_with_processes = [&](int processes) {
      std::vector<std::string> arguments = job;
      arguments.insert(arguments.end(), {"--exit-zero", "-o", scratch / std::to_string(processes)});
      const test::ProcessResult finished = test::run_rankdiff(arguments, processes);
      EXPECT_EQ(finished.exit_status, 0) << finished.standard_error;
      return std::pair(finished.standard_output, read_result_content(scratch / std::to_string(processes)));
    };
    const auto without_launcher = run_with_processes(0), with_launcher = run_with_processes(GetParam());
    EXPECT_EQ(with_launcher.first, without_launcher.first);
    EXPECT_TRUE(with_launcher.second == without_launcher.second) << job[1];
  }
}

INSTANTIATE_TEST_SUITE_P(UnderMpirun, ProcessCount, testing::Values(1, 2, 3, 5));

}  // namespace
}  // namespace rankdiff
