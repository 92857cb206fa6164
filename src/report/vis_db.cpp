#include "rankdiff/report/vis_db.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "rankdiff/core/parallel.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/report/json_text.hpp"
#include "rankdiff/report/output_directory.hpp"
#include "rankdiff/report/summary_text.hpp"
#include "report/database.hpp"
#include "report/run_tree.hpp"
#include "report/slot_fields.hpp"
#include "report/vis_details.hpp"

namespace rankdiff {
namespace {
using Cell = Database::Cell;
using Row = Database::Row;

constexpr int32_t nodes_per_batch = 256;

constexpr const char* create_tables_sql = R"(
CREATE TABLE tb_nodes (
  id TEXT PRIMARY KEY, graph_id TEXT NOT NULL, node_order INTEGER NOT NULL, node_name TEXT NOT NULL,
  node_type TEXT NOT NULL, up_node TEXT, sub_nodes TEXT, precision_index INTEGER, overflow_level TEXT,
  micro_step_id INTEGER NOT NULL, matched_node_link TEXT, stack_id TEXT, parallel_merge_info TEXT,
  matched_distributed TEXT, modified INTEGER NOT NULL, input_data TEXT, output_data TEXT, data_source TEXT,
  dump_data_dir TEXT, step INTEGER NOT NULL, rank INTEGER NOT NULL, is_distributed INTEGER);
CREATE TABLE tb_stack (id TEXT PRIMARY KEY, stack_info TEXT);
CREATE TABLE tb_config (
  id TEXT PRIMARY KEY, graph_type TEXT NOT NULL, task TEXT, tool_tip TEXT, micro_steps INTEGER,
  overflow_check INTEGER, node_colors TEXT NOT NULL, rank_list TEXT NOT NULL, step_list TEXT NOT NULL);
)";

// The plugin looks up nodes by name and by parent, and lists a graph's names in node order.
constexpr const char* create_indexes_sql = R"(
CREATE INDEX by_name ON tb_nodes (step, rank, data_source, node_name);
CREATE INDEX by_parent ON tb_nodes (step, rank, data_source, up_node, node_order);
CREATE INDEX in_order ON tb_nodes (step, rank, node_order, micro_step_id, data_source, node_name);
)";

constexpr const char* node_colors =
    R"({"#FFFCF3": {"value": [0, 0.3], "description": "Within tolerance", "accuracy_level": "pass"}, )"
    R"("#FFDC7F": {"value": [0.3, 0.6], "description": "Possible mismatch", "accuracy_level": "warning"}, )"
    R"("#FF704D": {"value": [0.6, 1], "description": "Exceeds the tolerance", "accuracy_level": "error"}, )"
    R"("#C7C7C7": {"value": [], "description": "Missing from the other run", "accuracy_level": "unmatched node"}})";

std::string format_tool_tips() {
  std::string json = R"({"Error": "The relative error that determines the result", )"
                     R"("Tolerance": "The largest relative error attributable to round-off")";
  for (const StatisticField& field : statistic_fields) {
    json += fmt::format(R"(, "{0}": "Target {2} minus golden {2}", "{1}": "{0} divided by the golden {2}")",
                        field.difference_key, field.relative_key, field.key);
  }
  return json + "}";
}

// One run's tree in one step and replica.
struct VisGraph {
  // Like msprobe's merge, appends `_rank<N>` to the API calls of later stages, so that they keep their counters.
  VisGraph(const Tables& tables, const ReplicaRows& replica, Side run_side)
      : side(run_side),
        step(replica.step),
        rank(replica.first_rank),
        id(fmt::format("{}_{}_{}", get_data_source(), step, rank)),
        tree(tables, replica, side,
             [min_rank = find_min_rank(tables, replica, run_side)](const CallName& name, const NodeSide& side_data) {
               const int first = get_first_rank(side_data.ranks);
               return name.kind != NodeKind::api || first == min_rank
                          ? name.stem
                          : intern(fmt::format("{}_rank{}", get_text(name.stem), first));
             }),
        postorder(tree.get_calls().size()) {
    int32_t next_postorder_index = 0;
    walk_nodes(
        tree.get_calls(), [&](int32_t call) { add_call(tables, tree.get_calls()[call]); },
        [&](int32_t call) { postorder[call] = next_postorder_index++; });
  }

  static int find_min_rank(const Tables& tables, const ReplicaRows& replica, Side run_side) {
    int min_rank = INT32_MAX;
    for (const uint32_t row : replica.rows) {
      if (const Symbol ranks = tables.nodes[row].sides[run_side].ranks; !is_empty(ranks))
        min_rank = std::min(min_rank, get_first_rank(ranks));
    }
    return min_rank;
  }

  void add_call(const Tables& tables, const RunTree::Call& call) {
    quoted_names.push_back(format_json_string(format_name(call.name)));
    const Symbol stack = call.row == no_row ? Symbol{} : tables.nodes[call.row].sides[side].stack;
    if (stack_indices.try_emplace(stack, stacks.size()).second) stacks.push_back(stack);
  }

  std::string get_data_source() const { return side == target_side ? "NPU" : "Bench"; }
  std::string get_stack_id(Symbol stack) const { return fmt::format("{}_{}", id, stack_indices.at(stack)); }

  std::string format_children(int32_t call) const {
    const std::vector<RunTree::Call>& calls = tree.get_calls();
    std::string json = "[";
    for (int32_t child = call + 1; child < calls[call].end; child = calls[child].end)
      begin_json_item(json) += quoted_names[child];
    return calls[call].end > call + 1 ? json + "]" : "";
  }

  std::string format_path(int32_t call) const {
    std::vector<std::string_view> ancestors;
    for (; call != no_node; call = tree.get_calls()[call].parent) ancestors.emplace_back(quoted_names[call]);
    return fmt::format("[{}]", fmt::join(ancestors.rbegin(), ancestors.rend(), ", "));
  }

  Side side;
  int step, rank;
  std::string id;
  RunTree tree;
  std::vector<int32_t> postorder;
  std::vector<std::string> quoted_names;
  std::vector<Symbol> stacks;
  FlatMap<Symbol, size_t> stack_indices;
};

class VisWriter {
 public:
  VisWriter(const Result& result, OutputFile& file, bool with_overflow_levels)
      : result_(result),
        tables_(result.tables),
        side_count_(result.summary.has_golden() ? 2 : 1),
        with_overflow_levels_(with_overflow_levels),
        database_(file) {
    for (const NodeRow& node : tables_.nodes) last_micro_step_ = std::max(last_micro_step_, node.micro_step);
  }

  void write_database() {
    database_.execute_sql(create_tables_sql);
    database_.execute_sql(create_indexes_sql);
    make_graphs();
    index_communications();
    write_config();
    for (const auto& graph : graphs_) write_stacks(*graph);
    write_nodes();
    database_.commit_transaction();
  }

 private:
  void make_graphs() {
    const std::vector<ReplicaRows> replicas = group_rows_by_replica(tables_);
    for (size_t i = 0; i < replicas.size(); ++i) {
      for (const uint32_t row : replicas[i].rows) first_graphs_[row] = i * side_count_;
    }
    graphs_.resize(replicas.size() * side_count_);
    for_each_index(graphs_.size(), [&](size_t i) {
      const ReplicaRows& replica = replicas[i / side_count_];
      graphs_[i] = std::make_unique<VisGraph>(tables_, replica, static_cast<Side>(i % side_count_));
    });
  }

  const VisGraph& get_graph(int64_t row, Side side) const { return *graphs_[first_graphs_[row] + side]; }

  uint64_t get_communication_key(const LinkRow& link) const {
    const Operation family = link.operation == Operation::receive ? Operation::send : link.operation;
    return combine_hashes(tables_.nodes[link.node].step, link.side, link.channel, family, link.sequence);
  }

  void index_communications() {
    for (const LinkRow& link : tables_.links) {
      std::vector<uint32_t>& rows = rows_by_communication_[get_communication_key(link)];
      if (rows.empty() || rows.back() != link.node) rows.push_back(link.node);
    }
  }

  // Returns the node's communication peers as JSON. The plugin shows one peer per graph. Ranks merged into this node
  // are excluded.
  std::string format_peers(int64_t row, Side side) const {
    std::map<int, std::string> by_rank;
    bool sends = false, receives = false;
    for (const LinkRow& link : std::ranges::equal_range(
             tables_.links, row, {}, [](const LinkRow& link_row) { return int64_t{link_row.node}; })) {
      if (link.side != side) continue;
      sends |= link.operation != Operation::receive;
      receives |= link.operation != Operation::send;
      for (const uint32_t other : rows_by_communication_.at(get_communication_key(link))) {
        const VisGraph& graph = get_graph(other, side);
        const int32_t call = graph.tree.find_call(other);
        if (other == row || call == no_node || by_rank.contains(graph.rank)) continue;
        const float index = tables_.nodes[other].precision_index;
        by_rank[graph.rank] = fmt::format(R"(["{}", {}])", std::isnan(index) ? "Nan" : fmt::format("{}", index),
                                          graph.quoted_names[call]);
      }
    }
    if (by_rank.empty()) return "{}";
    std::string json = fmt::format(R"({{"communications_type": "{}", "nodes_info": {{)", !receives ? "send"
                                                                                         : sends   ? "send_receive"
                                                                                                   : "receive");
    for (const auto& [rank, peer] : by_rank) begin_json_item(json) += fmt::format(R"("{}": {})", rank, peer);
    return json + "}}";
  }

  void write_config() {
    std::set<int> ranks, steps;
    for (const auto& graph : graphs_) {
      ranks.insert(graph->rank);
      steps.insert(graph->step);
    }
    const bool is_comparison = side_count_ == 2;
    // A result stores neither checksums nor tensor files, so nodes that are paired in the plugin are compared by
    // statistics.
    const bool is_structure = result_.summary.runs[target_side].task == "structure";
    database_.insert_rows("tb_config",
                          {{"1", is_comparison ? "compare" : "build",
                            !is_comparison ? ""
                            : is_structure ? "structure"
                                           : "summary",
                            is_comparison ? Cell(format_tool_tips()) : Cell(), int64_t{last_micro_step_} + 1,
                            int64_t{with_overflow_levels_}, is_comparison ? node_colors : "null",
                            fmt::format("[{}]", fmt::join(ranks, ", ")), fmt::format("[{}]", fmt::join(steps, ", "))}});
  }

  void write_stacks(const VisGraph& graph) {
    std::vector<Row> rows;
    rows.reserve(graph.stacks.size());
    for (const Symbol stack : graph.stacks)
      rows.push_back({graph.get_stack_id(stack), format_json_frames(get_text(stack))});
    database_.insert_rows("tb_stack", rows);
  }

  void write_nodes() {
    struct NodeBatch {
      size_t graph;
      int32_t first, end;
      std::vector<Row> rows;
    };
    std::vector<NodeBatch> batches;
    for (size_t graph = 0; graph < graphs_.size(); ++graph) {
      const auto count = static_cast<int32_t>(graphs_[graph]->tree.get_calls().size());
      for (int32_t first = 0; first < count; first += nodes_per_batch)
        batches.push_back({graph, first, std::min(first + nodes_per_batch, count)});
    }
    const auto build_batch_rows = [&](size_t i) {
      NodeBatch& batch = batches[i];
      const VisGraph& graph = *graphs_[batch.graph];
      const VisGraph* other = side_count_ == 2 ? graphs_[batch.graph ^ 1].get() : nullptr;
      VisDetailsFormatter details(result_, graph.side);
      for (int32_t call = batch.first; call < batch.end; ++call)
        batch.rows.push_back(build_node_row(graph, other, call, details));
    };
    produce_in_order(batches.size(), build_batch_rows,
                     [&](size_t i) { database_.insert_rows("tb_nodes", std::exchange(batches[i].rows, {})); });
  }

  // Returns the lines of the summary, which are shown as the root node's remarks.
  std::string format_summary_lines() const {
    const std::string text = format_summary(result_.summary);
    const std::vector<std::string_view> lines = split(trim(text), '\n');
    return format_json_list({lines.begin(), lines.end()});
  }

  Row build_node_row(const VisGraph& graph, const VisGraph* other, int32_t index, VisDetailsFormatter& details) const {
    static const NodeRow root{.kind = NodeKind::module};
    const RunTree::Call& call = graph.tree.get_calls()[index];
    const bool is_root = index == 0;
    const NodeRow& node = is_root ? root : tables_.nodes[call.worst_row];
    const NodeSide& side_data = (is_root ? root : tables_.nodes[call.row]).sides[graph.side];
    const std::string name = format_name(call.name);
    const int32_t counterpart = other == nullptr ? no_node : is_root ? 0 : other->tree.find_call(call.worst_row);
    const bool is_judged = graph.side == target_side && !std::isnan(node.precision_index);
    const auto format_slots = [&](bool selects_outputs) {
      return is_root ? "{}" : details.format_slots(call.worst_row, graph.quoted_names[index], selects_outputs);
    };
    return make_row(
        graph.id + "_" + name, graph.id, int64_t{graph.postorder[index]}, name,
        node.kind == NodeKind::collection ? "9"
        : node.kind == NodeKind::api      ? "1"
                                          : "0",
        is_root ? "" : format_name(graph.tree.get_calls()[call.parent].name), graph.format_children(index),
        is_judged ? Cell(double{node.precision_index}) : Cell(),
        with_overflow_levels_ && side_data.overflow != Overflow::none ? Cell(std::string(get_name(side_data.overflow)))
                                                                      : Cell(),
        int64_t{node.micro_step < 0 ? last_micro_step_ : node.micro_step},
        counterpart == no_node ? "[]" : other->format_path(counterpart), graph.get_stack_id(side_data.stack),
        is_root ? format_summary_lines() : details.format_remarks(call.worst_row), format_peers(call.row, graph.side),
        int64_t{0}, format_slots(false), format_slots(true), graph.get_data_source(), nullptr, int64_t{graph.step},
        int64_t{graph.rank}, int64_t{name.starts_with("Distributed")});
  }

  // An initializer list would copy the long strings instead of moving them.
  template <class... Cells>
  static Row make_row(Cells&&... cells) {
    Row row;
    row.reserve(sizeof...(cells));
    (row.emplace_back(std::forward<Cells>(cells)), ...);
    return row;
  }

  const Result& result_;
  const Tables& tables_;
  size_t side_count_;
  bool with_overflow_levels_;
  Database database_;
  int32_t last_micro_step_ = 0;
  std::vector<std::unique_ptr<VisGraph>> graphs_;  // per replica: the target's graph, then the golden run's
  std::vector<size_t> first_graphs_ =
      std::vector<size_t>(tables_.nodes.size());                    // per node row: index of its replica's target graph
  FlatMap<uint64_t, std::vector<uint32_t>> rows_by_communication_;  // communication key -> node rows
};

}  // namespace

void write_vis_db(const Result& result, OutputFile& file, bool with_overflow_levels) {
  VisWriter(result, file, with_overflow_levels).write_database();
  remove_shared_write_permission(file.get_partial_path());
}

}  // namespace rankdiff
