#pragma once

#include <deque>

#include "rankdiff/analysis/align/run.hpp"
#include "rankdiff/graph/match/node_links.hpp"

namespace rankdiff {

// The runs' data for one work item: one micro-batch through all stages, or several micro-batches that share experts.
struct ComparisonInput {
  const Rules* rules = nullptr;
  int step = 0;
  std::vector<Run> runs;  // by Side

  bool has_golden() const { return runs.size() > 1; }
  bool has_baseline() const { return runs.size() > 2; }
  // Returns the target side, followed by the golden side if there is a golden run.
  std::span<const Side> get_sides() const {
    static constexpr std::array both_sides = {target_side, golden_side};
    return {both_sides.data(), has_golden() ? both_sides.size() : 1};
  }
  const Layout& get_layout(Side side) const { return *runs[side].layout; }
  // True if both runs shard each tensor in the same way, so that they can be compared rank by rank.
  bool has_same_sharding() const;
  bool has_equal_layouts() const;
  // True if the target or the golden run recorded no modules.
  bool lacks_modules() const;
};

inline constexpr uint32_t no_link = UINT32_MAX;

// A pair of corresponding slots of the two runs, or a slot that only one run has.
struct Link {
  std::array<Operand, 2> operands;
  std::array<SlotOfNode, 2> locations;  // the first piece, if an operand has several
  uint32_t returned_bias = no_link;     // link of the bias that one run returns for the caller to add to this output
  Symbol name{};
  int32_t row = 0;
  uint32_t weight = no_link;  // for a gradient, the link of its weight
  Section section = Section::input;
  bool is_ignored = false;
  bool is_pooled = false;       // an operand consists of several slots
  bool is_placeholder = false;  // the slot is compared in another link

  bool is_paired() const { return operands[target_side].exists() && operands[golden_side].exists(); }
  // Returns target_side if the target has the slot, or else golden_side.
  Side get_side() const { return operands[target_side].exists() ? target_side : golden_side; }
  const Value& get_value() const { return operands[get_side()].get_value(); }
};

// Index range of a row's links: its inputs and parameters, then, from first_result, its outputs and gradients.
struct RowLinks {
  uint32_t first = 0, first_result = 0, end = 0;
  Basis basis = Basis::none;
  bool has_same_slot_names = false;  // both calls have the same parameter and result slot names
  bool is_fused = false;             // its weights are compared in another row
};

// The correspondence between the two runs. Rows and links become the nodes and slots of the result file.
struct Match {
  const ComparisonInput* input = nullptr;
  NodeLinks nodes;
  std::vector<Row> rows;
  std::vector<RowLinks> row_links;
  std::vector<Link> links;
  std::array<std::vector<int32_t>, 2> row_by_node;
  std::array<std::vector<uint32_t>, 2> link_by_slot;  // the first link, if a repeated call adds more
  std::vector<Operand> baseline_operands;             // by link, if there is a baseline
  std::deque<std::vector<Member>> pooled_members;
  std::deque<Value> pooled_values;

  // True if the runs come from different code bases, which may differ in module structure, shapes and conventions.
  bool is_different_code_base = false;

  const Run& get_run(Side side) const { return input->runs[side]; }
  // True if both runs have the same code base and the same layout.
  bool has_equal_layouts() const {
    return input->has_golden() && input->has_equal_layouts() && !is_different_code_base;
  }
  const MergedNode* get_node(int32_t row, Side side) const {
    const int32_t index = rows[row].get_node(side);
    return index == no_node ? nullptr : &get_run(side).graph.nodes[index];
  }
  // Returns the target's node, or else the golden run's. Returns null for a row that only groups top-level API calls.
  const MergedNode* get_node(int32_t row) const {
    return get_node(row, rows[row].target != no_node ? target_side : golden_side);
  }
  const MergedNode& get_node(const Link& link, Side side) const {
    return get_run(side).graph.nodes[link.locations[side].node];
  }
  Role get_role(const Link& link, Side side) const {
    return link.operands[side].exists() ? get_run(side).roles[link.locations[side].slot] : Role{};
  }
  // True if `link` is the output of a matmul or convolution, or of a module with a float input and a weight matrix.
  bool is_matmul_output(const Link& link) const;
  bool is_loss(const Link& link) const {
    return link.locations[link.get_side()].slot == get_run(link.get_side()).loss.value;
  }
  std::span<const Link> get_links(int32_t row) const {
    return {links.data() + row_links[row].first, links.data() + row_links[row].end};
  }
  uint32_t get_index(const Link& link) const { return static_cast<uint32_t>(&link - links.data()); }

  // Compares link indices in causal order: a row's inputs precede its descendants, and its results follow them.
  bool is_before(uint32_t first, uint32_t second) const {
    const auto get_order_key = [&](uint32_t index) {
      const Link& link = links[index];
      return is_result(link.section) ? std::tuple(rows[link.row].end, 0, -link.row, index)
                                     : std::tuple(link.row, 1, 0, index);
    };
    return get_order_key(first) < get_order_key(second);
  }
  // Calls `visit` with each link index, in causal order.
  template <class Visit>
  void visit_in_causal_order(Visit&& visit) const {
    const auto visit_range = [&](uint32_t begin, uint32_t end) {
      for (uint32_t i = begin; i < end; ++i) visit(i);
    };
    walk_nodes(
        rows, [&](int32_t row) { visit_range(row_links[row].first, row_links[row].first_result); },
        [&](int32_t row) { visit_range(row_links[row].first_result, row_links[row].end); });
  }
};

// `input` must outlive the returned Match.
Match match_runs(const ComparisonInput& input);

}  // namespace rankdiff
