#include "rankdiff/analysis/classify/updates.hpp"

#include <ranges>
namespace rankdiff {
namespace {

// An optimizer updates a weight in place, so each call's first argument is the result of the previous call. Follows
// that chain back to its start.
uint64_t find_fingerprint_before_update(const Run& run, uint32_t slot) {
  for (Flow::Vertex producer; (producer = run.flow.get_producer(run.flow.get_vertex(slot))) != Flow::no_vertex;) {
    const uint32_t previous_slot = run.graph.nodes[run.flow.get_node(producer)].first_slot;
    if (previous_slot >= slot || run.get_value(previous_slot).list != run.get_value(slot).list) break;
    slot = previous_slot;
  }
  return compute_fingerprint(run.get_value(slot));
}

}  // namespace

// The calls that update a weight's state precede the last call on the weight itself, so search forward from `row`.
uint64_t find_updated_weight(const Match& match, int32_t row) {
  if (!match.get_node(row)->in_optimizer) return 0;
  for (const Link& link : std::span(match.links).subspan(match.row_links[row].first)) {
    if (link.section == Section::input && link.get_value().is_float_tensor() && link.get_value().requires_grad)
      return find_fingerprint_before_update(match.get_run(link.get_side()), link.locations[link.get_side()].slot);
  }
  return 0;
}

std::string find_update_term(const Match& match, int32_t row) {
  const MergedNode& call = *match.get_node(row);
  const bool is_on_weight = !match.get_links(row).empty() && match.get_links(row)[0].get_value().requires_grad;
  for (const OptimizerOperation& term : match.input->rules->optimizer_operations | std::views::reverse) {
    if (term.call.matches_or_is_empty(get_text(call.name.stem)) &&
        term.frames.matches_or_is_empty(get_text(call.stack)) && (is_on_weight || !term.requires_weight_argument))
      return term.description;
  }
  return "the update";
}

std::vector<NamedWeight> collect_weight_names(const Match& match) {
  std::vector<NamedWeight> names;
  if (!match.input->has_golden() || match.get_run(target_side).micro_batch_keys[0] != MicroBatchKey{0, 0}) return names;
  for (const Link& link : match.links) {
    if (link.section != Section::parameter) continue;
    for (const Operand& operand : link.operands) {
      if (operand.exists())
        names.push_back({compute_fingerprint(operand.get_value()), match.get_node(link.row)->path, link.name});
    }
  }
  return names;
}

double compute_median_weight_error(const Match& match, const Measurements& measurements) {
  std::vector<double> errors;
  for (const Link& link : match.links) {
    if (link.section != Section::parameter) continue;
    const Measurement& measurement = measurements[match.get_index(link)];
    const bool is_frozen = link.get_value().records_requires_grad && !link.get_value().requires_grad;
    if (!is_frozen && measurement.tolerance > 0 && std::isfinite(measurement.error))
      errors.push_back(measurement.error / measurement.tolerance);
  }
  if (errors.empty()) return NAN;
  const auto middle = errors.begin() + std::ssize(errors) / 2;
  std::ranges::nth_element(errors, middle);
  return *middle;
}

uint32_t find_first_inexact_link(const Match& match, const Measurements& measurements) {
  uint32_t first_link = no_link;
  const bool includes_all_links = match.has_equal_layouts();
  for (const Link& link : match.links) {
    const uint32_t index = match.get_index(link);
    if (measurements[index].error > 0 &&
        (includes_all_links ||
         (match.get_node(link.row)->is_module() && !match.get_role(link, target_side).sums_over_data)) &&
        (first_link == no_link || match.is_before(index, first_link)))
      first_link = index;
  }
  return first_link;
}

}  // namespace rankdiff
