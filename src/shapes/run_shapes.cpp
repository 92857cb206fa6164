#include "rankdiff/shapes/run_shapes.hpp"

#include <algorithm>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/parallel.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/graph/match/node_links.hpp"
#include "shapes/gather.hpp"

namespace rankdiff {
namespace {

constexpr int32_t no_operator = -1;

// Infers the sequence length from the model's first 2-D integer input: the token ids, of shape [batch, sequence / cp].
std::optional<int64_t> infer_sequence_length(const MergedGraph& graph, const Layout& layout) {
  for (const MergedNode& node : graph.nodes) {
    if (node.in_backward || node.position != 0) break;
    for (const MergedSlot& slot : graph.table.get_slots(node)) {
      const Value& value = graph.table.get_first_value(slot);
      if (slot.section != Section::input || !value.is_tensor() || value.get_shape().size() != 2) continue;
      const bool is_token_ids = value.dtype == DType::int64 || value.dtype == DType::int32;
      if (is_token_ids && value.get_shape()[1] > 0 && value.get_shape()[1] <= max_axis_sizes[length_axis] / layout.cp)
        return value.get_shape()[1] * layout.cp;
    }
  }
  return std::nullopt;
}

bool is_numbered_expert_path(std::string_view path, const Rules& rules) {
  const std::vector<std::string_view> components = split(path, '.');
  return std::any_of(
      std::ranges::find_if(components, [&](std::string_view component) { return rules.experts.matches(component); }),
      components.end(), [](std::string_view component) { return parse_integer(component).has_value(); });
}

// Assigns an operator to each call of each graph, and records the call's shapes.
class ShapeCollector {
 public:
  ShapeCollector(const ShapeJob& job, ShapeObservations& observations) : job_(job), observations_(observations) {}

  // `graph` must outlive this object.
  void add_graph(const MergedGraph& graph, int run) {
    std::vector<int32_t> operators = match_known_operators(graph, run);
    const size_t previous_count = observations_.operators.size();
    int32_t previous = no_operator;
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
      const MergedNode& node = graph.nodes[i];
      if (!is_included(node)) continue;
      if (operators[i] == no_operator) operators[i] = add_operator(node, previous);
      previous = operators[i];
      record_shapes(graph.table, node, operators[i], run);
    }
    const bool has_new_operators = observations_.operators.size() > previous_count;
    if (has_new_operators || known_graphs_.empty() || known_graphs_.back().run != run)
      known_graphs_.push_back({&graph, run, std::move(operators)});
  }

  // Renumbers the operators in call order, including those that only later runs have.
  void sort_operators() {
    std::deque<Operator> ordered;
    std::vector<uint32_t> new_indices(observations_.operators.size());
    for (int32_t op = first_operator_; op != no_operator; op = next_operator_[op]) {
      new_indices[op] = ordered.size();
      ordered.push_back(std::move(observations_.operators[op]));
    }
    observations_.operators = std::move(ordered);
    for (std::vector<ShapeObservation>* observations : {&observations_.fitted, &observations_.checked}) {
      for (ShapeObservation& observation : *observations) observation.op = new_indices[observation.op];
    }
  }

 private:
  struct KnownGraph {
    const MergedGraph* graph;
    int run;
    std::vector<int32_t> operators;  // per node
  };

  // Recomputed calls are skipped: they have the same shapes as the original call.
  bool is_included(const Node& node) const {
    const bool is_loss = node.is_api() && get_text(node.name.stem) == "Loss";
    return !node.is_recomputed && !node.is_uncalled && !is_loss &&
           (node.is_module() || (node.is_api() && !job_.only_modules));
  }

  int32_t add_operator(const Node& node, int32_t previous) {
    const auto op = static_cast<int32_t>(observations_.operators.size());
    observations_.operators.push_back(
        {std::string(get_text(node.path)), node.is_module() ? node.type : node.name.stem, node.is_module(),
         node.name.backward, node.in_experts,
         node.in_experts && is_numbered_expert_path(get_text(node.path), job_.job.rules)});
    next_operator_.push_back(std::exchange(previous == no_operator ? first_operator_ : next_operator_[previous], op));
    return op;
  }

  // Returns the known operator of each node, or no_operator. A call that the first run lacks, such as an all-reduce,
  // may match one in another run. The same run is searched first, then the most recent ones: layouts are usually given
  // in ascending order, so adjacent runs have the most similar calls.
  std::vector<int32_t> match_known_operators(const MergedGraph& graph, int run) const {
    std::vector<int32_t> operators(graph.nodes.size(), no_operator);
    std::vector<bool> is_matched(observations_.operators.size());
    auto unmatched_count = std::ranges::count_if(graph.nodes, [&](const Node& node) { return is_included(node); });
    for (auto known = known_graphs_.rbegin(); known != known_graphs_.rend() && unmatched_count > 0; ++known) {
      const Tree new_tree = graph.get_tree(), known_tree = known->graph->get_tree();
      NodeLinks pairing = known->run == run ? NodeLinks{pair_ranks(new_tree, known_tree)}
                                            : link_nodes(new_tree, known_tree, job_.job.rules);
      std::vector<int32_t>& counterparts = pairing.counterparts[target_side];
      // Unpair fused modules: their shapes differ from those of their parts.
      for (const Fusion& fusion : pairing.fusions) {
        for (const int32_t node :
             fusion.fused_side == target_side ? std::vector{fusion.fused_module} : fusion.components)
          counterparts[node] = no_node;
      }
      for (size_t i = 0; i < operators.size(); ++i) {
        if (operators[i] != no_operator || counterparts[i] == no_node || !is_included(graph.nodes[i])) continue;
        const int32_t op = known->operators[counterparts[i]];
        if (op == no_operator || (is_matched[op] && !graph.nodes[i].is_repeat())) continue;
        is_matched[op] = true;
        operators[i] = op;
        --unmatched_count;
      }
    }
    return operators;
  }

  // Records one observation per rank, skipping a rank whose shapes equal those of the previous one.
  void record_shapes(const SlotTable& table, const MergedNode& node, uint32_t op, int run) {
    const bool is_checked = observations_.has_check && run + 1 == std::ssize(observations_.sources);
    std::vector<ShapeObservation>& output = is_checked ? observations_.checked : observations_.fitted;
    const AxisSizes* layout = observations_.intern_value(
        observations_.sources[run].shape_layout.get_axis_sizes(observations_.operators[op].in_experts));
    const size_t previous_count = output.size();
    for (uint32_t cell = 0; cell < table.dense.size(); ++cell) {
      read_cell(table, node, cell, run);
      if (signature_.empty() || (output.size() > previous_count && *output.back().signature == signature_ &&
                                 std::ranges::equal(observations_.get_sizes(output.back()), sizes_)))
        continue;
      output.push_back({layout, observations_.intern_value(signature_), observations_.sizes.size(), op, run});
      observations_.sizes.insert(observations_.sizes.end(), sizes_.begin(), sizes_.end());
    }
  }

  void read_cell(const SlotTable& table, const MergedNode& node, uint32_t cell, int run) {
    signature_.clear();
    sizes_.clear();
    for (const MergedSlot& slot : table.get_slots(node)) {
      const Value* value = table.get_members(slot)[cell].value;
      if (value == nullptr || !value->is_tensor() || slot.section > Section::output) continue;
      signature_.push_back({slot.name, slot.section, value->dtype, static_cast<uint32_t>(value->get_shape().size())});
      for (const int64_t size : value->get_shape()) {
        if (size < 0 || size > max_dimension_size)
          fail("{}: {} of {} has a dimension of size {}, outside the limits of 0 and {}",
               observations_.sources[run].path, get_text(slot.name), format_name(node.name), size, max_dimension_size);
        sizes_.push_back(size);
      }
    }
  }

  const ShapeJob& job_;
  ShapeObservations& observations_;
  std::vector<KnownGraph> known_graphs_;
  int32_t first_operator_ = no_operator;  // head of a linked list of the operators in call order
  std::vector<int32_t> next_operator_;
  CallSignature signature_;
  std::vector<int64_t> sizes_;
};

std::vector<MergedGraph> merge_batches(GatheredRun& run, const Rules& rules) {
  std::vector<MergedGraph> graphs(run.batches.size());
  for_each_index(graphs.size(), [&](size_t i) {
    GatheredBatch& batch = run.batches[i];
    deduplicate_slices(batch.slices, run.layout);
    graphs[i] = merge_slices(batch.slices, batch.micro_batch_keys, run.layout, rules, {.has_equal_layout = false});
  });
  return graphs;
}

ShapeSource make_shape_source(const std::string& path, const GatheredRun& run, int64_t length) {
  const Layout& layout = run.layout;
  if (std::max({layout.tp, layout.cp, layout.ep, layout.etp}) > max_axis_sizes[tp_axis])
    fail("{}: a parallel size is above the limit of {}", path, max_axis_sizes[tp_axis]);
  return {path,
          fmt::format("{}; step {}", layout.format_description(), run.step),
          {{layout.tp, layout.cp, layout.ep, length}, layout.etp}};
}

}  // namespace

ShapeObservations read_run_shapes(const ShapeJob& job, Cluster& cluster) {
  const std::vector<RunOptions>& options = job.job.runs;
  std::vector<GatheredRun> runs;
  runs.reserve(options.size());
  for (size_t run = 0; run < options.size(); ++run) runs.push_back(gather_run(job.job, run, cluster));
  ShapeObservations observations;
  if (!cluster.is_root()) return observations;

  std::vector<std::vector<MergedGraph>> graphs(runs.size());
  std::vector<std::optional<int64_t>> sequence_lengths = job.sequence_lengths;
  for_each_index(runs.size(), [&](size_t run) {
    graphs[run] = merge_batches(runs[run], job.job.rules);
    if (!sequence_lengths[run] && !graphs[run].empty())
      sequence_lengths[run] = infer_sequence_length(graphs[run][0], runs[run].layout);
  });
  observations.has_check = job.checks_last;
  observations.has_lengths = !std::ranges::contains(sequence_lengths, std::optional<int64_t>());
  for (size_t run = 0; run < runs.size(); ++run) {
    observations.sources.push_back(
        make_shape_source(options[run].path, runs[run], observations.has_lengths ? *sequence_lengths[run] : 1));
    observations.notes.append_range(runs[run].notes);
  }
  ShapeCollector collector(job, observations);
  for (int run = 0; run < std::ssize(runs); ++run) {
    const size_t previous_count = observations.fitted.size() + observations.checked.size();
    for (const MergedGraph& graph : graphs[run]) collector.add_graph(graph, run);
    if (observations.fitted.size() + observations.checked.size() == previous_count)
      fail("{}: step {} has no {} with a recorded tensor shape", options[run].path, runs[run].step,
           job.only_modules ? "module" : "call");
  }
  collector.sort_operators();
  return observations;
}

}  // namespace rankdiff
