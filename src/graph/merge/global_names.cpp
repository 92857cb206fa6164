#include <algorithm>

#include "graph/merge/subgraph.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

constexpr int64_t max_path_index = 1 << 24;

int64_t parse_path_index(std::string_view component) {
  const int64_t number = parse_integer(component).value_or(-1);
  return number <= max_path_index ? number : -1;
}

struct IndexShift {
  int64_t layer = 0, expert = 0;
};

// Adds `shift` to the indices in a dotted name, except in its first `skip_count` components. The first number is the
// layer index; the first number after a component that matches rules.experts is the expert index.
Symbol shift_indices(Symbol dotted_name, IndexShift shift, size_t skip_count, const Rules& rules) {
  std::string text;
  bool in_experts = false, has_seen_layer = false, has_seen_expert = false;
  size_t component_index = 0;
  for (const std::string_view component : split(get_text(dotted_name), '.')) {
    if (component_index > 0) text += '.';
    const int64_t number = component_index++ < skip_count ? -1 : parse_path_index(component);
    if (number >= 0 && !std::exchange(in_experts ? has_seen_expert : has_seen_layer, true)) {
      text += std::to_string(number + (in_experts ? shift.expert : shift.layer));
    } else {
      text += component;
      in_experts = in_experts || rules.experts.matches(component);
    }
  }
  return intern(text);
}

// Counts the stem's leading components: the prefix, and the chunk index if the stem has one that the path lacks.
size_t count_prefix_components(const Node& node) {
  const auto count_indices = [](Symbol dotted_name) {
    return std::ranges::count_if(split(get_text(dotted_name), '.'),
                                 [](std::string_view component) { return parse_path_index(component) >= 0; });
  };
  return count_indices(node.name.stem) > count_indices(node.path) ? 2 : 1;
}

}  // namespace

GlobalNames::GlobalNames(std::span<const Slice> slices, const Layout& layout, const Rules& rules,
                         const OtherRun& other_run)
    : layout_(layout), rules_(rules), is_complete_(static_cast<size_t>(layout.pp) * layout.vpp) {
  for (const Slice& slice : slices) {
    is_complete_.resize(std::max<size_t>(is_complete_.size(), get_pipeline_position(slice, layout) + 1));
    if (!slice.pass.backward && is_complete_pass(slice)) is_complete_[get_pipeline_position(slice, layout)] = true;
  }
  first_gap_ = static_cast<int>(std::find(is_complete_.begin(), is_complete_.end(), false) - is_complete_.begin());
  if (is_complete_.size() == 1 && layout.ep == 1 && other_run.layout != nullptr) return;
  const auto extend_range = [](IndexRanges& ranges, size_t size, int index, int64_t number) {
    ranges.resize(size);
    ranges[index] = {std::min(ranges[index].min_index, number), std::max(ranges[index].max_index, number)};
  };
  for (const Slice& slice : slices) {
    const int position = get_pipeline_position(slice, layout), expert_rank = layout.get_expert_rank(slice.ranks[0]);
    for (const Node& node : slice.nodes) {
      if (!node.is_module() || node.name.backward) continue;
      const auto [layer, expert] = get_path_indices(node.path);
      // A stage may hold the layers of the other stages without calling them.
      if (layer.number >= 0 && !node.is_uncalled)
        extend_range(layers_[layer.container], is_complete_.size(), position, layer.number);
      if (expert.number >= 0)
        extend_range(experts_[combine_hashes(expert.container, position)], layout.ep, expert_rank, expert.number);
    }
  }
  if (first_gap_ < std::ssize(is_complete_) && !layers_.empty() && other_run.layout != nullptr) {
    infer_missing_layer_counts(other_run);
    if (!other_run.has_equal_layout) infer_offsets_from_weights(slices, other_run);
  }
}

// Infers the layer counts of missing stages. With equal layouts, they are copied from the other run's stages.
// Otherwise, the other run's total layer count lets the stages after the last gap be counted from the end.
void GlobalNames::infer_missing_layer_counts(const OtherRun& other_run) {
  const GlobalNames other(other_run.slices, *other_run.layout, rules_, {});
  const bool has_same_stages = other_run.has_equal_layout && other.is_complete_.size() == is_complete_.size();
  if (!has_same_stages && other.first_gap_ < std::ssize(other.is_complete_)) return;
  if (!has_same_stages)
    end_of_gaps_ = static_cast<int>(is_complete_.rend() - std::find(is_complete_.rbegin(), is_complete_.rend(), false));
  for (auto entry = layers_.begin(); entry != layers_.end(); ++entry) {
    IndexRanges& local_ranges = entry.value();
    const auto found = other.layers_.find(entry->first);
    if (found == other.layers_.end()) {
      if (!has_same_stages &&
          std::ranges::any_of(local_ranges.begin() + end_of_gaps_, local_ranges.end(), &IndexRange::starts_at_zero))
        end_of_gaps_ = static_cast<int>(local_ranges.size());
      continue;
    }
    const IndexRanges& other_ranges = found->second;
    if (has_same_stages) {
      for (size_t index = 0; index < local_ranges.size(); ++index) {
        if (!is_complete_[index] && other_ranges[index].max_index > local_ranges[index].max_index)
          local_ranges[index] = other_ranges[index];
      }
      continue;
    }
    int64_t missing_count = 0;
    for (const IndexRange& range : other_ranges)
      missing_count = has_local_indices(other_ranges) ? missing_count + range.get_count()
                                                      : std::max(missing_count, range.max_index + 1);
    for (const IndexRange& range : local_ranges) missing_count -= range.get_count();
    // Indices that are already global need no offset.
    if (missing_count > 0 &&
        std::ranges::any_of(local_ranges.begin() + end_of_gaps_, local_ranges.end(), &IndexRange::starts_at_zero))
      local_ranges[first_gap_] = {0, local_ranges[first_gap_].get_count() + missing_count - 1};
  }
}

GlobalNames::LayerWeights GlobalNames::collect_layer_weights(std::span<const Slice> slices) const {
  LayerWeights weights;
  for (const Slice& slice : slices) {
    for (const Node& node : slice.nodes) {
      const PathIndex layer = node.is_module() && !node.in_backward ? get_path_indices(node.path).layer : PathIndex{};
      for (uint32_t i = node.first_slot; layer.number >= 0 && i < node.first_slot + node.slot_count; ++i) {
        if (slice.slots[i].section != Section::parameter || slice.values[0][i].get_shape().size() < 2) continue;
        Statistics& extremes = weights[layer.container][{get_pipeline_position(slice, layout_), layer.number}];
        for (const std::vector<Value>& values : slice.values)
          extremes = {std::max(extremes.max, values[i].stats.max), std::min(extremes.min, values[i].stats.min)};
      }
    }
  }
  return weights;
}

// A stage between two gaps cannot be counted from either end. Its offset is the unique one at which the most layers
// have the same weight extremes as in the other run.
void GlobalNames::infer_offsets_from_weights(std::span<const Slice> slices, const OtherRun& other_run) {
  const GlobalNames other(other_run.slices, *other_run.layout, rules_, {});
  if (other.first_gap_ < std::ssize(other.is_complete_)) return;
  const LayerWeights other_weights = other.collect_layer_weights(other_run.slices);
  for (const auto& [container, local_layers] : collect_layer_weights(slices)) {
    std::map<int64_t, Statistics> other_layers;
    for (const auto& [layer_key, extremes] : get_or_default(other_weights, container, {}))
      other_layers[layer_key.second + other.get_layer_offset({container, layer_key.second}, layer_key.first)] =
          extremes;
    for (int position = 0; position < std::ssize(is_complete_); ++position) {
      if (!has_unknown_layer_indices(position)) continue;
      std::map<int64_t, int> votes;
      for (auto local_layer = local_layers.lower_bound({position, 0});
           local_layer != local_layers.lower_bound({position + 1, 0}); ++local_layer) {
        constexpr double drift_tolerance = 1e-3;
        for (const auto& [number, extremes] : other_layers) {
          if (std::abs(local_layer->second.max - extremes.max) + std::abs(local_layer->second.min - extremes.min) <
              drift_tolerance * extremes.max)
            ++votes[number - local_layer->first.second];
        }
      }
      const auto get_vote_count = [](const auto& vote) { return vote.second; };
      const auto best = std::ranges::max_element(votes, {}, get_vote_count);
      if (best != votes.end() && best->first >= 0 && std::ranges::count(votes, best->second, get_vote_count) == 1)
        offsets_by_weights_[combine_hashes(container, position)] = best->first;
    }
  }
}

const PathIndices& GlobalNames::get_path_indices(Symbol path) const {
  return get_or_compute(indices_, path, [&] {
    PathIndices indices;
    const std::string_view text = get_text(path);
    bool in_experts = false;
    for (const std::string_view component : split(text, '.')) {
      PathIndex& index = in_experts ? indices.expert : indices.layer;
      if (index.number >= 0 && in_experts) break;
      if (index.number < 0 && parse_path_index(component) >= 0) {
        index = {intern(text.substr(0, component.begin() - text.begin())), parse_path_index(component)};
      }
      in_experts = in_experts || rules_.experts.matches(component);
    }
    return indices;
  });
}

// True if `ranges` overlap or decrease. Global indices never do, so these are local to each stage or expert rank.
bool GlobalNames::has_local_indices(const IndexRanges& ranges) {
  int64_t max_seen_index = -1;
  for (const IndexRange& range : ranges) {
    if (range.max_index >= 0 && range.min_index <= max_seen_index) return true;
    max_seen_index = std::max(max_seen_index, range.max_index);
  }
  return false;
}

bool GlobalNames::has_unknown_layer_indices(int position) const {
  return position > first_gap_ && position < end_of_gaps_ &&
         std::ranges::any_of(
             layers_,
             [&](const auto& entry) {
               return entry.second[position].starts_at_zero() &&
                      !offsets_by_weights_.contains(combine_hashes(entry.first, position));
             });
}

int64_t GlobalNames::get_layer_offset(const PathIndex& layer, int position) const {
  const auto found = layer.number >= 0 ? layers_.find(layer.container) : layers_.end();
  if (const auto weight_offset = offsets_by_weights_.find(combine_hashes(layer.container, position));
      weight_offset != offsets_by_weights_.end())
    return weight_offset->second;
  if (found == layers_.end() || !has_local_indices(found->second)) return 0;
  int64_t offset = 0;
  for (int earlier_position = 0; earlier_position < position; ++earlier_position)
    offset += found->second[earlier_position].get_count();
  return offset;
}

int64_t GlobalNames::get_expert_offset(const PathIndex& expert, int position, int expert_rank) const {
  const auto found = expert.number >= 0 ? experts_.find(combine_hashes(expert.container, position)) : experts_.end();
  if (found == experts_.end() || (!has_local_indices(found->second) && found->second[expert_rank].min_index > 0))
    return 0;
  return expert_rank * (std::ranges::max(found->second, {}, &IndexRange::max_index).max_index + 1);
}

void GlobalNames::renumber_nodes(const Slice& slice, std::span<MergedNode> nodes) const {
  const int position = get_pipeline_position(slice, layout_), expert_rank = layout_.get_expert_rank(slice.ranks[0]);
  if (position == 0 && expert_rank == 0) return;
  // Cached, because every micro-batch has the same names.
  thread_local FlatMap<uint64_t, std::pair<Symbol, Symbol>> renamed_cache;
  for (MergedNode& node : nodes) {
    if (!node.has_own_module()) {
      if (node.parent != no_node) node.path = nodes[node.parent].path;
      continue;
    }
    const auto [layer, expert] = get_path_indices(node.path);
    const IndexShift shift = {get_layer_offset(layer, position), get_expert_offset(expert, position, expert_rank)};
    if (shift.layer == 0 && shift.expert == 0) continue;
    std::tie(node.name.stem, node.path) =
        get_or_compute(renamed_cache, combine_hashes(node.name.stem, node.path, shift.layer, shift.expert), [&] {
          return std::pair(shift_indices(node.name.stem, shift, count_prefix_components(node), rules_),
                           shift_indices(node.path, shift, 0, rules_));
        });
  }
}

}  // namespace rankdiff
