#include "analysis/classify/root_cause.hpp"

#include <algorithm>

namespace rankdiff {
namespace {
using Vertex = Flow::Vertex;

// A value is tainted if it mismatches, or if it is unverified and computed from a tainted value.
enum class Taint : uint8_t { none, integer, floating_point };

class RootCauseTracer {
 public:
  RootCauseTracer(const ClassificationContext& context, std::span<const Finding> findings, uint32_t confirming_mismatch)
      : context_(context),
        match_(context.match),
        findings_(findings),
        confirming_mismatch_(confirming_mismatch),
        side_(get_flow_side(match_, match_.links[confirming_mismatch], findings[confirming_mismatch])),
        flow_(match_.get_run(side_).flow),
        follows_overflow_(findings[confirming_mismatch].kind == Reason::non_finite) {}

  RootCause trace(std::vector<uint32_t>& path) {
    RootCause root_cause{match_.links[confirming_mismatch_].row, confirming_mismatch_, confirming_mismatch_,
                         confirming_mismatch_, findings_[confirming_mismatch_].is_independent_fault};
    if (root_cause.is_independent_fault || !match_.links[confirming_mismatch_].operands[side_].exists())
      return root_cause;
    trace_from(confirming_mismatch_, root_cause, path);
    const Measurement& measurement = context_.measurements[root_cause.first_mismatch];
    if (follows_overflow_ || findings_[root_cause.first_mismatch].kind != Reason::value ||
        !(measurement.error > measurement.tolerance))
      return root_cause;
    onset_ = find_onset(context_, findings_, root_cause.link);
    if (onset_.link == no_link || !match_.links[onset_.link].operands[side_].exists()) return root_cause;
    trace_from(onset_.link, root_cause, path);
    root_cause.is_onset = true;
    return root_cause;
  }

 private:
  void trace_from(uint32_t start, RootCause& root_cause, std::vector<uint32_t>& path) {
    Vertex vertex = flow_.get_vertex(match_.links[start].locations[side_].slot);
    propagate_taint(vertex);
    for (; vertex != Flow::no_vertex; vertex = find_previous_vertex(vertex)) {
      const uint32_t link = get_link_index(vertex);
      if (link == no_link) continue;
      root_cause.link = link;
      if (is_mismatch(link)) root_cause.first_mismatch = link;
      if (findings_[link].confidence != Confidence::none) path.push_back(link);
    }
    const Link& first = match_.links[root_cause.link];
    root_cause.row = first.section == Section::input ? find_enclosing_module(first.row) : first.row;
  }

  uint32_t get_link_index(Vertex vertex) const {
    return flow_.get_slot(vertex) == no_slot ? no_link : match_.link_by_slot[side_][flow_.get_slot(vertex)];
  }

  // Returns `row` itself if no module encloses it.
  int32_t find_enclosing_module(int32_t row) const {
    int32_t parent = match_.rows[row].parent;
    while (parent != no_node && match_.get_node(parent) == nullptr) parent = match_.rows[parent].parent;
    return parent == no_node || match_.get_node(parent)->get_kind() == NodeKind::scope ? row : parent;
  }

  // Two code bases may differ in what their modules return and in its element order, without any fault.
  bool may_differ_by_convention(const Link& link, const Finding& finding) const {
    return match_.is_different_code_base && finding.confidence == Confidence::possible &&
           !context_.get_measurement(link).agrees_as_partial_sums && link.section != Section::parameter &&
           !(context_.get_node(link).is_api() && link.section == Section::output &&
             context_.has_agreeing_inputs(link.row));
  }

  bool is_mismatch(uint32_t index) const {
    const Link& link = match_.links[index];
    const Finding& finding = findings_[index];
    if (finding.confidence == Confidence::none) {
      const Measurement& measurement = context_.get_measurement(link);
      return index == onset_.link || (context_.get_node(link).is_api() && measurement.agrees() &&
                                      measurement.error > onset_.level * measurement.tolerance);
    }
    if (index == confirming_mismatch_) return true;
    if (follows_overflow_) return finding.kind == Reason::non_finite;
    if (may_differ_by_convention(link, finding) ||
        (match_.is_different_code_base && context_.get_measurement(link).is_reordered))
      return false;
    // The sizes of masks and tables depend on the parallel layout.
    const bool is_layout_dependent_size = context_.get_measurement(link).differs_in_size() &&
                                          finding.confidence == Confidence::possible &&
                                          findings_[confirming_mismatch_].kind != Reason::structure &&
                                          !(link.section == Section::output && context_.get_node(link).is_module() &&
                                            context_.is_equivalent_module(link.row));
    return link.get_value().is_tensor() && !is_layout_dependent_size;
  }

  // True if the measurement shows neither that the value is correct nor that it is wrong.
  bool is_unverified(uint32_t index) const {
    const Link& link = match_.links[index];
    if (follows_overflow_) return link.is_ignored || link.get_value().known_fields == 0;
    const Measurement& measurement = context_.get_measurement(link);
    return !measurement.agrees() || measurement.reason == Reason::mean_agrees;
  }

  // Masks and indices depend on the parallel layout, so integer taint propagates only along recorded edges.
  bool is_tainted(const Flow::Source& source) const {
    const Taint taint = taints_[source.vertex];
    return taint == Taint::floating_point || (taint == Taint::integer && source.edge_kind != EdgeKind::assumed);
  }

  void propagate_taint(Vertex last) {
    taints_.assign(last + 1, Taint::none);
    for (Vertex vertex = 0; vertex <= last; ++vertex) {
      const uint32_t link = get_link_index(vertex);
      if (link != no_link && is_mismatch(link)) {
        taints_[vertex] = match_.links[link].get_value().is_float_tensor() ? Taint::floating_point : Taint::integer;
      } else if (link == no_link || is_unverified(link)) {
        for (const Flow::Source& source : flow_.get_sources(vertex)) {
          if (is_tainted(source) && taints_[vertex] != Taint::floating_point) taints_[vertex] = taints_[source.vertex];
        }
      }
    }
  }

  // True if the value was not verified, and so may be the first wrong one when a value computed from it is wrong.
  bool may_be_first_mismatch(Vertex vertex) const {
    const uint32_t index = get_link_index(vertex);
    if (index == no_link || follows_overflow_) return false;
    const Link& link = match_.links[index];
    const auto receives_bias = [&](const Link& item) { return item.returned_bias == index; };
    if (std::ranges::any_of(match_.get_links(link.row), receives_bias)) return false;
    return link.section == Section::output && link.get_value().is_float_tensor() &&
           !context_.get_measurement(link).is_reordered &&
           (link.is_ignored
                ? !context_.get_node(link).communicates
                : (!link.is_paired() && context_.input.has_golden()) ||
                      may_differ_by_convention(link, findings_[index]) ||
                      (match_.is_different_code_base && context_.get_measurement(link).reason == Reason::mean_agrees));
  }

  Vertex find_previous_vertex(Vertex vertex) const {
    const auto sources = flow_.get_sources(vertex);
    const auto is_tainted = [&](const Flow::Source& source) { return this->is_tainted(source); };
    if (flow_.get_slot(vertex) == no_slot) {
      const auto input = std::ranges::find_if(sources, is_tainted);
      return input == sources.end() ? Flow::no_vertex : input->vertex;
    }
    // A module that a rule ignores is the root cause as a whole: do not trace into it.
    const uint32_t link = get_link_index(vertex);
    if (taints_[vertex] == Taint::none && link != no_link && match_.links[link].is_ignored &&
        !context_.get_node(match_.links[link]).is_api())
      return Flow::no_vertex;
    // If the producer's output is correct, stop here: unrecorded code passed a different tensor to the consumer.
    if (const Vertex producer = flow_.get_producer(vertex); producer != Flow::no_vertex)
      return taints_[producer] != Taint::none || may_be_first_mismatch(producer) ? producer : Flow::no_vertex;
    const auto latest = std::find_if(sources.rbegin(), sources.rend(), is_tainted);
    if (latest != sources.rend()) return latest->vertex;
    const auto unverified = std::find_if(sources.rbegin(), sources.rend(), [&](const Flow::Source& source) {
      return may_be_first_mismatch(source.vertex);
    });
    return unverified == sources.rend() ? Flow::no_vertex : unverified->vertex;
  }

  const ClassificationContext& context_;
  const Match& match_;
  std::span<const Finding> findings_;
  uint32_t confirming_mismatch_;
  Side side_;
  const Flow& flow_;
  bool follows_overflow_;
  Onset onset_;
  std::vector<Taint> taints_;  // indexed by vertex
};

}  // namespace

RootCause trace_root_cause(const ClassificationContext& context, std::span<const Finding> findings,
                           uint32_t confirming_mismatch, std::vector<uint32_t>& path) {
  return RootCauseTracer(context, findings, confirming_mismatch).trace(path);
}

}  // namespace rankdiff
