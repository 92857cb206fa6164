#pragma once

#include <algorithm>
#include <climits>
#include <map>
#include <vector>

#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/rules.hpp"
#include "rankdiff/graph/merge/merge.hpp"

namespace rankdiff {

// Calls that are being merged into a MergedGraph. Their slots are already in the graph's SlotTable.
struct Subgraph {
  std::vector<MergedNode> nodes;
  std::vector<Message> messages;
  std::vector<std::pair<int32_t, int32_t>> last_nodes;
  bool is_complete = false;  // true if at least one rank completed the pass

  // Copies the messages and last nodes of `other`, mapping its node index i to new_indices[i].
  void copy_references(const Subgraph& other, const std::vector<int32_t>& new_indices) {
    for (Message message : other.messages) {
      message.node = new_indices[message.node];
      messages.push_back(message);
    }
    for (const auto& [rank, node] : other.last_nodes) last_nodes.emplace_back(rank, new_indices[node]);
  }
};

inline int get_pipeline_position(const Slice& slice, const Layout& layout) {
  return slice.pass.chunk * layout.pp + layout.get_coordinates(slice.ranks[0]).pp;
}

// True if the rank completed this pass. False for a rank that has only received its input.
inline bool is_complete_pass(const Slice& slice) {
  return !slice.is_unfinished && std::ranges::any_of(slice.nodes, &Node::is_module);
}

// A numeric component of a module path, and the path prefix before it: ("layers.", 3) for "layers.3.mlp".
struct PathIndex {
  Symbol container{};
  int64_t number = -1;
};
struct PathIndices {
  PathIndex layer, expert;
};

// Converts layer and expert indices to global ones if each stage or expert rank counts from 0.
class GlobalNames {
 public:
  GlobalNames(std::span<const Slice> slices, const Layout& layout, const Rules& rules, const OtherRun& other_run);

  // True if missing stages make the number of layers before pipeline position `position` unknown.
  bool has_unknown_layer_indices(int position) const;
  // Renumbers the names and paths of `nodes`, which were created from `slice`.
  void renumber_nodes(const Slice& slice, std::span<MergedNode> nodes) const;

 private:
  struct IndexRange {
    int64_t min_index = INT64_MAX, max_index = -1;

    bool starts_at_zero() const { return min_index == 0; }
    // Some models count their layers from 1.
    int64_t get_count() const { return max_index < 0 ? 0 : max_index + 1 - std::min<int64_t>(min_index, 1); }
  };
  using IndexRanges = std::vector<IndexRange>;  // by pipeline position, or by expert rank

  const PathIndices& get_path_indices(Symbol path) const;
  void infer_missing_layer_counts(const OtherRun& other_run);
  // Max and Min of each layer's weight matrices, by container and then by (position, layer index).
  using LayerWeights = FlatMap<Symbol, std::map<std::pair<int, int64_t>, Statistics>>;
  LayerWeights collect_layer_weights(std::span<const Slice> slices) const;
  void infer_offsets_from_weights(std::span<const Slice> slices, const OtherRun& other_run);
  static bool has_local_indices(const IndexRanges& ranges);
  int64_t get_layer_offset(const PathIndex& layer, int position) const;
  int64_t get_expert_offset(const PathIndex& expert, int position, int expert_rank) const;

  const Layout& layout_;
  const Rules& rules_;
  std::vector<bool> is_complete_;  // by position: true if all its layers were recorded
  int first_gap_ = 0;              // first incomplete position; later ones cannot be counted from the first stage
  int end_of_gaps_ = INT_MAX;      // positions from this one on were counted backwards from the last stage
  FlatMap<Symbol, IndexRanges> layers_;
  FlatMap<uint64_t, IndexRanges> experts_;
  FlatMap<uint64_t, int64_t> offsets_by_weights_;  // by container and position
  mutable FlatMap<Symbol, PathIndices> indices_;
};

Symbol merge_rank_lists(Symbol first, Symbol second);

// Returns the union of the calls of two groups of ranks at one pipeline position. The slots of `second` are in
// `local_table`, whose members are only its own ranks. `cells` holds the indices of those ranks in the grid of `table`.
Subgraph merge_subgraphs(const Subgraph& first, SlotTable& table, const Subgraph& second, const SlotTable& local_table,
                         std::span<const uint32_t> cells);

// Appends one direction's `stages` to `joined`. They must be in data flow order; a missing stage has no nodes.
void join_stages(const std::vector<Subgraph>& stages, SlotTable& table, Subgraph& joined);

}  // namespace rankdiff
