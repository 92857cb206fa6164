#pragma once

#include <array>
#include <cmath>
#include <string>
#include <vector>

#include "rankdiff/core/status.hpp"
#include "rankdiff/trace/call_name.hpp"
#include "rankdiff/trace/message.hpp"
#include "rankdiff/trace/value.hpp"

// The rows of a result file's tables; docs/result-format.md says what each field means.
// Lists of ranks are text, as in "0-3,8".
namespace rankdiff {

inline constexpr int64_t no_row = -1;

// One run's part of a node's row.
struct NodeSide {
  Symbol name{};  // with `{}` for the call counter; empty if this run lacks the node
  int32_t call = -1;
  Symbol ranks{};
  Symbol stack{};  // one frame per line, innermost first
  Overflow overflow = Overflow::none;

  bool exists() const { return !is_empty(name); }
  std::string format_full_name() const { return fill_pattern(get_text(name), call); }
};

// Rows are in preorder and in execution order: by step, then replica, then micro-step.
struct NodeRow {
  int64_t parent = no_row;
  int64_t golden_parent = no_row;  // in the golden run's own tree
  uint32_t first_slot = 0, slot_count = 0;
  int32_t step = 0, replica = 0, micro_step = 0;
  std::array<NodeSide, 2> sides;
  Symbol recorded_name{};  // the name as the target's first rank recorded it, with stage-local layer numbers
  Symbol module{}, source{}, blamed_ranks{};
  float precision_index = NAN, error = NAN, tolerance = NAN;
  NodeKind kind = NodeKind::api;
  Direction direction = Direction::forward;
  Status status = Status::unjudged;
  Cause cause = Cause::none;
  Reason reason = Reason::no_data;
  Basis basis = Basis::none;
  UnmatchedReason absence = UnmatchedReason::none;

  // Returns the target's side if the target has the node, and otherwise the golden run's.
  const NodeSide& get_displayed_side() const { return sides[sides[target_side].exists() ? target_side : golden_side]; }
};

// A correction to a node's row that has already been appended to the result.
struct NodeAmendment {
  int64_t row = 0;
  Status status = Status::error;
  Cause cause = Cause::origin;
  Reason reason = Reason::value;
  Symbol blamed_ranks{};

  void visit_symbols(auto&& visit) { visit(blamed_ranks); }
};

// A slot of one run, merged over its ranks.
struct SlotSide {
  Statistics stats{NAN, NAN, NAN, NAN};
  int64_t elements = 0;  // of the whole tensor
  Symbol value_text{};   // a tensor's shape on one rank, as in "[24, 2, 64]"; any other value as text
  Placement placement = Placement::absent;
  Placement tp_placement = Placement::absent;
  DType dtype = DType::unknown;
  OptionalBool requires_grad = OptionalBool::unrecorded;
  uint8_t known = 0;  // Known bits: which of the statistics were recorded and can be pooled

  bool exists() const { return placement != Placement::absent; }
};

// Max, Min, Mean and Norm.
using PerStatistic = std::array<float, 4>;

struct SlotRow {
  std::array<SlotSide, 2> sides;
  uint32_t node = 0;
  Symbol name{};
  PerStatistic difference{NAN, NAN, NAN, NAN}, relative{NAN, NAN, NAN, NAN};
  float error = NAN, tolerance = NAN;
  Section section = Section::input;
  ValueKind kind = ValueKind::tensor;
  Status status = Status::unjudged;
  Reason reason = Reason::no_data;
};

// The statistics of a single rank, stored for tensors that differ between ranks. Sorted by slot.
struct RankValueRow {
  uint32_t slot = 0;
  int32_t rank = 0;
  PerStatistic stats{NAN, NAN, NAN, NAN};
  Side side = target_side;
};

// For the slots that were compared element by element. Sorted by slot.
struct TensorRow {
  uint32_t slot = 0;
  double relative_l2 = NAN, cosine = NAN, euclidean_distance = NAN, max_absolute_error = NAN, max_relative_error = NAN;
  double one_thousandth_ratio = NAN, five_thousandths_ratio = NAN, mare = NAN, mere = NAN, rmse = NAN;
  int64_t worst_index = -1;
  double worst_target = NAN, worst_golden = NAN;
  double baseline_relative_l2 = NAN, baseline_mare = NAN, baseline_mere = NAN, baseline_rmse = NAN;
  int64_t small_values = 0, small_value_errors = 0, baseline_small_value_errors = 0;
  OptionalBool dual_benchmark_passes = OptionalBool::unrecorded, small_values_pass = OptionalBool::unrecorded;
  OptionalBool is_estimate = OptionalBool::unrecorded;  // estimated from sketches, which resolve rows and not elements
  Symbol worst_position{};                              // as in "[3, 0, 17]"; of a sketch's row, "[3, 0, :]"
  int32_t worst_rank = -1;
  double worst_row_error = NAN;
  double slope = NAN, slope_error = NAN, l2_limit = NAN, slope_limit = NAN, row_limit = NAN;
  LimitSource limit_source = LimitSource::none;

  void visit_symbols(auto&& visit) { visit(worst_position); }
};

// For the outputs of modules that were compared element by element, in runs without a backward pass. Sorted by slot.
struct TokenRow {
  uint32_t slot = 0;
  int32_t position = 0;
  float relative_l2 = NAN, log_probability_gap = NAN;
};

// One rank's part in one communication. Rows of one step and side with equal `channel` and `sequence` belong to the
// same communication if their operations are equal, or are a send and a receive.
struct LinkRow {
  uint32_t node = 0;
  int32_t rank = 0;
  Symbol channel{};  // the group's ranks, "all" for the default group, or "0>2"
  uint32_t sequence = 0;
  int32_t root = -1;
  Operation operation = Operation::barrier;
  Side side = target_side;
};

struct RankRow {
  int32_t rank = 0, tp = 0, cp = 0, dp = 0, pp = 0, ep = 0;
  float precision_index = NAN;
  Symbol last_call{};
  Side side = target_side;
  OptionalBool stopped_early = OptionalBool::no;
};

struct ModuleRow {
  Symbol module{};
  float precision_index = NAN;
  float error_ratio = NAN;  // the largest error, in tolerances
  Symbol layer{};           // set by assign_layers
};

// Row numbers are relative to the start of these tables, which hold either one work item or a whole result.
struct Tables {
  std::vector<NodeRow> nodes;
  std::vector<SlotRow> slots;
  std::vector<RankValueRow> rank_values;
  std::vector<TensorRow> tensors;
  std::vector<LinkRow> links;
  std::vector<RankRow> ranks;
  std::vector<ModuleRow> modules;
  std::vector<TokenRow> tokens;
};

}  // namespace rankdiff
