#pragma once

#include <map>
#include <set>
#include <vector>

#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/rules.hpp"
#include "rankdiff/report/html_rows.hpp"
#include "rankdiff/report/layers.hpp"
#include "rankdiff/report/replicas.hpp"

namespace rankdiff {

// The nodes of one step, replica and micro-step, which the page shows together.
struct HtmlMicroStep {
  int32_t step = 0, replica = 0, micro_step = 0;
  uint64_t first_row = 0, row_count = 0;
  uint64_t origin_count = 0, error_count = 0, warning_count = 0, unmatched_count = 0, overflow_count = 0,
           unjudged_count = 0, inferred_match_count = 0;
  std::set<int> replicas;  // `replica` and the replicas that share its experts
};

// One heat map cell: the nodes of one layer and direction that have the same grade on the same ranks.
struct HeatCell {
  enum class Grade : uint8_t { pass, warning, inherited, origin };

  Symbol layer{}, ranks{};
  Direction direction = Direction::forward;
  Grade grade = Grade::pass;
  // The first such node; for Grade::pass, the one with the largest error. no_row if the cell only marks ranks that
  // a finding does not blame.
  int64_t row = no_row;
  float error_ratio = -1;  // error / tolerance of that node
};

// Aggregates over all nodes of a result, including those omitted from the page.
class HtmlOverview : public LayerIndex {
 public:
  // Reads the nodes table once, in batches.
  HtmlOverview(const ResultFile& result, HtmlRowReader& rows);

  const std::vector<HtmlMicroStep>& get_micro_steps() const { return micro_steps_; }
  size_t find_micro_step_index(uint64_t row) const;
  const std::vector<HeatCell>& get_heat_cells(int step) const { return heat_cells_by_step_.at(step); }
  // Returns the golden run's module path if `node` is a module of both runs, else an empty Symbol.
  Symbol get_golden_module(const NodeRow& node) const;

 private:
  void count_node(const NodeRow& node, uint64_t row);
  void resolve_golden_module_paths(const Rules& rules);
  void add_to_heat_map(const NodeRow& node, uint32_t row);
  void add_cell(int step, const HeatCell& cell);

  std::vector<HtmlMicroStep> micro_steps_;
  std::map<int, std::vector<HeatCell>> heat_cells_by_step_;
  FlatMap<uint64_t, size_t> cell_indices_;
  ReplicaIndex replicas_;
  Symbol last_ranks_{};                     // rank list whose replicas were last added to the current micro-step
  FlatMap<Symbol, Symbol> golden_modules_;  // golden node name -> module path
};

}  // namespace rankdiff
