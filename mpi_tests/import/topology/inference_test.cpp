#include "rankdiff/import/topology/inference.hpp"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "rankdiff/core/error.hpp"

namespace rankdiff {
namespace {

using Location = RankProfile::Location;

// Generates the profiles of a correct job. Groups follow Megatron's order: tp, cp, dp, pp.
struct SyntheticJob {
  int tp = 1, cp = 1, dp = 1, pp = 1;
  bool records_groups = true;

  int get_rank_count() const { return tp * cp * dp * pp; }

  static Symbol make_group(int rank, int stride, int size) {
    std::vector<int64_t> members(size);
    for (int i = 0; i < size; ++i) members[i] = rank - rank / stride % size * stride + i * stride;
    return intern_list(members);
  }

  std::vector<RankProfile> make_profiles() const {
    std::vector<RankProfile> rank_profiles(get_rank_count());
    const int stage_ranks = tp * cp * dp;
    for (int rank = 0; rank < get_rank_count(); ++rank) {
      RankProfile& profile = rank_profiles[rank];
      const int stage = rank / stage_ranks;
      profile.is_empty = false;
      profile.has_modules = profile.has_values = profile.has_backward = true;
      profile.pass_count = 2;
      profile.first_module = intern(stage == 0 ? "embedding" : "layers.0");
      const auto shard = static_cast<uint64_t>(stage) * tp + rank % tp;
      profile.weights = {2 * shard, 2 * shard + 1};
      if (!records_groups) continue;
      profile.communicates = true;
      if (tp > 1) profile.groups.push_back({make_group(rank, 1, tp), Location::with_weights});
      if (cp > 1) profile.groups.push_back({make_group(rank, tp, cp), Location::without_weights});
      if (stage > 0) profile.transfers.push_back({rank - stage_ranks, false});
      if (stage + 1 < pp) profile.transfers.push_back({rank + stage_ranks, true});
    }
    return rank_profiles;
  }
};

InferredLayout infer_from_profiles(const std::vector<RankProfile>& profiles, const LayoutOptions& options = {}) {
  std::vector<int> recorded_ranks(profiles.size());
  std::iota(recorded_ranks.begin(), recorded_ranks.end(), 0);
  return infer_layout(recorded_ranks, options, [&](int rank) -> const RankProfile& { return profiles.at(rank); });
}

std::string get_inference_error(const std::vector<RankProfile>& profiles, const LayoutOptions& options = {}) {
  try {
    return "accepted as " + infer_from_profiles(profiles, options).layout.format_description();
  } catch (const Error& error) {
    return error.what();
  }
}

#define EXPECT_CONTAINS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text)

TEST(Inference, InfersRandomMeshesFromGroups) {
  std::mt19937 random(1);
  const auto size = [&] { return static_cast<int>(random() % 4 + 1); };
  for (int trial = 0; trial < 100; ++trial) {
    const SyntheticJob job{size(), size(), size(), size()};
    const Layout layout = infer_from_profiles(job.make_profiles()).layout;
    EXPECT_EQ(std::tuple(layout.tp, layout.cp, layout.dp, layout.pp), std::tuple(job.tp, job.cp, job.dp, job.pp));
    EXPECT_EQ(layout.order, default_order);
  }
}

TEST(Inference, ReportsOnlyAxesWithoutOptionAsInferred) {
  EXPECT_EQ(infer_from_profiles(SyntheticJob{.tp = 2, .pp = 2}.make_profiles(), {.tp = 2}).inferred_axes,
            std::vector<std::string>{"pp"});
}

TEST(Inference, InfersNonDefaultOrder) {
  std::vector<RankProfile> profiles = SyntheticJob{.tp = 2, .dp = 2}.make_profiles();
  for (int rank = 0; rank < 4; ++rank) {
    profiles[rank].groups = {{SyntheticJob::make_group(rank, 2, 2), Location::with_weights}};
    profiles[rank].weights = {static_cast<uint64_t>(rank / 2)};
  }
  const Layout layout = infer_from_profiles(profiles).layout;
  EXPECT_EQ(layout.get_group(0, "tp"), (std::vector{0, 2}));
}

TEST(Inference, GatherBetweenRanksWithEqualWeightsIsNotTp) {
  std::vector<RankProfile> profiles = SyntheticJob{.tp = 2, .cp = 2}.make_profiles();
  for (int rank = 0; rank < 4; ++rank)
    profiles[rank].groups.push_back({SyntheticJob::make_group(rank, 1, 4), Location::with_weights});
  EXPECT_EQ(infer_from_profiles(profiles).layout.format_description(), "4 ranks: tp 2, cp 2");

  profiles = SyntheticJob{.dp = 2}.make_profiles();
  for (RankProfile& profile : profiles) profile.groups = {{SyntheticJob::make_group(0, 1, 2), Location::with_weights}};
  EXPECT_EQ(infer_from_profiles(profiles).layout.format_description(), "2 ranks: cp 2");
  EXPECT_EQ(infer_from_profiles(profiles, {.cp = 1}).layout.format_description(), "2 ranks: dp 2");
}

TEST(Inference, RingOfGroupsFormsOneAxis) {
  std::vector<RankProfile> profiles = SyntheticJob{.cp = 2, .dp = 4}.make_profiles();
  for (int rank = 0; rank < 8; ++rank) profiles[rank].transfers = {{rank ^ 2, true, Location::without_weights}};
  EXPECT_EQ(infer_from_profiles(profiles).layout.format_description(), "8 ranks: cp 4, dp 2");
  EXPECT_EQ(infer_from_profiles(profiles, {.cp = 8}).layout.format_description(), "8 ranks: cp 8");
  EXPECT_CONTAINS(get_inference_error(profiles, {.cp = 2}), "cp 4");
}

TEST(Inference, WeightsDistinguishRingFromPipelineWithoutModules) {
  std::vector<RankProfile> profiles = SyntheticJob{.dp = 2, .pp = 2}.make_profiles();
  for (int rank = 0; rank < 4; ++rank) {
    RankProfile& profile = profiles[rank];
    profile.has_modules = false;
    profile.transfers.insert(profile.transfers.begin(), {{rank ^ 1, true}, {rank ^ 1, false}});
  }
  EXPECT_EQ(infer_from_profiles(profiles).layout.format_description(), "4 ranks: cp 2, pp 2");
}

TEST(Inference, InfersEpFromExpertWeightsWithoutGroups) {
  std::vector<RankProfile> profiles = SyntheticJob{.dp = 4}.make_profiles();
  for (uint64_t rank = 0; rank < 4; ++rank) {
    profiles[rank].has_experts = true;
    profiles[rank].expert_weights = {100 + rank % 2};
  }
  EXPECT_EQ(infer_from_profiles(profiles).layout.format_description(), "4 ranks: dp 4, ep 2");
  EXPECT_EQ(infer_from_profiles(profiles, {.ep = 2}).layout.ep, 2);
}

TEST(Inference, RejectsOptionThatContradictsDump) {
  EXPECT_CONTAINS(get_inference_error(SyntheticJob{.tp = 2, .dp = 2}.make_profiles(), {.tp = 4}), "--tp 4");
  EXPECT_CONTAINS(get_inference_error(SyntheticJob{.dp = 2, .records_groups = false}.make_profiles(), {.tp = 2}),
                  "ranks 0 and 1");
}

TEST(Inference, RequiresTpAndPpOptionsWithoutGroups) {
  const std::vector<RankProfile> profiles = SyntheticJob{.tp = 2, .pp = 2, .records_groups = false}.make_profiles();
  EXPECT_CONTAINS(get_inference_error(profiles), "--tp and --pp");
  EXPECT_EQ(infer_from_profiles(profiles, {.tp = 2, .pp = 2}).layout.format_description(), "4 ranks: tp 2, pp 2");
}

TEST(Inference, ReportsAssumptionThatEqualWeightsAreReplicas) {
  const InferredLayout found = infer_from_profiles(SyntheticJob{.dp = 2, .records_groups = false}.make_profiles());
  EXPECT_EQ(found.layout.dp, 2);
  EXPECT_CONTAINS(found.assumption, "--cp");
}

}  // namespace
}  // namespace rankdiff
