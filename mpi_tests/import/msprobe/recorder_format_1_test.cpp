#include <gmock/gmock.h>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/file.hpp"
#include "rankdiff/trace/row_location.hpp"
#include "support/files.hpp"
#include "support/runs.hpp"

namespace rankdiff {
namespace {
namespace fs = std::filesystem;

TEST(RecorderFormat1, AnUpdateIsTheDifferenceOfTwoStoredWeights) {
  const RankGraph graph = test::load_rank_graph("sketch_1", 0);
  const Slice& slice = graph.slices.back();
  ASSERT_EQ(slice.pass.micro_batch, after_micro_batches);
  for (const Node& node : slice.nodes) EXPECT_EQ(node.get_kind(), NodeKind::update);
  EXPECT_EQ(slice.slots.at(0), (Slot{intern("reduced_grad.weight"), Section::reduced_gradient}));
  ASSERT_EQ(slice.slots.at(1), (Slot{intern("update.weight"), Section::update}));
  const Slice& forward = graph.slices.front();
  const auto weight = std::ranges::find(forward.slots, Section::parameter, &Slot::section) - forward.slots.begin();
  EXPECT_EQ(get_row_location(slice.values[0][1].file).value().subtrahend_offset,
            get_row_location(forward.values[0].at(weight).file).value().offset);
}

TEST(RecorderFormat1, MissingOrDamagedSketchesAreRefusedByName) {
  const test::TemporaryDirectory directory;
  const fs::path run = directory / "run", file = run / "step0/rank0/sketches.bin";
  fs::copy(test::get_data_path("sketch_1"), run, fs::copy_options::recursive);
  const auto expect_refusal = [&] {
    EXPECT_THAT([&] { test::load_rank_graph(run.native(), 0); },
                testing::ThrowsMessage<Error>(testing::HasSubstr(file.string())));
  };
  const std::string bytes = read_file(file);
  for (const std::string& damaged_bytes : {bytes.substr(0, bytes.size() - 1), "x" + bytes.substr(1), std::string()}) {
    directory.write_file("run/step0/rank0/sketches.bin", damaged_bytes);
    expect_refusal();
  }
  fs::remove(file);
  expect_refusal();
}

}  // namespace
}  // namespace rankdiff
