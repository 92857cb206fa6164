#include "analysis/align/slot_links.hpp"
#include "rankdiff/graph/match/similarity.hpp"

namespace rankdiff {
namespace {

// Returns the slot that holds the buffer of `message` before the preceding API calls scaled it.
SlotOfNode find_flat_buffer(const Run& run, const Message& message) {
  SlotOfNode buffer;
  for (int32_t index = message.node; index >= 0 && run.graph.nodes[index].is_api(); --index) {
    const auto slots = run.graph.table.get_slots(run.graph.nodes[index]);
    const auto slot = std::ranges::find_if(slots, [&](const MergedSlot& candidate) {
      const Value& value = run.graph.table.get_first_value(candidate);
      return candidate.section == Section::input && value.list == message.sent.list && value.known_fields != 0;
    });
    if (slot != slots.end()) buffer = {index, run.graph.table.get_index(*slot)};
    if (slot == slots.end() && !slots.empty()) break;
  }
  return buffer;
}

// Removes and returns the latest gradients in `pending` whose sizes add up to `buffer`. Buffers nest like their
// modules, so a buffer holds the latest gradients that are in no other buffer. Returns none if the sizes do not add up.
std::vector<SlotOfNode> extract_latest_gradients(const Run& run, const Value& buffer,
                                                 std::vector<SlotOfNode>& pending) {
  const Similarity buffer_size{.min_elements = static_cast<double>(buffer.get_element_count()),
                               .max_elements = static_cast<double>(buffer.get_element_count())};
  Similarity combined;
  auto first = pending.rbegin();
  for (; first != pending.rend() && combined.max_elements < buffer_size.min_elements; ++first) {
    if (run.get_value(first->slot).has_previous || run.get_value(first->slot).dtype != buffer.dtype) return {};
    combined += compute_similarity(run.graph.table, run.graph.nodes[first->node], &run.get_slot(first->slot));
  }
  std::vector<SlotOfNode> pieces(pending.rbegin(), first);
  pending.erase(first.base(), pending.end());
  return combined.has_same_size(buffer_size) ? pieces : std::vector<SlotOfNode>();
}

void bundle_flat_buffers(const Match& match, Side side, std::vector<Bundle>& bundles) {
  const Run &flat = match.get_run(side), &other = match.get_run(get_other_side(side));
  std::vector<SlotOfNode> pending;
  int32_t next = 0;
  for (const Message& message : flat.graph.messages) {
    if (message.operation != Operation::reduce_scatter || message.sent.get_shape().size() != 1 ||
        !flat.graph.nodes[message.node].in_backward)
      continue;
    for (; next < message.node; ++next) {
      const MergedNode& module = flat.graph.nodes[next];
      const int32_t counterpart = match.nodes.counterparts[side][next];
      if (counterpart == no_node || module.get_kind() != NodeKind::gradient || module.slot_count > 0) continue;
      for (const MergedSlot& slot : other.graph.table.get_slots(other.graph.nodes[counterpart]))
        pending.push_back({counterpart, other.graph.table.get_index(slot)});
    }
    const SlotOfNode buffer = pending.empty() ? SlotOfNode{} : find_flat_buffer(flat, message);
    if (buffer.node == no_node) continue;
    Bundle bundle{.is_flat_gradient = true};
    bundle.pieces[side] = {buffer};
    bundle.pieces[get_other_side(side)] = extract_latest_gradients(other, flat.get_value(buffer.slot), pending);
    if (!bundle.pieces[get_other_side(side)].empty()) bundles.push_back(std::move(bundle));
  }
}

}  // namespace

// Handles only the first micro-batch, because it is unknown whether a buffer accumulates the later ones.
void bundle_flat_gradients(const Match& match, std::vector<Bundle>& bundles) {
  const auto is_first_micro_batch = [](const Run& run) {
    return run.micro_batch_keys.size() == 1 && run.micro_batch_keys[0].micro_batch == 0 && !run.graph.is_partial;
  };
  if (!match.input->has_golden() || !is_first_micro_batch(match.get_run(target_side)) ||
      !is_first_micro_batch(match.get_run(golden_side)))
    return;
  for (const Side side : {target_side, golden_side}) bundle_flat_buffers(match, side, bundles);
}

}  // namespace rankdiff
