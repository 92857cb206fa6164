#pragma once

#include "rankdiff/analysis/align/match.hpp"
#include "rankdiff/analysis/align/token_pairs.hpp"
#include "rankdiff/analysis/measure/merged_statistics.hpp"
#include "rankdiff/analysis/measure/tensor_job.hpp"
#include "rankdiff/analysis/result/summary.hpp"

namespace rankdiff {

// The result of comparing the two operands of one link, before classification.
struct Measurement {
  enum class Result : uint8_t { unpaired, undecided, agrees, differs };

  std::array<MergedStatistics, 2> statistics;
  float error = NAN, tolerance = NAN;
  float drift_tolerance = NAN;  // for a differing weight: the error that round-off in its gradients explains
  float scale = 1;              // the expected ratio of target to golden
  float baseline_scale = 1;
  Symbol faulty_ranks{};           // a list of the faulty ranks; empty for all ranks that hold the slot
  uint16_t micro_batch_index = 0;  // of the micro-batch with the worst error
  Measure worst_measure = extremes_measure;
  Result result = Result::unpaired;
  Reason reason = Reason::no_partner;  // the kind of a mismatch
  Side side = target_side;             // the run that has the fault, if that is known
  bool is_marginal : 1 = false;        // above the tolerance, but within `error_margin` times it
  bool has_placement : 1 = false;      // `statistics` says how each run's members form one tensor
  bool is_rank_by_rank : 1 = false;
  bool has_inexact_replicas : 1 = false;
  bool agrees_as_partial_sums : 1 = false;  // agrees if the ranks' values are treated as partial sums
  bool is_reordered : 1 = false;            // the statistics agree, but the layouts do not explain the element order
  bool fits_layout_factor : 1 = false;      // agrees at a loss scale that the parallel layouts explain
  bool has_misplaced_experts : 1 = false;   // the right weights under the wrong expert indices
  bool may_be_in_reduction : 1 = false;     // a gradient that may have been read during its bucket's all-reduce
  bool is_divided : 1 = false;              // such a gradient agrees when multiplied by its replica count
  bool may_be_rerouted : 1 = false;         // one token that was routed to another expert could cause the mismatch

  bool is_wrongly_interleaved : 1 = false;  // the QKV elements agree, but not in the order that attention reads
  bool is_by_token : 1 = false;             // compared elementwise, on the tokens that both runs processed
  bool may_hold_padding : 1 = false;        // may include tokens that only one run processed, such as padding

  bool agrees() const { return result == Result::agrees; }
  bool differs() const { return result == Result::differs; }
  bool differs_in_size() const {
    return differs() && !is_by_token && statistics[target_side].element_count != statistics[golden_side].element_count;
  }
};

// The results of the elementwise comparisons, keyed by link.
struct ElementOutcomes {
  FlatMap<uint32_t, TensorOutcome> compared;
  std::optional<TokenCoverage> token_coverage;  // set if tokens were paired by their ids
  int64_t unreadable_count = 0;
  std::string error_message;  // for the first file that could not be used

  const TensorOutcome* find(uint32_t link) const {
    const auto entry = compared.find(link);
    return entry == compared.end() ? nullptr : &entry->second;
  }
};

struct Measurements {
  std::vector<Measurement> links;
  ElementOutcomes elements;
  std::vector<Rerouting> reroutings;
  // The ratio of the target's gradients to the golden run's, and the link at which it was verified.
  double gradient_scale = 1;
  uint32_t scale_link = no_link;

  const Measurement& operator[](uint32_t link) const { return links[link]; }
};

// Tolerances depend on the errors of earlier links, so call this again for all links once `elements` is available.
Measurements measure_links(const Match& match, ElementOutcomes elements = {});

// The elementwise comparisons to run if both runs saved tensors. Any process can run any job.
struct TensorPlan {
  std::vector<TensorJob> jobs;
  std::optional<TokenCoverage> token_coverage;
};
TensorPlan plan_tensor_jobs(const Match& match, const Measurements& measurements, const DumpDirectories& directories);
ElementOutcomes gather_outcomes(const Measurements& measurements, const TensorPlan& plan,
                                std::span<const TensorOutcome> outcomes);

// Returns the ratios of the two runs' losses and gradients that their parallel layouts explain, most likely first.
std::vector<double> compute_explained_scales(const Run& target, const Run& golden);

}  // namespace rankdiff
