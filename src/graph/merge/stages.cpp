// Some modules, such as the root model, appear on every pipeline stage. Each becomes one node that spans from its first
// stage to its last and contains the sends and receives between them, so that preorder is still data flow order.
#include <algorithm>

#include "graph/merge/subgraph.hpp"

namespace rankdiff {
namespace {

uint64_t compute_module_key(const Node& node) { return combine_hashes(node.path, node.type, node.segment); }

bool is_original_module_call(const Node& node) { return node.is_module() && !node.is_recomputed && !node.is_uncalled; }

bool has_index_in_path(const Node& node) {
  return get_text(node.path).find_first_of("0123456789") != std::string_view::npos;
}

// Appends the output slots of `from` to `node` if `outputs` is true, or else all its other slots. The slots of `node`
// must be the last ones in `table`.
void append_section_slots(MergedNode& node, const MergedNode& from, bool outputs, SlotTable& table) {
  for (uint32_t i = from.first_slot; i < from.first_slot + from.slot_count; ++i) {
    if ((table.slots[i].section == Section::output) != outputs) continue;
    table.slots.push_back(MergedSlot(table.slots[i]));
    ++node.slot_count;
  }
}

class StageJoiner {
 public:
  StageJoiner(const std::vector<Subgraph>& stages, SlotTable& table, Subgraph& joined)
      : stages_(stages), table_(table), joined_(joined) {}

  void append_stages() {
    find_recurring_modules();
    for (size_t stage = 0; stage < stages_.size(); ++stage) append_stage(stage);
  }

 private:
  struct RecurringModule {
    size_t first_stage = 0, last_stage = 0;
    bool spans_stages = false;  // contains a module that only one stage has; otherwise each stage just repeats it
    int32_t first_call = 0;
    int32_t joined_index = no_node;
    const MergedNode* first = nullptr;
  };

  void find_recurring_modules() {
    for (size_t stage = 0; stage < stages_.size(); ++stage) {
      for (const MergedNode& node : stages_[stage].nodes) {
        if (!is_original_module_call(node)) continue;
        const RecurringModule first = {.first_stage = stage, .first_call = node.name.counter};
        modules_.try_emplace(compute_module_key(node), first).first.value().last_stage = stage;
      }
    }
    for (const Subgraph& stage : stages_) {
      for (const MergedNode& node : stage.nodes) {
        if (!is_original_module_call(node)) continue;
        // A truncated stage may have stopped before it called any module that only it has.
        if (!stage.is_complete && !has_index_in_path(node) && node.end > &node - stage.nodes.data() + 1)
          modules_[compute_module_key(node)].spans_stages = true;
        if (is_recurring(modules_[compute_module_key(node)])) continue;
        for (int32_t ancestor = node.parent; ancestor != no_node; ancestor = stage.nodes[ancestor].parent) {
          if (is_original_module_call(stage.nodes[ancestor]) &&
              std::exchange(modules_[compute_module_key(stage.nodes[ancestor])].spans_stages, true))
            break;
        }
      }
    }
  }

  static bool is_recurring(const RecurringModule& module) { return module.first_stage != module.last_stage; }
  bool is_stage_missing(size_t stage) const { return stage < stages_.size() && !stages_[stage].is_complete; }

  // Only a module outside the numbered layers can continue on another stage.
  static bool may_span_stages(const MergedNode& node, const RecurringModule& module) {
    return module.spans_stages && !has_index_in_path(node);
  }

  // Gives a spanning module the inputs of its first stage and the outputs of its last. Either is omitted if the
  // adjacent stage is missing, because the real ones may be there.
  void set_boundary_slots(const RecurringModule& module, const MergedNode& last) {
    MergedNode& node = joined_.nodes[module.joined_index];
    node.first_slot = table_.slots.size();
    node.slot_count = 0;
    if (!is_stage_missing(module.first_stage - 1)) append_section_slots(node, *module.first, false, table_);
    if (!is_stage_missing(module.last_stage + 1)) append_section_slots(node, last, true, table_);
  }

  void append_stage(size_t stage) {
    const std::vector<MergedNode>& nodes = stages_[stage].nodes;
    std::vector<int32_t> joined_indices(nodes.size());
    std::vector<RecurringModule*> spanning(nodes.size());
    const auto enter_node = [&](int32_t i) {
      MergedNode node = nodes[i];
      RecurringModule* module = is_original_module_call(node) ? &modules_[compute_module_key(node)] : nullptr;
      const bool is_top_level = node.parent == no_node || spanning[node.parent] != nullptr;
      const bool is_adjacent_to_gap =
          is_stage_missing(stage - 1) || is_stage_missing(stage) || is_stage_missing(stage + 1);
      if (module != nullptr && is_top_level &&
          (is_recurring(*module) ? module->spans_stages : is_adjacent_to_gap && may_span_stages(node, *module))) {
        if (module->joined_index == no_node || std::ranges::contains(open_modules_, module->joined_index))
          spanning[i] = module;
        if (spanning[i] != nullptr && module->joined_index != no_node)
          return extend_spanning_module(joined_indices[i] = module->joined_index, node);
      }
      if (module != nullptr && stage > module->first_stage && !node.is_repeat())
        node.repeated_call_counter = module->first_call;
      node.parent = !is_top_level           ? joined_indices[node.parent]
                    : open_modules_.empty() ? no_node
                                            : open_modules_.back();
      joined_indices[i] = static_cast<int32_t>(joined_.nodes.size());
      joined_.nodes.push_back(node);
      if (spanning[i] == nullptr) return;
      module->joined_index = joined_indices[i];
      module->first = &nodes[i];
      open_modules_.push_back(joined_indices[i]);
    };
    const auto leave_node = [&](int32_t i) {
      if (spanning[i] == nullptr || spanning[i]->last_stage != stage) return;
      set_boundary_slots(*spanning[i], nodes[i]);
      open_modules_.erase(std::ranges::find(open_modules_, joined_indices[i]), open_modules_.end());
    };
    walk_nodes(nodes, enter_node, leave_node);
    joined_.copy_references(stages_[stage], joined_indices);
  }

  void extend_spanning_module(int32_t joined_index, const MergedNode& later_call) {
    MergedNode& node = joined_.nodes[joined_index];
    node.ranks = merge_rank_lists(node.ranks, later_call.ranks);
    node.is_listed |= later_call.is_listed;
  }

  const std::vector<Subgraph>& stages_;
  SlotTable& table_;
  Subgraph& joined_;
  FlatMap<uint64_t, RecurringModule> modules_;
  std::vector<int32_t> open_modules_;
};

}  // namespace

void join_stages(const std::vector<Subgraph>& stages, SlotTable& table, Subgraph& joined) {
  if (stages.size() > 1) return StageJoiner(stages, table, joined).append_stages();
  const auto offset = static_cast<int32_t>(joined.nodes.size());
  std::vector<int32_t> joined_indices;
  joined_indices.reserve(stages[0].nodes.size());
  for (MergedNode node : stages[0].nodes) {
    if (node.parent != no_node) node.parent += offset;
    joined_indices.push_back(static_cast<int32_t>(joined.nodes.size()));
    joined.nodes.push_back(node);
  }
  joined.copy_references(stages[0], joined_indices);
}

}  // namespace rankdiff
