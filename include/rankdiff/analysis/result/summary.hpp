#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "rankdiff/analysis/classify/diagnosis_code.hpp"
#include "rankdiff/analysis/result/limitation.hpp"
#include "rankdiff/analysis/result/sensitivity.hpp"
#include "rankdiff/analysis/result/tables.hpp"
#include "rankdiff/core/dialect.hpp"
#include "rankdiff/trace/layout.hpp"

namespace rankdiff {

enum class Verdict : uint8_t { same, diverged, incomplete, inconclusive };

// An origin, as the summary lists it.
struct Divergence {
  int64_t row = no_row;  // in the nodes table
  int step = 0, replica = 0, micro_step = 0;
  Direction direction = Direction::forward;
  Reason kind = Reason::value;
  Side side = target_side;  // golden_side if the golden run fails a consistency check
  std::string module, node, slot, source, explanation;
  std::vector<int> ranks;
  Diagnosis diagnosis = Diagnosis::none;
};

struct RunSummary {
  std::string path, task, level;
  InferredLayout layout;
  std::vector<std::string> dialects;  // those that were detected
  MatmulPrecision matmul = MatmulPrecision::fp32;
};

struct StoppedRank {
  Side side = target_side;
  int step = 0, rank = 0;
  std::string last_call;
};

// Why the verdict is not `same`, although no node is an error.
struct InconclusiveReason {
  LimitationCode code = LimitationCode::unspecified;
  std::string description, suggested_action;

  bool operator==(const InconclusiveReason&) const = default;
};

// How many items a run recorded, and how many of them were compared or suppressed.
struct CoverageCount {
  int64_t compared_count = 0, recorded_count = 0;

  void add_items(bool is_compared, int64_t item_count = 1) {
    compared_count += is_compared ? item_count : 0;
    recorded_count += item_count;
  }
  bool is_below(double min_fraction) const {
    return static_cast<double>(compared_count) < min_fraction * static_cast<double>(recorded_count);
  }
};

// Of one run, over all its micro-batches. Slots that a rule ignores are not counted.
struct Coverage {
  CoverageCount outputs, weights, gradients, optimizer_calls, calls, updates;

  Coverage& operator+=(const Coverage& other);
};

// Counted for each work item, and summed over the job.
struct Counters {
  std::array<int64_t, status_count> nodes{};
  std::array<int64_t, reason_count> unjudged_nodes{}, suppressed_slots{};
  std::array<int64_t, unmatched_reason_count> unmatched_nodes{};
  std::array<Coverage, 2> coverage;  // by side
  // Module calls whose values only one run has; and gradients whose hook was called without a tensor.
  int64_t one_sided_calls = 0, hidden_gradients = 0;
  int64_t unexplained_slots = 0, ignored_module_slots = 0;
  int64_t golden_modules_matched = 0, module_slots_paired = 0, module_slots_judged = 0;
  int64_t unmatched_end_tokens = 0, unmatched_tokens = 0;  // as in TokenCoverage
  int64_t nodes_paired = 0, slots_judged = 0;
  int64_t unmeasured_slots = 0;
  int64_t noisy_values = 0;              // updates and gradients of vectors whose limits are too wide to count
  std::array<double, 2> run_epsilons{};  // by side, of two traces: the largest over the steps; not stored
  Sensitivity sensitivity;               // not stored: see Summary::sensitivity
  int64_t tensors_compared = 0, tensors_estimated = 0, tensors_unreadable = 0;
  // The number of positions whose logits were compared, and the differences of their log-probabilities.
  int64_t scored_positions = 0;
  double log_probability_sum = 0, log_probability_max = 0;

  Counters& operator+=(const Counters& other);
};

// The tokens of a layer that the two runs routed to different experts.
struct Rerouting {
  Symbol module{};
  int64_t moved_count = 0, routed_count = 0;
  bool is_exact = false;  // if false, `moved` is a lower bound that is derived from the experts' token counts

  void visit_symbols(auto&& visit) { visit(module); }
};

struct Summary {
  Verdict verdict = Verdict::same;
  std::vector<RunSummary> runs;  // the target, then any golden run and baseline
  std::vector<int> steps;
  Counters counters;
  std::vector<Divergence> origins;  // the first divergence, then other origins that are independent of it
  int64_t origin_count = 0;
  double gradient_scale = 1;  // the target's gradients divided by the golden run's, as the layouts explain
  std::vector<StoppedRank> stopped_ranks;
  SensitivitySummary sensitivity;
  std::vector<Rerouting> reroutings;  // over all calls, in the order of the layers
  std::string headline;               // the verdict's reason and coverage; empty in results of rankdiff 1.0
  std::vector<InconclusiveReason> inconclusive_reasons;
  bool selects_ranks = false;           // if true, only the tensors of the selected ranks need to be covered
  std::vector<std::string> exclusions;  // excluded by the user, or absent from both runs; `same` does not cover it
  std::vector<std::string> not_compared;
  std::vector<std::string> differing_settings;  // of the processes, such as the version of PyTorch

  std::string first_inexact;              // the first slot that is not bitwise equal; empty if there is none
  std::vector<std::string> unused_rules;  // the user's rules that matched nothing
  std::map<std::string, std::vector<std::string>> options;  // from the command line and the config file
  std::string config;                                       // the config file's text

  bool has_golden() const { return runs.size() > 1; }
};

std::string_view get_name(Verdict verdict);

// Returns the JSON that docs/usage.md describes. A result file stores it too.
std::string to_json(const Summary& summary);
// Throws an Error if `text` is not a valid summary.
Summary parse_summary_json(std::string_view text);

struct Result {
  Summary summary;
  Tables tables;
};

}  // namespace rankdiff
