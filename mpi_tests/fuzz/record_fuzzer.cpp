// The input is dump.json, construct.json and stack.json of one rank, then those of a second, separated by zero bytes.
// The two are merged as a run of two ranks, and compared with the first rank as the golden run.
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "rankdiff/analysis/classify/work_item.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/core/parallel.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/import/msprobe/rank_importer.hpp"
#include "rankdiff/import/topology/inference.hpp"
#include "rankdiff/report/explanation.hpp"
#include "rankdiff/trace/rank_profile.hpp"

namespace rankdiff {
namespace {
namespace fs = std::filesystem;

struct FuzzerDirectory {
  fs::path path = fs::temp_directory_path() / fmt::format("record-fuzzer-{}", getpid());

  FuzzerDirectory() { fs::create_directories(path); }
  ~FuzzerDirectory() { fs::remove_all(path); }
};

RankDump read_files(std::span<const std::string_view> texts) {
  static const FuzzerDirectory directory;
  constexpr std::array names = {"dump.json", "construct.json", "stack.json"};
  for (size_t i = 0; i < std::min(texts.size(), names.size()); ++i) {
    fs::remove(directory.path / names[i]);
    std::ofstream(directory.path / names[i], std::ios::binary) << texts[i];
  }
  return read_rank_dump({.path = directory.path,
                         .dump_file = names[0],
                         .construct_file = texts.size() > 1 ? names[1] : "",
                         .stack_file = texts.size() > 2 ? names[2] : ""});
}

void classify_micro_batch(const std::array<std::vector<RankGraph>, 2>& runs, const Layout& layout, int micro_batch,
                          const Rules& rules) {
  Layout single_rank_layout;
  single_rank_layout.finalize();
  ComparisonInput input{&rules};
  std::array<std::vector<Slice>, 2> slices;
  for (const Side side : {target_side, golden_side}) {
    const Layout& run_layout = side == target_side ? layout : single_rank_layout;
    for (const RankGraph& graph : runs[side]) {
      std::ranges::copy_if(graph.slices, std::back_inserter(slices[side]),
                           [&](const Slice& slice) { return slice.pass.micro_batch == micro_batch; });
    }
    deduplicate_slices(slices[side], run_layout);
    const std::vector<MicroBatchKey> micro_batch_keys = {{0, micro_batch}};
    input.runs.emplace_back(run_layout, micro_batch_keys, 1,
                            merge_slices(slices[side], micro_batch_keys, run_layout, rules,
                                         {slices[golden_side], &single_rank_layout, false}));
  }
  const Match match = match_runs(input);
  classify_work_item(match, measure_links(match), format_explanation);
}

void exercise_input(std::string_view input) {
  static const Rules rules = (limit_threads(1), get_default_rules());
  const std::vector<std::string_view> texts = split(input, '\0');
  const RankDump first = read_files(texts);
  const RankDump second = texts.size() > 3 ? read_files(std::span(texts).subspan(3)) : first;
  const std::vector<RankGraph> ranks = {build_rank_graph(first, 0, rules), build_rank_graph(second, 1, rules)};
  Layout layout;
  layout.rank_count = 2;
  (input.size() % 3 == 0 ? layout.tp : input.size() % 3 == 1 ? layout.pp : layout.cp) = 2;
  layout.finalize();
  for (const int micro_batch : {0, after_micro_batches})
    classify_micro_batch({ranks, {ranks[0]}}, layout, micro_batch, rules);
  const std::array profiles = {build_rank_profile(ranks[0], rules), build_rank_profile(ranks[1], rules)};
  infer_layout({0, 1}, {}, [&](int rank) -> const RankProfile& { return profiles.at(rank); });
}

}  // namespace
}  // namespace rankdiff

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    rankdiff::exercise_input({reinterpret_cast<const char*>(data), size});
  } catch (const rankdiff::Error&) {
    return 0;
  }
  return 0;
}
