#pragma once

#include <optional>
#include <set>

#include "rankdiff/analysis/audit/collective_log.hpp"
#include "rankdiff/analysis/result/limitation.hpp"
#include "rankdiff/analysis/result/work_item_report.hpp"
#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/rules.hpp"
#include "rankdiff/trace/rank_profile.hpp"

// The second of the three levels of classification: the checks that span the work items of one step.
namespace rankdiff {

// A distinct value of a replicated weight, and the ranks that hold it.
struct WeightVariant {
  WeightReplica weight;
  std::vector<int> ranks;
};

// The gradient scale that one work item measured, and where.
struct GradientScaleSample {
  double scale = 1;
  Origin origin;
};

// The reports of one step's work items, folded together as they arrive, so that equal replicas of a weight and
// completed collectives take no memory. All rows are rows of the result file.
struct StepData {
  // `rank_counts` is by Side, for the target and any golden run.
  explicit StepData(std::span<const int> rank_counts);

  // Call it in the order of the work items. `first_row` is the row of the work item's first node.
  void add_report(WorkItemReport report, int64_t first_row);

  std::vector<int64_t> first_rows;
  std::vector<Origin> origins;
  std::vector<CollectiveLog> collective_logs;  // by Side; Message::node is an index into message_nodes
  std::vector<NodeReference> message_nodes;
  std::vector<Rendezvous> rendezvous;
  std::vector<std::vector<WeightVariant>> weight_variants;  // by weight
  FlatMap<uint64_t, size_t> weight_indices;                 // into weight_variants
  FlatMap<uint64_t, NamedWeight> weight_names;              // by fingerprint
  std::vector<MonitoredValue> monitored_values;
  std::vector<GradientScaleSample> gradient_scales;
  std::optional<Origin> first_drifted_weight;
  std::vector<WeightDrift> weight_drifts;
  std::vector<Origin> drifted_weights;
  double median_weight_error = NAN;  // in tolerances
  std::string first_inexact_slot;
  std::set<RankOfSide> stopped_ranks, unnumbered_ranks;
};

struct StepRank {
  int rank = 0;
  bool has_directory = true;             // in this step
  const RankProfile* profile = nullptr;  // null if the rank was not loaded
};

// What is known of one run in one step, apart from the reports.
struct StepRun {
  const Layout* layout = nullptr;
  std::vector<StepRank> ranks;           // the selected ranks, sorted
  int micro_batch_count = 0;             // expected of each replica
  bool has_fewer_micro_batches = false;  // than the other run

  // Returns null if `rank` is not selected or not loaded.
  const RankProfile* find_profile(int rank) const;
};

struct StepContext {
  int step = 0;
  std::vector<StepRun> runs;  // by Side: the target and any golden run
  Thresholds thresholds;
  bool has_skipped_work_items = false;  // the target lacks a replica
  bool is_single_rank_job = false;      // each run is one rank's directory, so collectives cannot be complete
  bool has_previous_step = false;       // step - 1 was compared
  bool has_compared_gradients = false;  // in any work item so far

  // True if a weight that differs in this step can be attributed to the previous step's update.
  bool follows_compared_gradients() const { return has_previous_step && has_compared_gradients; }
};

struct HistoryEntry {
  int step = 0;
  double value = 0;
};
using ValueHistory = std::vector<HistoryEntry>;  // of the latest recorded steps, in their order

struct ValueHistories {
  FlatMap<uint64_t, ValueHistory> by_slot;
  ValueHistory loss, gradient_norm;
};

// The state that is carried from one step to the next.
struct StepHistory {
  int64_t origin_count = 0;
  int64_t spike_count = 0;  // of those origins; a spike does not explain a later fault
  ValueHistories values;
  std::array<double, 2> median_weight_errors{};  // of the last step and the one before it, in tolerances
  FlatMap<uint64_t, double> weight_distances;    // the most that the last step can have left, by WeightDrift::key
  int first_inexact_step = 0;
  std::string first_inexact_slot;  // empty while the runs are bitwise equal
};

// Why an origin was attributed to an optimizer update.
enum class UpdateEvidence : uint8_t {
  none,
  next_step_weights,  // the gradients agreed, and the next step starts from different weights
  optimizer_call,     // the gradients agreed, and a call of the optimizer differs
};

struct StepOrigin {
  Origin origin;
  int step = 0;  // of an update, the step that made it
  UpdateEvidence update_evidence = UpdateEvidence::none;
  Symbol weight_slot{};  // with UpdateEvidence::optimizer_call: the updated weight, in the origin's module
};

// A correction to a row that has already been written.
struct RowAmendment {
  NodeReference before;
  NodeAmendment after;
  std::vector<int> target_ranks;
};

struct StepResult {
  std::vector<StepOrigin> origins;  // the first divergence first; without those that inherit an earlier error
  std::vector<RowAmendment> amendments;
  std::vector<StoppedRank> stopped_ranks;
  std::vector<Limitation> gaps;
  std::optional<double> gradient_scale;
  StepHistory history;  // for the next step
};

// To add a check: put its input into WorkItemReport and StepData, declare a function that returns its origins in
// step_checks.hpp, and call that here. Its evidence is a Violation, which report/violation_text.cpp formats.
StepResult classify_step(const StepData& data, const StepContext& context, const StepHistory& history);

// Moves the amended row from its old status to its new one in `counters`.
void count_amendment(const RowAmendment& amendment, Counters& counters);

}  // namespace rankdiff
