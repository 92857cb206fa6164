#include "runtime/work_batch.hpp"

#include <algorithm>
#include <numeric>

#include "rankdiff/analysis/classify/work_item.hpp"
#include "rankdiff/core/parallel.hpp"
#include "rankdiff/report/explanation.hpp"
#include "rankdiff/runtime/list_exchange.hpp"
#include "runtime/tensor_scheduler.hpp"

namespace rankdiff {
namespace {

// One run's slices for one work item, as they are sent to its coordinator.
struct SliceMessage {
  uint32_t work_item_index = 0, run = 0;
  std::vector<Slice> slices;

  void visit_fields(auto& visit) { visit(work_item_index, run, slices); }
};

// Assigns each process a contiguous range of work items of equal cost, so that its rows are contiguous in the file.
std::vector<int> choose_coordinators(const std::vector<WorkItem>& work_items, int process_count) {
  std::vector<double> costs;
  for (const WorkItem& work_item : work_items) {
    const auto is_after_passes = [](const auto& micro_batch_keys) {
      return !micro_batch_keys.empty() && micro_batch_keys[0].micro_batch == after_micro_batches;
    };
    costs.push_back(std::ranges::any_of(work_item.micro_batch_keys, is_after_passes) ? 0.05 : 1);
  }
  const double cost_per_process = std::accumulate(costs.begin(), costs.end(), 0.0) / process_count;
  std::vector<int> coordinators;
  for (double preceding_cost = 0; const double cost : costs) {
    coordinators.push_back(static_cast<int>((preceding_cost + cost / 2) / cost_per_process));
    preceding_cost += cost;
  }
  return coordinators;
}

class WorkBatch {
 public:
  WorkBatch(const std::vector<WorkItem>& work_items, Runs& runs, const Rules& rules, Cluster& cluster,
            WorstValues& worst_values)
      : work_items_(work_items),
        runs_(runs),
        rules_(rules),
        cluster_(cluster),
        worst_values_(worst_values),
        coordinators_(choose_coordinators(work_items, cluster.size())),
        states_(work_items.size()) {
    for (size_t i = 0; i < work_items.size(); ++i) {
      if (coordinators_[i] == cluster.get_process_index()) local_indices_.push_back(i);
      states_[i].slices.resize(runs.get_run_count());
    }
  }

  void exchange_slices() {
    std::vector<std::vector<SliceMessage>> outgoing(cluster_.size());
    for (uint32_t i = 0; i < work_items_.size(); ++i) {
      for (uint32_t run = 0; run < runs_.get_run_count(); ++run) {
        SliceMessage message{i, run};
        for (const MicroBatchKey& micro_batch_key : work_items_[i].micro_batch_keys[run]) {
          for (const DirectoryKey& key : runs_.get_directory_keys(run, work_items_[i].step, micro_batch_key.replica))
            runs_.get_loader().extract_slices(key, micro_batch_key.micro_batch, message.slices);
        }
        if (!message.slices.empty()) outgoing[coordinators_[i]].push_back(std::move(message));
      }
    }
    for_each_index(outgoing.size(), [&](size_t process) {
      if (static_cast<int>(process) == cluster_.get_process_index()) return;
      for (SliceMessage& message : outgoing[process]) deduplicate_slices(message.slices, runs_.get_layout(message.run));
    });
    for (std::vector<SliceMessage>& messages : exchange_lists(cluster_, std::move(outgoing))) {
      for (SliceMessage& message : messages)
        std::ranges::move(message.slices, std::back_inserter(states_[message.work_item_index].slices[message.run]));
    }
  }

  // The statistics determine how each tensor is sharded, so the work items are first measured without tensors, and
  // again with the outcomes of the tensor jobs.
  void compare_tensors(Monitor& monitor) {
    std::vector<TensorPlan> plans(local_indices_.size());
    for_each_index(local_indices_.size(), [&](size_t k) {
      prepare_work_item(local_indices_[k]);
      const MeasuredWorkItem& measured_item = *states_[local_indices_[k]].measured_item;
      if (work_items_[local_indices_[k]].has_tensors)
        plans[k] = plan_tensor_jobs(measured_item.match, measured_item.measurements, make_directory_resolver(runs_));
    });
    monitor.enter_phase(Phase::tensors);
    std::vector<TensorJob> jobs;
    std::vector<size_t> first_job_indices;
    for (const TensorPlan& plan : plans) {
      first_job_indices.push_back(jobs.size());
      jobs.append_range(plan.jobs);
    }
    std::vector<TensorOutcome> outcomes = run_tensor_jobs(jobs, runs_, cluster_);
    monitor.enter_phase(Phase::judge);
    for_each_index(local_indices_.size(), [&](size_t k) {
      if (plans[k].jobs.empty()) return;
      MeasuredWorkItem& measured_item = *states_[local_indices_[k]].measured_item;
      const auto item_outcomes = std::span(outcomes).subspan(first_job_indices[k], plans[k].jobs.size());
      measured_item.measurements =
          measure_links(measured_item.match, gather_outcomes(measured_item.measurements, plans[k], item_outcomes));
    });
  }

  // Returns the results of this process's work items.
  std::vector<WorkItemResult> classify_and_write(RowWriter& row_writer) {
    std::vector<ColumnBlock> blocks(local_indices_.size());
    std::vector<WorkItemResult> results(local_indices_.size());
    for_each_index(local_indices_.size(), [&](size_t k) {
      ClassifiedWorkItem work_item = finish_work_item(local_indices_[k]);
      blocks[k] = to_columns(work_item.tables);
      results[k].report = std::move(work_item.report);
    });
    cluster_.wait_for_all();  // otherwise waiting for the slowest process would be timed as writing
    const std::vector<int64_t> first_rows = row_writer.append_blocks(std::move(blocks));
    for (size_t k = 0; k < results.size(); ++k) results[k].first_row = first_rows[k];
    return results;
  }

 private:
  struct MeasuredWorkItem {
    ComparisonInput input;
    Match match = match_runs(input);
    Measurements measurements;

    explicit MeasuredWorkItem(ComparisonInput runs) : input(std::move(runs)) {}
  };
  struct WorkItemState {
    std::vector<std::vector<Slice>> slices;  // by run
    std::unique_ptr<MeasuredWorkItem> measured_item;
  };

  void prepare_work_item(size_t index) {
    const WorkItem& work_item = work_items_[index];
    ComparisonInput input{&rules_, work_item.step};
    const auto& fallback_keys = *std::ranges::find_if(
        work_item.micro_batch_keys, [](const auto& micro_batch_keys) { return !micro_batch_keys.empty(); });
    for (size_t run = 0; run < runs_.get_run_count(); ++run) {
      std::vector<Slice>& slices = states_[index].slices[run];
      const Layout& layout = runs_.get_layout(run);
      for (Slice& slice : slices) {
        if (runs_.is_single_rank_job()) slice.messages.clear();
      }
      // An msprobe dump has nothing to compare the reduced gradients and the updates with.
      if (!work_item.is_sketched && work_item.properties[run].is_sketched)
        std::erase_if(slices, [](const Slice& slice) { return slice.pass.micro_batch == after_micro_batches; });
      deduplicate_slices(slices, layout);
    }
    for (size_t run = 0; run < runs_.get_run_count(); ++run) {
      const Layout& layout = runs_.get_layout(run);
      const size_t other = run == golden_side || runs_.get_run_count() == 1 ? target_side : golden_side;
      const OtherRun counterpart = {states_[index].slices[other], &runs_.get_layout(other), runs_.have_equal_layouts()};
      const std::vector<MicroBatchKey>& micro_batch_keys =
          work_item.micro_batch_keys[run].empty() ? fallback_keys : work_item.micro_batch_keys[run];
      input.runs.emplace_back(layout, micro_batch_keys, work_item.micro_batch_counts[run],
                              merge_slices(states_[index].slices[run], micro_batch_keys, layout, rules_, counterpart),
                              work_item.properties[run]);
    }
    states_[index].measured_item = std::make_unique<MeasuredWorkItem>(std::move(input));
    if (!work_item.is_sketched)
      states_[index].measured_item->measurements = measure_links(states_[index].measured_item->match);
  }

  ClassifiedWorkItem finish_work_item(size_t index) {
    WorkItemState& state = states_[index];
    if (!state.measured_item) prepare_work_item(index);
    ClassifiedWorkItem work_item =
        work_items_[index].is_sketched
            ? classify_sketched_step(state.measured_item->match, make_directory_resolver(runs_), format_explanation)
            : classify_work_item(state.measured_item->match, state.measured_item->measurements, format_explanation);
    worst_values_.add_work_item(state.measured_item->match, work_item.classification, work_item.tables);
    state.measured_item.reset();
    state.slices.clear();
    return work_item;
  }

  const std::vector<WorkItem>& work_items_;
  Runs& runs_;
  const Rules& rules_;
  Cluster& cluster_;
  WorstValues& worst_values_;
  std::vector<int> coordinators_;
  std::vector<size_t> local_indices_;
  std::vector<WorkItemState> states_;
};

}  // namespace

std::vector<WorkItemResult> run_work_batch(const std::vector<WorkItem>& work_items, Runs& runs, const Rules& rules,
                                           Cluster& cluster, Monitor& monitor, WorstValues& worst_values,
                                           RowWriter& row_writer) {
  WorkBatch work_batch(work_items, runs, rules, cluster, worst_values);
  monitor.enter_phase(Phase::exchange);
  work_batch.exchange_slices();
  monitor.enter_phase(Phase::judge);
  if (std::ranges::any_of(work_items, &WorkItem::has_tensors)) work_batch.compare_tensors(monitor);
  std::vector<WorkItemResult> results = work_batch.classify_and_write(row_writer);
  cluster.wait_for_all();
  monitor.enter_serial_phase(Phase::judge);
  for (std::vector<WorkItemResult>& process_results : gather_lists(cluster, std::exchange(results, {})))
    std::ranges::move(process_results, std::back_inserter(results));
  return results;
}

}  // namespace rankdiff
