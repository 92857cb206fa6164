#include "rankdiff/analysis/align/sample_pairs.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <ranges>

#include "rankdiff/analysis/align/row_assembly.hpp"

namespace rankdiff {
namespace {

// The inputs of one run that describe its samples.
struct SampleInputs {
  const Link *first_tensor = nullptr, *ids = nullptr, *mask = nullptr, *positions = nullptr;
  bool has_root_tensor = false;
};

// The ids are the integers that the first module with weights takes.
SampleInputs find_sample_inputs(const Match& match, int32_t root, Side side) {
  const Rules& rules = *match.input->rules;
  SampleInputs inputs;
  bool has_seen_weights = false;
  for (int32_t row = root; row < match.rows[root].end; ++row) {
    bool has_weights = false, has_tensor_input = false;
    for (const Link& link : match.get_links(row))
      has_weights |= link.section == Section::parameter && get_operand(match, link, side).exists();
    for (const Link& link : match.get_links(row)) {
      const Operand& operand = get_operand(match, link, side);
      if (link.section != Section::input || !operand.exists() || !match.get_node(row)->is_module()) continue;
      const Value& value = operand.get_value();
      if (!value.is_tensor() || value.get_shape().empty() || value.get_element_count() == 0) continue;
      has_tensor_input = true;
      inputs.has_root_tensor |= row == root;
      if (inputs.first_tensor == nullptr) inputs.first_tensor = &link;
      if (value.get_shape().size() > 2) continue;
      const Link** role = rules.token_masks.matches(get_text(link.name))                 ? &inputs.mask
                          : rules.token_positions.matches(get_text(link.name))           ? &inputs.positions
                          : !has_seen_weights && has_weights && !value.is_float_tensor() ? &inputs.ids
                                                                                         : nullptr;
      if (role != nullptr && *role == nullptr) *role = &link;
    }
    has_seen_weights |= has_weights && has_tensor_input;
  }
  // Integers beside floating-point data, such as time steps or classes, do not identify a sample.
  if (inputs.ids != nullptr && get_operand(match, *inputs.first_tensor, side).get_value().is_float_tensor())
    inputs.ids = nullptr;
  return inputs;
}

uint64_t hash_ids(std::span<const int64_t> ids) {
  return std::ranges::fold_left(ids, uint64_t{0}, [](uint64_t hash, int64_t id) { return combine_hashes(hash, id); });
}

// Each id becomes a sample of its own.
void split_into_single_tokens(std::vector<TokenBatch>& batches) {
  for (TokenBatch& batch : batches)
    batch = {std::ssize(batch.ids), 1, batch.ids, std::vector<int64_t>(batch.ids.size())};
}

class SamplePairer {
 public:
  SamplePairer(const Match& match, int32_t row, SidePair sides, const DumpDirectories& directories)
      : match_(match),
        sides_(sides),
        directories_(directories),
        inputs_{find_sample_inputs(match, row, sides[0]), find_sample_inputs(match, row, sides[1])} {}

  SamplePairs find_best_pairs() {
    const auto has_input = [&](const Link* SampleInputs::* input) {
      return inputs_[0].*input != nullptr && inputs_[1].*input != nullptr;
    };
    if (has_input(&SampleInputs::ids)) try_token_pairings();
    // A compiled function's call of the model has no recorded arguments, so its first tensor is an activation.
    if (!has_tokens_ && inputs_[0].has_root_tensor != inputs_[1].has_root_tensor) return {};
    for (size_t dimension = 0; !has_tokens_ && has_input(&SampleInputs::first_tensor) && dimension < 2; ++dimension) {
      if (!is_perfect()) keep_if_better(pair_by_value(dimension));
    }
    return std::move(best_).value_or(SamplePairs{});
  }

 private:
  bool is_perfect() const { return best_ && best_->different_count + best_->unmatched_count == 0; }

  void keep_if_better(std::optional<SamplePairs> pairs) {
    const auto count_problems = [](const SamplePairs& candidate) {
      const auto paired_count = static_cast<double>(std::max(candidate.tokens.size(), candidate.samples.size()));
      return static_cast<double>(candidate.different_count + candidate.unmatched_count) / (1 + paired_count);
    };
    if (pairs && (!best_ || count_problems(*pairs) < count_problems(*best_))) best_ = std::move(pairs);
  }

  MicroBatchRows read_rows(const Link* link, size_t index, Join outer, bool splits_elements) const {
    if (link == nullptr) return {};
    const RowAssembler assembler(*match_.input, sides_[index], get_operand(match_, *link, sides_[index]),
                                 *match_.get_node(link->row), Section::input, directories_, splits_elements);
    return assembler.has_rows() ? assembler.assemble_rows({.outer = outer}, 0, {}) : MicroBatchRows();
  }

  std::vector<TokenBatch> read_token_batches(size_t index, Join outer) const {
    const MicroBatchRows ids = read_rows(inputs_[index].ids, index, outer, true);
    const MicroBatchRows masks = read_rows(inputs_[index].mask, index, outer, true);
    const MicroBatchRows positions = read_rows(inputs_[index].positions, index, outer, true);
    std::vector<TokenBatch> batches(ids.size());
    for (const auto& [micro_batch, batch] : std::views::enumerate(batches)) {
      if (!ids[micro_batch] || ids[micro_batch]->get_row_count() == 0) continue;
      if (ids[micro_batch]->column_count != 1) return {};
      // A mask also covers the tokens in the cache, and all samples may share one row of positions.
      const auto read_integers = [&](const MicroBatchRows& source) {
        std::vector<int64_t> integers;
        const RowMatrix* matrix = source.empty() || !source[micro_batch] ? nullptr : &*source[micro_batch];
        if (matrix == nullptr || matrix->column_count != 1 || matrix->row_shape.back() < batch.length) return integers;
        const int64_t length = matrix->row_shape.back(), row_count = matrix->get_row_count() / length;
        for (int64_t i = 0; (row_count == batch.rows || row_count == 1) && i < batch.rows * batch.length; ++i) {
          const float number =
              matrix->sketches[(i / batch.length % row_count + 1) * length - batch.length + i % batch.length][0];
          integers.push_back(std::abs(number) < 0x1p62 ? static_cast<int64_t>(number) : -1);
        }
        return integers;
      };
      batch.length = ids[micro_batch]->row_shape.back();
      batch.rows = ids[micro_batch]->get_row_count() / batch.length;
      batch.ids = read_integers(ids);
      batch.positions = read_integers(positions);
      // An additive mask is 0 for the tokens that count, and has no 1.
      const std::vector<int64_t> mask = read_integers(masks);
      if (std::ranges::contains(mask, 1))
        batch.is_padding = mask | std::views::transform(std::logical_not()) | std::ranges::to<std::vector<bool>>();
    }
    return batches;
  }

  // Under cp, the ranks may hold the whole sequences, or zigzag or contiguous shards of them.
  void try_token_pairings() {
    const auto list_joins = [&](Side side) {
      using enum Join;
      return match_.input->get_layout(side).cp == 1 ? std::vector{replica}
                                                    : std::vector{zigzag_1, rows_1, zigzag_0, rows_0, replica};
    };
    for (const auto [first, second] : std::views::cartesian_product(list_joins(sides_[0]), list_joins(sides_[1]))) {
      std::array batches = {read_token_batches(0, first), read_token_batches(1, second)};
      if (batches[0].empty() || batches[1].empty()) continue;
      has_tokens_ = true;
      keep_if_better(pair_by_ids(batches));
      if (!is_perfect() && get_operand(match_, *inputs_[0].ids, sides_[0]).get_value().get_shape().size() == 1) {
        std::ranges::for_each(batches, split_into_single_tokens);
        if (SamplePairs pairs = pair_by_ids(batches); pairs.different_count + pairs.unmatched_count == 0)
          best_ = std::move(pairs);
      }
      if (is_perfect()) return;
    }
  }

  SamplePairs pair_by_ids(const std::array<std::vector<TokenBatch>, 2>& batches) const {
    const TokenPairs token_pairs = pair_tokens(batches);
    SamplePairs pairs{.data_link = match_.get_index(*inputs_[0].ids),
                      .unmatched_count = token_pairs.coverage.unmatched_count,
                      .unmatched_trailing_count = token_pairs.coverage.unmatched_trailing_count};
    for (size_t index = 0; index < 2; ++index) {
      FlatSet<uint64_t> hashes;
      for (const TokenBatch& batch : batches[index]) {
        pairs.shapes[index].push_back({batch.rows, batch.length});
        pairs.has_padding |= std::ranges::contains(batch.is_padding, true);
        pairs.sample_counts[index] += batch.rows;
        for (int64_t row = 0; row < batch.rows; ++row)
          pairs.duplicate_counts[index] +=
              !hashes.insert(hash_ids(std::span(batch.ids).subspan(row * batch.length, batch.length))).second;
      }
    }
    bool are_rows_aligned = true;
    std::map<std::pair<int32_t, int32_t>, SampleIndex> counterpart_rows;
    for (const TokenRange& range : token_pairs.ranges) {
      TokenPair token{.position = static_cast<int32_t>(range.position),
                      .arrival = static_cast<TokenArrival>(range.arrival)};
      for (const auto& [index, location] : std::views::zip(token.indices, range.locations))
        index = {static_cast<int32_t>(location.call_index), static_cast<int32_t>(location.row),
                 static_cast<int32_t>(location.start)};
      auto& [first, second] = token.indices;
      const TokenBatch &first_batch = batches[0][first.micro_batch], &second_batch = batches[1][second.micro_batch];
      const auto [entry, is_new] = counterpart_rows.try_emplace({first.micro_batch, first.row}, second);
      if (is_new) pairs.samples.push_back(token.indices);
      are_rows_aligned &= first.column == second.column && first_batch.length == second_batch.length &&
                          entry->second.micro_batch == second.micro_batch && entry->second.row == second.row;
      for (int64_t i = 0; i < range.length; ++i, ++first.column, ++second.column, ++token.position) {
        pairs.different_count += first_batch.ids[first.row * first_batch.length + first.column] !=
                                 second_batch.ids[second.row * second_batch.length + second.column];
        pairs.tokens.push_back(token);
      }
    }
    std::ranges::sort(pairs.tokens, {}, [](const TokenPair& token) {
      return std::tuple(token.indices[0].micro_batch, token.indices[0].row, token.indices[0].column);
    });
    find_counterparts(pairs);
    if (!are_rows_aligned) pairs.samples.clear();
    pairs.is_in_order &= are_rows_aligned;
    return pairs;
  }

  // A sample's signature is the sketch of all its elements. `dimension` is the one that counts the samples.
  std::optional<SamplePairs> pair_by_value(size_t dimension) const {
    constexpr double max_relative_distance = 0.1;
    SamplePairs pairs{.data_link = match_.get_index(*inputs_[0].first_tensor)};
    std::array<std::vector<RowSketch>, 2> signatures;
    std::array<std::vector<SampleIndex>, 2> indices;
    for (size_t index = 0; index < 2; ++index) {
      const MicroBatchRows tensors = read_rows(inputs_[index].first_tensor, index, Join::replica, false);
      if (tensors.empty() || match_.input->get_layout(sides_[index]).cp > 1) return std::nullopt;
      for (const auto& [micro_batch, tensor] : std::views::enumerate(tensors)) {
        BatchShape& shape = pairs.shapes[index].emplace_back();
        if (!tensor || tensor->get_row_count() == 0) continue;
        if (dimension >= tensor->row_shape.size()) return std::nullopt;
        shape.sample_count = tensor->row_shape[dimension];
        const int64_t rows_per_sample = tensor->get_row_count() / shape.sample_count;
        RowMatrix by_sample = *tensor;
        for (int64_t row = 0; dimension == 1 && row < tensor->get_row_count(); ++row)
          by_sample.sketches[row % shape.sample_count * rows_per_sample + row / shape.sample_count] =
              tensor->sketches[row];
        signatures[index].append_range(merge_consecutive_rows(by_sample, rows_per_sample).sketches);
        for (int32_t row = 0; row < shape.sample_count; ++row)
          indices[index].push_back({static_cast<int32_t>(micro_batch), row});
      }
      pairs.sample_counts[index] = std::ssize(indices[index]);
      pairs.duplicate_counts[index] =
          pairs.sample_counts[index] - std::ssize(std::ranges::to<std::map<RowSketch, bool>>(
                                           std::views::zip(signatures[index], std::views::repeat(true))));
    }
    const auto are_close = [&](const RowSketch& first, const RowSketch& second) {
      return !(estimate_squared_distance(first, second) >
               max_relative_distance * max_relative_distance / 16 * estimate_dot_product(first, first));
    };
    // Samples may be nearly equal, so the recorded order is kept wherever it fits.
    std::vector<int64_t> matches =
        std::ranges::equal(signatures[0], signatures[1], are_close)
            ? std::views::iota(int64_t{0}, pairs.sample_counts[0]) | std::ranges::to<std::vector>()
            : match_nearest_rows(signatures[0], signatures[1], max_relative_distance);
    std::vector<bool> is_taken(indices[1].size());
    for (const int64_t match : matches) {
      if (match >= 0) is_taken[match] = true;
    }
    auto next_free = is_taken.begin();
    for (const auto& [sample, match] : std::views::zip(indices[0], matches)) {
      if (match < 0) {
        next_free = std::find(next_free, is_taken.end(), false);
        if (next_free == is_taken.end()) continue;
        match = next_free++ - is_taken.begin();
        ++pairs.different_count;
      }
      pairs.samples.push_back({sample, indices[1][match]});
    }
    pairs.unmatched_count = std::abs(pairs.sample_counts[0] - pairs.sample_counts[1]);
    find_counterparts(pairs);
    return pairs;
  }

  static void find_counterparts(SamplePairs& pairs) {
    pairs.counterparts.assign(pairs.shapes[0].size(), -1);
    pairs.is_in_order = pairs.unmatched_count + pairs.unmatched_trailing_count == 0;
    for (const auto& [first, second] : pairs.samples) {
      int32_t& counterpart = pairs.counterparts[first.micro_batch];
      if (counterpart < 0) counterpart = second.micro_batch;
      pairs.is_in_order &= counterpart == second.micro_batch && first.row == second.row &&
                           pairs.shapes[0][first.micro_batch].sample_count == pairs.shapes[1][counterpart].sample_count;
    }
  }

  const Match& match_;
  SidePair sides_;
  const DumpDirectories& directories_;
  std::array<SampleInputs, 2> inputs_;
  std::optional<SamplePairs> best_;
  bool has_tokens_ = false;
};

}  // namespace

SamplePairs pair_samples(const Match& match, int32_t row, SidePair sides, const DumpDirectories& directories) {
  return SamplePairer(match, row, sides, directories).find_best_pairs();
}

}  // namespace rankdiff
