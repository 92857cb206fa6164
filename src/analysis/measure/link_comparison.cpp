#include "analysis/measure/link_comparison.hpp"

#include <algorithm>
#include <ranges>

#include "rankdiff/trace/row_location.hpp"

namespace rankdiff {
namespace {

// Token ids and per-token losses need a row for each element. That requires the elements of both runs.
bool should_split_elements(std::span<const Operand* const> operands) {
  return std::ranges::all_of(operands, [](const Operand* operand) {
    return std::ranges::all_of(operand->get_members(), [](const Member& member) {
      if (member.value == nullptr || member.value->get_element_count() == 0) return true;
      const auto location = get_row_location(member.value->file);
      return location && location->encoding == RowEncoding::elements;
    });
  });
}

class LinkComparer {
 public:
  LinkComparer(const Link& link, const LinkContext& context)
      : link_(link), context_(context), match_(*context.match), node_(*match_.get_node(link.row)) {
    const std::array operands = {&get_operand(match_, link, context.sides[0]),
                                 &get_operand(match_, link, context.sides[1])};
    options_ = {.samples = context.samples,
                .is_gradient = node_.is_module() && node_.name.backward,
                .has_routed_rows = has_routed_rows(),
                .ignores_scale = context.ignores_scale,
                .splits_elements = should_split_elements(operands) && !has_routed_rows(),
                .sufficient_error = 3 * context.epsilon + 1e-4};
    for (size_t i = 0; i < 2; ++i) {
      if (!operands[i]->exists()) continue;
      assemblers_[i].emplace(*match_.input, context.sides[i], *operands[i], node_, link.section, *context.directories,
                             options_.splits_elements);
      options_.replica_counts[i] = match_.input->get_layout(context.sides[i]).dp;
      arrangements_[i] = assemblers_[i]->list_arrangements();
      if (context.gated_side == context.sides[i])
        std::erase_if(arrangements_[i],
                      [](const RowArrangement& arrangement) { return arrangement.inner != Join::halves_0; });
      result_.arrangements[i] = arrangements_[i][0];
      result_.is_sharded_over_model |= assemblers_[i]->is_sharded_over_model();
    }
    result_.samples = context.samples;
  }

  RowMeasurement measure() {
    const bool is_comparable = assemblers_[0] && assemblers_[1] && !link_.is_ignored && !node_.is_recomputed &&
                               !node_.communicates && std::ranges::all_of(context_.sides, [&](Side side) {
                                 return get_operand(match_, link_, side).get_value().is_tensor();
                               });
    if (is_comparable) compare_operands();
    for (size_t i = 0; i < 2; ++i) {
      if (assemblers_[i])
        result_.statistics[i] = assemblers_[i]->merge_statistics(result_.arrangements[i], get_multipliers(i));
    }
    return std::move(result_);
  }

 private:
  struct Candidate {
    std::array<RowArrangement, 2> arrangements;
    int size_mismatch = 0;  // 0: equal in all micro-batches together; 1: equal in one; 2: neither
    size_t order = 0;
  };

  bool has_routed_rows() const {
    return node_.in_experts && !is_parameter_shaped(link_.section) && link_.get_value().is_float_tensor();
  }

  std::span<const float> get_multipliers(size_t index) const {
    return context_.scale != nullptr ? std::span(context_.scale->multipliers[index]) : std::span<const float>();
  }

  // Another layout or code base may store the same values in another order. The consumers then check that order.
  bool may_reorder() const {
    const MergedNode *target = match_.get_node(link_.row, target_side),
                     *golden = match_.get_node(link_.row, golden_side);
    return result_.is_sharded_over_model || link_.is_pooled || match_.is_different_code_base || target == nullptr ||
           golden == nullptr || target->type != golden->type;
  }

  std::vector<Candidate> list_candidates() const {
    std::vector<Candidate> candidates;
    const auto count_all = [&](size_t index) {
      return arrangements_[index] | std::views::transform([&](const RowArrangement& arrangement) {
               return assemblers_[index]->count_elements(arrangement);
             }) |
             std::ranges::to<std::vector>();
    };
    const std::array counts = {count_all(0), count_all(1)};
    for (size_t i = 0; i < counts[0].size(); ++i) {
      for (size_t j = 0; j < counts[1].size(); ++j) {
        const int size_mismatch = counts[0][i][0] == counts[1][j][0] ? 0 : counts[0][i][1] == counts[1][j][1] ? 1 : 2;
        // Replicas that are concatenated fit only by coincidence, unless they make up the other run's size.
        if (size_mismatch == 2 && (assemblers_[0]->concatenates_replicas(arrangements_[0][i]) ||
                                   assemblers_[1]->concatenates_replicas(arrangements_[1][j])))
          continue;
        candidates.push_back({{arrangements_[0][i], arrangements_[1][j]}, size_mismatch, i + j});
      }
    }
    std::ranges::stable_sort(
        candidates, {}, [](const Candidate& candidate) { return std::pair(candidate.size_mismatch, candidate.order); });
    return candidates;
  }

  // A module may return its bias for the caller to add.
  void add_returned_bias(size_t index, MicroBatchRows& tensors) const {
    if (link_.returned_bias == no_link) return;
    const Link& bias_link = match_.links[link_.returned_bias];
    if (context_.sides[index] != bias_link.get_side()) return;
    const RowAssembler assembler(*match_.input, bias_link.get_side(), bias_link.operands[bias_link.get_side()], node_,
                                 Section::parameter, *context_.directories, false);
    if (!assembler.has_rows()) return;
    for (std::optional<RowMatrix>& matrix : tensors) {
      for (const RowArrangement& arrangement : matrix ? assembler.list_arrangements() : std::vector<RowArrangement>()) {
        const MicroBatchRows bias = assembler.assemble_rows(arrangement, 0, {});
        if (bias.empty() || bias[0]->get_row_count() * bias[0]->column_count != matrix->column_count) continue;
        RowMatrix term = *matrix;
        std::ranges::fill(term.sketches, merge_consecutive_rows(*bias[0], bias[0]->get_row_count()).sketches[0]);
        add_rows(term, 1, *matrix);
        break;
      }
    }
  }

  RowErrors compare_arrangements(const std::array<RowArrangement, 2>& arrangements, int variant) const {
    std::array<MicroBatchRows, 2> tensors;
    for (size_t i = 0; i < 2; ++i) {
      tensors[i] = assemblers_[i]->assemble_rows(arrangements[i], variant, get_multipliers(i));
      if (tensors[i].empty()) return {};
      add_returned_bias(i, tensors[i]);
    }
    return compare_rows(std::move(tensors), options_);
  }

  double get_best_cost() const { return get_pairing_cost(result_.errors, options_); }

  void search_arrangements(std::span<const Candidate> candidates) {
    constexpr size_t max_attempt_count = 64;
    int best_size_mismatch = 0;
    for (const Candidate& candidate : candidates | std::views::take(max_attempt_count)) {
      if (get_best_cost() <= options_.sufficient_error ||
          (candidate.size_mismatch > best_size_mismatch && get_best_cost() < wrong_order_error))
        break;
      RowErrors errors = compare_arrangements(candidate.arrangements, 0);
      if (!(get_pairing_cost(errors, options_) < get_best_cost())) continue;
      result_.errors = std::move(errors);
      result_.arrangements = candidate.arrangements;
      best_size_mismatch = candidate.size_mismatch;
    }
  }

  // Keeps the errors of the replica that is furthest from the golden run. A buffer changes from call to call, so only
  // its first value counts.
  void compare_variants() {
    const int variant_count =
        link_.section == Section::buffer ? 1 : assemblers_[0]->count_variants(result_.arrangements[0]);
    if (variant_count == 1) return;
    std::vector<double> costs = {get_best_cost()};
    for (int variant = 1; variant < variant_count; ++variant) {
      RowErrors errors = compare_arrangements(result_.arrangements, variant);
      costs.push_back(errors.non_finite_counts[0] > 0 ? INFINITY : get_pairing_cost(errors, options_));
      if (errors.pairing != RowPairing::none && (costs.back() > get_best_cost())) result_.errors = std::move(errors);
    }
    constexpr double min_contrast = 3;
    const double best_cost = std::ranges::min(costs);
    for (int variant = 0; variant < variant_count; ++variant) {
      if (costs[variant] > min_contrast * best_cost)
        result_.replica_ranks.append_range(assemblers_[0]->list_variant_ranks(result_.arrangements[0], variant));
    }
    std::ranges::sort(result_.replica_ranks);
  }

  void fall_back_to_statistics(std::span<const Candidate> candidates) {
    const RowErrors by_rows = result_.errors;
    for (const Candidate& candidate : candidates) {
      if (candidate.size_mismatch > 0) break;
      const MergedStatistics target = assemblers_[0]->merge_statistics(candidate.arrangements[0], get_multipliers(0));
      const MergedStatistics golden = assemblers_[1]->merge_statistics(candidate.arrangements[1], get_multipliers(1));
      if (!target.has_field(known_norm) || !golden.has_field(known_norm)) continue;
      RowErrors errors = compare_statistics(target.stats, golden.stats);
      // Statistics that differ too add nothing to rows that differ.
      const bool is_closer = result_.errors.pairing == RowPairing::by_statistics
                                 ? errors.relative_l2 < result_.errors.relative_l2
                                 : by_rows.pairing == RowPairing::none || errors.relative_l2 < by_rows.relative_l2 / 8;
      if (!is_closer) continue;
      result_.errors = std::move(errors);
      result_.arrangements = candidate.arrangements;
    }
  }

  void compare_operands() {
    const std::vector<Candidate> candidates = list_candidates();
    const bool is_parameter = is_parameter_shaped(link_.section);
    const bool is_result_of_model = match_.rows[link_.row].parent == no_node;
    const bool is_in_order =
        context_.samples == nullptr || context_.samples->is_in_order || context_.samples->counterparts.empty();
    result_.has_equal_sizes = candidates[0].size_mismatch == 0;
    options_.may_reorder_columns = !is_parameter && !is_result_of_model && may_reorder();
    options_.may_pad_rows = is_parameter && !result_.has_equal_sizes && may_reorder();
    // The rows of a module that takes a selection of the tokens, as an expert does, have no fixed order.
    options_.may_reorder_rows = !is_parameter && !is_result_of_model &&
                                (node_.in_experts || may_reorder() || !is_in_order || !result_.has_equal_sizes);
    const bool has_rows = assemblers_[0]->has_rows() && assemblers_[1]->has_rows();
    if (has_rows) search_arrangements(candidates);
    if (result_.errors.pairing != RowPairing::none) compare_variants();
    if (!has_rows || (is_parameter && !context_.requires_same_order && may_reorder() &&
                      get_best_cost() > wrong_order_error && are_rows_unrelated()))
      fall_back_to_statistics(candidates);
    const RowPairing pairing = result_.errors.pairing;
    result_.depends_on_batching =
        (!is_in_order || node_.is_api()) && pairing != RowPairing::by_token && pairing != RowPairing::by_sample &&
        pairing != RowPairing::by_value && !(pairing == RowPairing::summed && options_.is_gradient) &&
        (assemblers_[0]->varies_over_micro_batches() || assemblers_[1]->varies_over_micro_batches());
  }

  // True unless the rows correspond up to a factor, or one tensor is zero.
  bool are_rows_unrelated() const {
    constexpr double min_residual = 0.7;
    const double residual = result_.errors.factor_residual;
    return result_.errors.pairing == RowPairing::none || (residual > min_residual && residual < 1);
  }

  const Link& link_;
  const LinkContext& context_;
  const Match& match_;
  const MergedNode& node_;
  RowPairingOptions options_;
  std::array<std::optional<RowAssembler>, 2> assemblers_;
  std::array<std::vector<RowArrangement>, 2> arrangements_;
  RowMeasurement result_;
};

}  // namespace

RowMeasurement compare_link(const Link& link, const LinkContext& context) {
  return LinkComparer(link, context).measure();
}

RowMeasurement measure_within_run(const Match& match, Side side, const Link& first, const Link* second,
                                  const DumpDirectories& directories) {
  const auto make_assembler = [&](const Link& link) {
    return RowAssembler(*match.input, side, link.operands[side], match.get_node(link, side), link.section, directories,
                        false);
  };
  const RowAssembler assembler = make_assembler(first);
  RowMeasurement result;
  if (!assembler.has_rows() || (second == nullptr && !assembler.has_different_data_replicas())) return result;
  // Each rank is compared with itself or its replica, so any arrangement that keeps all shards serves.
  const RowArrangement all_shards = {Join::rows_0, Join::rows_0, Join::rows_0, Join::replica};
  const MicroBatchRows reference = assembler.assemble_rows(all_shards, 0, {});
  if (second != nullptr) {
    const RowAssembler other = make_assembler(*second);
    if (other.has_rows()) result.errors = compare_rows({other.assemble_rows(all_shards, 0, {}), reference}, {});
    return result;
  }
  std::vector<std::vector<int>> ranks_by_variant = {assembler.list_variant_ranks(all_shards, 0)};
  for (int variant = 1; variant < assembler.count_variants(all_shards); ++variant) {
    RowErrors errors = compare_rows({assembler.assemble_rows(all_shards, variant, {}), reference}, {});
    if (errors.pairing == RowPairing::none) continue;
    if (result.errors.pairing == RowPairing::none || errors.relative_l2 > result.errors.relative_l2)
      result.errors = std::move(errors);
    ranks_by_variant.push_back(assembler.list_variant_ranks(all_shards, variant));
  }
  // The ranks outside the majority, or all of them if there is none.
  const size_t max_count = std::ranges::max(ranks_by_variant, {}, std::ranges::size).size();
  const bool has_majority = std::ranges::count(ranks_by_variant, max_count, std::ranges::size) == 1;
  for (const std::vector<int>& ranks : ranks_by_variant) {
    if (!has_majority || ranks.size() < max_count) result.replica_ranks.append_range(ranks);
  }
  std::ranges::sort(result.replica_ranks);
  return result;
}

}  // namespace rankdiff
