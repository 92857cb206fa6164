#include "rankdiff/analysis/align/plan.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "rankdiff/core/error.hpp"

namespace rankdiff {
namespace {

constexpr int64_t max_pooled_micro_batches = 1 << 14, max_micro_batches_per_step = 1 << 20;

double count_step_elements(const MicroBatchInfo& run) {
  return static_cast<double>(run.element_count) * run.layout->cp * static_cast<double>(run.get_total_count());
}

// Returns the relative size of each run's micro-batches. All are 1, unless the runs split the same amount of data into
// micro-batches of different sizes.
std::vector<int64_t> compute_relative_sizes(const std::vector<MicroBatchInfo>& runs) {
  const bool cover_same_data =
      count_step_elements(runs[0]) > 0 && std::ranges::all_of(runs, [&](const MicroBatchInfo& run) {
        return count_step_elements(run) == count_step_elements(runs[0]);
      });
  std::vector<int64_t> relative_sizes(runs.size(), 1);
  if (!cover_same_data) return relative_sizes;
  int64_t common_multiple = 1;
  for (const MicroBatchInfo& run : runs) common_multiple = std::lcm(common_multiple, run.get_total_count());
  std::ranges::transform(runs, relative_sizes.begin(),
                         [&](const MicroBatchInfo& run) { return common_multiple / run.get_total_count(); });
  return relative_sizes;
}

// Maps a global micro-batch index to its key. A sampler assigns them to replicas either round-robin or in blocks.
MicroBatchKey get_micro_batch_key(int64_t index, const MicroBatchInfo& run, bool in_blocks) {
  if (in_blocks)
    return {static_cast<int32_t>(index / run.micro_batch_count), static_cast<int32_t>(index % run.micro_batch_count)};
  return {static_cast<int32_t>(index % run.layout->dp), static_cast<int32_t>(index / run.layout->dp)};
}

// True if the Means of the runs' first recorded replicas agree much better under block assignment than round-robin.
bool is_assigned_in_blocks(const MicroBatchInfo& max_dp_run, const MicroBatchInfo& min_dp_run) {
  if (max_dp_run.layout->dp == min_dp_run.layout->dp || max_dp_run.get_total_count() != min_dp_run.get_total_count() ||
      min_dp_run.layout->count_replicas_per_expert_group() > 1)
    return false;
  std::array<double, 2> distances{};
  const auto is_known = [&](MicroBatchKey key) {
    return key.replica == min_dp_run.replica && key.micro_batch < std::ssize(min_dp_run.means);
  };
  for (int64_t k = 0; k < std::ssize(max_dp_run.means); ++k) {
    const MicroBatchKey round_robin_key =
        get_micro_batch_key(k * max_dp_run.layout->dp + max_dp_run.replica, min_dp_run, false);
    const MicroBatchKey block_key =
        get_micro_batch_key(int64_t{max_dp_run.replica} * max_dp_run.micro_batch_count + k, min_dp_run, true);
    if (!is_known(round_robin_key) || !is_known(block_key) || round_robin_key.micro_batch == block_key.micro_batch)
      continue;
    distances[0] += std::abs(max_dp_run.means[k] - min_dp_run.means[round_robin_key.micro_batch]);
    distances[1] += std::abs(max_dp_run.means[k] - min_dp_run.means[block_key.micro_batch]);
  }
  return distances[1] < distances[0] / 4;
}

// A prefill and its decode steps form one sequence, which the other run may process in one pass. So a work item ends
// wherever all runs have processed the same number of tokens. Returns no work items if the totals differ.
std::vector<WorkItemKeys> pool_by_tokens(const std::vector<MicroBatchInfo>& runs) {
  std::vector<WorkItemKeys> work_items;
  std::vector<int64_t> token_counts(runs.size());
  std::vector<int32_t> consumed_counts(runs.size());
  for (;;) {
    const auto [min_tokens, max_tokens] = std::ranges::minmax_element(token_counts);
    const size_t run = min_tokens - token_counts.begin();
    if (consumed_counts[run] == runs[run].micro_batch_count) {
      const bool have_equal_totals =
          *min_tokens == *max_tokens &&
          std::ranges::equal(consumed_counts, runs, {}, {}, &MicroBatchInfo::micro_batch_count);
      return have_equal_totals ? work_items : std::vector<WorkItemKeys>();
    }
    if (*min_tokens == *max_tokens) work_items.emplace_back(runs.size());
    work_items.back()[run].push_back({0, consumed_counts[run]});
    *min_tokens += runs[run].sizes[consumed_counts[run]++] * runs[run].layout->cp;
  }
}

// True if corresponding calls have equal input sizes and equal Means of the first module's output.
bool have_same_inputs_per_call(const MicroBatchInfo& first, const MicroBatchInfo& second) {
  constexpr double tolerance = 1e-4;
  return first.sizes == second.sizes && std::ranges::equal(first.means, second.means, [](double a, double b) {
           return !(std::abs(a - b) > tolerance * std::abs(b));
         });
}

// Returns no work items unless no run has a backward pass and the calls can be pooled.
std::vector<WorkItemKeys> plan_inference(const std::vector<MicroBatchInfo>& runs) {
  const auto may_pool = [](const MicroBatchInfo& run) {
    return run.layout->dp == 1 && !run.sizes.empty() && std::ssize(run.sizes) == run.micro_batch_count &&
           run.micro_batch_count <= max_pooled_micro_batches;
  };
  if (!std::ranges::all_of(runs, may_pool)) return {};
  const auto pool_all_calls = [&] {
    WorkItemKeys work_item(runs.size());
    for (size_t run = 0; run < runs.size(); ++run) {
      for (int32_t k = 0; k < runs[run].micro_batch_count; ++k) work_item[run].push_back({0, k});
    }
    return std::vector<WorkItemKeys>(1, work_item);
  };
  // If the sizes of later calls were not recorded, the single work item's tensors lack those calls' parts.
  if (std::ranges::any_of(runs, [](const MicroBatchInfo& run) { return std::ranges::contains(run.sizes, 0); }))
    return runs[0].sizes[0] == runs.back().sizes[0] ? std::vector<WorkItemKeys>() : pool_all_calls();
  // Saved token ids identify each sequence, whichever calls contain it.
  const bool has_ids = runs.size() == 2 && std::ranges::all_of(runs, [](const MicroBatchInfo& run) {
                         return run.saved_tensors && !run.is_truncated && run.layout->cp == 1;
                       });
  if (has_ids && !have_same_inputs_per_call(runs[0], runs[1])) return pool_all_calls();
  std::vector<WorkItemKeys> work_items = pool_by_tokens(runs);
  return work_items.empty() && std::ranges::any_of(runs, &MicroBatchInfo::is_padded) &&
                 runs[0].sizes[0] != runs.back().sizes[0]
             ? pool_all_calls()
             : work_items;
}

// Returns the key that labels and orders `work_item`: the first micro-batch of the first run that has one.
MicroBatchKey get_first_key(const WorkItemKeys& work_item) {
  return std::ranges::find_if(work_item, [](const auto& keys) { return !keys.empty(); })->front();
}

}  // namespace

void extend_truncated_runs(std::vector<MicroBatchInfo>& runs) {
  for (MicroBatchInfo& run : runs) {
    for (const MicroBatchInfo& other : runs) {
      if (!run.is_truncated || run.micro_batch_count == 0) break;
      const double expected_count = run.element_count > 0 && other.element_count > 0
                                        ? count_step_elements(other) / count_step_elements(run) * run.micro_batch_count
                                        : static_cast<double>(other.get_total_count()) / run.layout->dp;
      if (expected_count > run.micro_batch_count && expected_count <= max_pooled_micro_batches &&
          std::abs(expected_count - std::round(expected_count)) < 1e-9)
        run.micro_batch_count = static_cast<int>(std::round(expected_count));
    }
    run.means.resize(run.micro_batch_count, NAN);
  }
}

StepPlan plan_sketched_step(const std::vector<MicroBatchInfo>& runs) {
  WorkItemKeys keys(runs.size());
  for (const auto& [run, run_keys] : std::views::zip(runs, keys)) {
    if (run.get_total_count() + run.layout->dp > max_pooled_micro_batches)
      fail(
          "a step has {} data-parallel replicas with {} micro-batches each, which exceeds the limit of {} "
          "micro-batches per step of a trace; record fewer ranks or calls",
          run.layout->dp, run.micro_batch_count, max_pooled_micro_batches);
    for (int32_t replica = 0; replica < run.layout->dp; ++replica) {
      for (int32_t micro_batch = 0; micro_batch < run.micro_batch_count; ++micro_batch)
        run_keys.push_back({replica, micro_batch});
    }
    for (int32_t replica = 0; replica < run.layout->dp; ++replica) run_keys.push_back({replica, after_micro_batches});
  }
  StepPlan plan{{std::move(keys)}};
  for (const auto& [index, run] : std::views::enumerate(runs)) {
    if (run.micro_batch_count == 0) plan.short_runs.push_back(static_cast<int>(index));
  }
  return plan;
}

StepPlan plan_step(const std::vector<MicroBatchInfo>& runs) {
  for (const MicroBatchInfo& run : runs) {
    if (run.get_total_count() > max_micro_batches_per_step)
      fail(
          "a step has {} data-parallel replicas with {} micro-batches each, which exceeds the limit of {} "
          "micro-batches per step; check the dp size",
          run.layout->dp, run.micro_batch_count, max_micro_batches_per_step);
  }
  if (StepPlan plan{plan_inference(runs)}; !plan.work_items.empty()) {
    plan.work_items.emplace_back(runs.size(), std::vector<MicroBatchKey>{{0, after_micro_batches}});
    return plan;
  }
  const std::vector<int64_t> relative_sizes = compute_relative_sizes(runs);
  int64_t work_item_size = 1, step_size = 0;
  for (size_t run = 0; run < runs.size(); ++run) {
    work_item_size =
        std::lcm(work_item_size, relative_sizes[run] * runs[run].layout->count_replicas_per_expert_group());
    step_size = std::max(step_size, relative_sizes[run] * runs[run].get_total_count());
    if (work_item_size > max_pooled_micro_batches)
      fail(
          "the runs' micro-batch sizes and expert groups are too different: one comparison would pool more than the "
          "limit of {} micro-batches; record the runs with the same micro-batch size",
          max_pooled_micro_batches);
  }
  const auto get_replica_count = [](const MicroBatchInfo& run) { return run.layout->dp; };
  const MicroBatchInfo &max_dp_run = *std::ranges::max_element(runs, {}, get_replica_count),
                       &min_dp_run = *std::ranges::min_element(runs, {}, get_replica_count);
  const bool in_blocks = std::ranges::max(relative_sizes) == 1 && is_assigned_in_blocks(max_dp_run, min_dp_run);

  StepPlan plan;
  for (int64_t start = 0; start < step_size; start += work_item_size) {
    WorkItemKeys& work_item = plan.work_items.emplace_back(runs.size());
    for (size_t run = 0; run < runs.size(); ++run) {
      for (int64_t index = start / relative_sizes[run];
           index < std::min((start + work_item_size) / relative_sizes[run], runs[run].get_total_count()); ++index) {
        const MicroBatchKey reference = get_micro_batch_key(index, max_dp_run, false);
        work_item[run].push_back(get_micro_batch_key(
            in_blocks ? int64_t{reference.replica} * max_dp_run.micro_batch_count + reference.micro_batch : index,
            runs[run], in_blocks));
      }
    }
  }
  for (int replica = 0; replica < max_dp_run.layout->dp; ++replica) {
    WorkItemKeys& work_item = plan.work_items.emplace_back(runs.size());
    for (size_t run = 0; run < runs.size(); ++run) {
      if (replica < runs[run].layout->dp) work_item[run].push_back({replica, after_micro_batches});
    }
  }
  // Sorts by the replicas of the run with the largest dp, so that each of them has to be loaded only once.
  std::ranges::stable_sort(plan.work_items, {}, [&](const WorkItemKeys& work_item) {
    const std::vector<MicroBatchKey>& reference = work_item[&max_dp_run - runs.data()];
    return (reference.empty() ? get_first_key(work_item) : reference.front()).replica;
  });
  for (size_t run = 0; run < runs.size(); ++run) {
    if (relative_sizes[run] * runs[run].get_total_count() < step_size) plan.short_runs.push_back(static_cast<int>(run));
  }
  return plan;
}

}  // namespace rankdiff
