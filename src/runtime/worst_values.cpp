#include "runtime/worst_values.hpp"

#include <algorithm>
#include <set>

#include "rankdiff/analysis/result/module_layers.hpp"
#include "rankdiff/runtime/archive.hpp"

namespace rankdiff {
namespace {

// Ignores a `value` that is NaN.
void update_max(double& worst, double value) { worst = value > worst ? value : worst; }

float decode_no_value(double value) { return value < 0 ? NAN : static_cast<float>(value); }

}  // namespace

WorstValues::WorstValues(const Runs& runs) : runs_(runs) {
  for (size_t side = 0; side < std::min(runs.get_run_count(), ranks_.size()); ++side)
    ranks_[side].assign(runs.get_layout(side).rank_count, no_value);
}

void WorstValues::add_work_item(const Match& match, const Classification& classification, const Tables& tables) {
  std::array<FlatMap<Symbol, double>, 2> groups;  // by list of ranks
  const std::lock_guard lock(mutex_);
  for (int32_t row = 0; row < std::ssize(tables.nodes); ++row) {
    const NodeRow& node = tables.nodes[row];
    if (node.kind == NodeKind::collection) continue;
    WorstMetrics& module = modules_[node.module];
    update_max(module.precision_index, node.precision_index);
    if (!is_judged(node.status)) continue;
    update_max(module.error_ratio, node.error / node.tolerance);
    for (const Side side : {target_side, golden_side}) {
      const MergedNode* side_node = match.get_node(row, side);
      if (side_node == nullptr) continue;
      const Symbol blamed = side == target_side ? classification.rows[row].faulty_ranks : Symbol{};
      update_max(groups[side][side_node->ranks], is_empty(blamed) ? node.precision_index : 0);
      if (!is_empty(blamed)) update_max(groups[side][blamed], node.precision_index);
    }
  }
  for (const Side side : {target_side, golden_side}) {
    for (const auto& [ranks, index] : groups[side]) {
      for (const int64_t rank : get_list(ranks)) update_max(ranks_[side][rank], index);
    }
  }
}

void WorstValues::add_error(Symbol module, std::span<const int> target_ranks) {
  const std::lock_guard lock(mutex_);
  modules_[module].precision_index = 1;
  for (const int rank : target_ranks) ranks_[target_side][rank] = 1;
}

void WorstValues::record_last_call(Side side, int rank, std::string_view call) {
  last_calls_[side][rank] = intern(call);
}

Tables WorstValues::reduce_to_tables(Cluster& cluster, const std::vector<StoppedRank>& stopped) {
  std::vector<Symbol> local_modules;
  for (const auto& [module, worst] : modules_) local_modules.push_back(module);
  std::set<std::string_view> names;
  for (const std::string& message : cluster.gather_all(pack(local_modules))) {
    for (const Symbol module : unpack<std::vector<Symbol>>(message)) names.insert(get_text(module));
  }
  std::vector<double> values;
  for (const std::string_view name : names) {
    const WorstMetrics worst = modules_[intern(name)];
    values.insert(values.end(), {worst.precision_index, worst.error_ratio});
  }
  cluster.reduce_max(values);
  Tables tables;
  for (const std::string_view name : names) {
    const size_t offset = 2 * tables.modules.size();
    tables.modules.push_back({intern(name), decode_no_value(values[offset]), decode_no_value(values[offset + 1])});
  }
  assign_layers(tables.modules);
  std::set<RankOfSide> stopped_ranks;
  for (const StoppedRank& stopped_rank : stopped) stopped_ranks.insert({stopped_rank.side, stopped_rank.rank});
  for (const Side side : {target_side, golden_side}) {
    if (side >= runs_.get_run_count()) continue;
    cluster.reduce_max(ranks_[side]);
    const Layout& layout = runs_.get_layout(side);
    for (const int rank : runs_.get_selected_ranks(side)) {
      const Coordinates coordinates = runs_.is_single_rank_job() ? Coordinates{} : layout.get_coordinates(rank);
      tables.ranks.push_back({rank, coordinates.tp, coordinates.cp, coordinates.dp, coordinates.pp,
                              layout.get_expert_rank(rank), decode_no_value(ranks_[side][rank]),
                              last_calls_[side][rank], side,
                              stopped_ranks.contains({side, rank}) ? OptionalBool::yes : OptionalBool::no});
    }
  }
  return tables;
}

}  // namespace rankdiff
