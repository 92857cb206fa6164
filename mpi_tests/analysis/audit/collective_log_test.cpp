#include "rankdiff/analysis/audit/collective_log.hpp"

#include <gtest/gtest.h>

#include "support/runs.hpp"

namespace rankdiff {
namespace {

// Audits the recorded messages of `run`, after `inject_fault` has modified the first `operation` on rank 1.
std::vector<Discrepancy> audit_recorded_messages(const char* run, int ranks, Operation operation,
                                                 const std::function<void(Message&)>& inject_fault) {
  CollectiveLog collective_log(ranks);
  bool is_injected = false;
  for (int rank = 0; rank < ranks; ++rank) {
    for (const Slice& slice : test::load_rank_graph(run, rank).slices) {
      for (Message message : slice.messages) {
        if (rank == 1 && message.operation == operation && !std::exchange(is_injected, true)) inject_fault(message);
        collective_log.add_message(message);
      }
    }
  }
  EXPECT_TRUE(is_injected);
  EXPECT_TRUE(collective_log.get_pending_collectives().empty());
  return collective_log.get_discrepancies();
}

TEST(CollectiveLog, AcceptsRecordedCollectivesIncludingDeferredOnes) {
  EXPECT_TRUE(audit_recorded_messages("gpt_tp2_pp2_dp2", 8, Operation::all_reduce, [](Message&) {}).empty());
  EXPECT_TRUE(audit_recorded_messages("moe_ep2", 2, Operation::all_to_all, [](Message&) {}).empty());
}

TEST(CollectiveLog, BlamesRankWithDifferentResult) {
  for (const auto& [run, ranks] : {std::pair("gpt_tp2", 2), {"gpt_tp4", 4}}) {
    const auto found = audit_recorded_messages(run, ranks, Operation::all_reduce,
                                               [](Message& message) { message.received.stats.mean += 0.01; });
    ASSERT_EQ(found.size(), 1);
    EXPECT_EQ(found[0].kind, Reason::replica_mismatch);
    EXPECT_EQ(found[0].ranks, std::vector{1});
    EXPECT_EQ(found[0].violation.code, ViolationCode::collective_results);
  }
}

TEST(CollectiveLog, DetectsMissingContribution) {
  for (const Operation operation : {Operation::reduce_scatter, Operation::all_gather}) {
    const auto found =
        audit_recorded_messages("gpt_tp2_sp", 2, operation, [](Message& message) { message.sent.stats.mean += 0.01; });
    ASSERT_EQ(found.size(), 1);
    EXPECT_EQ(found[0].kind, Reason::value);
    EXPECT_EQ(found[0].violation.code, ViolationCode::collective_mean);
  }
}

TEST(CollectiveLog, DetectsDifferentReduceOps) {
  const auto found = audit_recorded_messages("gpt_tp4", 4, Operation::all_reduce,
                                             [](Message& message) { message.reduction = Reduction::max; });
  ASSERT_EQ(found.size(), 1);
  EXPECT_EQ(found[0].kind, Reason::structure);
  EXPECT_EQ(found[0].violation.code, ViolationCode::collective_arguments);
  EXPECT_EQ(found[0].ranks, std::vector{1});
}

TEST(CollectiveLog, BlamesReceiverOfCorruptedTensor) {
  const auto found = audit_recorded_messages("gpt_pp4", 4, Operation::receive,
                                             [](Message& message) { message.received.stats.max *= 2; });
  ASSERT_EQ(found.size(), 1);
  EXPECT_EQ(found[0].ranks, std::vector{1});
  EXPECT_EQ(found[0].violation.code, ViolationCode::transfer_mismatch);
}

}  // namespace
}  // namespace rankdiff
