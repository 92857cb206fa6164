#include "rankdiff/analysis/measure/row_comparison.hpp"

#include <algorithm>
#include <cmath>
#include <compare>
#include <limits>
#include <ranges>

#include "analysis/measure/row_error_accumulator.hpp"

namespace rankdiff {
namespace {

// Where a tensor keeps the rows of a token or a sample.
enum class RowLayout : uint8_t {
  batch_major,     // [batch, sequence, ...], or flattened
  sequence_major,  // [sequence, batch, ...], or flattened
  by_position,     // [1, sequence, ...], shared by all samples
  last_token,      // [batch, 1, ...] or [batch, ...]
  sample_first,    // [batch, ...]
  sample_second,   // [n, batch, ...]
};

// Row i of the token or sample at (row, column) has the index row * row_stride + column * column_stride + i * stride.
struct RowStrides {
  int64_t row_stride = 0, column_stride = 0, count = 0, stride = 1;
  int64_t first_column = 0;  // earlier tokens have no rows
};

std::optional<RowStrides> find_row_strides(const RowMatrix& matrix, const BatchShape& batch, RowLayout layout) {
  const auto [sample_count, length] = batch;
  const int64_t row_count = matrix.get_row_count(), token_count = sample_count * length;
  const auto starts_with = [&](std::initializer_list<int64_t> prefix) {
    return matrix.row_shape.size() >= prefix.size() &&
           std::equal(prefix.begin(), prefix.end(), matrix.row_shape.begin());
  };
  if (row_count == 0 || sample_count == 0) return std::nullopt;
  const int64_t per_token = token_count > 0 ? row_count / token_count : 0, per_sample = row_count / sample_count;
  switch (layout) {
    case RowLayout::batch_major:
      if (!starts_with({sample_count, length}) && !starts_with({token_count}) && !starts_with({1, token_count})) break;
      return RowStrides{length * per_token, per_token, per_token};
    case RowLayout::sequence_major:
      if (!starts_with({length, sample_count}) && !starts_with({token_count})) break;
      return RowStrides{per_token, sample_count * per_token, per_token};
    case RowLayout::by_position:
      if (!starts_with({1, length}) && !(starts_with({length}) && !starts_with({length, sample_count}))) break;
      return RowStrides{0, row_count / length, row_count / length};
    case RowLayout::last_token:
      if (row_count != sample_count || !starts_with({sample_count})) break;
      return RowStrides{1, 0, 1, 1, length - 1};
    case RowLayout::sample_first:
      if (!starts_with({sample_count}) && (length > 0 || row_count % sample_count != 0)) break;
      return RowStrides{per_sample, 0, per_sample};
    case RowLayout::sample_second:
      if (matrix.row_shape.size() != 2 || matrix.row_shape[1] != sample_count) break;
      return RowStrides{1, 0, per_sample, sample_count};
  }
  return std::nullopt;
}

class RowComparer {
 public:
  RowComparer(std::array<MicroBatchRows, 2> tensors, const RowPairingOptions& options)
      : tensors_(std::move(tensors)), options_(options), samples_(options.samples) {}

  RowErrors find_closest_pairing() {
    if (!equalize_column_counts()) return {};
    try_pairings();
    const auto has_norms = [](const std::optional<RowMatrix>& matrix) { return !matrix || matrix->has_norms(); };
    if (options_.may_reorder_columns && get_best_cost() > wrong_order_error && !has_agreeing_row() &&
        std::ranges::all_of(tensors_ | std::views::join, has_norms)) {
      is_by_norms_ = true;
      try_pairings();
    }
    return std::move(best_);
  }

 private:
  using LayoutStrides = std::pair<RowLayout, std::vector<std::optional<RowStrides>>>;  // by micro-batch

  double get_best_cost() const { return get_pairing_cost(best_, options_); }
  bool is_sufficient() const { return get_best_cost() <= options_.sufficient_error; }

  // A permutation of the columns changes every row. A wrong RoPE angle preserves the norms too, but leaves the rows of
  // some positions unchanged.
  bool has_agreeing_row() const {
    const double squared_limit = options_.sufficient_error * options_.sufficient_error;
    return best_.pairing != RowPairing::by_value && std::ranges::any_of(best_.rows, [&](const RowError& row) {
             return row.difference < squared_limit * row.golden;
           });
  }

  // Two layouts of a flattened tensor may pair the same rows. The order of a sum must not decide between them.
  void keep_if_closer(RowErrors errors) {
    constexpr double max_cost_ratio = 0.999;
    if (get_pairing_cost(errors, options_) < max_cost_ratio * get_best_cost()) best_ = std::move(errors);
  }

  auto list_matrices(size_t side) {
    return tensors_[side] |
           std::views::filter([](const auto& matrix) { return matrix && matrix->get_row_count() > 0; });
  }

  // One run may have as one row what the other has as several, such as all heads of a token.
  bool equalize_column_counts() {
    if (list_matrices(0).empty() || list_matrices(1).empty()) return false;
    const std::array counts = {list_matrices(0).front()->column_count, list_matrices(1).front()->column_count};
    if (counts[0] == counts[1]) return true;
    const size_t narrow_side = counts[0] < counts[1] ? 0 : 1;
    const int64_t factor = counts[1 - narrow_side] / counts[narrow_side];
    if (counts[1 - narrow_side] % counts[narrow_side] != 0) return false;
    for (std::optional<RowMatrix>& matrix : list_matrices(narrow_side)) {
      if (matrix->get_row_count() % factor != 0) return false;
      matrix = merge_consecutive_rows(*matrix, factor);
    }
    return true;
  }

  void try_pairings() {
    using enum RowLayout;
    if (samples_ != nullptr && !samples_->tokens.empty()) {
      // The gradient of a tensor that the samples share is a sum over them.
      try_layouts(options_.is_gradient ? std::vector{batch_major, sequence_major}
                                       : std::vector{batch_major, sequence_major, by_position, last_token});
    }
    if (samples_ != nullptr && !samples_->samples.empty() && get_best_cost() > wrong_order_error)
      try_layouts({sample_first, sample_second});
    // A pairing by identity that roughly fits is right, and keeps a faulty token in view.
    if (get_best_cost() <= wrong_order_error) {
      if (options_.has_routed_rows && !is_sufficient() && !is_by_norms_) replace_coincidental_pairing();
      return;
    }
    keep_if_closer(pair_by_index());
    if (samples_ != nullptr && !is_sufficient() &&
        !(samples_->is_in_order && best_.pairing != RowPairing::none && !is_scalar()))
      try_sums();
    if (options_.may_reorder_rows && !is_sufficient() && !is_by_norms_) keep_if_closer(pair_by_value());
  }

  // An expert may get as many tokens as there are samples or tokens, and their routing weights are all similar.
  void replace_coincidental_pairing() {
    constexpr double min_contrast = 8;
    RowErrors errors = pair_by_value();
    if (min_contrast * get_pairing_cost(errors, options_) < get_best_cost()) best_ = std::move(errors);
  }

  std::vector<LayoutStrides> list_strides(size_t side, const std::vector<RowLayout>& layouts) const {
    std::vector<LayoutStrides> candidates;
    for (const RowLayout layout : layouts) {
      std::vector<std::optional<RowStrides>> strides(tensors_[side].size());
      bool fits = true, has_several_samples = false;
      for (const auto& [matrix, shape, stride] : std::views::zip(tensors_[side], samples_->shapes[side], strides)) {
        if (matrix) stride = find_row_strides(*matrix, shape, layout);
        fits &= !matrix || stride;
        has_several_samples |= shape.sample_count > 1;
      }
      const bool is_like_batch_major = !has_several_samples && !candidates.empty() && layout <= RowLayout::by_position;
      if (fits && !is_like_batch_major) candidates.emplace_back(layout, std::move(strides));
    }
    return candidates;
  }

  void try_layouts(const std::vector<RowLayout>& layouts) {
    const std::vector<LayoutStrides> golden_candidates = list_strides(1, layouts);
    for (const LayoutStrides& target : list_strides(0, layouts)) {
      for (const LayoutStrides& golden : golden_candidates) {
        // A result for each sample is not that of its last token, which may be padding.
        const bool is_per_sample = target.first == RowLayout::last_token && golden.first == RowLayout::last_token &&
                                   !samples_->samples.empty();
        const bool is_partial_view = (target.first == RowLayout::last_token || golden.first == RowLayout::last_token) &&
                                     best_.pairing == RowPairing::by_token;
        if (!is_sufficient() && !is_per_sample && !is_partial_view)
          keep_if_closer(pair_by_identity({&target, &golden}));
      }
    }
  }

  RowErrors pair_by_identity(std::array<const LayoutStrides*, 2> layouts) const {
    const bool is_by_token = layouts[0]->first < RowLayout::sample_first;
    RowErrorAccumulator accumulator(is_by_token ? RowPairing::by_token : RowPairing::by_sample, is_by_norms_);
    accumulator.reserve_entries(samples_->tokens.size());
    const auto add_rows_of = [&](const std::array<SampleIndex, 2>& indices) {
      if (is_by_token) accumulator.begin_entry();
      const std::array strides = {&layouts[0]->second[indices[0].micro_batch],
                                  &layouts[1]->second[indices[1].micro_batch]};
      // The module was not called in this micro-batch, as in a later segment.
      if (!*strides[0] || !*strides[1]) return strides[0]->has_value() == strides[1]->has_value();
      if (is_by_token &&
          (indices[0].column < (*strides[0])->first_column || indices[1].column < (*strides[1])->first_column))
        return true;
      const auto get_row = [&](size_t side, int64_t i) {
        const auto [micro_batch, row, column] = indices[side];
        const RowStrides& stride = **strides[side];
        return RowReference{&*tensors_[side][micro_batch],
                            row * stride.row_stride + column * stride.column_stride + i * stride.stride, micro_batch};
      };
      if ((*strides[0])->count != (*strides[1])->count ||
          get_row(0, 0).matrix->column_count != get_row(1, 0).matrix->column_count)
        return false;
      for (int64_t i = 0; i < (*strides[0])->count; ++i) {
        if (!is_by_token && (i == 0 || !options_.splits_elements)) accumulator.begin_entry();
        accumulator.add_pair(get_row(0, i), get_row(1, i));
      }
      return true;
    };
    const bool fits = is_by_token ? std::ranges::all_of(samples_->tokens, add_rows_of, &TokenPair::indices)
                                  : std::ranges::all_of(samples_->samples, add_rows_of);
    return fits ? accumulator.finish() : RowErrors{};
  }

  bool add_rows_by_index(const RowMatrix& target, const RowMatrix& golden, std::array<int32_t, 2> micro_batches,
                         RowErrorAccumulator& accumulator) const {
    constexpr double max_padding_ratio = 1.5;
    const auto [row_count, larger_count] = std::ranges::minmax({target.get_row_count(), golden.get_row_count()});
    const bool is_padded =
        options_.may_pad_rows && static_cast<double>(larger_count) < max_padding_ratio * static_cast<double>(row_count);
    if ((row_count != larger_count && !is_padded) || (row_count > 0 && target.column_count != golden.column_count))
      return false;
    const int64_t rows_per_entry = options_.splits_elements && target.row_shape.size() == 2 ? target.row_shape[1] : 1;
    for (int64_t row = 0; row < row_count; ++row) {
      if (row % rows_per_entry == 0) accumulator.begin_entry();
      accumulator.add_pair({&target, row, micro_batches[0]}, {&golden, row, micro_batches[1]});
    }
    return true;
  }

  // Without paired samples, the micro-batches that have the slot correspond in their order.
  RowErrors pair_by_index() const {
    RowErrorAccumulator accumulator(RowPairing::by_index, is_by_norms_);
    const bool has_counterparts = samples_ != nullptr && !samples_->counterparts.empty();
    accumulator.reserve_entries(std::ranges::fold_left(tensors_[0], size_t{0}, [](size_t count, const auto& matrix) {
      return count + (matrix ? matrix->sketches.size() : 0);
    }));
    int32_t next = 0;
    for (int32_t first = 0; first < std::ssize(tensors_[0]); ++first) {
      if (!tensors_[0][first]) continue;
      while (next < std::ssize(tensors_[1]) && !tensors_[1][next]) ++next;
      const int32_t second = has_counterparts ? samples_->counterparts[first] : next++;
      if (second < 0 || second >= std::ssize(tensors_[1]) || !tensors_[1][second] ||
          !add_rows_by_index(*tensors_[0][first], *tensors_[1][second], {first, second}, accumulator))
        return {};
    }
    const auto is_present = [](const std::optional<RowMatrix>& matrix) { return matrix.has_value(); };
    return !has_counterparts && std::ranges::any_of(tensors_[1] | std::views::drop(next), is_present)
               ? RowErrors{}
               : accumulator.finish();
  }

  bool is_scalar() { return list_matrices(0).front()->get_row_count() * list_matrices(0).front()->column_count == 1; }

  // A gradient is the sum over the micro-batches. A loss is their sum, their mean, or the replicas' mean of their sums.
  void try_sums() {
    if (!options_.is_gradient && !is_scalar()) return;
    std::array<std::vector<RowMatrix>, 2> totals;
    for (size_t side = 0; side < 2; ++side) {
      RowMatrix sum = *list_matrices(side).front();
      int count = 0;
      for (const std::optional<RowMatrix>& matrix : list_matrices(side)) {
        if (matrix->row_shape != sum.row_shape || matrix->column_count != sum.column_count) return;
        if (count++ > 0) add_rows(*matrix, 1, sum);
      }
      for (const int divisor :
           options_.is_gradient ? std::vector{1} : std::vector{1, count, options_.replica_counts[side]})
        scale_rows(1.0F / static_cast<float>(divisor), totals[side].emplace_back(sum));
    }
    for (const auto& [target, golden] : std::views::cartesian_product(totals[0], totals[1])) {
      RowErrorAccumulator accumulator(RowPairing::summed, is_by_norms_);
      if (add_rows_by_index(target, golden, {}, accumulator)) keep_if_closer(accumulator.finish());
    }
  }

  // Compares two multisets of numbers, such as the routing weights of an expert's tokens.
  static RowErrors pair_sorted_numbers(std::array<std::vector<RowReference>, 2> rows) {
    if (rows[0].size() != rows[1].size()) return {};
    const auto is_less = [](const RowReference& first, const RowReference& second) {
      return std::is_lt(std::strong_order(first.get_sketch()[0], second.get_sketch()[0]));
    };
    for (std::vector<RowReference>& side_rows : rows) std::ranges::stable_sort(side_rows, is_less);
    RowErrorAccumulator accumulator(RowPairing::by_value, false);
    for (const auto& [target, golden] : std::views::zip(rows[0], rows[1])) {
      accumulator.begin_entry();
      accumulator.add_pair(target, golden);
    }
    return accumulator.finish();
  }

  RowErrors pair_by_value() const {
    std::array<std::vector<RowReference>, 2> rows;
    std::array<std::vector<RowSketch>, 2> sketches;
    int64_t min_column_count = std::numeric_limits<int64_t>::max();
    for (size_t side = 0; side < 2; ++side) {
      for (const auto& [micro_batch, matrix] : std::views::enumerate(tensors_[side])) {
        if (matrix && matrix->get_row_count() > 0) min_column_count = std::min(min_column_count, matrix->column_count);
        for (int64_t row = 0; matrix && row < matrix->get_row_count(); ++row) {
          rows[side].push_back({&*matrix, row, static_cast<int32_t>(micro_batch)});
          sketches[side].push_back(matrix->sketches[row]);
        }
      }
    }
    // Short rows are too close to each other to be told apart.
    if (min_column_count == 1 && options_.has_routed_rows) return pair_sorted_numbers(std::move(rows));
    if (min_column_count <= sketch_width) return {};
    RowErrorAccumulator accumulator(RowPairing::by_value, false);
    std::vector<bool> is_matched(rows[1].size());
    for (const auto& [row, match] :
         std::views::zip(rows[0], match_nearest_rows(sketches[0], sketches[1], wrong_order_error))) {
      if (match < 0) {
        accumulator.add_unmatched_row(row.get_sketch());
        continue;
      }
      is_matched[match] = true;
      accumulator.begin_entry();
      accumulator.add_pair(row, rows[1][match]);
    }
    for (size_t row = 0; row < rows[1].size(); ++row) {
      if (!is_matched[row]) accumulator.add_unmatched_row(sketches[1][row]);
    }
    return accumulator.finish();
  }

  std::array<MicroBatchRows, 2> tensors_;
  const RowPairingOptions& options_;
  const SamplePairs* samples_;
  RowErrors best_;
  bool is_by_norms_ = false;
};

}  // namespace

double get_pairing_cost(const RowErrors& errors, const RowPairingOptions& options) {
  if (errors.pairing == RowPairing::none) return INFINITY;
  // Where most rows have no counterpart, the errors of the others do not describe the tensor. Only experts' rows may.
  constexpr double max_unmatched_energy = 0.5, max_relative_l2 = 2;
  if (errors.unmatched_energy > max_unmatched_energy && !options.has_routed_rows)
    return max_relative_l2 + errors.unmatched_energy;
  // Similar norms are no evidence in themselves, so they compete only with rows that are unrelated.
  const double error = options.ignores_scale ? errors.row_direction_error : errors.relative_l2;
  return errors.is_by_norms ? wrong_order_error + 8 * errors.relative_l2 : error + std::sqrt(errors.unmatched_energy);
}

RowErrors compare_rows(std::array<MicroBatchRows, 2> tensors, const RowPairingOptions& options) {
  return RowComparer(std::move(tensors), options).find_closest_pairing();
}

RowErrors compare_statistics(const Statistics& target, const Statistics& golden) {
  const auto to_relative = [](double first, double second, double reference) {
    return first == second ? 0 : std::abs(first - second) / reference;
  };
  const double magnitude =
      std::max({std::abs(target.max), std::abs(target.min), std::abs(golden.max), std::abs(golden.min)});
  const double norm = std::max(target.norm, golden.norm);
  const double error =
      std::max({to_relative(target.norm, golden.norm, norm), to_relative(target.max, golden.max, magnitude),
                to_relative(target.min, golden.min, magnitude)});
  return {.pairing = RowPairing::by_statistics,
          .rows = {{1, 1, static_cast<float>(error * error), 1}},
          .energy_unit = norm > 0 ? norm * norm : 1,
          .relative_l2 = error};
}

}  // namespace rankdiff
