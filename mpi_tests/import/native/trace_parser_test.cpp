// record_runs.py recorded the traces of these tests.
#include <gmock/gmock.h>

#include <random>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/file.hpp"
#include "rankdiff/import/native/trace.hpp"
#include "rankdiff/trace/row_location.hpp"
#include "support/files.hpp"
#include "support/program.hpp"
#include "support/runs.hpp"
#include "support/whole_step.hpp"
#include "support/zip_checksums.hpp"

namespace rankdiff {
namespace {
namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

std::string read_trace_file() { return read_file(test::get_data_path("native_runs/fused/step0/rank0/trace.npz")); }

const Value& find_value(const Trace& trace, std::string_view module_path, std::string_view slot_name) {
  for (const TraceCall& call : trace.calls) {
    for (const TraceSlot& slot : trace.get_slots(call)) {
      if (get_text(slot.name) == slot_name && get_text(trace.modules[call.module].path) == module_path)
        return trace.values[slot.value];
    }
  }
  throw std::out_of_range(std::string(slot_name));
}

TEST(TraceParser, ValuesHaveStatisticsAndPointToTheirRows) {
  const std::string bytes = read_trace_file();
  const Trace trace = parse_trace(bytes, get_default_rules());
  EXPECT_TRUE(trace.header.has_update);
  // BatchNorm starts with a weight of ones.
  const Value& weight = find_value(trace, "norm", "parameters.weight");
  EXPECT_EQ(weight.stats.mean, 1);
  EXPECT_DOUBLE_EQ(weight.stats.norm, std::sqrt(12));
  const RowLocation location = get_row_location(weight.file).value();
  EXPECT_EQ(location.encoding, RowEncoding::elements);
  const std::vector<float> ones(12, 1);
  EXPECT_EQ(std::memcmp(&bytes[location.offset], ones.data(), ones.size() * sizeof(float)), 0);
  const Value& mask = find_value(trace, "", "input.1");
  EXPECT_EQ(mask.stats.max, -INFINITY);
  EXPECT_FALSE(mask.has_overflow());
}

TEST(TraceParser, TransfersBelongToThePassWhoseDataTheyCarry) {
  std::vector<std::string> passes;
  for (const Slice& slice : test::load_rank_graph("native_runs/pipeline", 0).slices) {
    for (const Message& message : slice.messages) {
      passes.push_back(fmt::format("{} {} {}", slice.pass.micro_batch, slice.pass.backward ? "backward" : "forward",
                                   format_name(slice.nodes[message.node].name)));
    }
  }
  EXPECT_THAT(passes, ElementsAre("0 forward Distributed.send.0.forward", "1 forward Distributed.send.0.forward",
                                  "0 backward Distributed.recv.0.forward", "1 backward Distributed.recv.0.forward",
                                  "-1 backward Distributed.all_reduce.0.forward"));
}

TEST(TraceParser, UpdatesComeLastAndHaveGlobalLayerNumbers) {
  const Rules rules = get_default_rules();
  const std::vector stages = {test::load_rank_graph("native_runs/pipeline", 0),
                              test::load_rank_graph("native_runs/pipeline", 1)};
  const test::WholeStepMatch step(stages, stages, rules);
  const MergedGraph& graph = step.input.runs[target_side].graph;
  EXPECT_FALSE(graph.is_partial);
  EXPECT_EQ(format_name(graph.nodes.back().name), "Module.1.Linear.update.0");
  for (const Link& link : step.match.links) EXPECT_TRUE(link.is_paired()) << get_text(link.name);
}

TEST(TraceParser, TensorsOfPooledWeightsArePooled) {
  const Rules rules = get_default_rules();
  const test::WholeStepMatch step({test::load_rank_graph("native_runs/split", 0)},
                                  {test::load_rank_graph("native_runs/fused", 0)}, rules);
  std::vector<Section> pooled_sections;
  for (const Link& link : step.match.links) {
    if (!is_derived_from_weight(link.section) || link.is_placeholder) continue;
    EXPECT_TRUE(link.is_paired()) << get_text(link.name);
    EXPECT_EQ(step.match.links.at(link.weight).is_pooled, link.is_pooled);
    if (link.operands[target_side].piece_count == 3) pooled_sections.push_back(link.section);
  }
  EXPECT_THAT(pooled_sections,
              testing::UnorderedElementsAre(Section::gradient, Section::reduced_gradient, Section::final_gradient,
                                            Section::update, Section::optimizer_state));
}

uint64_t hash_trace(const Trace& trace) {
  uint64_t hash = combine_hashes(trace.header.run_id, trace.step, trace.rank);
  for (const TraceCall& call : trace.calls) {
    hash = combine_hashes(hash, call.kind, call.module, call.parent, call.forward_call, call.flags);
    for (const TraceSlot& slot : trace.get_slots(call))
      hash = combine_hashes(hash, slot.name, hash_contents(trace.values[slot.value]));
  }
  return hash;
}

TEST(TraceParser, DamageIsRefusedOrChangesNothing) {
  const Rules rules = get_default_rules();
  const std::string original = read_trace_file();
  const uint64_t expected_hash = hash_trace(parse_trace(original, rules));
  std::mt19937 random(1);
  int refusal_count = 0;
  constexpr int trial_count = 1000;
  for (int trial = 0; trial < trial_count; ++trial) {
    const size_t offset = random() % original.size();
    EXPECT_THROW(parse_trace(original.substr(0, offset), rules), Error) << offset;
    std::string bytes = original;
    bytes[offset] = static_cast<char>(bytes[offset] ^ 1 << random() % 8);
    try {
      EXPECT_EQ(hash_trace(parse_trace(bytes, rules)), expected_hash) << offset;
    } catch (const Error&) {
      ++refusal_count;
    }
  }
  EXPECT_GT(refusal_count, trial_count * 8 / 10);
}

TEST(TraceParser, InvalidContentsWithValidChecksumsDoNotCrash) {
  const Rules rules = get_default_rules();
  const std::string original = read_trace_file();
  std::mt19937 random(1);
  int parsed_count = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    std::string bytes = original;
    bytes[random() % bytes.size()] = static_cast<char>(trial % 2 == 0 ? random() % 8 : random());
    test::repair_zip_checksums(bytes);
    try {
      const RankGraph graph = build_trace_graph(parse_trace(bytes, rules), 0, rules);
      const test::WholeStepMatch match({graph}, {graph}, rules);
      ++parsed_count;
    } catch (const Error&) {
      continue;
    }
  }
  EXPECT_THAT(parsed_count, testing::AllOf(testing::Gt(100), testing::Lt(1000)));
}

class DamagedRun : public testing::Test {
 protected:
  void copy_run(std::string_view name) {
    original_ = test::get_data_path("native_runs") / name;
    fs::copy(original_, run_, fs::copy_options::recursive);
  }

  test::ProcessResult compare_with_original() const {
    return test::run_rankdiff({"compare", run_, original_, "-o", directory_ / "result.h5"});
  }

  void expect_refusal(const fs::path& file, std::string_view reason) const {
    const test::ProcessResult result = compare_with_original();
    EXPECT_EQ(result.exit_status, 2);
    EXPECT_THAT(result.standard_error, testing::AllOf(HasSubstr(file.string()), HasSubstr(reason)));
  }

  test::TemporaryDirectory directory_;
  fs::path run_ = directory_ / "run", original_;
};

TEST_F(DamagedRun, FilesOfTwoRecordingsAreRefused) {
  copy_run("split");
  fs::copy(original_ / "../filtered/step0/rank0/trace.npz", run_ / "step0/rank0", fs::copy_options::overwrite_existing);
  expect_refusal(run_ / "step0/rank0/trace.npz", "different recordings");
}

TEST_F(DamagedRun, TheTraceOfAnotherStepIsRefused) {
  copy_run("split");
  fs::copy(run_ / "step0/rank0/trace.npz", run_ / "step1/rank0", fs::copy_options::overwrite_existing);
  expect_refusal(run_ / "step1/rank0/trace.npz", "the trace of step 0");
}

TEST_F(DamagedRun, TheTraceOfAnotherRankIsRefused) {
  copy_run("pipeline");
  fs::copy(run_ / "step0/rank0/trace.npz", run_ / "step0/rank1", fs::copy_options::overwrite_existing);
  expect_refusal(run_ / "step0/rank1/trace.npz", "the trace of rank 0");
}

TEST_F(DamagedRun, ACompressedTraceIsRefused) {
  copy_run("fused");
  fs::rename(run_ / "step0/rank0/trace.npz", run_ / "step0/rank0/trace.npz.gz");
  expect_refusal(run_ / "step0/rank0/trace.npz.gz", "decompress it");
}

TEST_F(DamagedRun, ARankThatBothRunsLackIsNotTheSame) {
  copy_run("pipeline");
  fs::remove(run_ / "step0/rank1/trace.npz");
  for (const fs::path& golden : {original_, run_}) {
    EXPECT_THAT(test::run_and_read_result(run_, golden).summary.verdict,
                testing::AnyOf(Verdict::inconclusive, Verdict::incomplete));
  }
}

TEST_F(DamagedRun, AStepWhoseTracesBothRunsLostIsNotTheSame) {
  copy_run("split");
  fs::remove(run_ / "step1/rank0/trace.npz");
  EXPECT_EQ(test::run_and_read_result(run_, run_).summary.verdict, Verdict::inconclusive);
}

TEST_F(DamagedRun, EarlierRecordingsAreIgnored) {
  copy_run("fused");
  fs::copy(original_ / "../split", run_ / "earlier", fs::copy_options::recursive);
  EXPECT_EQ(compare_with_original().exit_status, 0);
}

TEST(TraceParser, TheHeadlineNamesAModuleFilter) {
  EXPECT_THAT(test::run_and_read_result("native_runs/filtered", "native_runs/filtered").summary.headline,
              HasSubstr("modules=attention"));
}

}  // namespace
}  // namespace rankdiff
