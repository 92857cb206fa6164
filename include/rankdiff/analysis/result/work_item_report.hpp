#pragma once

#include <string>
#include <vector>

#include "rankdiff/analysis/audit/violation.hpp"
#include "rankdiff/analysis/result/monitored_value.hpp"
#include "rankdiff/analysis/result/summary.hpp"
#include "rankdiff/trace/causal_order.hpp"

namespace rankdiff {

// The part of a node's row that is needed to name it, and to amend its status, after the row has been written.
struct NodeReference {
  int64_t row = 0;
  Symbol module{}, name{}, source{};
  int32_t call = -1, replica = 0, micro_step = 0;
  Direction direction = Direction::forward;
  Status status = Status::pass;
  Cause cause = Cause::none;
  Reason reason = Reason::consistent;

  void visit_symbols(auto&& visit) { visit(module), visit(name), visit(source); }
};

// A call that produced a wrong value from correct inputs.
struct Origin {
  NodeReference node;
  Symbol slot{};
  Reason kind = Reason::value;
  Side side = target_side;
  std::vector<int> ranks;
  std::string explanation;  // formatted by the RootCauseFormatter; empty if only a step's check found it
  Diagnosis diagnosis = Diagnosis::none;
  Violation violation;  // set by a step's check
  uint32_t time = 0;    // the call's position in the program of `ranks`
  // True for gradient sums and for calls after the last pass, which inherit the errors of other micro-batches.
  bool aggregates_micro_batches = false;
  bool is_first_in_step = false;    // its work item holds the whole step, and has ordered the origins already
  uint64_t weight_fingerprint = 0;  // for a call of the optimizer: the fingerprint of the weight that it updates
  std::string update_term;          // and the call's role in the update, such as "the learning rate"

  void visit_fields(auto& visit) {
    visit(node, slot, kind, side, ranks, explanation, diagnosis, violation, time, aggregates_micro_batches,
          is_first_in_step, weight_fingerprint, update_term);
  }
};

// One rank's part of a communication whose other parts belong to other work items.
struct PendingMessage {
  Message message;
  NodeReference node;
  Side side = target_side;

  void visit_symbols(auto&& visit) { message.visit_symbols(visit), node.visit_symbols(visit); }
};

// A weight, and the ranks of one work item that hold exactly this value of it.
struct WeightReplica {
  Value value;
  NodeReference node;
  Symbol slot{}, ranks{};
  int32_t shard = 0;  // only weights of equal module, slot and shard are replicas
  uint32_t time = 0;
  Side side = target_side;

  void visit_symbols(auto&& visit) { value.visit_symbols(visit), node.visit_symbols(visit), visit(slot), visit(ranks); }
};

// The name of a weight. Only the forward pass records it; the optimizer's calls are matched by fingerprint.
struct NamedWeight {
  uint64_t fingerprint = 0;
  Symbol module{}, slot{};

  void visit_symbols(auto&& visit) { visit(module), visit(slot); }
};

// The names by which a rule can select a slot.
struct SlotName {
  Symbol module{}, call{}, slot{};

  void visit_symbols(auto&& visit) { visit(module), visit(call), visit(slot); }
};

// How far apart the two runs' values of a weight or a buffer are, as norms: see WeightDistance.
struct WeightDrift {
  uint64_t key = 0;  // of its module and name, equal in all processes
  double before = 0, after = 0, rounding = 0, drift_limit = 0;
  int32_t origin_index = -1;  // into `drifted_weights`, if it exceeds `rounding`
};

// One step's value of a slot whose history is tested for spikes.
struct MonitoredValue {
  NodeReference node;
  Symbol slot{}, ranks{};
  double value = 0;         // the RMS of a weight or an output, the norm of a gradient, or the loss
  int32_t forward_row = 0;  // for a gradient: the row of its weight's forward call
  MonitoredKind kind = MonitoredKind::weight;

  void visit_symbols(auto&& visit) { node.visit_symbols(visit), visit(slot), visit(ranks); }
};

struct RankOfSide {
  Side side = target_side;
  int32_t rank = 0;

  auto operator<=>(const RankOfSide&) const = default;
};

// What a work item found, besides its rows. Row numbers are relative to the work item's first row.
struct WorkItemReport {
  Counters counters;
  std::vector<Origin> origins;
  std::vector<PendingMessage> pending_messages;
  std::vector<Rendezvous> rendezvous;
  std::vector<WeightReplica> weights;
  std::vector<RankOfSide> stopped_ranks, unnumbered_ranks;
  // Where `gradient_scale` was measured. Empty unless a factor that the layouts explain was measured.
  std::vector<Origin> scale_origin;
  double gradient_scale = 1;
  std::string first_unexplained_slot;  // the first slot that differs, and is neither an error nor suppressed
  std::string first_tensor_error;      // the first error message about a tensor file
  std::vector<std::string> used_rules;
  std::vector<MonitoredValue> monitored_values;  // only without a golden run
  std::vector<SlotName> slot_names;              // only if the user has rules
  std::vector<NamedWeight> weight_names;
  std::vector<Rerouting> reroutings;
  std::vector<Origin> first_drifted_weight;  // the first weight that was suppressed as drift, if any
  double median_weight_error = NAN;          // the median, in tolerances
  std::vector<WeightDrift> weight_drifts;
  std::vector<Origin> drifted_weights;
  std::string first_inexact_slot;  // the first slot that is not bitwise equal

  void visit_fields(auto& visit) {
    visit(counters, origins, pending_messages, rendezvous, weights, stopped_ranks, unnumbered_ranks, scale_origin,
          gradient_scale, first_unexplained_slot, first_tensor_error, used_rules, monitored_values, slot_names,
          weight_names, reroutings, first_drifted_weight, median_weight_error, weight_drifts, drifted_weights,
          first_inexact_slot);
  }
};

}  // namespace rankdiff
