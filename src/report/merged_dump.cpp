#include "rankdiff/report/merged_dump.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/parallel.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/report/json_text.hpp"
#include "report/dump_entry.hpp"
#include "report/run_tree.hpp"

namespace rankdiff {
namespace {

const Layout& get_run_layout(const Result& result, Side side) { return result.summary.runs[side].layout.layout; }

// Fails if the target's own values are lost: a comparison keeps only the worst of the micro-batches that it classifies
// together, and pools the modules that one run has fused.
void check_target_not_pooled(const Result& result) {
  if (!result.summary.has_golden()) return;
  const bool pools_micro_batches = get_run_layout(result, target_side).count_replicas_per_expert_group() > 1 ||
                                   get_run_layout(result, golden_side).count_replicas_per_expert_group() > 1;
  if (!pools_micro_batches && std::ranges::count(result.tables.slots, Reason::fused, &SlotRow::reason) == 0) return;
  fail(
      "this comparison pooled the target's {}, so it cannot be written as a dump; use the result of `rankdiff merge "
      "{}`",
      pools_micro_batches ? "micro-batches" : "fused modules", result.summary.runs[target_side].path);
}

// For a missing_reduction error, replaces the merged statistics by the first rank's. The sum over the ranks equals the
// golden value and would hide the fault, but the run continued with the unreduced values.
void restore_unreduced_statistics(const Tables& tables, uint32_t index, SlotRow& slot) {
  SlotSide& side_data = slot.sides[target_side];
  if (slot.status != Status::error || slot.reason != Reason::missing_reduction ||
      side_data.placement != Placement::partial)
    return;
  const auto first = std::ranges::lower_bound(tables.rank_values, index, {}, &RankValueRow::slot);
  if (first == tables.rank_values.end() || first->slot != index || first->side != target_side) return;
  side_data.stats = {first->stats[0], first->stats[1], first->stats[2], first->stats[3]};
  side_data.known = known_extremes | known_mean | known_norm;
}

// Adds `part` to `sum`. Of the statistics, only the mean remains known.
void add_mean(SlotSide& sum, const SlotSide& part) {
  sum.stats.mean += part.stats.mean;
  sum.known &= part.known & known_mean;
}

// Converts parameter gradients to what a single device records: running sums that include both uses of a tied weight.
class GradientAccumulator {
 public:
  GradientAccumulator(const Result& result, const ReplicaRows& replica) : tables_(result.tables) {
    const bool has_golden = result.summary.has_golden();
    const Layout& target = get_run_layout(result, target_side);
    // If the runs distribute their micro-batches differently, the result holds each micro-batch's increment.
    has_increments_ = has_golden && (target.dp != get_run_layout(result, golden_side).dp || has_increments(replica));
    // If the golden run has no pipeline, the comparison has already summed the two uses of a tied weight.
    const bool needs_tied_sum = target.pp > 1 && (!has_golden || get_run_layout(result, golden_side).pp > 1);
    for (size_t i = 0; needs_tied_sum && i < replica.rows.size(); ++i)
      record_weights(tables_.nodes[replica.rows[i]], target);
  }

  // Converts the gradient `slots` of `node` in place. Must be called in micro-step order.
  void accumulate_gradients(const NodeRow& node, std::span<SlotRow> slots) {
    for (SlotRow& slot : slots) {
      SlotSide& side_data = slot.sides[target_side];
      const uint64_t weight = get_weight_key(node, slot);
      const auto tied_gradient =
          gradients_.find(combine_hashes(get_or_default(tied_to_, weight, uint64_t{0}), node.micro_step));
      if (tied_gradient != gradients_.end()) add_mean(side_data, *tied_gradient->second);
      if (!has_increments_) continue;
      const auto [sum, is_first] = sums_.try_emplace(weight, side_data);
      if (!is_first) add_mean(side_data, sum->second);
      sum.value() = side_data;
    }
  }

 private:
  static uint64_t get_weight_key(const NodeRow& node, const SlotRow& slot) {
    const std::string_view name = get_text(slot.name);
    return combine_hashes(node.module, intern(name.substr(name.find('.') + 1)));
  }

  // Detects increments: the first micro-batch's gradient has all statistics, and a later one only a mean, as a partial
  // sum.
  bool has_increments(const ReplicaRows& replica) const {
    FlatSet<uint64_t> fully_recorded_weights;
    for (const uint32_t row : replica.rows) {
      if (tables_.nodes[row].kind != NodeKind::gradient) continue;
      for (const SlotRow& slot : get_slots(tables_, tables_.nodes[row])) {
        for (const Side side : {target_side, golden_side}) {
          const uint64_t weight = combine_hashes(get_weight_key(tables_.nodes[row], slot), side);
          if ((slot.sides[side].known & known_extremes) != 0) fully_recorded_weights.insert(weight);
          if (slot.sides[side].placement == Placement::partial && fully_recorded_weights.contains(weight)) return true;
        }
      }
    }
    return false;
  }

  // Records the gradients of `node`, and detects tied weights: matrices with equal max and mean on the first and last
  // stage.
  void record_weights(const NodeRow& node, const Layout& layout) {
    const int stage = layout.get_coordinates(get_first_rank(node.sides[target_side].ranks)).pp;
    for (const SlotRow& slot : get_slots(tables_, node)) {
      const SlotSide& side_data = slot.sides[target_side];
      if (!side_data.exists()) continue;
      if (slot.section == Section::gradient)
        gradients_[combine_hashes(get_weight_key(node, slot), node.micro_step)] = &side_data;
      const bool is_matrix = get_text(side_data.value_text).contains(',') && side_data.stats.max > side_data.stats.min;
      if (slot.section != Section::parameter || !is_matrix) continue;
      const uint64_t value_hash =
          combine_hashes(std::bit_cast<uint64_t>(side_data.stats.max), std::bit_cast<uint64_t>(side_data.stats.mean));
      if (stage == 0) first_stage_weights_.try_emplace(value_hash, get_weight_key(node, slot));
      if (stage != layout.pp - 1 || !first_stage_weights_.contains(value_hash)) continue;
      tied_to_[first_stage_weights_[value_hash]] = get_weight_key(node, slot);
      tied_to_[get_weight_key(node, slot)] = first_stage_weights_[value_hash];
    }
  }

  const Tables& tables_;
  bool has_increments_ = false;
  FlatMap<uint64_t, uint64_t> first_stage_weights_, tied_to_;
  FlatMap<uint64_t, const SlotSide*> gradients_;
  FlatMap<uint64_t, SlotSide> sums_;
};

// Returns the stem with chunk index 0, because the merged model has one chunk: `Module.1.decoder` ->
// `Module.0.decoder`.
Symbol to_first_chunk_stem(const CallName& name) {
  const std::string_view stem = get_text(name.stem);
  const std::vector<std::string_view> parts = split(stem, '.');
  const bool is_module = name.kind == NodeKind::module || name.kind == NodeKind::gradient;
  if (!is_module || parts.size() < 3 || !parse_integer(parts[1])) return name.stem;
  return intern(fmt::format("{}.0.{}", parts[0], stem.substr(parts[2].data() - stem.data())));
}

void add_json_member(std::string& object, std::string_view quoted_key, std::string_view value) {
  object.append(object.ends_with('{') ? "\n " : ",\n ").append(quoted_key).append(": ").append(value);
}

class ReplicaWriter {
 public:
  ReplicaWriter(const Result& result, const ReplicaRows& replica)
      : result_(result),
        replica_(replica),
        layout_(get_run_layout(result, target_side)),
        tree_(result.tables, replica, target_side,
              [&](const CallName& name, const NodeSide&) {
                return layout_.vpp > 1 ? to_first_chunk_stem(name) : name.stem;
              }),
        gradients_(result, replica),
        names_(tree_.get_calls().size()) {}

  void write_files(const DumpDirectory& directory) {
    // Replicas that share their experts were merged into the first of them.
    if (tree_.get_calls().size() == 1 || replica_.replica % layout_.count_replicas_per_expert_group() != 0) return;
    walk_nodes(tree_.get_calls(), [&](int32_t call) { enter_call(call); }, [&](int32_t call) { leave_call(call); });
    add_json_member(construct_, R"("megatron_micro_step_number")", std::to_string(last_micro_step_));
    const int rank = replica_.replica / layout_.count_replicas_per_expert_group();
    directory.write_file(replica_.step, rank, "construct.json", construct_ + "\n}\n");
    directory.write_file(replica_.step, rank, "dump.json", format_header() + data_ + "\n}}\n");
    directory.write_file(replica_.step, rank, "stack.json", format_stacks());
  }

 private:
  const NodeRow& get_node(int32_t call) const { return result_.tables.nodes[tree_.get_calls()[call].row]; }

  // Collections are rebuilt when the dump is read. Distributed calls are omitted because their ranks are merged into
  // one. msprobe's format has no form for an update or a loss.
  static bool is_omitted(const CallName& name) {
    return name.kind == NodeKind::collection || name.kind == NodeKind::update ||
           (name.kind == NodeKind::api &&
            (get_text(name.stem).contains("Distributed.") || get_text(name.stem) == "Loss"));
  }

  void enter_call(int32_t call) {
    const RunTree::Call& tree_call = tree_.get_calls()[call];
    if (call == 0 || is_omitted(tree_call.name)) {
      names_[call] = call == 0 ? "null" : names_[tree_call.parent];
      return;
    }
    names_[call] = format_json_string(format_name(tree_call.name));
    if (tree_call.name.kind == NodeKind::gradient) return;
    const NodeRow& node = get_node(call);
    last_micro_step_ = std::max(last_micro_step_, node.micro_step);
    add_json_member(construct_, names_[call],
                    node.micro_step < 0 ? names_[tree_call.parent]
                                        : fmt::format("[{}, {}]", names_[tree_call.parent], node.micro_step));
    const Symbol stack = node.sides[target_side].stack;
    if (tree_call.name.backward || is_empty(stack)) return;
    const auto [group, is_new] = stack_indices_.try_emplace(stack, stack_groups_.size());
    if (is_new) stack_groups_.emplace_back(stack, "[");
    begin_json_item(stack_groups_[group->second].second) += names_[call];
  }

  // Writes the dump.json entry after those of the children. An empty module entry is kept: it marks the module's end.
  void leave_call(int32_t call) {
    const CallName& name = tree_.get_calls()[call].name;
    if (call == 0 || is_omitted(name) || result_.summary.runs[target_side].task == "structure") return;
    const NodeRow& node = get_node(call);
    const bool is_module = name.kind == NodeKind::module;
    std::vector<SlotRow> slots;
    for (uint32_t index = node.first_slot; index < node.first_slot + node.slot_count; ++index) {
      const SlotRow& slot = result_.tables.slots[index];
      if (slot.sides[target_side].exists() && slot.section <= Section::gradient && slot.kind != ValueKind::unmeasured)
        restore_unreduced_statistics(result_.tables, index, slots.emplace_back(slot));
    }
    if (slots.empty() && !is_module) return;
    if (is_module && node.parent == no_row) set_total_batch_sizes(slots);
    if (name.kind == NodeKind::gradient) gradients_.accumulate_gradients(node, slots);
    const bool is_recomputed = is_module && !name.backward && node.direction == Direction::backward;
    add_json_member(data_, names_[call], format_dump_entry(name, slots, is_recomputed));
  }

  // Sets the element count of integer inputs to the total over replicas and cp ranks. Integers have only min and max,
  // so different batches can look replicated, and micro-batches are paired by size when the dump is read.
  void set_total_batch_sizes(std::span<SlotRow> slots) const {
    const int replica_count = layout_.count_replicas_per_expert_group();
    for (SlotRow& slot : slots) {
      SlotSide& side_data = slot.sides[target_side];
      if (replica_count == 1 || slot.kind != ValueKind::tensor || side_data.dtype == DType::boolean ||
          is_floating(side_data.dtype))
        continue;
      side_data.elements =
          static_cast<int64_t>(std::min(get_elements_per_rank(side_data) * replica_count * layout_.cp, 0x1p62));
    }
  }

  std::string format_header() const {
    const RunSummary& run = result_.summary.runs[target_side];
    return fmt::format(
        R"({{"task": "{}", "level": {}, "framework": "pytorch", "dump_data_dir": null, "is_merged": true, )"
        R"("merged_from": {{"tp": {}, "pp": {}, "vpp": {}, "cp": {}, "ep": {}, "dp": {}}}, "data": )",
        run.task == "structure" ? "structure" : "statistics", format_json_string(run.level), layout_.tp, layout_.pp,
        layout_.vpp, layout_.cp, layout_.ep, layout_.dp);
  }

  std::string format_stacks() const {
    std::string json = "{";
    for (size_t i = 0; i < stack_groups_.size(); ++i) {
      const auto& [stack, names] = stack_groups_[i];
      add_json_member(json, fmt::format("\"{}\"", i),
                      fmt::format("[{}], {}]", names, format_json_frames(get_text(stack))));
    }
    return json + "\n}\n";
  }

  const Result& result_;
  const ReplicaRows& replica_;
  const Layout& layout_;
  RunTree tree_;
  GradientAccumulator gradients_;
  std::vector<std::string> names_;  // per call, as a JSON string; an omitted call has its parent's name
  std::string construct_ = "{", data_ = "{";
  int32_t last_micro_step_ = 0;
  FlatMap<Symbol, size_t> stack_indices_;
  std::vector<std::pair<Symbol, std::string>> stack_groups_;
};

}  // namespace

void write_merged_dump(const Result& result, const DumpDirectory& directory) {
  check_target_not_pooled(result);
  const std::vector<ReplicaRows> replicas = group_rows_by_replica(result.tables);
  for_each_index(replicas.size(), [&](size_t i) { ReplicaWriter(result, replicas[i]).write_files(directory); });
}

}  // namespace rankdiff
