#include "rankdiff/trace/rank_profile.hpp"

#include <algorithm>
#include <array>

#include "rankdiff/core/rules.hpp"

namespace rankdiff {
namespace {

using Location = RankProfile::Location;

constexpr size_t max_weight_fingerprints = 64;

// Whether a module contains weights or experts.
struct ModuleContents {
  bool has_direct_weights = false, has_any_weights = false, has_expert_children = false;
  bool is_recorded = false;  // false if a filter omitted the module's entry, and with it the weights
};

std::vector<ModuleContents> compute_module_contents(const Slice& slice) {
  std::vector<ModuleContents> contents(slice.nodes.size());
  for (size_t i = slice.nodes.size(); i-- > 0;) {
    const Node& node = slice.nodes[i];
    const auto slots = std::span(slice.slots).subspan(node.first_slot, node.slot_count);
    contents[i].has_direct_weights = std::ranges::contains(slots, Section::parameter, &Slot::section);
    contents[i].is_recorded = !slots.empty();
    contents[i].has_any_weights |= contents[i].has_direct_weights;
    if (node.parent == no_node) continue;
    contents[node.parent].has_any_weights |= contents[i].has_any_weights;
    contents[node.parent].has_expert_children |= node.in_experts;
  }
  return contents;
}

void keep_larger_group(Symbol& group, Symbol candidate) {
  if (group == get_default_group()) return;
  if (candidate == get_default_group() || get_list(candidate).size() > get_list(group).size()) group = candidate;
}

template <class Item>
void append_unique(std::vector<Item>& items, const Item& item) {
  constexpr size_t max_items = 64;
  if (items.size() < max_items && !std::ranges::contains(items, item)) items.push_back(item);
}

void record_groups(const Slice& slice, RankProfile& profile) {
  const std::vector<ModuleContents> contents = compute_module_contents(slice);
  for (const Message& message : slice.messages) {
    const Node& node = slice.nodes[message.node];
    const ModuleContents* parent_contents = node.parent != no_node ? &contents[node.parent] : nullptr;
    // Skip a module that never returned: its weights and some of its submodules are not recorded.
    if (slice.is_unfinished && parent_contents != nullptr && !parent_contents->has_expert_children &&
        slice.nodes[node.parent].end == std::ssize(slice.nodes))
      continue;
    const bool is_next_to_experts = parent_contents != nullptr && parent_contents->has_expert_children;
    if (message.is_point_to_point()) {
      const Location location = parent_contents != nullptr && !parent_contents->has_any_weights
                                    ? Location::without_weights
                                    : Location::elsewhere;
      if (!is_next_to_experts)
        append_unique(profile.transfers, {message.root, message.operation == Operation::send, location});
      continue;
    }
    const Symbol group = is_empty(message.channel) ? get_default_group() : message.channel;
    // Sharded weights and synchronized batch norms communicate 1-D buffers.
    const bool sends_activations = is_floating(message.sent.dtype) && message.sent.get_shape().size() >= 2;
    // Without modules, use the shape: an all-to-all of expert tokens is 2-D, and one of attention heads has more
    // dimensions.
    const bool dispatches_tokens =
        !profile.has_modules && message.operation == Operation::all_to_all && message.sent.get_shape().size() == 2;
    if (is_next_to_experts || dispatches_tokens) {
      if (message.operation == Operation::all_to_all) keep_larger_group(profile.expert_group, group);
      keep_larger_group(profile.dispatch_group, group);
    } else if (!sends_activations || (parent_contents == nullptr && profile.has_modules)) {
      continue;
    } else if (parent_contents != nullptr && parent_contents->has_direct_weights) {
      append_unique(profile.groups, {group, Location::with_weights});
    } else if (parent_contents != nullptr && parent_contents->is_recorded && !parent_contents->has_any_weights &&
               !is_empty(node.path)) {
      append_unique(profile.groups, {group, Location::without_weights});
    } else {
      append_unique(profile.groups, {group, Location::elsewhere});
    }
  }
}

// Returns the innermost dimension of a DTensor's mesh that contains `rank`, which is the tensor-parallel group.
Symbol get_innermost_mesh_group(const Value& value, int rank) {
  const auto mesh = get_list(value.detail);
  const auto ranks = mesh.subspan(1);
  const auto position = std::ranges::find(ranks, rank);
  if (position == ranks.end() || mesh[0] < 1 || ranks.size() % mesh[0] != 0) return {};
  return intern_list(ranks.subspan((position - ranks.begin()) / mesh[0] * mesh[0], mesh[0]));
}

void record_weight(const Value& value, std::vector<uint64_t>& weights) {
  if (value.get_shape().size() >= 2 && value.known_fields != 0 && !value.is_constant() && !value.is_dtensor &&
      weights.size() < max_weight_fingerprints)
    weights.push_back(compute_fingerprint(value));
}

void record_values(const Slice& slice, int rank, const Rules& rules, RankProfile& profile) {
  bool has_mesh = false;
  for (const Node& node : slice.nodes) {
    if (const MatmulOperands operands =
            profile.has_modules ? MatmulOperands{} : get_matmul_operands(slice, node, rules);
        operands.is_valid())
      record_weight(*operands.weight, profile.weights);
    profile.has_experts |= node.in_experts;
    if (node.is_module() && !node.is_uncalled && is_empty(profile.first_module) &&
        node.end == &node - slice.nodes.data() + 1) {
      profile.first_module = node.path;
    }
    for (uint32_t i = node.first_slot; i < node.first_slot + node.slot_count; ++i) {
      const Value& value = slice.values[0][i];
      if (!value.is_tensor()) continue;
      profile.has_saved_tensors |= !is_empty(value.file);
      profile.has_checksums |= value.has_field(known_checksum);
      const Section section = slice.slots[i].section;
      // msprobe records a weight after it was resharded over the dp replicas, so its mesh is not the one used to
      // compute.
      const bool is_in_use =
          section == Section::output || (section == Section::parameter && profile.properties.is_sketched);
      if (value.is_dtensor && is_in_use && !node.in_experts && !has_mesh) {
        const Symbol group = get_innermost_mesh_group(value, rank);
        has_mesh = !is_empty(group);
        if (has_mesh) append_unique(profile.groups, {group, Location::mesh});
      }
      if (section == Section::parameter)
        record_weight(value, node.in_experts ? profile.expert_weights : profile.weights);
    }
  }
}

int64_t get_first_input_size(const Slice& slice) {
  for (const Node& node : slice.nodes) {
    for (uint32_t i = node.first_slot; node.is_module() && i < node.first_slot + node.slot_count; ++i) {
      const Value& value = slice.values[0][i];
      if (slice.slots[i].section == Section::input && value.is_tensor() && value.get_element_count() > 0)
        return value.get_element_count();
    }
  }
  return 0;
}

bool is_padded(const Slice& slice, const Rules& rules) {
  for (size_t i = 0; i < slice.slots.size(); ++i) {
    const Value& value = slice.values[0][i];
    if (value.marks_padding() && value.get_shape().size() == 2 &&
        rules.token_masks.matches(get_text(slice.slots[i].name)))
      return true;
  }
  return false;
}

double get_first_output_mean(const Slice& slice) {
  double mean = NAN;
  walk_nodes(
      slice.nodes, [](int32_t) {},
      [&](int32_t index) {
        const Node& node = slice.nodes[index];
        for (uint32_t i = node.first_slot;
             std::isnan(mean) && node.is_module() && i < node.first_slot + node.slot_count; ++i) {
          const Value& value = slice.values[0][i];
          if (slice.slots[i].section == Section::output && value.is_float_tensor() && value.has_field(known_mean)) {
            mean = value.stats.mean;
          }
        }
      });
  return mean;
}

}  // namespace

Symbol get_default_group() { return intern_list(std::array<int64_t, 1>{-1}); }

RankProfile build_rank_profile(const RankGraph& graph, const Rules& rules) {
  RankProfile profile{graph.task, graph.level, graph.last_call, graph.last_call_with_values};
  profile.merged_cp = graph.merged_cp;
  profile.properties = graph.properties;
  profile.recorder = graph.recorder;
  profile.is_empty = graph.slices.empty();
  profile.is_unfinished = graph.recorder.is_incomplete;
  profile.pipeline_group_id = graph.batch_group_id;
  for (const Slice& slice : graph.slices) {
    profile.has_modules = profile.has_modules || std::ranges::any_of(slice.nodes, &Node::is_module);
    profile.has_values |= !slice.slots.empty();
    profile.communicates |= !slice.messages.empty();
    profile.call_count += slice.nodes.size();
    profile.is_unfinished |= slice.is_unfinished;
    profile.chunk_count = std::max(profile.chunk_count, slice.pass.chunk + 1);
    profile.micro_batch_count = std::max(profile.micro_batch_count, slice.pass.micro_batch + 1);
    profile.has_backward |= slice.pass.backward && slice.pass.micro_batch != after_micro_batches;
    profile.pass_count += slice.pass.micro_batch != after_micro_batches;
  }
  profile.batch_sizes.resize(profile.micro_batch_count);
  profile.batch_means.assign(profile.micro_batch_count, NAN);
  for (const Slice& slice : graph.slices) {
    if (slice.pass == Pass{0, profile.chunk_count - 1, false}) {
      profile.sends_last_chunk_output = std::ranges::any_of(slice.messages, [&](const Message& message) {
        return message.operation == Operation::send && slice.nodes[message.node].parent == no_node;
      });
    }
    if (slice.pass.backward || slice.pass.chunk != 0 || slice.pass.micro_batch == after_micro_batches) continue;
    profile.batch_means[slice.pass.micro_batch] = get_first_output_mean(slice);
    profile.batch_sizes[slice.pass.micro_batch] = get_first_input_size(slice);
    profile.is_padded = profile.is_padded || (!profile.has_backward && is_padded(slice, rules));
    if (slice.pass.micro_batch != 0) continue;
    record_groups(slice, profile);
    record_values(slice, graph.rank, rules, profile);
  }
  std::ranges::sort(profile.weights);
  std::ranges::sort(profile.expert_weights);
  return profile;
}

}  // namespace rankdiff
