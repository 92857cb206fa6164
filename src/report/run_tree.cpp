#include "report/run_tree.hpp"

#include <algorithm>
#include <charconv>
#include <map>

#include "rankdiff/trace/graph_search.hpp"

namespace rankdiff {
namespace {

CallName get_call_name(const NodeRow& node, Side side) {
  const NodeSide& side_data = node.sides[side];
  const std::string_view pattern = get_text(side_data.name);
  if (node.kind == NodeKind::update)
    return {intern(pattern.substr(0, pattern.rfind(".update."))), side_data.call, NodeKind::update};
  if (node.kind != NodeKind::collection) return parse_call_name(side_data.format_full_name());
  return {intern(pattern.substr(0, pattern.rfind('.'))), side_data.call, NodeKind::collection};
}

CallName to_forward_name(const CallName& name) {
  return name.backward && name.kind != NodeKind::gradient ? name.get_counterpart() : name;
}

std::map<int32_t, int32_t> get_first_rank_per_replica(const Tables& tables) {
  std::map<int32_t, int32_t> ranks;
  for (const RankRow& row : tables.ranks) {
    if (row.side == target_side) ranks.try_emplace(row.dp, row.rank);
  }
  if (ranks.empty()) ranks[0] = 0;
  return ranks;
}

// Assigns unique call names. A forward and a backward call are paired by recorded stem, counter and first rank.
class CallNameAllocator {
 public:
  void reserve_counter(Symbol stem, int32_t call) {
    int32_t& next_counter = next_counters_[stem];
    next_counter = std::max(next_counter, call + 1);
  }

  CallName allocate_name(const CallName& recorded, Symbol stem, int rank, int32_t micro_step) {
    CallName name = {stem, recorded.counter, recorded.kind, recorded.backward};
    const uint64_t pair_key = combine_hashes(to_forward_name(recorded).get_key(), rank, micro_step),
                   module_key = combine_hashes(stem, micro_step);
    const bool is_backward_call = name.backward && name.kind != NodeKind::gradient;
    // A module that spans model chunks has the first chunk's name in the forward pass, and the last one's in the
    // backward pass.
    const int32_t first_call = name.kind == NodeKind::module ? get_or_default(first_calls_, module_key, -1) : -1;
    if (const int32_t call = is_backward_call ? get_or_default(counters_, pair_key, first_call) : -1; call >= 0) {
      name.counter = call;
      if (try_reserve_name(name)) return name;
    }
    while (!try_reserve_name(to_forward_name(name)) || (is_backward_call && !try_reserve_name(name)))
      name.counter = next_counters_[stem]++;
    if (!is_backward_call) counters_.try_emplace(pair_key, name.counter);
    if (!name.backward && name.kind == NodeKind::module) first_calls_.try_emplace(module_key, name.counter);
    return name;
  }

  // Returns false if `name` is already in use. Compares the formatted text, because a scope can have any name.
  bool try_reserve_name(const CallName& name) { return used_names_.insert(format_name(name)).second; }

 private:
  tsl::robin_set<std::string> used_names_;
  FlatMap<Symbol, int32_t> next_counters_;
  FlatMap<uint64_t, int32_t> counters_, first_calls_;
};

}  // namespace

std::vector<ReplicaRows> group_rows_by_replica(const Tables& tables) {
  // If the golden run has more replicas, the rows of the extra ones are assigned to the target's first replica.
  const std::map<int32_t, int32_t> first_ranks = get_first_rank_per_replica(tables);
  std::map<std::pair<int32_t, int32_t>, std::vector<uint32_t>> groups;
  for (uint32_t row = 0; row < tables.nodes.size(); ++row) {
    const NodeRow& node = tables.nodes[row];
    groups[{node.step, first_ranks.contains(node.replica) ? node.replica : first_ranks.begin()->first}].push_back(row);
  }
  std::vector<ReplicaRows> replicas;
  for (auto& [key, rows] : groups) {
    // Compare as unsigned, so that micro-step -1 (after the last micro-batch) sorts last.
    std::ranges::stable_sort(rows, {},
                             [&](uint32_t row) { return static_cast<uint32_t>(tables.nodes[row].micro_step); });
    replicas.push_back({key.first, key.second, first_ranks.at(key.second), std::move(rows)});
  }
  return replicas;
}

int get_first_rank(Symbol ranks) {
  int rank = 0;
  std::from_chars(get_text(ranks).begin(), get_text(ranks).end(), rank);
  return rank;
}

RunTree::RunTree(const Tables& tables, const ReplicaRows& replica, Side side, const StemMapper& map_stem)
    : calls_{{.name = {intern("DefaultModel")}}} {
  collect_calls(tables, replica, side);
  sort_in_preorder(tables, side);
  assign_unique_names(tables, side, map_stem);
}

void RunTree::collect_calls(const Tables& tables, const ReplicaRows& replica, Side side) {
  FlatMap<uint64_t, int32_t> seen;
  for (const uint32_t row : replica.rows) {
    const NodeRow& node = tables.nodes[row];
    const NodeSide& side_data = node.sides[side];
    if (!side_data.exists()) continue;
    // Merge the `optimizer` scopes of all stages into one call.
    const bool is_bare_scope = node.kind == NodeKind::scope && node.slot_count == 0;
    const uint64_t key =
        combine_hashes(side_data.name, side_data.call, is_bare_scope ? Symbol{} : side_data.ranks, node.micro_step);
    const auto [entry, is_new] = seen.try_emplace(key, static_cast<int32_t>(calls_.size()));
    if (is_new) calls_.push_back({.name = get_call_name(node, side), .row = row, .worst_row = row});
    int64_t& worst = calls_[entry->second].worst_row;
    const float worst_index = tables.nodes[worst].precision_index;
    if (node.precision_index > (std::isnan(worst_index) ? -1 : worst_index)) worst = row;
    call_by_row_[row] = entry->second;
  }
}

void RunTree::sort_in_preorder(const Tables& tables, Side side) {
  std::vector<Edge> edges;
  for (int32_t call = 1; call < std::ssize(calls_); ++call) {
    const NodeRow& node = tables.nodes[calls_[call].row];
    int64_t ancestor = side == target_side ? node.parent : node.golden_parent;
    while (ancestor != no_row && find_call(ancestor) == no_node) ancestor = tables.nodes[ancestor].parent;
    calls_[call].parent = ancestor == no_row ? 0 : find_call(ancestor);
    edges.emplace_back(calls_[call].parent, call);
  }
  std::vector<int32_t> new_indices(calls_.size(), no_node);
  std::vector<Call> ordered;
  for (const int32_t call : compute_preorder(static_cast<int32_t>(calls_.size()), edges, 0)) {
    new_indices[call] = static_cast<int32_t>(ordered.size());
    ordered.push_back(calls_[call]);
    if (call > 0) ordered.back().parent = new_indices[calls_[call].parent];
  }
  for (auto entry = call_by_row_.begin(); entry != call_by_row_.end(); ++entry)
    entry.value() = new_indices[entry->second];
  calls_ = std::move(ordered);
  set_subtree_ends(calls_);
}

void RunTree::assign_unique_names(const Tables& tables, Side side, const StemMapper& map_stem) {
  CallNameAllocator name_allocator;
  name_allocator.try_reserve_name(calls_[0].name);
  std::vector<Symbol> stems(calls_.size());
  for (size_t i = 1; i < calls_.size(); ++i) {
    stems[i] = map_stem(calls_[i].name, tables.nodes[calls_[i].row].sides[side]);
    name_allocator.reserve_counter(stems[i], calls_[i].name.counter);
  }
  for (size_t i = 1; i < calls_.size(); ++i) {
    const NodeRow& node = tables.nodes[calls_[i].row];
    calls_[i].name =
        name_allocator.allocate_name(calls_[i].name, stems[i], get_first_rank(node.sides[side].ranks), node.micro_step);
  }
}

}  // namespace rankdiff
