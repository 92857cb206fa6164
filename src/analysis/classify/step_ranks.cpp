#include <algorithm>
#include <map>

#include "analysis/classify/step_checks.hpp"

namespace rankdiff {
namespace {

// A rank that made more than this many calls after an asynchronous collective was not blocked by it.
constexpr uint32_t max_calls_before_blocking = 8;

Origin make_collective_origin(const StepData& data, Side side, const Discrepancy& discrepancy) {
  const NodeReference& node = data.message_nodes[discrepancy.node];
  return {.node = node,
          .slot = intern("output.0"),
          .kind = discrepancy.kind,
          .side = side,
          .ranks = discrepancy.ranks,
          .violation = discrepancy.violation,
          .time = discrepancy.time,
          .aggregates_micro_batches = node.micro_step == after_micro_batches};
}

// True if `rank`, which lacks its part of `message`, continued without it; false if its trace ends before the call.
bool has_continued_past(const StepRun& run, int rank, const Message& message) {
  const bool is_same_stage = run.layout->get_coordinates(rank).pp == run.layout->get_coordinates(message.rank).pp;
  return is_same_stage ? run.find_profile(rank)->call_count > message.time
                       : run.find_profile(message.rank)->call_count > message.time + max_calls_before_blocking;
}

}  // namespace

// All ranks of a run make the same number of passes. Without modules, pass counts are only comparable within a stage.
void find_incomplete_ranks(const StepRun& run, Side side, std::set<RankOfSide>& stopped_ranks) {
  constexpr int all_stages = -1;
  const auto get_stage = [&](int rank, const RankProfile& profile) {
    return profile.has_modules || profile.is_empty ? all_stages : run.layout->get_coordinates(rank).pp;
  };
  std::map<int, int> max_passes;  // by stage
  bool has_any_calls = false;
  for (const auto& [rank, has_directory, profile] : run.ranks) {
    if (profile == nullptr) continue;
    int& stage_max = max_passes[get_stage(rank, *profile)];
    stage_max = std::max(stage_max, profile->pass_count);
    has_any_calls |= !profile->is_empty;
  }
  for (const auto& [rank, has_directory, profile] : run.ranks) {
    const bool is_behind =
        profile != nullptr &&
        (profile->is_unfinished ||
         (!profile->properties.is_sketched && profile->pass_count < max_passes[get_stage(rank, *profile)]) ||
         run.has_fewer_micro_batches || (profile->has_modules && profile->micro_batch_count < run.micro_batch_count));
    const bool has_no_calls = !has_directory || (profile != nullptr && profile->is_empty);
    if (is_behind || (has_any_calls && has_no_calls)) stopped_ranks.insert({side, rank});
  }
}

std::vector<Origin> check_collectives(const StepData& data, const StepContext& context, Side side,
                                      std::set<RankOfSide>& stopped_ranks) {
  const CollectiveLog& collective_log = data.collective_logs[side];
  const StepRun& run = context.runs[side];
  std::vector<Origin> findings;
  for (const Discrepancy& discrepancy : collective_log.get_discrepancies())
    findings.push_back(make_collective_origin(data, side, discrepancy));
  // In these cases some collectives are incomplete without any rank having skipped them.
  if (std::ranges::contains(stopped_ranks, side, &RankOfSide::side) || context.has_skipped_work_items ||
      context.is_single_rank_job)
    return findings;
  for (const std::vector<Message>& parts : collective_log.get_pending_collectives()) {
    std::vector<int> skipping_ranks;
    for (const int rank : collective_log.get_group_ranks(parts[0])) {
      if (run.find_profile(rank) == nullptr || std::ranges::contains(parts, rank, &Message::rank)) continue;
      if (!has_continued_past(run, rank, parts[0])) {
        stopped_ranks.insert({side, rank});
      } else if (!parts[0].is_point_to_point()) {
        // Sends are exempt: a receive from any source has no channel, so its send appears to be unmatched.
        skipping_ranks.push_back(rank);
      }
    }
    if (!skipping_ranks.empty())
      findings.push_back(make_collective_origin(data, side, make_skipped_collective(parts[0], skipping_ranks)));
  }
  return findings;
}

std::vector<Limitation> find_step_gaps(const StepData& data, const StepContext& context) {
  std::vector<Limitation> gaps;
  for (const auto& [side, rank] : data.unnumbered_ranks) {
    if (gaps.empty() || gaps.back().side != side)
      gaps.push_back({.code = LimitationCode::unknown_layer_numbers, .side = side, .step = context.step});
    gaps.back().numbers.push_back(rank);
  }
  for (size_t run = 0; run < context.runs.size(); ++run) {
    Limitation gap{.code = LimitationCode::truncated_dump, .side = static_cast<Side>(run), .step = context.step};
    for (const auto& [rank, has_directory, profile] : context.runs[run].ranks) {
      if (profile == nullptr || profile->last_call_with_values.empty()) continue;
      if (gap.numbers.empty()) gap.detail = profile->last_call_with_values;
      gap.numbers.push_back(rank);
    }
    if (!gap.numbers.empty()) gaps.push_back(std::move(gap));
  }
  return gaps;
}

}  // namespace rankdiff
