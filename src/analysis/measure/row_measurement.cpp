#include "rankdiff/analysis/measure/row_measurement.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>

#include "analysis/measure/backward_scale.hpp"
#include "analysis/measure/link_comparison.hpp"
#include "analysis/measure/weight_order.hpp"
#include "rankdiff/core/parallel.hpp"

namespace rankdiff {
namespace {

// The median over the modules with a weight matrix, so that one module in another dtype does not change it.
double find_run_epsilon(const Run& run, const RoundOff& round_off) {
  const SlotTable& table = run.graph.table;
  std::array<std::vector<double>, 2> epsilons;  // of other modules, and of those
  for (const MergedNode& node : run.graph.nodes) {
    const MergedSlot* output =
        node.is_module() && !node.in_backward ? table.find_first_float_slot(node, Section::output) : nullptr;
    if (output == nullptr) continue;
    const bool has_matrix =
        table.find_first_float_slot(node, Section::input) != nullptr &&
        std::ranges::any_of(table.get_slots(node), [&](const MergedSlot& slot) {
          return slot.section == Section::parameter && table.get_first_value(slot).get_shape().size() > 1;
        });
    epsilons[has_matrix].push_back(get_epsilon(table.get_first_value(*output).dtype));
  }
  std::vector<double>& candidates = epsilons[!epsilons[1].empty()];
  std::ranges::sort(candidates);
  return std::max(candidates.empty() ? 0 : candidates[candidates.size() / 2],
                  round_off.get_matmul_epsilon(run.properties.matmul));
}

class StepMeasurer {
 public:
  StepMeasurer(const Match& match, const DumpDirectories& directories)
      : match_(match), directories_(directories), roots_(match.rows.size(), no_node) {
    for (const Side side : match.input->get_sides())
      result_.run_epsilons[side] = find_run_epsilon(match.get_run(side), match.input->rules->round_off);
    result_.epsilon = std::ranges::max(result_.run_epsilons);
  }

  RowMeasurements measure_step() {
    find_forward_rows();
    find_roots();
    result_.links.resize(match_.links.size());
    for (auto& [row, root] : root_states_) {
      for (size_t run = 0; run + 1 < match_.input->runs.size(); ++run) measure_scale(row, run, root);
    }
    std::vector<uint32_t> first_equal_links(match_.links.size()), distinct_links;
    FlatMap<uint64_t, uint32_t> links_by_contents;
    match_.visit_in_causal_order([&](uint32_t link) {
      first_equal_links[link] = links_by_contents.try_emplace(hash_link(match_.links[link]), link).first->second;
      if (first_equal_links[link] == link) distinct_links.push_back(link);
    });
    for_each_index(distinct_links.size(), [&](size_t i) {
      result_.links[distinct_links[i]] =
          std::make_shared<RowMeasurement>(measure_link(match_.links[distinct_links[i]]));
    });
    for (size_t link = 0; link < match_.links.size(); ++link)
      result_.links[link] = result_.links[first_equal_links[link]];
    for (const Side side : {target_side, golden_side}) {
      for (const uint32_t link : find_misordered_gated_weights(match_, result_, side)) remeasure_weight(link, side);
    }
    for (const uint32_t link : find_permuted_weights(match_, result_)) remeasure_weight(link, std::nullopt);
    return std::move(result_);
  }

 private:
  // What belongs to one outermost module: for the target, then for the baseline.
  struct RootState {
    std::array<const SamplePairs*, 2> samples{};
    std::array<BackwardScale, 2> scales;
  };

  static SidePair get_sides(size_t run) { return {run == 0 ? target_side : baseline_side, golden_side}; }

  // A backward call may belong to a forward call of an earlier segment, as a generator's does.
  void find_forward_rows() {
    result_.forward_rows.assign(match_.rows.size(), no_node);
    std::map<std::pair<uint64_t, uint16_t>, int32_t> rows;
    for (const bool is_backward : {false, true}) {
      for (int32_t row = 0; row < std::ssize(match_.rows); ++row) {
        if (!is_module_call(match_, row) || match_.get_node(row)->name.backward != is_backward) continue;
        const MergedNode& node = *match_.get_node(row);
        const std::pair key(combine_hashes(match_.rows[row].target == no_node, node.path, node.type, node.name.counter),
                            node.segment);
        if (!is_backward) {
          rows.try_emplace(key, row);
          forward_rows_by_path_.try_emplace(node.path, row);
        } else if (auto next = rows.upper_bound(key); next != rows.begin() && (--next)->first.first == key.first) {
          result_.forward_rows[row] = next->second;
        }
      }
    }
  }

  // A root is an outermost call that both runs make. A later pipeline stage continues the samples of the one before.
  void find_roots() {
    int32_t previous_root = no_node;
    for (int32_t row = 0; row < std::ssize(match_.rows); ++row) {
      const MergedNode* node = match_.get_node(row);
      if (node == nullptr || node->in_backward) continue;
      const int32_t parent = match_.rows[row].parent;
      roots_[row] = parent != no_node ? roots_[parent] : no_node;
      if (roots_[row] != no_node || !is_module_call(match_, row) || !match_.rows[row].is_paired()) continue;
      roots_[row] = previous_root = continues_root(row, previous_root) ? previous_root : row;
      if (roots_[row] != row) continue;
      for (size_t run = 0; run + 1 < match_.input->runs.size(); ++run)
        root_states_[row].samples[run] =
            &result_.samples.emplace_back(pair_samples(match_, row, get_sides(run), directories_));
    }
    for (int32_t row = 0; row < std::ssize(match_.rows); ++row) {
      const MergedNode* node = match_.get_node(row);
      if (node == nullptr || !node->in_backward) continue;
      const int32_t forward_row = result_.forward_rows[row] != no_node
                                      ? result_.forward_rows[row]
                                      : get_or_default(forward_rows_by_path_, node->path, no_node);
      roots_[row] = forward_row != no_node && roots_[forward_row] != no_node ? roots_[forward_row] : previous_root;
    }
  }

  // True if one run has both calls inside one module, or on successive stages.
  bool continues_root(int32_t row, int32_t previous_root) const {
    return previous_root != no_node && std::ranges::any_of(match_.input->get_sides(), [&](Side side) {
             const MergedNode &node = *match_.get_node(row, side), &previous = *match_.get_node(previous_root, side);
             return node.position > previous.position ||
                    (node.parent != no_node && previous.parent != no_node && match_.is_different_code_base);
           });
  }

  LinkContext make_context(const Link& link, size_t run) const {
    LinkContext context{&match_, &directories_, get_sides(run), nullptr, nullptr, result_.epsilon};
    static const SamplePairs no_samples;
    const auto root = root_states_.find(roots_[link.row]);
    const MergedNode& node = *match_.get_node(link.row);
    if (!is_parameter_shaped(link.section))
      context.samples = root != root_states_.end() && !node.is_api() ? root->second.samples[run] : &no_samples;
    const bool is_scaled = link.section == Section::gradient || (node.is_module() && node.name.backward);
    if (is_scaled && root != root_states_.end() && root->second.scales[run].link != no_link)
      context.scale = &root->second.scales[run];
    return context;
  }

  // Uses the first gradient that has a row for each sample. A scalar loss does not tell: it may be a local mean.
  void measure_scale(int32_t root_row, size_t run, RootState& root) {
    constexpr int max_attempt_count = 8;
    int attempt_count = 0;
    for (const Link& link : match_.links) {
      if (roots_[link.row] != root_row || link.section != Section::input || !link.is_paired() || link.is_ignored ||
          !is_module_call(match_, link.row) || !match_.get_node(link.row)->name.backward ||
          link.get_value().get_element_count() <= 1 || !get_operand(match_, link, get_sides(run)[0]).exists())
        continue;
      LinkContext context = make_context(link, run);
      context.ignores_scale = true;
      if (std::optional<BackwardScale> scale = estimate_backward_scale(
              compare_link(link, context).errors, match_.get_run(context.sides[0]), match_.get_run(golden_side))) {
        scale->link = match_.get_index(link);
        root.scales[run] = std::move(*scale);
        if (run == 0) result_.scales.push_back(root.scales[run]);
        return;
      }
      if (++attempt_count == max_attempt_count) return;
    }
  }

  // A weight that was sharded in the wrong order is compared in the order in which its module uses it.
  void remeasure_weight(uint32_t link, std::optional<Side> gated_side) {
    LinkContext context = make_context(match_.links[link], 0);
    context.requires_same_order = true;
    context.gated_side = gated_side;
    RowMeasurement measurement = compare_link(match_.links[link], context);
    if (measurement.errors.pairing != RowPairing::none)
      result_.links[link] = std::make_shared<RowMeasurement>(std::move(measurement));
  }

  uint64_t hash_link(const Link& link) const {
    const MergedNode& node = *match_.get_node(link.row);
    const Section section = is_parameter_shaped(link.section) ? link.section : Section::input;
    uint64_t hash = combine_hashes(section, roots_[link.row], node.name.backward, node.is_api(), node.is_recomputed,
                                   link.returned_bias, link.is_ignored);
    for (const Operand& operand : link.operands) {
      for (const Member& member : operand.get_members())
        hash = combine_hashes(
            hash, member.value != nullptr ? combine_hashes(hash_contents(*member.value), member.value->dtype) : 0);
      hash = combine_hashes(hash, operand.exists());
    }
    return hash;
  }

  RowMeasurement measure_link(const Link& link) const {
    RowMeasurement measurement = compare_link(link, make_context(link, 0));
    if (match_.input->has_baseline() && measurement.errors.pairing != RowPairing::none &&
        get_operand(match_, link, baseline_side).exists()) {
      const RowErrors errors = compare_link(link, make_context(link, 1)).errors;
      if (errors.pairing != RowPairing::none) measurement.baseline_error = errors.relative_l2;
    }
    return measurement;
  }

  const Match& match_;
  const DumpDirectories& directories_;
  RowMeasurements result_;
  std::vector<int32_t> roots_;  // by row
  std::map<int32_t, RootState> root_states_;
  FlatMap<Symbol, int32_t> forward_rows_by_path_;
};

}  // namespace

bool is_module_call(const Match& match, int32_t row) {
  const MergedNode* node = match.get_node(row);
  return node != nullptr && node->is_module() && !node->is_recomputed;
}

RowMeasurements measure_rows(const Match& match, const DumpDirectories& directories) {
  return StepMeasurer(match, directories).measure_step();
}

}  // namespace rankdiff
