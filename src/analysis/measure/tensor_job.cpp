#include "rankdiff/analysis/measure/tensor_job.hpp"

#include <algorithm>
#include <climits>
#include <memory>

#include "analysis/align/interleaving.hpp"
#include "analysis/align/shards.hpp"
#include "analysis/align/token_formats.hpp"
#include "analysis/measure/tensor_row.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/tensor/bitwise_equality.hpp"
#include "rankdiff/tensor/row_errors.hpp"

namespace rankdiff {
namespace {

constexpr int max_attempts = 24;

// One candidate way to align the elements of the two sides.
struct Alignment {
  std::array<Arrangement, 2> arrangements;
  std::optional<std::array<TokenFormat, 2>> forms;  // set if tokens are paired by their ids
  std::optional<Interleaving> interleaving;
  std::optional<TensorMetrics> metrics;
  std::shared_ptr<PairedTokens> aligned;  // the aligned tensors that `metrics` describes

  bool is_close() const { return metrics && metrics->relative_l2 < wrong_order_error; }
  bool has_other_order() const { return arrangements[0].other_tp_order || arrangements[0].other_cp_order; }
};

class TensorJobRunner {
 public:
  TensorJobRunner(const TensorJob& job, const DumpDirectories& directories) : job_(job) {
    sides_.reserve(job.sides.size());
    for (size_t side = 0; side < job.sides.size(); ++side)
      sides_.emplace_back(job, static_cast<Side>(side), directories);
  }

  TensorOutcome run() {
    if (!is_empty(job_.token_ranges)) best_ = choose_alignment(list_alignments_by_token(), target_side);
    if (!best_.metrics && job_.needs_tokens) return {};
    if (!best_.metrics && job_.rank_by_rank) best_ = measure_alignment({}, target_side);
    if (!best_.metrics) best_ = find_alignment_or_transpose();
    if (!best_.metrics) return {};
    TensorOutcome outcome{.is_compared = true,
                          .group_count = best_.interleaving ? static_cast<int32_t>(best_.interleaving->group_count) : 0,
                          .is_by_token = best_.forms.has_value(),
                          .fits_other_tp_order = best_.arrangements[0].other_tp_order,
                          .fits_other_cp_order = best_.arrangements[0].other_cp_order};
    for (const Side side : {target_side, golden_side}) {
      const auto may_be_reordered = [&](Axis axis) {
        return sides_[side].is_split(axis) && (axis != micro_batch_axis || !best_.forms);
      };
      outcome.is_split |= !job_.rank_by_rank && std::ranges::any_of(all_axes, may_be_reordered);
      outcome.is_split_over_cp |= !job_.rank_by_rank && sides_[side].is_zigzag();
    }
    measure_ranks(outcome);
    if (best_.has_other_order()) outcome.layout_order_row = measure_in_layout_order().value_or(outcome.row);
    if (job_.by_token || job_.chooses_experts) measure_rows(outcome);
    return outcome;
  }

 private:
  // If either side is a sketch, converts both to sketches. Returns false if that is impossible.
  bool convert_to_sketches(PairedTokens& aligned) const {
    const auto target_row_dimensions = count_row_dimensions(aligned.sides[target_side]),
               golden_row_dimensions = count_row_dimensions(aligned.sides[golden_side]);
    if (!target_row_dimensions && !golden_row_dimensions) return true;
    if (aligned.sides[target_side].shape != aligned.sides[golden_side].shape) return false;
    const int rows = std::min(target_row_dimensions.value_or(INT_MAX), golden_row_dimensions.value_or(INT_MAX));
    const int64_t elements = count_elements(aligned.sides[golden_side].shape);
    for (Assembly& side : aligned.sides) {
      auto sketch = sketch_rows(side, rows, aligned.buffers);
      if (!sketch) return false;
      side = std::move(*sketch);
    }
    aligned.sketched_columns = elements / (count_elements(aligned.sides[golden_side].shape) / sketch_width);
    aligned.golden_norm = job_.golden_rms * std::sqrt(elements);
    return true;
  }

  // Aligns `side`, which is the target or the baseline, with the golden run.
  std::optional<PairedTokens> align_sides(const Alignment& alignment, Side side, int substitute_file = -1) const {
    const MappedShards &target_shards = sides_[side], &golden_shards = sides_[golden_side];
    const auto& [target_arrangement, golden_arrangement] = alignment.arrangements;
    std::optional<PairedTokens> aligned =
        alignment.forms     ? gather_tokens(job_,
                                            {target_shards.assemble_micro_batches(target_arrangement, substitute_file),
                                             golden_shards.assemble_micro_batches(golden_arrangement)},
                                            *alignment.forms)
        : job_.rank_by_rank ? PairedTokens{{target_shards.concatenate_files(), golden_shards.concatenate_files()}}
                            : PairedTokens{{target_shards.assemble_tensor(target_arrangement, substitute_file),
                                            golden_shards.assemble_tensor(golden_arrangement)}};
    if (aligned && !convert_to_sketches(*aligned)) return std::nullopt;
    if (aligned && alignment.interleaving) alignment.interleaving->reorder_sides(aligned->sides);
    return aligned;
  }

  // The result has no `metrics` if the two sides cannot be aligned as `alignment` specifies.
  Alignment measure_alignment(Alignment alignment, Side side, int substitute_file = -1) const {
    alignment.metrics.reset();
    std::optional<PairedTokens> aligned_sides = align_sides(alignment, side, substitute_file);
    if (!aligned_sides) return alignment;
    const auto aligned = alignment.aligned = std::make_shared<PairedTokens>(std::move(*aligned_sides));
    const auto& [target, golden] = aligned->sides;
    const bool is_sketch = aligned->sketched_columns > 0;
    std::optional<Assembly> baseline = side == target_side ? baseline_ : std::nullopt;
    if (baseline && is_sketch && std::ssize(baseline->shape) >= std::ssize(golden.shape))
      baseline = sketch_rows(*baseline, static_cast<int>(golden.shape.size()) - 1, aligned->buffers);
    const bool has_baseline = baseline && baseline->shape == golden.shape && !count_row_dimensions(*baseline);
    TensorMetrics metrics = compare_tensors(target, golden, has_baseline ? &*baseline : nullptr);

    // One non-finite element invalidates the sketch of its row, so fall back to the statistics.
    if (is_sketch && metrics.non_finite.count_total() > 0) return alignment;
    if (is_sketch) estimate_from_sketches(metrics, aligned->golden_norm);
    alignment.metrics = std::move(metrics);
    return alignment;
  }

  void measure_ranks(TensorOutcome& outcome) const {
    Alignment worst = best_;
    const std::vector<ShardFile>& files = sides_[target_side].get_tensor().files;
    for (int i = 0; i < std::ssize(files); ++i) {
      const int first = files[i].replica_of;
      const bool differs = first >= 0 && !is_bitwise_equal(sides_[target_side].get_stored_view(i),
                                                           sides_[target_side].get_stored_view(first));
      const Alignment replica_alignment = differs ? measure_alignment(best_, target_side, i) : Alignment{};
      const TensorMetrics& metrics = replica_alignment.metrics ? *replica_alignment.metrics : *best_.metrics;
      const size_t source = differs || first < 0 ? i : first;
      outcome.ranks.push_back(
          {files[i].rank, source < metrics.sources.size() ? get_relative_error(metrics.sources[source]) : 0});
      outcome.replicas_differ |= differs;
      if (get_relative_error(metrics) > get_relative_error(*worst.metrics)) worst = replica_alignment;
    }
    outcome.row = make_row(worst);
    outcome.golden_norm = worst.metrics->golden_norm;
    outcome.sketch_round_off = get_epsilon(DType::float32) * std::sqrt(worst.aligned->sketched_columns) / 4;
  }

  std::optional<TensorRow> measure_in_layout_order() const {
    Alignment alignment = best_;
    for (Arrangement& arrangement : alignment.arrangements)
      arrangement.other_tp_order = arrangement.other_cp_order = false;
    alignment = measure_alignment(std::move(alignment), target_side);
    return alignment.metrics ? std::optional(make_row(alignment)) : std::nullopt;
  }

  TensorRow make_row(const Alignment& alignment) const {
    const TensorMetrics& metrics = *alignment.metrics;
    TensorRow row =
        alignment.aligned->sketched_columns > 0 ? make_estimated_tensor_row(metrics) : make_tensor_row(metrics);
    if (metrics.worst_index >= 0) locate_worst_element(*alignment.aligned, metrics, row);
    return row;
  }

  void locate_worst_element(const PairedTokens& aligned, const TensorMetrics& metrics, TensorRow& row) const {
    const Assembly& assembly = aligned.sides[target_side];
    const int64_t index = metrics.worst_index;
    const bool has_complex_dtype =
        is_complex(assembly.get_dtype()) || is_complex(aligned.sides[golden_side].get_dtype());
    Extents position = unravel_index(has_complex_dtype ? index / 2 : index, assembly.shape);
    const Piece* piece = find_piece_at(assembly, position);
    if (piece == nullptr) return;
    row.worst_rank = sides_[target_side].get_tensor().files[piece->source].rank;
    if (aligned.sketched_columns > 0) row.worst_row_error = compute_row_error(aligned.sides, position, metrics);
    const bool is_in_shard = job_.rank_by_rank && assembly.pieces.size() > 1;
    if (is_in_shard) position[0] -= piece->origin[0];
    std::string text = best_.forms ? format_token_index(aligned, position) : format_extents(position);
    if (aligned.sketched_columns > 0) text[text.rfind(']') - 1] = ':';
    row.worst_position = intern(is_in_shard ? text + " of the rank's shard" : text);
  }

  void measure_rows(TensorOutcome& outcome) const {
    PairedTokens& aligned = *best_.aligned;
    const auto& [target, golden] = aligned.sides;
    if (is_complex(target.get_dtype()) || is_complex(golden.get_dtype()) || count_elements(target.shape) == 0) return;
    if (job_.chooses_experts) {
      if (target.shape.size() != 2) return;
      outcome.routed_token_count = target.shape[0];
      outcome.rerouted_token_count = count_rerouted_tokens(target, golden);
    } else if (best_.forms) {
      measure_tokens(aligned, job_.are_logits, outcome);
    } else if (target.shape.size() == 3 && (!job_.rank_by_rank || target.pieces.size() == 1)) {
      pair_tokens_by_position(aligned);
      measure_tokens(aligned, job_.are_logits, outcome);
    }
  }

  // Keeps the most likely alignment unless its error suggests a wrong order. An unexpected order is recorded for later
  // modules to confirm, because matching one tensor does not prove it correct.
  Alignment choose_alignment(std::vector<Alignment> alignments, Side side) const {
    Alignment best;
    int attempt_count = 0;
    for (Alignment& alignment : alignments) {
      if (best.is_close() || attempt_count > max_attempts) break;
      alignment = measure_alignment(std::move(alignment), side);
      if (!alignment.metrics) continue;
      ++attempt_count;
      if (!best.metrics || alignment.is_close() ||
          (!alignment.has_other_order() && alignment.metrics->relative_l2 < best.metrics->relative_l2))
        best = alignment;
    }
    for (Alignment& alignment : alignments) {
      if (best.is_close() || !job_.may_be_interleaved) break;
      if (!alignment.metrics || alignment.has_other_order()) continue;
      alignment.interleaving = find_interleaving(alignment.aligned->sides);
      if (alignment.interleaving) alignment = measure_alignment(std::move(alignment), side);
      if (alignment.is_close()) best = alignment;
    }
    return best;
  }

  bool is_split(Side side, Axis axis) const {
    return sides_[side].is_split(axis) || sides_[golden_side].is_split(axis);
  }

  std::vector<Alignment> list_alignments_by_shape(Side side) {
    std::vector<Alignment> alignments;
    const auto target_shape = sides_[side].compute_shard_shape(),
               golden_shape = sides_[golden_side].compute_shard_shape();
    if (!target_shape || !golden_shape) return alignments;
    const std::vector<Splits> splits = enumerate_splits(*target_shape, *golden_shape);
    for (const auto& [other_tp, other_cp] : {std::pair(false, false), {true, false}, {false, true}}) {
      if ((other_tp && !is_split(side, inner_axis)) ||
          (other_cp && !sides_[side].is_zigzag() && !sides_[golden_side].is_zigzag()))
        continue;
      for (const Splits& split : splits)
        alignments.push_back({{{{split[0], other_tp, other_cp}, {split[1], other_tp, other_cp}}}});
    }
    return alignments;
  }

  // Fused layers are concatenated along the last dimension. tp may shard any dimension.
  std::vector<std::pair<Arrangement, TokenFormat>> list_token_layouts(Side side, bool other_tp_order) const {
    const MappedShards& shards = sides_[side];
    const int last = static_cast<int>(shards.get_view(0).shape.size()) - 1;
    std::vector<std::pair<Arrangement, TokenFormat>> token_layouts;
    for (size_t file = 0; file < shards.get_tensor().files.size(); ++file) {
      if (std::ssize(shards.get_view(file).shape) != last + 1) return token_layouts;
    }
    for (int dimension = last; dimension >= (shards.is_split(inner_axis) ? 0 : std::max(last, 0)); --dimension) {
      const Arrangement arrangement = {
          {-1, shards.is_split(outer_axis) ? last : -1, shards.is_split(inner_axis) ? dimension : -1}, other_tp_order};
      for (const TokenFormat form :
           enumerate_token_formats(shards.assemble_micro_batches(arrangement), shards.get_tensor().batch_shapes))
        token_layouts.emplace_back(arrangement, form);
    }
    return token_layouts;
  }

  std::vector<Alignment> list_alignments_by_token() const {
    std::vector<Alignment> alignments;
    for (const bool other_tp_order : {false, true}) {
      if (other_tp_order && !is_split(target_side, inner_axis)) break;
      const auto golden_layouts = list_token_layouts(golden_side, other_tp_order);
      for (const auto& [target_arrangement, target_form] : list_token_layouts(target_side, other_tp_order)) {
        for (const auto& [golden_arrangement, golden_form] : golden_layouts)
          alignments.push_back({{target_arrangement, golden_arrangement}, std::array{target_form, golden_form}});
      }
    }
    return alignments;
  }

  Alignment find_alignment() {
    if (sides_.size() > baseline_side) {
      if (const Alignment alignment = choose_alignment(list_alignments_by_shape(baseline_side), baseline_side);
          alignment.metrics)
        baseline_ = sides_[baseline_side].assemble_tensor(alignment.arrangements[0]);
    }
    return choose_alignment(list_alignments_by_shape(target_side), target_side);
  }

  Alignment find_alignment_or_transpose() {
    Alignment untransposed = find_alignment();
    if (!job_.may_be_transposed || untransposed.is_close()) return untransposed;
    sides_[golden_side].transpose_shards();
    if (Alignment alignment = find_alignment(); alignment.is_close() || (alignment.metrics && !untransposed.metrics))
      return alignment;
    sides_[golden_side].transpose_shards();
    sides_[golden_side].compute_shard_shape();
    return untransposed;
  }

  const TensorJob& job_;
  std::vector<MappedShards> sides_;
  std::optional<Assembly> baseline_;
  Alignment best_;
};

}  // namespace

TensorOutcome run_tensor_job(const TensorJob& job, const DumpDirectories& directories) {
  try {
    return TensorJobRunner(job, directories).run();
  } catch (const Error& error) {
    return {.error_message = error.what()};
  }
}

}  // namespace rankdiff
