#include <algorithm>
#include <ranges>

#include "analysis/classify/row_states.hpp"
#include "rankdiff/core/parallel.hpp"
#include "rankdiff/trace/row_location.hpp"

namespace rankdiff {
namespace {

void record_failure(LinkState& state, Reason kind, Side side, std::vector<int> ranks, bool is_proof) {
  if (state.fails() && state.is_proof && !has_higher_reason_priority(kind, state.reason)) return;
  // The comparison with the golden run tells better which replica is the wrong one.
  if (!state.fails() || kind != Reason::replica_mismatch || side != target_side) state.ranks = std::move(ranks);
  state.outcome = LinkState::Outcome::fails;
  state.reason = kind;
  state.side = side;
  state.is_proof |= is_proof;
  state.is_suppressed = false;
  state.is_contained &= !is_proof;
}

std::vector<int> find_overflowed_ranks(const Operand& operand) {
  std::vector<int> ranks;
  for (const Member& member : operand.get_members()) {
    if (member.value != nullptr && member.value->has_overflow()) ranks.push_back(member.rank);
  }
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  return ranks;
}

void check_finiteness(const Match& match, const RowMeasurements& measurements, LinkStates& states) {
  const auto overflows_in_backward = [&](Side side) {
    return std::ranges::any_of(match.links, [&](const Link& link) {
      return match.get_node(link.row)->in_backward && !find_overflowed_ranks(link.operands[side]).empty();
    });
  };
  const bool is_skipped_step =
      may_skip_overflow(match) && std::ranges::all_of(match.input->get_sides(), overflows_in_backward);
  uint32_t first_input = no_link;
  for (const uint32_t index : states.order) {
    const Link& link = match.links[index];
    const MergedNode& node = *match.get_node(link.row);
    const RowErrors& errors = measurements.links[index]->errors;
    LinkState& state = states.links[index];
    for (const Side side : match.input->get_sides()) {
      std::vector<int> ranks = find_overflowed_ranks(link.operands[side]);
      // A token that is padding may hold anything, and so may a collective's buffer.
      if (ranks.empty() || link.is_ignored || node.communicates ||
          (errors.pairing == RowPairing::by_token && errors.non_finite_counts[side] == 0))
        continue;
      if (is_skipped_step && node.in_backward) {
        state = {.reason = Reason::shared_overflow, .is_suppressed = true};
        break;
      }
      // An input may be a buffer that the call only writes, so it counts only if a result is not finite either.
      const bool is_input = link.section == Section::input || link.section == Section::buffer;
      record_failure(state, Reason::non_finite, side, std::move(ranks), !is_input);
      const bool is_inside = first_input != no_link && match.links[first_input].row <= link.row &&
                             link.row < match.rows[match.links[first_input].row].end;
      state.failed_inputs.assign(is_inside, first_input);
      if (is_input && !is_inside && !node.is_api()) first_input = index;
      state.is_contained = is_input;
      break;
    }
  }
  for (const LinkState& state : states.links) {
    if (state.fails() && state.is_proof && state.reason == Reason::non_finite && !state.failed_inputs.empty())
      states.links[state.failed_inputs[0]].is_contained = false;
  }
}

// A kernel that is not deterministic changes the last bit of a few elements, and later calls amplify that.
void check_recomputations(const Match& match, const RowMeasurements& measurements, const DumpDirectories& directories,
                          LinkStates& states) {
  const RowLimits& limits = match.input->rules->row_limits;
  for (const Side side : match.input->get_sides()) {
    ErrorProfile inherited;
    for (const uint32_t index : states.order) {
      const Link& link = match.links[index];
      if (link.section != Section::output || link.is_ignored || !link.operands[side].exists() ||
          !match.get_node(link, side).is_recomputed)
        continue;
      const std::string name = "original" + std::string(get_text(link.name).substr(get_text(link.name).find('.')));
      const auto links = match.get_links(link.row);
      const auto original = std::ranges::find(links, intern(name), &Link::name);
      if (original == links.end() || !original->operands[side].exists()) continue;
      const RowMeasurement measurement = measure_within_run(match, side, *original, &link, directories);
      if (measurement.errors.pairing == RowPairing::none) continue;
      const double epsilon =
          std::max(get_epsilon(link.operands[side].get_value().dtype), inherited.l2 > 0 ? measurements.epsilon : 0);
      const Computation computation = {
          .gain = inherited.l2 > 0 ? limits.forward_gain : 1 / limits.row_factor,
          .rounding = std::max(limits.rounding * epsilon, limits.accumulation * get_epsilon(DType::float32)),
          .extra_slope = INFINITY};
      RowTestResult test = test_rows(measurement, inherited, computation, limits);
      if (test.passes()) {
        inherited.merge(test.profile);
        continue;
      }
      LinkState& state = states.links[index];
      record_failure(state, Reason::value, side, {}, true);
      state.pattern = FaultPattern::recomputation;
      state.test = std::move(test);
    }
  }
}

void check_data_replicas(const Match& match, const DumpDirectories& directories, LinkStates& states) {
  const double limit = match.input->rules->row_limits.accumulation * get_epsilon(DType::float32);
  for (const Side side : match.input->get_sides()) {
    const Layout& layout = match.input->get_layout(side);
    for_each_index(layout.dp * layout.cp > 1 ? states.order.size() : 0, [&](size_t position) {
      const Link& link = match.links[states.order[position]];
      const bool must_agree = link.section == Section::parameter || link.section == Section::update ||
                              (link.section == Section::final_gradient && match.get_run(side).properties.has_update);
      if (!must_agree || link.is_ignored || !link.operands[side].exists()) return;
      // Format 1 does not tell a shard from a replica.
      if (link.section != Section::parameter &&
          get_row_location(link.operands[side].get_value().file).value_or(RowLocation{}).format_version == 1)
        return;
      RowMeasurement measurement = measure_within_run(match, side, link, nullptr, directories);
      if (measurement.errors.pairing == RowPairing::none || measurement.errors.relative_l2 <= limit) return;
      LinkState& state = states.links[states.order[position]];
      if (state.fails() && state.reason == Reason::missing_reduction) return;
      if (!state.fails()) state.test = {.outcomes = {{{measurement.errors.relative_l2, limit}}}};
      record_failure(state, Reason::replica_mismatch, side, std::move(measurement.replica_ranks), true);
      state.pattern = FaultPattern::replicas;
    });
  }
}

void add_audit_findings(const Match& match, std::span<const Audit> audits, LinkStates& states) {
  using Severity = AuditFinding::Severity;
  for (const Side side : match.input->get_sides()) {
    for (const AuditFinding& finding : audits[side].findings) {
      const uint32_t index = match.link_by_slot[side][finding.slot];
      if (index == no_link || match.links[index].is_ignored || finding.kind == Reason::non_finite ||
          finding.severity < Severity::confirmed)
        continue;
      LinkState& state = states.links[index];
      // Whether tp ranks must agree is a guess, which a comparison with the golden run overrules.
      if (match.input->has_golden() && !match.get_node(match.links[index].row)->communicates) continue;
      record_failure(state, finding.kind, side, finding.ranks, true);
      state.violation = &finding.violation;
      state.is_independent = finding.severity > Severity::confirmed;
    }
  }
}

}  // namespace

bool may_skip_overflow(const Match& match) {
  const Symbol loss_scale = intern("settings.loss_scale");
  return std::ranges::all_of(match.input->get_sides(), [&](Side side) {
    return match.get_run(side).properties.has_fp16_overflow || std::ranges::any_of(match.links, [&](const Link& link) {
             return link.name == loss_scale && link.operands[side].exists();
           });
  });
}

void add_self_checks(const Match& match, const RowMeasurements& measurements, std::span<const Audit> audits,
                     const DumpDirectories& directories, LinkStates& states) {
  check_recomputations(match, measurements, directories, states);
  check_data_replicas(match, directories, states);
  add_audit_findings(match, audits, states);
  check_finiteness(match, measurements, states);
}

}  // namespace rankdiff
