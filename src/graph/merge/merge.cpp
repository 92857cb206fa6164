#include "rankdiff/graph/merge/merge.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <ranges>
#include <set>

#include "graph/merge/subgraph.hpp"

namespace rankdiff {
namespace {

// Slices can be combined only if they have the same micro-batch and need the same renumbering.
auto get_deduplication_key(const Slice& slice, const Layout& layout) {
  const Coordinates coordinates = layout.get_coordinates(slice.ranks[0]);
  return std::tuple(coordinates.dp, slice.pass, coordinates.pp, layout.get_expert_rank(slice.ranks[0]),
                    slice.ends_program, slice.is_unfinished);
}

void add_slice_ranks(Slice& slice, Slice& other) {
  for (size_t i = 0; i < other.ranks.size(); ++i) {
    const auto insert_index = std::ranges::lower_bound(slice.ranks, other.ranks[i]) - slice.ranks.begin();
    slice.ranks.insert(slice.ranks.begin() + insert_index, other.ranks[i]);
    slice.values.insert(slice.values.begin() + insert_index, std::move(other.values[i]));
  }
  slice.messages.append_range(other.messages);
}

std::vector<uint32_t> compute_grid_cells(const Slice& slice, uint32_t micro_batch_index, const Layout& layout) {
  std::vector<uint32_t> cells;
  cells.reserve(slice.ranks.size());
  for (const int32_t rank : slice.ranks) {
    const Coordinates coordinates = layout.get_coordinates(rank);
    cells.push_back((micro_batch_index * layout.cp + coordinates.cp) * layout.tp + coordinates.tp);
  }
  return cells;
}

Subgraph create_subgraph(const Slice& slice, uint32_t micro_batch_index, int position, std::span<const uint32_t> cells,
                         SlotTable& table) {
  const auto first_slot = static_cast<uint32_t>(table.slots.size());
  const size_t first_member = table.members.size(), width = table.dense.size();
  for (size_t i = 0; i < slice.slots.size(); ++i) {
    table.slots.push_back(
        {slice.slots[i].name, slice.slots[i].section, static_cast<uint32_t>(first_member + i * width)});
  }
  table.members.resize(first_member + slice.slots.size() * width);
  for (size_t r = 0; r < slice.ranks.size(); ++r) {
    const size_t cell = first_member + cells[r];
    for (size_t i = 0; i < slice.slots.size(); ++i)
      table.members[cell + i * width] = {&slice.values[r][i], slice.ranks[r]};
  }
  Subgraph subgraph{.messages = slice.messages, .is_complete = is_complete_pass(slice)};
  const Symbol ranks = intern_list(std::ranges::to<std::vector<int64_t>>(slice.ranks));
  subgraph.nodes.reserve(slice.nodes.size());
  for (const Node& node : slice.nodes) {
    subgraph.nodes.push_back({node, node.name.stem, ranks, position, 1, static_cast<uint16_t>(micro_batch_index)});
    subgraph.nodes.back().first_slot += first_slot;
  }
  if (slice.ends_program) {
    for (const int32_t rank : slice.ranks)
      subgraph.last_nodes.emplace_back(rank, static_cast<int32_t>(slice.nodes.size()) - 1);
  }
  return subgraph;
}

// Detects tied weights by value: a module of the first stage and one of the last stage hold the same matrix.
void find_tied_gradients(MergedGraph& graph, int last_position) {
  const SlotTable& table = graph.table;
  FlatMap<uint64_t, uint64_t> first_stage_weights;
  std::vector<std::pair<uint64_t, uint64_t>> tied_weight_keys;
  FlatMap<uint64_t, uint32_t> gradients;
  // A pipeline must add the gradients of its two copies when it reduces them.
  std::vector gradient_sections = {Section::gradient};
  if (last_position == 0)
    gradient_sections.append_range(std::array{Section::reduced_gradient, Section::final_gradient});
  for (const MergedNode& node : graph.nodes) {
    if (node.is_api() || node.is_recomputed || node.is_uncalled ||
        (node.position != 0 && node.position != last_position))
      continue;
    for (const MergedSlot& slot : table.get_slots(node)) {
      const bool is_gradient = std::ranges::contains(gradient_sections, slot.section);
      if (slot.section != Section::parameter && !is_gradient) continue;
      const Value& value = table.get_first_value(slot);
      if (value.get_shape().size() < 2) continue;
      const uint64_t key = compute_weight_key(node, slot);
      const uint64_t weight = combine_hashes(compute_fingerprint(value), std::bit_cast<uint64_t>(value.stats.mean));
      if (is_gradient) {
        gradients[combine_hashes(key, slot.section)] = &slot - table.slots.data();
      } else if (const uint64_t first = get_or_default(first_stage_weights, weight, key); first != key) {
        tied_weight_keys.emplace_back(first, key);
      } else if (node.position == 0 && value.known_fields != 0 && !value.is_constant() && !node.in_experts) {
        first_stage_weights.try_emplace(weight, key);
      }
    }
  }
  const auto is_forward_module = [](const MergedNode& node) { return node.is_module() && !node.in_backward; };
  const auto last_module = std::find_if(graph.nodes.rbegin(), graph.nodes.rend(), is_forward_module);
  graph.may_have_unrecorded_tied_weight =
      last_position > 0 && last_module != graph.nodes.rend() && last_module->slot_count == 0;
  for (const auto& [keys, section] : std::views::cartesian_product(tied_weight_keys, gradient_sections)) {
    const uint64_t first = combine_hashes(keys.first, section), last = combine_hashes(keys.second, section);
    // Identical gradients mean that two modules share one parameter, and each recorded the complete gradient.
    if (gradients.contains(first) && gradients.contains(last) &&
        !are_identical(table.get_first_value(table.slots[gradients[first]]),
                       table.get_first_value(table.slots[gradients[last]])))
      graph.tied_gradients.emplace_back(gradients[first], gradients[last]);
  }
}

// Removes the node of an uncalled module if another rank calls that module, or an earlier stage has such a node.
void remove_redundant_uncalled_modules(std::vector<Subgraph>& forward_stages) {
  auto all_nodes = forward_stages | std::views::transform(&Subgraph::nodes) | std::views::join;
  if (std::ranges::none_of(all_nodes, [](const Node& node) { return node.is_uncalled; })) return;
  FlatSet<Symbol> paths;
  for (const MergedNode& node : all_nodes) {
    if (node.is_module() && !node.is_uncalled) paths.insert(node.path);
  }
  for (Subgraph& stage : forward_stages) {
    Subgraph pruned{.is_complete = stage.is_complete};
    std::vector<int32_t> new_indices;
    for (MergedNode node : stage.nodes) {
      if (node.parent != no_node) node.parent = new_indices[node.parent];
      if (!node.is_uncalled || paths.insert(node.path).second) pruned.nodes.push_back(node);
      new_indices.push_back(static_cast<int32_t>(pruned.nodes.size()) - 1);
    }
    set_subtree_ends(pruned.nodes);
    pruned.copy_references(stage, new_indices);
    std::erase_if(pruned.last_nodes, [](const auto& last_node) { return last_node.second == no_node; });
    stage = std::move(pruned);
  }
}

// The parts of a merged graph, in their order.
enum Phase : uint8_t { forward_phase, backward_phase, final_phase };

Phase get_phase(const Pass& pass) {
  return pass.micro_batch == after_micro_batches ? final_phase : pass.backward ? backward_phase : forward_phase;
}

// True if a rank of the replicas of `micro_batch_keys` has no forward pass at one of the pipeline positions.
bool lacks_forward_pass(const std::vector<Slice>& slices, const std::vector<MicroBatchKey>& micro_batch_keys,
                        const Layout& layout, int position_count) {
  std::set<std::pair<int, int>> ranks_and_chunks;
  for (const Slice& slice : slices) {
    if (get_phase(slice.pass) != forward_phase) continue;
    for (const int32_t rank : slice.ranks) ranks_and_chunks.emplace(rank, slice.pass.chunk);
  }
  const auto replicas = micro_batch_keys | std::views::transform(&MicroBatchKey::replica) | std::ranges::to<std::set>();
  return ranks_and_chunks.size() < replicas.size() * position_count * layout.cp * layout.tp;
}

}  // namespace

void deduplicate_slices(std::vector<Slice>& slices, const Layout& layout) {
  std::ranges::sort(
      slices, {}, [&](const Slice& slice) { return std::pair(get_deduplication_key(slice, layout), slice.ranks[0]); });
  std::vector<Slice> unique_slices;
  for (size_t i = 0, key_begin = 0; i < slices.size(); ++i) {
    Slice& slice = slices[i];
    if (!unique_slices.empty() &&
        get_deduplication_key(unique_slices.back(), layout) != get_deduplication_key(slice, layout))
      key_begin = unique_slices.size();
    const auto duplicate = std::find_if(
        unique_slices.begin() + static_cast<ptrdiff_t>(key_begin), unique_slices.end(),
        [&](const Slice& candidate) { return candidate.nodes == slice.nodes && candidate.slots == slice.slots; });
    if (duplicate != unique_slices.end()) {
      add_slice_ranks(*duplicate, slice);
    } else {
      unique_slices.push_back(std::move(slice));
    }
  }
  for (Slice& slice : unique_slices) std::ranges::stable_sort(slice.messages, {}, &Message::rank);
  slices = std::move(unique_slices);
}

MergedGraph merge_slices(const std::vector<Slice>& slices, const std::vector<MicroBatchKey>& micro_batch_keys,
                         const Layout& layout, const Rules& rules, const OtherRun& other_run) {
  MergedGraph graph;
  if (slices.empty()) return graph;
  SlotTable& table = graph.table;
  table.dense = {static_cast<uint32_t>(micro_batch_keys.size()), static_cast<uint32_t>(layout.cp),
                 static_cast<uint32_t>(layout.tp)};
  const uint32_t etp = table.dense.size() % layout.etp == 0 ? layout.etp : layout.tp;
  table.experts = {1, table.dense.size() / etp, etp};

  std::multimap<uint32_t, const Slice*> slices_by_micro_batch;
  size_t slot_count = 0, member_count = 0, node_count = 0;
  int chunk_count = 1;
  for (const Slice& slice : slices) {
    const MicroBatchKey micro_batch = {layout.get_coordinates(slice.ranks[0]).dp, slice.pass.micro_batch};
    slices_by_micro_batch.emplace(std::ranges::find(micro_batch_keys, micro_batch) - micro_batch_keys.begin(), &slice);
    slot_count += slice.slots.size();
    member_count += slice.slots.size() * slice.ranks.size();
    node_count += slice.nodes.size();
    chunk_count = std::max(chunk_count, slice.pass.chunk + 1);
    graph.has_modules = graph.has_modules || std::ranges::any_of(slice.nodes, &Node::is_module);
    graph.has_api_calls = graph.has_api_calls || std::ranges::any_of(slice.nodes, &Node::is_api);
    graph.is_partial |= slice.is_unfinished;
  }
  table.slots.reserve(slot_count + 64);
  table.members.reserve(member_count);

  const int position_count = layout.pp * std::max(chunk_count, graph.has_modules ? layout.vpp : 1);
  const GlobalNames names(slices, layout, rules, other_run);
  std::array<std::vector<Subgraph>, final_phase + 1> stages_by_phase;
  stages_by_phase.fill(std::vector<Subgraph>(position_count));
  std::array<size_t, final_phase + 1> filled_cell_counts{};
  for (const auto& [micro_batch, slice] : slices_by_micro_batch) {
    const int position = get_pipeline_position(*slice, layout);
    if (!other_run.has_equal_layout && names.has_unknown_layer_indices(position)) {
      graph.unnumbered_ranks.append_range(slice->ranks);
      graph.is_partial = true;
      continue;
    }
    const Phase phase = get_phase(slice->pass);
    filled_cell_counts[phase] += slice->ranks.size();
    const std::vector<uint32_t> cells = compute_grid_cells(*slice, micro_batch, layout);
    Subgraph& stage = stages_by_phase[phase][phase == backward_phase ? position_count - 1 - position : position];
    if (stage.nodes.empty()) {
      stage = create_subgraph(*slice, micro_batch, position, cells, table);
      names.renumber_nodes(*slice, stage.nodes);
      continue;
    }
    SlotTable local_table;
    local_table.dense.inner = local_table.experts.inner = cells.size();
    std::vector<uint32_t> identity_cells(cells.size());
    std::ranges::iota(identity_cells, 0);
    Subgraph subgraph = create_subgraph(*slice, micro_batch, position, identity_cells, local_table);
    names.renumber_nodes(*slice, subgraph.nodes);
    stage = merge_subgraphs(stage, table, subgraph, local_table, cells);
  }
  const auto is_missing = [](const Subgraph& stage) { return stage.nodes.empty(); };
  remove_redundant_uncalled_modules(stages_by_phase[forward_phase]);
  // In a whole step, the replicas may have different micro-batches, and not every micro-batch has a backward pass.
  const bool is_whole_step = micro_batch_keys.front().micro_batch != after_micro_batches &&
                             micro_batch_keys.back().micro_batch == after_micro_batches;
  graph.is_partial |= is_whole_step && lacks_forward_pass(slices, micro_batch_keys, layout, position_count);
  Subgraph joined;
  joined.nodes.reserve(node_count);
  for (const auto& [stages, filled_cell_count] : std::views::zip(stages_by_phase, filled_cell_counts)) {
    if (std::ranges::all_of(stages, is_missing)) continue;
    graph.is_partial |= !is_whole_step && (filled_cell_count < stages.size() * table.dense.size() ||
                                           (graph.has_modules && !std::ranges::all_of(stages, &Subgraph::is_complete)));
    join_stages(stages, table, joined);
  }
  set_subtree_ends(joined.nodes);
  graph.nodes = std::move(joined.nodes);
  graph.messages = std::move(joined.messages);
  graph.last_nodes = std::move(joined.last_nodes);
  graph.has_recomputation = std::ranges::any_of(graph.nodes, [](const Node& node) { return node.is_recomputed; });
  find_tied_gradients(graph, position_count - 1);
  return graph;
}

}  // namespace rankdiff
