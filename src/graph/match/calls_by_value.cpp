// Pairs API calls by their input and output values, where their names and order do not identify them.
#include <algorithm>
#include <list>

#include "graph/match/matcher.hpp"

namespace rankdiff {
namespace {

// The search for a counterpart starts at the earliest unpaired calls, and nearly always succeeds there.
constexpr int max_candidates = 512;

struct CallValues {
  int32_t node = no_node;
  std::vector<Similarity> values;
  std::vector<Similarity> unordered;  // unordered[0] must match any element of the other call's `unordered`

  bool is_similar_to(const CallValues& other) const {
    const auto are_similar = [](const Similarity& a, const Similarity& b) {
      return a.has_same_size(b) && a.has_similar_values(b);
    };
    const auto is_similar_to_first = [&](const Similarity& candidate) { return are_similar(unordered[0], candidate); };
    return std::ranges::equal(values, other.values, are_similar) &&
           (unordered.empty() || std::ranges::any_of(other.unordered, is_similar_to_first));
  }
};

// Removes the first of `candidates` that is similar to `call_values`, and returns its node, or no_node.
int32_t extract_similar_call(const CallValues& call_values, std::list<CallValues>& candidates) {
  int attempt_count = 0;
  for (auto candidate = candidates.begin(); candidate != candidates.end() && attempt_count++ < max_candidates;
       ++candidate) {
    if (!call_values.is_similar_to(*candidate)) continue;
    const int32_t node = candidate->node;
    candidates.erase(candidate);
    return node;
  }
  return no_node;
}

}  // namespace

// True if both optimizers make the same calls on the same weights in the same order. Only weight values are compared:
// round-off soon makes the optimizer states too different to be recognised, but barely affects the weights.
bool Matcher::has_same_weight_order(const Siblings& lists) const {
  const auto get_first_argument = [&](Side side, int32_t index) {
    const SlotTable& table = *trees_[side].table;
    const MergedSlot* slot = table.find_first_float_slot(get_node(side, index), Section::input);
    Similarity similarity = compute_similarity(table, get_node(side, index), slot);
    similarity.dtype_epsilon = get_epsilon(DType::bfloat16);
    // Only matrices are compared by value: a vector that was initialised to zero consists entirely of drift.
    return std::pair(similarity, slot != nullptr && table.get_first_value(*slot).requires_grad &&
                                     table.get_first_value(*slot).get_shape().size() > 1);
  };
  return std::ranges::equal(lists[target_side], lists[golden_side], [&](int32_t target, int32_t golden) {
    const auto [target_argument, is_matrix] = get_first_argument(target_side, target);
    const Similarity golden_argument = get_first_argument(golden_side, golden).first;
    return compute_exact_key(target_side, target) == compute_exact_key(golden_side, golden) &&
           target_argument.has_same_size(golden_argument) &&
           (!is_matrix || target_argument.has_similar_values(golden_argument));
  });
}

// An optimizer visits the weights in the order of its parameter groups, which may differ between the runs.
void Matcher::pair_optimizer_calls(const Siblings& lists) {
  if (has_same_weight_order(lists)) {
    for (size_t i = 0; i < lists[target_side].size(); ++i)
      pair_nodes(lists[target_side][i], lists[golden_side][i], Basis::order);
    return;
  }
  FlatMap<uint64_t, std::list<CallValues>> golden_calls;
  for (const Side side : {golden_side, target_side}) {
    const SlotTable& table = *trees_[side].table;
    for (const int32_t index : lists[side]) {
      const MergedNode& call = get_node(side, index);
      if (!call.is_api() || !is_unpaired(side, index)) continue;
      CallValues call_values{index};
      for (const MergedSlot& slot : table.get_slots(call)) {
        if (slot.section == Section::input && table.get_first_value(slot).has_field(known_extremes))
          call_values.values.push_back(compute_similarity(table, call, &slot));
      }
      if (call_values.values.empty()) continue;
      std::list<CallValues>& candidates =
          golden_calls[combine_hashes(compute_exact_key(side, index), call_values.values[0].min_elements)];
      if (side == golden_side) {
        candidates.push_back(std::move(call_values));
      } else if (const int32_t golden = extract_similar_call(call_values, candidates); golden != no_node) {
        pair_nodes(index, golden, Basis::values);
      }
    }
  }
}

// Another framework may use other names for the same kernels, and another argument order.
void Matcher::pair_calls_by_value(const Siblings& lists) {
  const auto is_candidate = [&](Side side, int32_t i) {
    return is_unpaired(side, i) && get_node(side, i).is_api() && get_node(side, i).slot_count > 0;
  };
  for (const Side side : {target_side, golden_side}) {
    if (std::ranges::none_of(lists[side], [&](int32_t i) { return is_candidate(side, i); })) return;
  }
  FlatMap<uint64_t, std::list<CallValues>> golden_calls;
  for (const Side side : {golden_side, target_side}) {
    const SlotTable& table = *trees_[side].table;
    for (const int32_t index : lists[side]) {
      if (!is_candidate(side, index)) continue;
      const MergedNode& call = get_node(side, index);
      const MergedSlot* output = table.find_first_float_slot(call, Section::output);
      if (output == nullptr || !is_distinctive(table.get_first_value(*output))) continue;
      CallValues call_values{index, {compute_similarity(table, call, output)}};
      for (const MergedSlot& slot : table.get_slots(call)) {
        if (slot.section == Section::input && table.get_first_value(slot).is_float_tensor())
          call_values.unordered.push_back(compute_similarity(table, call, &slot));
      }
      if (call_values.unordered.empty()) continue;
      std::list<CallValues>& candidates = golden_calls[combine_hashes(compute_category_key(call), call.communicates,
                                                                      call_values.values[0].min_elements)];
      if (side == golden_side) {
        candidates.push_back(std::move(call_values));
      } else if (const int32_t golden = extract_similar_call(call_values, candidates); golden != no_node) {
        pair_nodes(index, golden, Basis::values);
      }
    }
  }
}

}  // namespace rankdiff
