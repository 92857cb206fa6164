#include "support/runs.hpp"

#include <stdexcept>

#include "rankdiff/core/rules.hpp"
#include "rankdiff/import/rank_import.hpp"
#include "rankdiff/store/reader.hpp"
#include "support/files.hpp"
#include "support/program.hpp"

namespace rankdiff::test {

RankGraph load_rank_graph(std::string_view run, int rank) {
  return import_rank(*list_run(get_data_path(run)).find(0, rank), get_default_rules());
}

Result run_and_read_result(const std::filesystem::path& target, const std::filesystem::path& golden,
                           const std::vector<std::string>& options) {
  const TemporaryDirectory temp_directory;
  std::vector<std::string> arguments = {golden.empty() ? "merge" : "compare", test::get_data_path(target.native())};
  if (!golden.empty()) arguments.push_back(test::get_data_path(golden.native()));
  arguments.insert(arguments.end(), {"-o", temp_directory / "result.h5"});
  arguments.append_range(options);
  const ProcessResult process_result = run_rankdiff(arguments);
  if (process_result.exit_status > 2 || !std::filesystem::exists(temp_directory / "result.h5"))
    throw std::runtime_error(process_result.standard_error);
  return read_result(temp_directory / "result.h5");
}

}  // namespace rankdiff::test
