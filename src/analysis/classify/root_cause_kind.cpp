#include <algorithm>

#include "analysis/classify/root_cause.hpp"

namespace rankdiff {
namespace {

class KindResolver {
 public:
  KindResolver(const ClassificationContext& context, std::span<const Finding> findings, RootCause& root_cause)
      : context_(context),
        match_(context.match),
        findings_(findings),
        root_cause_(root_cause),
        first_mismatch_(match_.links[root_cause.first_mismatch]) {}

  void resolve() {
    const Finding &first_finding = findings_[root_cause_.first_mismatch],
                  &confirming_finding = findings_[root_cause_.confirming_mismatch];
    root_cause_.side = first_finding.side;
    root_cause_.kind = first_finding.kind;
    if (confirming_finding.side == root_cause_.side &&
        has_higher_reason_priority(confirming_finding.kind, Reason::structure))
      root_cause_.kind = get_higher_priority_reason(first_finding.kind, confirming_finding.kind);
    // Either link may narrow the ranks. If a send lies between the two, they belong to different pipeline stages.
    const std::vector<int> ranks = get_faulty_ranks(root_cause_.link);
    std::ranges::set_intersection(ranks, get_faulty_ranks(root_cause_.confirming_mismatch),
                                  std::back_inserter(root_cause_.ranks));
    if (root_cause_.ranks.empty()) root_cause_.ranks = ranks;
    if (has_higher_reason_priority(Reason::input, root_cause_.kind)) refine_kind();
  }

 private:
  std::vector<int> get_faulty_ranks(uint32_t link) const {
    const Finding& finding = findings_[link];
    if (is_empty(finding.faulty_ranks) || finding.side != root_cause_.side)
      return match_.links[link].operands[root_cause_.side].get_ranks();
    return {get_list(finding.faulty_ranks).begin(), get_list(finding.faulty_ranks).end()};
  }

  bool is_first_module_with_weights() const {
    const int32_t row = root_cause_.row, parent = match_.rows[row].parent;
    const auto first = std::ranges::find(match_.links, Section::parameter, &Link::section);
    return first == match_.links.end() ||
           first->row >= (match_.get_node(row)->is_api() && parent != no_node ? parent : row);
  }

  // An input that no call produced is external data. Token ids record only their Max and Min, so different data may
  // first show in the output of the embedding.
  bool is_input_data_mismatch() const {
    const MergedNode& node = *match_.get_node(root_cause_.row);
    if (node.in_backward || root_cause_.kind == Reason::dtype) return false;
    const bool is_model_input = is_empty(node.path) || match_.rows[root_cause_.row].parent == no_node;
    if (first_mismatch_.section == Section::input && first_mismatch_.get_value().is_tensor())
      return (is_model_input && is_first_module_with_weights()) || !is_floating(first_mismatch_.get_value().dtype);
    const auto links = match_.get_links(root_cause_.row);
    return is_first_module_with_weights() && !links.empty() && links[0].get_value().is_tensor() &&
           !is_floating(links[0].get_value().dtype) &&
           context_.measurements.elements.find(match_.get_index(links[0])) == nullptr &&
           std::isnan(root_cause_.factor) && context_.input.step == 0;
  }

  void refine_kind() {
    const Link* result = &first_mismatch_;
    for (const Link& link : match_.get_links(root_cause_.row)) {
      const Measurement& measurement = context_.get_measurement(link);
      if (!result->get_value().is_tensor() && link.section == Section::output && measurement.differs()) result = &link;
      const bool is_argument =
          measurement.differs() && measurement.reason == Reason::argument && findings_[match_.get_index(link)].exists();
      const bool may_depend_on_layout =
          link.get_value().kind == ValueKind::integer && &link != &first_mismatch_ && !context_.has_equal_layouts;
      if (is_argument && !may_depend_on_layout && root_cause_.argument_link == no_link)
        root_cause_.argument_link = match_.get_index(link);
    }
    root_cause_.factor = context_.compute_constant_factor(*result);
    root_cause_.scaled_link = match_.get_index(*result);
    if (is_input_data_mismatch()) {
      root_cause_.kind = Reason::input;
    } else if (!std::isnan(root_cause_.factor)) {
      root_cause_.kind = Reason::scale;
    } else if (root_cause_.argument_link != no_link) {
      root_cause_.kind = Reason::argument;
    }
  }

  const ClassificationContext& context_;
  const Match& match_;
  std::span<const Finding> findings_;
  RootCause& root_cause_;
  const Link& first_mismatch_;
};

}  // namespace

void resolve_kind_and_ranks(const ClassificationContext& context, std::span<const Finding> findings,
                            RootCause& root_cause) {
  KindResolver(context, findings, root_cause).resolve();
}

}  // namespace rankdiff
