#include "rankdiff/report/html_digest.hpp"

#include <cfloat>
#include <utility>

#include "rankdiff/trace/rank_graph.hpp"

namespace rankdiff {
namespace {

// In the order of `coverage_category_names`.
enum class CoverageCategory : uint8_t {
  slots,
  tensors,
  module_slots,
  outputs,
  weights,
  gradients,
  optimizer_calls,
  calls
};

uint8_t get_category_bit(CoverageCategory category) { return 1U << std::to_underlying(category); }

bool is_float_tensor(const SlotRow& slot, Side side) {
  return slot.kind == ValueKind::tensor && slot.sides[side].exists() && is_floating(slot.sides[side].dtype);
}

// Returns the last forward module with weights, else the last one with an output, else null.
const NodeRow* find_last_module(const NodeRange& range, Side side) {
  for (const Section section : {Section::parameter, Section::output}) {
    for (const NodeRow& node : std::views::reverse(range.nodes)) {
      const auto is_matching_slot = [&](const SlotRow& slot) {
        return slot.section == section && is_float_tensor(slot, side);
      };
      if (node.kind == NodeKind::module && node.direction == Direction::forward &&
          std::ranges::any_of(range.get_slots(node), is_matching_slot))
        return &node;
    }
  }
  return nullptr;
}

float get_slot_magnitude(const SlotRow& slot) {
  const SlotSide& side_data = slot.sides[target_side];
  if (!is_result(slot.section) || !is_judged(slot.status) || (side_data.known & known_extremes) == 0) return NAN;
  const double max_magnitude = std::max(std::abs(side_data.stats.max), std::abs(side_data.stats.min));
  // An infinity in a passing slot belongs to a mask.
  if (!std::isfinite(max_magnitude) && slot.status == Status::pass) return NAN;
  return max_magnitude <= FLT_MAX ? static_cast<float>(max_magnitude) : INFINITY;
}

// Returns the bit set of coverage categories for a floating-point tensor in `section` of `node`.
uint8_t get_coverage_categories(const NodeRow& node, Section section, bool is_model_output, bool in_optimizer) {
  const auto get_bit_if = [](bool condition, CoverageCategory category) {
    return condition ? get_category_bit(category) : 0;
  };
  const bool is_paired = std::ranges::all_of(node.sides, &NodeSide::exists) || node.reason == Reason::fused;
  return get_bit_if(node.kind == NodeKind::module && is_paired, CoverageCategory::module_slots) |
         get_bit_if(is_model_output && section == Section::output, CoverageCategory::outputs) |
         get_bit_if(node.kind != NodeKind::api && section == Section::parameter, CoverageCategory::weights) |
         get_bit_if(section == Section::gradient, CoverageCategory::gradients) |
         get_bit_if(in_optimizer && is_result(section), CoverageCategory::optimizer_calls) |
         get_bit_if(node.micro_step != after_micro_batches && is_result(section), CoverageCategory::calls);
}

}  // namespace

std::vector<SlotDigest> compute_slot_digests(const NodeRange& range, std::span<const TensorRow> tensors, Side side) {
  const NodeRow* const final_module = find_last_module(range, side);
  std::vector<SlotDigest> digests(range.nodes.size());
  std::vector<bool> in_scope(range.nodes.size());
  for (size_t i = 0; i < range.nodes.size(); ++i) {
    const NodeRow& node = range.nodes[i];
    const int64_t parent = node.parent - static_cast<int64_t>(range.first_row);
    in_scope[i] = node.kind == NodeKind::scope || (parent >= 0 && in_scope[parent]);
    // Calls after the last module derive from its output, so they also count as model outputs.
    const bool is_model_output =
        final_module != nullptr && &node >= final_module && node.direction == Direction::forward;
    SlotDigest& digest = digests[i];
    std::string slot_names;
    for (const SlotRow& slot : range.get_slots(node)) {
      slot_names.append(get_text(slot.name)) += '\n';
      const auto reason = static_cast<size_t>(slot.reason);
      digest.reasons[reason / 32] |= 1U << reason % 32;
      digest.magnitude = std::fmax(digest.magnitude, get_slot_magnitude(slot));
      if (slot.reason == Reason::ignored) continue;
      const uint8_t categories =
          is_float_tensor(slot, side) ? get_coverage_categories(node, slot.section, is_model_output, in_scope[i]) : 0;
      (is_judged(slot.status) ? digest.judged : digest.not_judged) |=
          get_category_bit(CoverageCategory::slots) | categories;
    }
    digest.slot_names = intern(slot_names);
    for (auto tensor = std::ranges::lower_bound(tensors, node.first_slot, {}, &TensorRow::slot);
         tensor != tensors.end() && tensor->slot - node.first_slot < node.slot_count; ++tensor) {
      digest.judged |= get_category_bit(CoverageCategory::tensors);
      const SlotRow& slot = range.get_slots(node)[tensor->slot - node.first_slot];
      if (is_result(slot.section) && is_float_tensor(slot, side))
        digest.result_l2 = std::fmax(digest.result_l2, static_cast<float>(tensor->relative_l2));
    }
  }
  return digests;
}

uint64_t find_blamed_slot_node(const Divergence& origin, const NodeRange& range) {
  const auto first = static_cast<int64_t>(range.first_row);
  const auto is_origin_child = [&](const NodeRow& node) {
    const bool in_collection = node.parent >= first && range.nodes[node.parent - first].kind == NodeKind::collection;
    return (in_collection ? range.nodes[node.parent - first].parent : node.parent) == origin.row;
  };
  int64_t found_row = origin.row;
  for (int64_t row = origin.row; row < first + std::ssize(range.nodes); ++row) {
    const NodeRow& node = range.nodes[row - first];
    if (row != origin.row && !is_origin_child(node)) continue;
    const auto slots = range.get_slots(node);
    const auto slot =
        std::ranges::find(slots, origin.slot, [](const SlotRow& candidate) { return get_text(candidate.name); });
    if (slot == slots.end() || slot->section != Section::input) continue;
    if (row == origin.row && slot->status == Status::error) break;
    if (row == origin.row || slot->status == Status::pass) continue;
    // Prefer the call that the explanation names, and fall back to the first call whose input is an error.
    if (origin.explanation.contains(node.get_displayed_side().format_full_name() + ' ')) return row;
    if (found_row == origin.row && slot->status == Status::error) found_row = row;
  }
  return found_row;
}

}  // namespace rankdiff
