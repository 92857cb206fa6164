#include "analysis/classify/consumer_status.hpp"

#include <algorithm>

namespace rankdiff {
namespace {

// Returns the status that `link` propagates to its producers, given the status of its own consumers.
ConsumerStatus compute_propagated_status(const ClassificationContext& context, const Link& link, const Finding& finding,
                                         ConsumerStatus consumer_status) {
  if (!finding.exists()) {
    return finding.confidence == Confidence::none && context.is_informative(link)
               ? ConsumerStatus{.agrees = true,
                                .has_inexact_replicas = context.get_measurement(link).has_inexact_replicas}
               : consumer_status;
  }
  if (decide_finding(finding.confidence, consumer_status) == Decision::error ||
      is_persistent_mismatch(context, consumer_status))
    return {.differs = true};
  consumer_status.differing_call_count +=
      link.section == Section::output && !context.get_measurement(link).differs_in_size();
  return consumer_status;
}

void propagate_through_flow(const ClassificationContext& context, std::span<const Finding> findings, Side side,
                            std::vector<ConsumerStatus>& by_link) {
  const Match& match = context.match;
  const Flow& flow = match.get_run(side).flow;
  std::vector<ConsumerStatus> by_vertex(flow.size());
  for (Flow::Vertex vertex = flow.size(); vertex-- > 0;) {
    ConsumerStatus status = by_vertex[vertex];
    const uint32_t index = flow.get_slot(vertex) == no_slot ? no_link : match.link_by_slot[side][flow.get_slot(vertex)];
    if (index != no_link) {
      const Link& link = match.links[index];
      if (findings[index].exists() && get_flow_side(match, link, findings[index]) == side) by_link[index] |= status;
      status = compute_propagated_status(context, link, findings[index], status);
    }
    ConsumerStatus assumed_edge_status = status;
    assumed_edge_status.agrees_if_assumed |= std::exchange(assumed_edge_status.agrees, false);
    for (const auto& [source, edge_kind] : flow.get_sources(vertex))
      by_vertex[source] |= edge_kind == EdgeKind::assumed ? assumed_edge_status : status;
  }
}

}  // namespace

ConsumerStatus& ConsumerStatus::operator|=(const ConsumerStatus& other) {
  *this = {differs || other.differs, agrees || other.agrees, agrees_if_assumed || other.agrees_if_assumed,
           has_inexact_replicas || other.has_inexact_replicas,
           std::max(differing_call_count, other.differing_call_count)};
  return *this;
}

Decision decide_finding(Confidence confidence, const ConsumerStatus& consumer_status) {
  if (consumer_status.differs) return Decision::error;
  switch (confidence) {
    case Confidence::proven:
      return Decision::error;
    case Confidence::marginal:
      return Decision::warning;
    case Confidence::end_result:
      return consumer_status.agrees ? Decision::contained : Decision::error;
    case Confidence::presumed:
      return consumer_status.has_agreeing_consumer() ? Decision::contained : Decision::error;
    case Confidence::suspected:
      return consumer_status.agrees ? Decision::contained : Decision::unconfirmed;
    default:
      return consumer_status.has_agreeing_consumer() ? Decision::contained : Decision::unconfirmed;
  }
}

bool is_persistent_mismatch(const ClassificationContext& context, const ConsumerStatus& consumer_status) {
  return context.is_flat &&
         consumer_status.differing_call_count >= context.input.rules->thresholds.persistent_call_count;
}

Side get_flow_side(const Match& match, const Link& link, const Finding& finding) {
  const auto is_in_flow = [&](Side side) {
    return link.operands[side].exists() && match.link_by_slot[side][link.locations[side].slot] == match.get_index(link);
  };
  return is_in_flow(finding.side) || !is_in_flow(get_other_side(finding.side)) ? finding.side
                                                                               : get_other_side(finding.side);
}

std::vector<ConsumerStatus> propagate_consumer_status(const ClassificationContext& context,
                                                      std::span<const Finding> findings) {
  std::vector<ConsumerStatus> consumer_status(findings.size());
  std::array<bool, 2> is_needed{};
  for (size_t i = 0; i < findings.size(); ++i) {
    if (findings[i].exists()) is_needed[get_flow_side(context.match, context.match.links[i], findings[i])] = true;
  }
  for (const Side side : context.input.get_sides()) {
    if (is_needed[side]) propagate_through_flow(context, findings, side, consumer_status);
  }
  return consumer_status;
}

}  // namespace rankdiff
