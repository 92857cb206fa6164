#include <algorithm>
#include <climits>
#include <map>

#include "analysis/align/token_inputs.hpp"
#include "analysis/measure/routing.hpp"
#include "analysis/measure/weight_order.hpp"
#include "rankdiff/analysis/measure/measurement.hpp"
#include "rankdiff/trace/row_location.hpp"

namespace rankdiff {
namespace {

// The piece of a parameter that data parallelism shards has no rectangular shape.
bool has_whole_file(const Value& value) {
  const std::optional<RowLocation> location = get_row_location(value.file);
  return !is_empty(value.file) && !(location && location->is_piece());
}

bool has_files(const Operand& operand) {
  return operand.exists() && std::ranges::all_of(operand.get_members(), [](const Member& item) {
           return item.value == nullptr ||
                  (item.value->is_tensor() && (has_whole_file(*item.value) || item.value->get_element_count() == 0));
         });
}

// Lists the files of `operand`, combined as `axes` specifies. If `axes` is null, lists all files uncombined.
ShardedTensor describe_files(const Operand& operand, const std::array<CombineMode, 3>* axes, bool with_replicas,
                             uint64_t& byte_count) {
  ShardedTensor tensor{.dtype = operand.get_value().dtype};
  const Members members(operand);
  const auto get_index_along = [&](uint32_t cell, Axis axis) {
    return members.get_index_along(cell, axis) +
           (axis == outer_axis ? operand.get_piece_index(cell) * members.get_size_along(axis) : 0);
  };
  std::vector<uint32_t> cells;
  std::array<std::map<uint32_t, int32_t>, 3> indices;
  const auto add_file = [&](uint32_t cell, int32_t replica_of) {
    const auto [value, rank] = operand.members[cell];
    tensor.files.push_back({value->file, value->list, rank, value->dtype, {}, replica_of});
    constexpr uint64_t sketch_compression_ratio = 100;
    byte_count += static_cast<uint64_t>(value->get_element_count()) * get_size_bytes(value->dtype) /
                  (split_file_name(value->file).is_sketch() ? sketch_compression_ratio : 1);
  };
  const auto holds_data = [&](uint32_t cell) {
    return operand.members[cell].value != nullptr && operand.members[cell].value->get_element_count() > 0;
  };
  const auto is_included = [&](uint32_t cell) { return axes == nullptr || members.includes_member(cell, *axes); };
  for (uint32_t cell = 0; cell < operand.grid.size(); ++cell) {
    if (!holds_data(cell) || !is_included(cell)) continue;
    add_file(cell, -1);
    cells.push_back(cell);
    for (const Axis axis : all_axes) {
      tensor.files.back().index[axis] =
          indices[axis].try_emplace(get_index_along(cell, axis), indices[axis].size()).first->second;
      tensor.is_sum[axis] = axes != nullptr && (*axes)[axis] == CombineMode::sum;
    }
  }
  for (uint32_t cell = 0; with_replicas && cell < operand.grid.size(); ++cell) {
    if (!holds_data(cell) || is_included(cell)) continue;
    const auto is_replica_source = [&](uint32_t included_cell) {
      return std::ranges::all_of(all_axes, [&](Axis axis) {
        const bool repeats = (*axes)[axis] == CombineMode::distinct_shards &&
                             are_identical(*operand.members[included_cell].value, *operand.members[cell].value);
        return repeats || indices[axis].size() == 1 ||
               get_index_along(included_cell, axis) == get_index_along(cell, axis);
      });
    };
    const auto replica_source = std::ranges::find_if(cells, is_replica_source);
    if (replica_source != cells.end() &&
        operand.members[*replica_source].value->list == operand.members[cell].value->list)
      add_file(cell, static_cast<int32_t>(replica_source - cells.begin()));
  }
  return tensor;
}

// Returns false if a rank has no usable bias file, or if `tensor` consists of partial sums.
bool add_biases(ShardedTensor& tensor, const Operand& biases) {
  for (ShardFile& file : tensor.files) {
    const auto bias = std::ranges::find_if(
        biases.get_members(), [&](const Member& item) { return item.value != nullptr && item.rank == file.rank; });
    if (bias == biases.get_members().end() || is_empty(bias->value->file) || bias->value->dtype != file.dtype)
      return false;
    file.bias = bias->value->file;
  }
  return !std::ranges::contains(tensor.is_sum, true);
}

bool can_compare_file_by_file(const Operand& target, const Operand& golden) {
  const auto have_same_row_shape = [&](const Member& a, const Member& b) {
    if (a.value == nullptr || b.value == nullptr) return a.value == b.value;
    const auto shape = a.value->get_shape(), first = target.get_value().get_shape();
    return a.value->list == b.value->list && shape.size() == first.size() &&
           (shape.empty() || std::ranges::equal(shape.subspan(1), first.subspan(1)));
  };
  return target.grid == golden.grid &&
         std::ranges::equal(target.get_members(), golden.get_members(), have_same_row_shape);
}

class TensorPlanner {
 public:
  TensorPlanner(const Match& match, const Measurements& measurements, const DumpDirectories& directories)
      : match_(match), input_(*match.input), measurements_(measurements) {
    for (const Link& link : match.links) {
      is_inference_ = is_inference_ && !match.get_node(link.row)->in_backward;
      if (link.section == Section::parameter)
        head_row_ =
            link.get_value().get_shape().size() == 2 && match.rows[link.row].parent == no_node ? link.row : no_node;
    }
    for (const Side side : {golden_side, target_side}) {
      if (input_.get_layout(side).tp > 1) gated_widths_[side] = find_gated_widths(input_.runs[side].graph);
    }
    pair_by_ids(read_token_inputs(match, directories));
  }

  TensorPlan plan_jobs() {
    for (uint32_t index = 0; index < match_.links.size(); ++index) {
      const auto& [target, golden] = match_.links[index].operands;
      if (!has_files(target) || !has_files(golden)) continue;
      const bool is_paired_by_ids = may_hold_tokens(match_.links[index]);
      const bool has_same_order = is_in_order_ || match_.links[index].section == Section::parameter;
      if (!is_paired_by_ids && !(measurements_[index].has_placement && has_same_order)) continue;
      const bool is_per_micro_batch = !is_paired_by_ids && target.grid.micro_batch_count > 1 &&
                                      target.grid.micro_batch_count == golden.grid.micro_batch_count;
      for (uint32_t micro_batch_index = 0; micro_batch_index < (is_per_micro_batch ? target.grid.micro_batch_count : 1);
           ++micro_batch_index) {
        const auto select_micro_batch = [&](const Operand& operand) {
          return is_per_micro_batch && operand.exists()
                     ? (operand.grid.micro_batch_count == target.grid.micro_batch_count
                            ? operand.select_micro_batch(micro_batch_index)
                            : Operand{})
                     : operand;
        };
        plan_job(index, micro_batch_index,
                 {select_micro_batch(target), select_micro_batch(golden),
                  input_.has_baseline() ? select_micro_batch(match_.baseline_operands[index]) : Operand{}});
      }
    }
    return std::move(plan_);
  }

 private:
  void pair_by_ids(const std::array<std::vector<TokenBatch>, 2>& calls) {
    if (calls[target_side].empty()) return;
    const TokenPairs pairs = pair_tokens(calls);
    plan_.token_coverage = pairs.coverage;
    token_ranges_ = intern_token_ranges(pairs.ranges);
    is_in_order_ = pairs.coverage.has_same_order;
    for (const Side side : input_.get_sides()) {
      std::vector<int64_t> sizes;
      for (const TokenBatch& batch : calls[side]) {
        sizes.insert(sizes.end(), {batch.rows, batch.length});
        token_counts_[side] += static_cast<double>(batch.ids.size());
      }
      batch_shapes_[side] = intern_list(sizes);
    }
  }

  bool may_hold_tokens(const Link& link) const {
    const auto has_tokens = [&](Side side) {
      return !match_.get_node(link, side).in_experts && !link.operands[side].get_value().get_shape().empty();
    };
    const bool is_weight =
        link.section == Section::parameter ||
        (match_.get_node(link.row)->is_api() && link.section == Section::input && link.get_value().requires_grad &&
         are_identical(link.get_value(), link.operands[golden_side].get_value()));
    return !is_empty(token_ranges_) && !link.is_ignored && !is_weight &&
           std::ranges::all_of(input_.get_sides(), has_tokens);
  }

  // Each micro-batch has its own tokens, even if two have identical statistics. If the sizes differ, uses the most
  // likely placements that give both runs the same element count per token.
  std::array<std::array<CombineMode, 3>, 2> choose_axes_by_token(const Link& link,
                                                                 const Measurement& measurement) const {
    std::array axes = {measurement.statistics[target_side].axes, measurement.statistics[golden_side].axes};
    const auto list_hypotheses = [&](Side side) {
      return Members(link.operands[side]).enumerate_hypotheses(match_.get_role(link, side));
    };
    int min_cost = measurement.has_placement ? INT_MIN : INT_MAX;
    const Hypotheses golden_hypotheses = list_hypotheses(golden_side);
    for (const Hypothesis& target_hypothesis : list_hypotheses(target_side)) {
      for (const Hypothesis& golden_hypothesis : golden_hypotheses) {
        if (target_hypothesis.cost + golden_hypothesis.cost >= min_cost ||
            target_hypothesis.element_count * token_counts_[golden_side] !=
                golden_hypothesis.element_count * token_counts_[target_side])
          continue;
        min_cost = target_hypothesis.cost + golden_hypothesis.cost;
        axes = {target_hypothesis.axes, golden_hypothesis.axes};
      }
    }
    for (auto& item : axes) item[micro_batch_axis] = CombineMode::all_shards;
    return axes;
  }

  void plan_job(uint32_t index, uint32_t micro_batch_index, const std::array<Operand, 3>& operands) {
    const Link& link = match_.links[index];
    const Measurement& measurement = measurements_[index];
    const MergedNode& node = *match_.get_node(link.row);
    const auto& [target, golden, baseline] = operands;
    if (!target.exists() || !golden.exists()) return;
    TensorJob job{.step = input_.step, .slot = index, .micro_batch_index = static_cast<uint16_t>(micro_batch_index)};
    const bool is_paired_by_ids = may_hold_tokens(link);
    const auto axes = is_paired_by_ids ? choose_axes_by_token(link, measurement)
                                       : std::array{measurement.statistics[target_side].axes,
                                                    measurement.statistics[golden_side].axes};
    if (is_paired_by_ids) job.token_ranges = token_ranges_;
    job.needs_tokens = is_paired_by_ids && (!is_in_order_ || !measurement.has_placement);
    job.may_be_interleaved =
        match_.is_different_code_base && !input_.has_baseline() && link.get_value().is_float_tensor() && !node.is_api();
    job.chooses_experts = is_expert_selection(match_, link);
    job.rank_by_rank = !is_paired_by_ids && link.returned_bias == no_link && measurement.is_rank_by_rank &&
                       !match_.is_different_code_base && !input_.has_baseline() &&
                       can_compare_file_by_file(target, golden);
    job.may_be_transposed = match_.is_different_code_base && !input_.has_baseline() &&
                            golden.get_value().get_shape().size() > (link.returned_bias != no_link ? 2 : 1);
    job.by_token = is_inference_ && node.is_module() && link.get_value().is_float_tensor() &&
                   link.section != Section::parameter && !node.in_experts;
    job.are_logits = job.by_token && link.section == Section::output && link.row == head_row_;
    const bool holds_tokens = !node.in_experts && link.section != Section::parameter;
    for (const Side side : {target_side, golden_side}) {
      job.sides.push_back(describe_files(operands[side], job.rank_by_rank ? nullptr : &axes[side], side == target_side,
                                         job.byte_count));
      if (job.sides.back().files.empty() || (operands[side].piece_count > 1 && job.sides.back().is_sum[outer_axis]))
        return;
      job.sides[side].batch_shapes = batch_shapes_[side];
      job.sides[side].is_zigzag = holds_tokens && input_.get_layout(side).cp > 1;
      job.gated_widths[side] = get_or_default(gated_widths_[side], match_.get_node(link, side).path, int64_t{0});
    }
    if (link.returned_bias != no_link) {
      const Link& bias = match_.links[link.returned_bias];
      if (!add_biases(job.sides[bias.get_side()], bias.operands[bias.get_side()])) return;
    }
    job.sides[target_side].scale = 1.0 / measurement.scale;
    if (const MergedStatistics& golden_statistics = measurement.statistics[golden_side];
        golden_statistics.has_field(known_norm))
      job.golden_rms = golden_statistics.stats.norm / std::sqrt(golden_statistics.element_count);
    if (has_files(baseline)) add_baseline(link, measurement, baseline, job);
    plan_.jobs.push_back(std::move(job));
  }

  void add_baseline(const Link& link, const Measurement& measurement, const Operand& baseline, TensorJob& job) const {
    const Role role = {.sums_over_data = link.section == Section::gradient, .sums_over_tp = true};
    const Hypotheses hypotheses = Members(baseline).enumerate_hypotheses(role);
    const auto hypothesis =
        std::ranges::find(hypotheses, measurement.statistics[golden_side].element_count, &Hypothesis::element_count);
    if (hypothesis == hypotheses.end() ||
        (link.section == Section::gradient && input_.get_layout(baseline_side).dp != input_.get_layout(golden_side).dp))
      return;
    ShardedTensor files = describe_files(baseline, &hypothesis->axes, false, job.byte_count);
    if (files.files.empty()) return;
    files.scale = 1.0 / measurement.baseline_scale;
    files.is_zigzag = link.section != Section::parameter && input_.get_layout(baseline_side).cp > 1;
    job.gated_widths[baseline_side] =
        job.gated_widths[target_side] * input_.get_layout(target_side).tp / input_.get_layout(baseline_side).tp;
    job.sides.push_back(std::move(files));
  }

  const Match& match_;
  const ComparisonInput& input_;
  const Measurements& measurements_;
  std::array<FlatMap<Symbol, int64_t>, 2> gated_widths_;
  TensorPlan plan_;
  Symbol token_ranges_{};
  std::array<Symbol, 2> batch_shapes_{};
  std::array<double, 2> token_counts_{};
  bool is_inference_ = true, is_in_order_ = true;
  int32_t head_row_ = no_node;  // the last module with weights, if it is top-level and holds a matrix
};

}  // namespace

TensorPlan plan_tensor_jobs(const Match& match, const Measurements& measurements, const DumpDirectories& directories) {
  return TensorPlanner(match, measurements, directories).plan_jobs();
}

}  // namespace rankdiff
