#include "rankdiff/graph/match/similarity.hpp"

#include "rankdiff/graph/merge/pooling.hpp"

namespace rankdiff {

Similarity& Similarity::operator+=(const Similarity& other) {
  *this = {std::max(max, other.max), std::min(min, other.min), min_elements + other.min_elements,
           max_elements + other.max_elements, std::max(dtype_epsilon, other.dtype_epsilon)};
  return *this;
}

bool Similarity::has_similar_values(const Similarity& other) const {
  // Round-off accumulates in activations, and in weights after a few steps.
  constexpr double accumulated_error = 1e-4, rounding_steps = 2;
  const double tolerance = (accumulated_error + rounding_steps * std::max(dtype_epsilon, other.dtype_epsilon)) *
                           std::max(std::abs(max), std::abs(min));
  return min <= max && std::abs(max - other.max) <= tolerance && std::abs(min - other.min) <= tolerance;
}

Similarity compute_similarity(const SlotTable& table, const Node& node, const MergedSlot* slot) {
  Similarity total;
  if (slot == nullptr) return total;
  const Operand operand = create_operand(table, node, *slot);
  const Members members(operand);
  for (uint32_t cell = 0; cell < operand.grid.size(); ++cell) {
    if (!members.includes_member(cell, {})) continue;
    const Value& value = *operand.members[cell].value;
    const auto elements = static_cast<double>(value.get_element_count());
    Similarity piece{.min_elements = elements,
                     .max_elements = elements * (value.is_constant() ? operand.grid.inner : 1)};
    if (value.has_field(known_extremes))
      piece = {value.stats.max, value.stats.min, piece.min_elements, piece.max_elements, get_epsilon(value.dtype)};
    total += piece;
  }
  return total;
}

}  // namespace rankdiff
