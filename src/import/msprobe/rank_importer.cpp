#include "rankdiff/import/msprobe/rank_importer.hpp"

#include <algorithm>
#include <map>
#include <ranges>

#include "import/msprobe/calls.hpp"
#include "import/msprobe/recorder_format_1.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/core/parallel.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/trace/graph_search.hpp"

namespace rankdiff {
namespace {

// Returns the parent-to-child edges. Siblings are ordered by the first appearance of the call or a descendant, with a
// module's gradients last. Vertex `calls.all.size()` is the root.
std::vector<Edge> build_tree_edges(const Calls& calls) {
  const auto root_vertex = static_cast<int32_t>(calls.all.size());
  std::vector<Edge> edges, gradients;
  edges.reserve(root_vertex);
  std::vector<char> attached(root_vertex);
  for (const int32_t first : calls.timeline) {
    for (int32_t call = first; call != no_node && attached[call] == 0; call = calls[call].parent) {
      attached[call] = 1;
      const int32_t parent = calls[call].parent;
      const bool comes_last = calls[call].name.kind == NodeKind::gradient && parent != no_node;
      (comes_last ? gradients : edges).emplace_back(parent == no_node ? root_vertex : parent, call);
    }
  }
  edges.append_range(gradients);
  return edges;
}

Symbol get_api_type(Symbol stem) {
  std::string_view name = get_text(stem);
  name.remove_prefix(name.rfind('.') + 1);
  const size_t first = name.find_first_not_of('_');
  if (first != std::string_view::npos) name = name.substr(first, name.find_last_not_of('_') - first + 1);
  return intern(to_lower_case(name));
}

class RankGraphBuilder {
 public:
  RankGraphBuilder(const RankDump& dump, int rank, const Rules& rules)
      : rules_(rules),
        calls_(gather_calls(dump)),
        graph_{rank, dump.task, dump.level, dump.framework, dump.merged_cp},
        reader_(rank, rules) {
    repair_parents(calls_, rules);
    const auto root_vertex = static_cast<int32_t>(calls_.all.size());
    const std::vector<Edge> edges = build_tree_edges(calls_);
    order_ = compute_preorder(root_vertex + 1, edges, root_vertex);
    if (order_.size() != edges.size() + 1) fail("{}/construct.json: the parents form a cycle", dump.directory);
    order_.erase(order_.begin());
    modules_ =
        parse_module_names(calls_.all | std::views::transform(&Call::name) | std::ranges::to<std::vector>(), rules);
    positions_.resize(root_vertex);
  }

  RankGraph build_graph() {
    if (order_.empty()) return std::move(graph_);
    const std::vector<std::vector<int32_t>> slice_calls = plan_slices();
    for_each_index(slice_calls.size(), [&](size_t i) { fill_slice(graph_.slices[i], slice_calls[i]); });
    graph_.properties = detect_run_properties(graph_, rules_);
    for (const int32_t call : calls_.timeline) process_in_program_order(call);
    mark_program_end();
    graph_.batch_group_id = reader_.get_batch_group_id();
    return std::move(graph_);
  }

 private:
  struct NodePosition {
    int32_t slice = 0, node = 0;
  };

  // Returns each slice's calls, in preorder.
  std::vector<std::vector<int32_t>> plan_slices() {
    std::vector<int32_t> roots;
    std::ranges::copy_if(order_, std::back_inserter(roots),
                         [&](int32_t call) { return calls_[call].parent == no_node; });
    const std::vector<Pass> passes = assign_passes(calls_, roots, modules_, rules_);
    std::map<Pass, int32_t> slices;
    for (size_t i = 0; i < roots.size(); ++i) {
      const auto [entry, added] = slices.try_emplace(passes[i], static_cast<int32_t>(slices.size()));
      if (added) graph_.slices.push_back({.pass = passes[i], .ranks = {graph_.rank}, .values = {{}}});
      positions_[roots[i]].slice = entry->second;
    }
    std::vector<std::vector<int32_t>> slice_calls(slices.size());
    for (const int32_t call : order_) {
      if (calls_[call].parent != no_node) positions_[call].slice = positions_[calls_[call].parent].slice;
      slice_calls[positions_[call].slice].push_back(call);
    }
    return slice_calls;
  }

  void fill_slice(Slice& slice, const std::vector<int32_t>& slice_calls) {
    size_t slots = 0;
    for (const int32_t call : slice_calls) slots += calls_[call].get_slots().size();
    slice.nodes.reserve(slice_calls.size());
    slice.slots.reserve(slots);
    slice.values[0].reserve(slots);
    for (const int32_t call : slice_calls) add_node(slice, call);
    set_subtree_ends(slice.nodes);
  }

  void add_node(Slice& slice, int32_t index) {
    const Call& call = calls_[index];
    Node node{.name = call.name, .stack = call.stack, .time = call.time};
    node.in_backward = slice.pass.backward;
    node.is_listed = call.is_listed;
    if (call.parent != no_node) {
      node.parent = positions_[call.parent].node;
      const Node& parent = slice.nodes[node.parent];
      node.path = parent.path;
      node.is_recomputed = parent.is_recomputed;
      node.in_experts = parent.in_experts;
      node.in_optimizer = parent.in_optimizer || parent.get_kind() == NodeKind::scope;
    }
    if (node.has_own_module()) {
      const ModuleName& module = modules_.at(call.name.stem);
      node.path = module.path;
      node.type = module.type;
      node.in_experts = module.in_experts;
    } else {
      thread_local FlatMap<Symbol, std::pair<Symbol, bool>> apis;
      const auto& api = get_or_compute(apis, call.name.stem, [&] {
        return std::pair(get_api_type(call.name.stem),
                         call.name.kind == NodeKind::api && rules_.communication.matches(get_text(call.name.stem)));
      });
      node.type = api.first;
      node.communicates = api.second;
    }
    if (call.original != no_node) {
      node.is_recomputed = true;
      node.repeated_call_counter = calls_[call.original].name.counter;
    }
    node.first_slot = slice.slots.size();
    node.slot_count = call.get_slots().size();
    slice.slots.append_range(call.get_slots());
    slice.values[0].append_range(call.get_values());
    positions_[index].node = static_cast<int32_t>(slice.nodes.size());
    slice.nodes.push_back(node);
  }

  void process_in_program_order(int32_t index) {
    const Call& call = calls_[index];
    Slice& slice = graph_.slices[positions_[index].slice];
    const Node& node = slice.nodes[positions_[index].node];
    if (node.communicates) {
      const size_t first = slice.messages.size();
      reader_.read_messages(call, slice.messages);
      for (Message& message : std::span(slice.messages).subspan(first)) {
        message.node = positions_[index].node;
        // Without a stack trace, assume that a sharded optimizer queued this collective.
        message.is_deferred |=
            message.is_coalescible && is_empty(call.stack) && slice.pass.micro_batch == after_micro_batches;
        is_bucket_reducing_ |= slice.pass.backward && message.is_reduction() && message.sent.get_shape().size() == 1 &&
                               (message.is_deferred || message.is_asynchronous);
      }
    } else if (node.get_kind() == NodeKind::gradient) {
      const bool follows_bucket = std::exchange(is_bucket_reducing_, false);
      for (uint32_t i = node.first_slot; i < node.first_slot + node.slot_count; ++i) {
        Value& value = slice.values[0][i];
        value.may_be_in_reduction = follows_bucket;
        if (graph_.properties.records_micro_batch_gradients) continue;
        const auto [previous, first] =
            previous_gradients_.try_emplace(combine_hashes(node.name.stem, slice.slots[i].name));
        value.has_previous = !first;
        value.previous_mean = static_cast<float>(previous->second.mean);
        value.previous_norm = static_cast<float>(previous->second.norm);
        previous.value() = value.stats;
      }
    }
  }

  void mark_program_end() {
    const int32_t last = calls_.timeline.back();
    graph_.last_call = format_name(calls_[last].name);
    if (const int32_t end = find_early_end_of_entries(calls_); end != no_node)
      graph_.last_call_with_values = format_name(calls_[end].name);
    graph_.properties.has_truncated_values = !graph_.last_call_with_values.empty();
    Slice& slice = graph_.slices[positions_[last].slice];
    slice.ends_program = true;
    slice.is_unfinished = ends_inside_call(calls_);
    if (!has_missing_backward_calls(graph_.slices)) return;
    // The last calls of an interrupted pass are assigned to `after_micro_batches`, so search backward for the pass.
    const auto is_in_pass = [&](int32_t call) {
      return graph_.slices[positions_[call].slice].pass.micro_batch != after_micro_batches;
    };
    const auto interrupted_call = std::find_if(calls_.timeline.rbegin(), calls_.timeline.rend(), is_in_pass);
    if (interrupted_call != calls_.timeline.rend())
      graph_.slices[positions_[*interrupted_call].slice].is_unfinished = true;
  }

  const Rules& rules_;
  Calls calls_;
  RankGraph graph_;
  MessageReader reader_;
  std::vector<int32_t> order_;
  std::vector<NodePosition> positions_;
  FlatMap<Symbol, ModuleName> modules_;
  FlatMap<uint64_t, Statistics> previous_gradients_;
  bool is_bucket_reducing_ = false;  // a flat buffer's reduction began since the last gradient
};

}  // namespace

RankGraph build_rank_graph(const RankDump& dump, int rank, const Rules& rules) {
  if (dump.recorder.version > 0) return build_trace_graph(convert_format_1(dump, rank, rules), rank, rules);
  return RankGraphBuilder(dump, rank, rules).build_graph();
}

}  // namespace rankdiff
