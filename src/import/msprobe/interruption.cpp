// Heuristics that detect an incomplete dump of one rank, since the dump format has no end marker.
#include <algorithm>
#include <set>

#include "import/msprobe/calls.hpp"

namespace rankdiff {
namespace {

bool is_forward_module(const Call& call) { return call.is_module() && !call.name.backward; }

// True if `open_calls` would have entries had they returned. A filter may have excluded any module from the dump.
bool are_recorded_on_return(const Calls& calls, const std::vector<const Call*>& open_calls) {
  bool are_all_others_recorded = true;
  for (const Call& call : calls.all) {
    if (!is_forward_module(call)) continue;
    const auto has_same_stem = [&](const Call* open_call) { return open_call->name.stem == call.name.stem; };
    if (call.entry != nullptr && std::ranges::any_of(open_calls, has_same_stem)) return true;
    are_all_others_recorded =
        are_all_others_recorded && (call.entry != nullptr || std::ranges::contains(open_calls, &call));
  }
  return are_all_others_recorded;
}

bool tracks_gradients(const Slice& slice, const Node& node, Section section) {
  for (uint32_t i = node.first_slot; i < node.first_slot + node.slot_count; ++i) {
    if (slice.slots[i].section == section && slice.values[0][i].requires_grad) return true;
  }
  return false;
}

// Returns the first module whose weights the backward pass must reach. With activation checkpointing, the outputs of
// the first forward pass do not require gradients.
const Node* find_first_trained_module(const Slice& forward, bool recomputes) {
  const auto found = std::ranges::find_if(forward.nodes, [&](const Node& node) {
    return node.is_module() && !node.in_experts && tracks_gradients(forward, node, Section::parameter) &&
           (recomputes || tracks_gradients(forward, node, Section::output));
  });
  return found == forward.nodes.end() ? nullptr : &*found;
}

// If `detach` ends the autograd graph, the last backward module has weight gradients but returns no input gradient.
bool ends_at_detach_boundary(const Slice& backward) {
  const Node* last = nullptr;
  for (const Node& node : backward.nodes) {
    if (node.is_module() && node.is_listed && (last == nullptr || node.time > last->time)) last = &node;
  }
  return last != nullptr && last->slot_count > 0 && backward.nodes[last->end - 1].get_kind() == NodeKind::gradient &&
         backward.slots[last->first_slot + last->slot_count - 1].section == Section::input;
}

// Older msprobe versions write one gradient entry for all micro-batches, without a counter.
bool is_counted_gradient(const Node& node) { return node.get_kind() == NodeKind::gradient && node.name.counter >= 0; }

bool has_module_gradient(const Slice& slice, const Node& module) {
  return std::ranges::any_of(
      slice.nodes, [&](const Node& node) { return is_counted_gradient(node) && node.name.stem == module.name.stem; });
}

bool is_backward_incomplete(const std::vector<Slice>& slices, const Slice& backward) {
  const auto forward = std::ranges::find(slices, Pass{backward.pass.micro_batch, backward.pass.chunk}, &Slice::pass);
  if (forward == slices.end()) return false;
  const bool recomputes = std::ranges::any_of(backward.nodes, [](const Node& node) { return node.is_recomputed; });
  const Node* first = find_first_trained_module(*forward, recomputes);
  if (first == nullptr || has_module_gradient(backward, *first)) return false;
  if (std::ranges::any_of(slices, [&](const Slice& earlier) { return has_module_gradient(earlier, *first); }))
    return true;
  const auto is_first_module_backward = [&](const Node& node) {
    return node.name.backward && node.name.stem == first->name.stem && (node.is_listed || node.slot_count > 0);
  };
  if (std::ranges::none_of(backward.nodes, is_first_module_backward)) return !ends_at_detach_boundary(backward);
  // msprobe records the gradients of modules without submodules only.
  const auto descendants = std::span(first + 1, forward->nodes.data() + first->end);
  return std::ranges::none_of(descendants, &Node::is_module) &&
         std::ranges::any_of(backward.nodes, is_counted_gradient);
}

}  // namespace

bool ends_inside_call(const Calls& calls) {
  const auto has_returned = [](const Call& call) { return call.entry != nullptr && call.entry->has_output; };
  if (std::ranges::none_of(calls.all, has_returned)) return false;  // `data_mode` may exclude all outputs
  std::vector<const Call*> without_entry;
  for (int32_t current = calls.timeline.back(); current != no_node; current = calls[current].parent) {
    const Call& call = calls[current];
    if (call.entry == nullptr && is_forward_module(call)) without_entry.push_back(&call);
    if (call.entry != nullptr && !call.name.backward && !has_returned(call) && call.entry->slot_count > 0) return true;
  }
  // Older versions of msprobe write nothing of a module until it returns.
  return !without_entry.empty() && are_recorded_on_return(calls, without_entry);
}

int32_t find_early_end_of_entries(const Calls& calls) {
  const auto has_entry = [&](int32_t call) { return calls[call].entry != nullptr; };
  const auto end = std::find_if(calls.timeline.rbegin(), calls.timeline.rend(), has_entry).base();
  if (end == calls.timeline.begin() || end == calls.timeline.end()) return no_node;
  // A filter excludes all calls of one name, or of one direction.
  FlatSet<uint64_t> recorded;
  std::array<int, 2> recorded_module_counts{}, filtered_module_counts{};
  for (const int32_t index : std::span(calls.timeline.begin(), end)) {
    const Call& call = calls[index];
    if (has_entry(index)) recorded.insert(combine_hashes(call.name.stem, call.name.backward));
    if (call.is_module()) ++(has_entry(index) ? recorded_module_counts : filtered_module_counts)[call.name.backward];
  }
  for (int32_t ancestor = calls[end[-1]].parent; ancestor != no_node; ancestor = calls[ancestor].parent)
    filtered_module_counts[calls[ancestor].name.backward] -= calls[ancestor].is_module() && !has_entry(ancestor);
  const auto should_have_entry = [&](int32_t index) {
    const CallName& name = calls[index].name;
    return recorded.contains(combine_hashes(name.stem, name.backward)) ||
           (calls[index].is_module() && recorded_module_counts[name.backward] > 0 &&
            filtered_module_counts[name.backward] <= 0);
  };
  // A snapshot also lists the calls that have started but not returned.
  const auto has_returned = [&](int32_t index) {
    int32_t ancestor = calls.timeline.back();
    while (ancestor != no_node && ancestor != index) ancestor = calls[ancestor].parent;
    return ancestor == no_node;
  };
  const auto is_entry_missing = [&](int32_t index) { return should_have_entry(index) && has_returned(index); };
  return std::any_of(end, calls.timeline.end(), is_entry_missing) ? end[-1] : no_node;
}

bool has_missing_backward_calls(const std::vector<Slice>& slices) {
  std::set<Pass> passes;
  const Slice* last_backward = nullptr;
  for (const Slice& slice : slices) {
    passes.insert(slice.pass);
    if (slice.pass.backward && slice.pass.micro_batch != after_micro_batches) last_backward = &slice;
  }
  if (last_backward == nullptr) return false;  // indistinguishable from an inference run
  const auto lacks_backward = [&](const Slice& slice) {
    return !slice.pass.backward && !passes.contains({slice.pass.micro_batch, slice.pass.chunk, true}) &&
           std::ranges::any_of(slice.nodes, [&](const Node& node) {
             return node.is_module() && tracks_gradients(slice, node, Section::output);
           });
  };
  return std::ranges::any_of(slices, lacks_backward) || is_backward_incomplete(slices, *last_backward);
}

}  // namespace rankdiff
