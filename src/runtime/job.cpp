// Every process follows the same plan. It loads ranks and queues work items until the next one needs a rank that is not
// loaded. The queued work items then run as one work batch, which frees their memory.
#include "rankdiff/runtime/job.hpp"

#include <algorithm>
#include <deque>

#include "rankdiff/core/parallel.hpp"
#include "rankdiff/report/limitation_text.hpp"
#include "rankdiff/report/summary_builder.hpp"
#include "rankdiff/report/unused_rules.hpp"
#include "runtime/work_batch.hpp"

namespace rankdiff {
namespace {

// Large enough to keep all threads busy, and small enough that a batch's messages reuse the previous batch's memory.
size_t compute_work_batch_size(Cluster& cluster) {
  double threads = get_thread_count();
  cluster.reduce_max({&threads, 1});
  return cluster.size() * std::max<size_t>(12, (cluster.size() == 1 ? 16 : 4) * static_cast<size_t>(threads));
}

class JobRunner {
 public:
  JobRunner(const Job& job, Cluster& cluster, Monitor& monitor, ResultWriter* writer)
      : job_(job),
        cluster_(cluster),
        monitor_(monitor),
        row_writer_(writer, cluster, monitor),
        runs_(job, cluster, monitor, true),
        worst_values_(runs_) {
    summary_ = runs_.get_summary();
    summary_.differing_settings = runs_.list_differing_settings();
    summary_.selects_ranks = !job.ranks.selects_all();
  }

  Summary run_all_steps() {
    for (const int step : runs_.get_steps()) queue_step(step);
    run_queued_work_items();
    monitor_.enter_serial_phase(Phase::write);
    const Tables totals = worst_values_.reduce_to_tables(cluster_, summary_.stopped_ranks);
    row_writer_.append_blocks({cluster_.is_root() ? to_columns(totals) : ColumnBlock{}});
    row_writer_.finish_writing();
    monitor_.enter_serial_phase(Phase::write);
    return cluster_.is_root() ? finish_summary() : Summary{};
  }

 private:
  struct PendingStep {
    StepContext context;
    StepData data;
    bool is_queued = false;  // all its work items have been queued
  };

  void load_directories(const std::vector<DirectoryKey>& directory_keys) {
    if (std::ranges::all_of(directory_keys, [&](const DirectoryKey& key) { return runs_.get_loader().is_loaded(key); }))
      return;
    run_queued_work_items();
    runs_.get_loader().load_directories(directory_keys, true);
  }

  // Returns the directories of the first replica at or after `replica` that has any, and advances `replica` past it.
  std::vector<DirectoryKey> find_next_replica(int run, int step, int& replica) const {
    std::vector<DirectoryKey> directory_keys;
    while (directory_keys.empty() && replica < runs_.get_layout(run).dp)
      directory_keys = runs_.get_directory_keys(run, step, replica++);
    return directory_keys;
  }

  MicroBatchInfo describe_batches(int run, const std::vector<DirectoryKey>& directory_keys) {
    MicroBatchInfo batches{&runs_.get_layout(run)};
    std::vector<int> counts;
    for (const DirectoryKey& key : directory_keys) {
      const RankProfile& profile = runs_.get_loader().load_profile(key);
      batches.replica = batches.layout->get_coordinates(key.rank).dp;
      batches.micro_batch_count = std::max(batches.micro_batch_count, profile.micro_batch_count);
      batches.saved_tensors |= profile.has_saved_tensors;
      batches.is_padded |= profile.is_padded;
      batches.properties |= profile.properties;
      batches.is_truncated |= profile.is_unfinished || profile.is_empty;
      if (batches.layout->get_coordinates(key.rank).pp != 0) continue;
      if (!profile.batch_sizes.empty() && profile.batch_sizes[0] > 0) {
        batches.element_count = profile.batch_sizes[0];
        if (!profile.has_backward) batches.sizes = profile.batch_sizes;
      }
      batches.means.resize(batches.micro_batch_count);
      counts.resize(batches.micro_batch_count);
      for (size_t k = 0; k < profile.batch_means.size(); ++k) {
        if (std::isnan(profile.batch_means[k])) continue;
        batches.means[k] += profile.batch_means[k];
        ++counts[k];
      }
    }
    for (size_t k = 0; k < counts.size(); ++k) batches.means[k] /= counts[k] > 0 ? static_cast<float>(counts[k]) : NAN;
    batches.means.resize(batches.micro_batch_count, NAN);
    return batches;
  }

  // A replica that stopped early shows too few micro-batches, so up to max_replica_count replicas are inspected.
  MicroBatchInfo describe_batches(int run, int step) {
    constexpr int max_replica_count = 4;
    MicroBatchInfo largest{&runs_.get_layout(run)};
    for (int replica = 0, inspected_count = 0; inspected_count < max_replica_count;
         inspected_count += largest.micro_batch_count > 0) {
      const std::vector<DirectoryKey> directory_keys = find_next_replica(run, step, replica);
      if (directory_keys.empty()) break;
      load_directories(directory_keys);
      const MicroBatchInfo batches = describe_batches(run, directory_keys);
      if (batches.micro_batch_count >= largest.micro_batch_count) largest = batches;
      if (!batches.is_truncated) break;
    }
    return largest;
  }

  RunProperties resolve_run_properties(int run, RunProperties properties) {
    properties.matmul = job_.runs[run].matmul.value_or(properties.matmul);
    RunSummary& summary = summary_.runs[run];
    if (summary.dialects.empty()) summary.dialects = get_dialect_names(properties, job_.rules);
    summary.matmul = properties.matmul;
    return properties;
  }

  // Replicas need not have equally many micro-batches.
  void count_all_micro_batches(int run, int step, MicroBatchInfo& batches) {
    std::vector<DirectoryKey> keys;
    for (int replica = 0; replica < runs_.get_layout(run).dp; ++replica)
      keys.append_range(runs_.get_directory_keys(run, step, replica));
    load_directories(keys);
    for (const DirectoryKey& key : keys)
      batches.micro_batch_count =
          std::max(batches.micro_batch_count, runs_.get_loader().load_profile(key).micro_batch_count);
  }

  void queue_step(int step) {
    std::vector<DirectoryKey> required_keys;
    for (int run = 0; run < std::ssize(job_.runs); ++run) {
      int replica = 0;
      required_keys.append_range(find_next_replica(run, step, replica));
    }
    load_directories(required_keys);
    std::vector<MicroBatchInfo> batches;
    batches.reserve(runs_.get_run_count());
    for (int run = 0; run < std::ssize(job_.runs); ++run) batches.push_back(describe_batches(run, step));
    extend_truncated_runs(batches);
    WorkItem work_item{.step = step, .has_tensors = runs_.get_run_count() > 1};
    for (int run = 0; run < std::ssize(job_.runs); ++run) {
      work_item.micro_batch_counts.push_back(batches[run].micro_batch_count);
      work_item.properties.push_back(resolve_run_properties(run, batches[run].properties));
      work_item.has_tensors &= batches[run].saved_tensors || run == baseline_side;
    }
    const auto is_sketched = [](const MicroBatchInfo& run) {
      return run.properties.is_sketched || run.micro_batch_count == 0;
    };
    work_item.is_sketched = std::ranges::all_of(batches, is_sketched) &&
                            std::ranges::any_of(work_item.properties, &RunProperties::is_sketched);
    work_item.has_tensors &= !work_item.is_sketched;
    for (size_t run = 0; run < std::min<size_t>(batches.size(), baseline_side); ++run) {
      if (work_item.is_sketched) count_all_micro_batches(static_cast<int>(run), step, batches[run]);
      // Format 1 lacks the update if the recorder was not given the optimizer.
      const bool is_other_update_unrecorded =
          !work_item.is_sketched ||
          (batches.size() > 1 && runs_.get_recorder_version(1 - run) == 1 && !batches[1 - run].properties.has_update);
      if (is_other_update_unrecorded && batches[run].properties.has_update)
        verdict_evidence_.side_with_updates = static_cast<Side>(run);
    }
    StepPlan plan = work_item.is_sketched ? plan_sketched_step(batches) : plan_step(batches);
    open_step(step, work_item.is_sketched ? std::vector<int>(batches.size()) : work_item.micro_batch_counts);
    record_batch_counts(step, batches, plan);
    for (WorkItemKeys& micro_batch_keys : plan.work_items) {
      work_item.micro_batch_keys = std::move(micro_batch_keys);
      queue_work_item(work_item);
    }
    pending_steps_.back().is_queued = true;
  }

  // The baseline has no step-level checks.
  void open_step(int step, std::span<const int> micro_batch_counts) {
    StepContext context{
        .step = step, .thresholds = job_.rules.thresholds, .is_single_rank_job = runs_.is_single_rank_job()};
    std::vector<int> rank_counts;
    for (size_t run = 0; run < std::min<size_t>(runs_.get_run_count(), baseline_side); ++run) {
      context.runs.push_back({.layout = &runs_.get_layout(run), .micro_batch_count = micro_batch_counts[run]});
      rank_counts.push_back(runs_.get_layout(run).rank_count);
    }
    pending_steps_.push_back({std::move(context), StepData(rank_counts)});
  }

  void record_batch_counts(int step, const std::vector<MicroBatchInfo>& batches, const StepPlan& plan) {
    const int64_t max_total = std::ranges::max(batches, {}, &MicroBatchInfo::get_total_count).get_total_count();
    if (max_total == 0) record_exclusion(summary_, fmt::format("step {}, which is empty", step));
    if (max_total > 0) summary_.steps.push_back(step);
    for (const int run : plan.short_runs) {
      if (run < baseline_side) pending_steps_.back().context.runs[run].has_fewer_micro_batches = true;
      summary_.not_compared.push_back(fmt::format("in step {}, the {} has only {} of {} micro-batches", step,
                                                  get_name(static_cast<Side>(run)), batches[run].get_total_count(),
                                                  max_total));
    }
  }

  void queue_work_item(const WorkItem& work_item) {
    std::vector<DirectoryKey> required_keys;
    bool lacks_replica = false;
    for (int run = 0; run < std::ssize(job_.runs); ++run) {
      const size_t previous_size = required_keys.size();
      for (const MicroBatchKey& micro_batch_key : work_item.micro_batch_keys[run])
        required_keys.append_range(runs_.get_directory_keys(run, work_item.step, micro_batch_key.replica));
      lacks_replica |=
          run == target_side && !work_item.micro_batch_keys[run].empty() && required_keys.size() == previous_size;
    }
    if (lacks_replica) {
      pending_steps_.back().context.has_skipped_work_items = true;
      return;
    }
    load_directories(required_keys);
    queued_work_items_.push_back(work_item);
    if (queued_work_items_.size() >= max_batch_size_) run_queued_work_items();
  }

  void run_queued_work_items() {
    if (!queued_work_items_.empty()) {
      for (size_t i = 0; WorkItemResult& result : run_work_batch(queued_work_items_, runs_, job_.rules, cluster_,
                                                                 monitor_, worst_values_, row_writer_))
        add_result(queued_work_items_[i++].step, std::move(result));
    }
    queued_work_items_.clear();
    for (; !pending_steps_.empty() && pending_steps_.front().is_queued; pending_steps_.pop_front()) {
      if (cluster_.is_root()) close_step(pending_steps_.front());
      runs_.get_loader().release_steps_through(pending_steps_.front().context.step);
    }
  }

  void add_result(int step, WorkItemResult result) {
    accumulate_report(result.report, step, summary_, verdict_evidence_);
    rule_usage_.add_report(result.report);
    const auto pending_step =
        std::ranges::lower_bound(pending_steps_, step, {}, [](const PendingStep& entry) { return entry.context.step; });
    pending_step->data.add_report(std::move(result.report), result.first_row);
  }

  std::vector<StepRank> list_step_ranks(int step, Side side) {
    std::vector<StepRank> ranks;
    for (const int rank : runs_.get_selected_ranks(side)) {
      const DirectoryKey key = {step, side, rank};
      ranks.push_back({rank, runs_.get_catalog(side).find(step, rank) != nullptr,
                       runs_.get_loader().is_loaded(key) ? &runs_.get_loader().load_profile(key) : nullptr});
    }
    return ranks;
  }

  void close_step(PendingStep& pending_step) {
    StepContext& context = pending_step.context;
    context.has_previous_step = std::ranges::contains(summary_.steps, context.step - 1);
    context.has_compared_gradients = summary_.counters.coverage[target_side].gradients.compared_count > 0;
    for (size_t run = 0; run < context.runs.size(); ++run) {
      const auto side = static_cast<Side>(run);
      context.runs[side].ranks = list_step_ranks(context.step, side);
      for (const auto& [rank, has_directory, profile] : context.runs[side].ranks) {
        if (profile != nullptr && !profile->is_empty) worst_values_.record_last_call(side, rank, profile->last_call);
      }
    }
    StepResult result = classify_step(pending_step.data, context, step_history_);
    for (const RowAmendment& amendment : result.amendments) {
      row_writer_.amend_row(amendment.after);
      worst_values_.add_error(amendment.before.module, amendment.target_ranks);
    }
    record_step_result(summary_, result);
    step_history_ = std::move(result.history);
  }

  Summary finish_summary() {
    summary_.unused_rules = rule_usage_.format_unused_rules(job_.rules);
    verdict_evidence_.has_used_accept_rule =
        std::ranges::any_of(job_.rules.accept, [&](const SlotRule& rule) { return rule_usage_.is_used(rule); });
    record_verdict(summary_, compute_verdict(summary_, verdict_evidence_, job_.rules.thresholds));
    return std::move(summary_);
  }

  const Job& job_;
  Cluster& cluster_;
  Monitor& monitor_;
  RowWriter row_writer_;
  Runs runs_;
  WorstValues worst_values_;
  Summary summary_;
  std::deque<PendingStep> pending_steps_;
  std::vector<WorkItem> queued_work_items_;
  const size_t max_batch_size_ = compute_work_batch_size(cluster_);
  RuleUsage rule_usage_;
  StepHistory step_history_;
  VerdictEvidence verdict_evidence_;
};

}  // namespace

Summary run_job(const Job& job, Cluster& cluster, Monitor& monitor, ResultWriter* writer) {
  return JobRunner(job, cluster, monitor, writer).run_all_steps();
}

}  // namespace rankdiff
