#include "rankdiff/shapes/check.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <ranges>

#include "shapes/fold.hpp"

namespace rankdiff {
namespace {

std::string format_tensor_ranks(const CallSignature& signature) {
  std::array<std::vector<uint32_t>, 2> ranks;
  for (const TensorSignature& tensor : signature) ranks[tensor.section == Section::output].push_back(tensor.rank);
  return fmt::format("tensors of rank [{}] → [{}]", fmt::join(ranks[0], ", "), fmt::join(ranks[1], ", "));
}

class ShapeChecker {
 public:
  ShapeChecker(const ShapeObservations& observations, const ShapeModel& model)
      : observations_(observations), model_(model) {}

  ShapeCheck check_all() {
    for (const ShapeObservation& observation : observations_.checked) check_observation(observation);
    for (size_t i = 0; i < result_.violations.size(); ++i) {
      LawViolation& violation = result_.violations[i];
      violation.call_count = violation_details_[i].operators.size();
      violation.path = fold_paths(
          observations_, std::vector(violation_details_[i].operators.begin(), violation_details_[i].operators.end()));
      violation.observed.assign(violation_details_[i].observed.begin(), violation_details_[i].observed.end());
      // Sorting by length first orders decimal numbers by value.
      std::ranges::sort(violation.observed, {},
                        [](std::string_view size_string) { return std::pair(size_string.size(), size_string); });
      sort_unique_numbers(violation.sources);
    }
    return std::move(result_);
  }

 private:
  struct ViolationDetails {
    std::set<uint32_t> operators;
    std::set<std::string> observed;
  };

  void check_observation(const ShapeObservation& observation) {
    const std::span<const int64_t> sizes = observations_.get_sizes(observation);
    if (model_.row_by_operator[observation.op] < 0) return void(result_.undecided_count += std::ssize(sizes));
    const LawRow& row = model_.rows[model_.row_by_operator[observation.op]];
    const bool has_common_signature = have_same_tensors(*observation.signature, *row.signature);
    // A signature that also occurred in the inputs of the fit is not a violation.
    const bool is_known_mismatch =
        !has_common_signature && std::ranges::any_of(row.signature_mismatches, [&](const SignatureMismatch& mismatch) {
          return have_same_tensors(*mismatch.example.signature, *observation.signature);
        });
    const auto record_mismatch = [&](Symbol slot, size_t dimension_count, std::string expected, std::string observed) {
      (is_known_mismatch ? result_.undecided_count : result_.violating_count) += static_cast<int64_t>(dimension_count);
      if (!is_known_mismatch)
        record_violation(observation, {.slot = slot, .expected = std::move(expected)}, std::move(observed));
    };
    if (observations_.is_table && !has_common_signature)
      return record_mismatch({}, sizes.size(), format_tensor_ranks(*row.signature),
                             format_tensor_ranks(*observation.signature));
    for_each_tensor(*observation.signature, [&](const TensorSignature& tensor, size_t first_dimension) {
      const TensorPosition expected_tensor = observation.signature == row.signature
                                                 ? TensorPosition{&tensor, first_dimension}
                                                 : find_tensor(*row.signature, tensor.slot);
      if (expected_tensor.tensor == nullptr) return void(result_.undecided_count += tensor.rank);
      if (expected_tensor.tensor->rank != tensor.rank)
        return record_mismatch(tensor.slot, tensor.rank, fmt::format("rank {}", expected_tensor.tensor->rank),
                               fmt::format("rank {}", tensor.rank));
      for (uint32_t i = 0; i < tensor.rank; ++i)
        check_dimension(observation, tensor.slot, static_cast<int>(i), row.laws[expected_tensor.first_dimension + i],
                        sizes[first_dimension + i]);
    });
  }

  void check_dimension(const ShapeObservation& observation, Symbol slot, int dimension, const Law& law, int64_t size) {
    compute_possible_sizes(law, *observation.layout, possible_sizes_);
    if (possible_sizes_.empty() || std::ranges::contains(possible_sizes_, ExactSize{size})) {
      ++(possible_sizes_.size() == 1 ? result_.agreeing_count : result_.undecided_count);
      return;
    }
    ++result_.violating_count;
    const auto expected = possible_sizes_ | std::views::transform(format_exact_size);
    record_violation(observation,
                     {.slot = slot,
                      .dimension = dimension,
                      .law = format_law(law, observations_.operators[observation.op].in_experts),
                      .expected = fmt::format("{}", fmt::join(expected, " or "))},
                     std::to_string(size));
  }

  void record_violation(const ShapeObservation& observation, LawViolation violation, std::string observed) {
    violation.row = model_.row_by_operator[observation.op];
    const size_t violation_index =
        violation_indices_
            .try_emplace({violation.row, violation.slot, violation.dimension, violation.expected},
                         violation_details_.size())
            .first->second;
    if (violation_index == violation_details_.size()) {
      result_.violations.push_back(std::move(violation));
      violation_details_.emplace_back();
    }
    result_.violations[violation_index].sources.push_back(observation.source);
    violation_details_[violation_index].operators.insert(observation.op);
    violation_details_[violation_index].observed.insert(std::move(observed));
  }

  const ShapeObservations& observations_;
  const ShapeModel& model_;
  ShapeCheck result_;
  std::vector<ViolationDetails> violation_details_;  // parallel to the violations in `result_`
  std::map<std::tuple<int32_t, Symbol, int, std::string>, size_t> violation_indices_;
  std::vector<ExactSize> possible_sizes_;
};

}  // namespace

ShapeCheck check_shapes(const ShapeObservations& observations, const ShapeModel& model) {
  return ShapeChecker(observations, model).check_all();
}

}  // namespace rankdiff
