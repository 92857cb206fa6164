// Follows the data through a step, and tests each tensor against the errors of what it was computed from. The code of a
// module between its children is a computation too: its inputs are the module's, and the earlier children's outputs.
#include <algorithm>
#include <map>
#include <ranges>

#include "analysis/classify/row_link_tester.hpp"

namespace rankdiff {
namespace {

using Outcome = LinkState::Outcome;

class FlowTester {
 public:
  FlowTester(const Match& match, const RowMeasurements& measurements, std::span<const PeerGains> peer_gains)
      : match_(match), measurements_(measurements), tester_(match, measurements, peer_gains, states_) {}

  LinkStates test_step(bool tests_parameters) {
    std::map<uint16_t, std::array<std::vector<int32_t>, 2>> top_level_rows;  // by segment and direction
    for (int32_t row = 0; row < std::ssize(match_.rows);
         row = match_.get_node(row) != nullptr ? match_.rows[row].end : row + 1) {
      if (const MergedNode* node = match_.get_node(row))
        top_level_rows[node->segment][node->in_backward].push_back(row);
    }
    for (const auto& [segment, rows] : top_level_rows) {
      Scope forward;
      for (const int32_t row : rows[0]) visit_row(row, forward);
      Scope backward = {.row = find_loss_row(segment)};
      add_operators(backward.row, backward);
      backward.inputs.merge_errors(forward.inputs);
      for (const int32_t row : rows[1]) visit_row(row, backward);
      if (tests_parameters) test_parameter_results(std::exchange(parameter_links_, {}), parameter_contexts_, tester_);
    }
    return std::move(states_);
  }

 private:
  // The inside of one call, or the code around the model.
  struct Scope {
    int32_t row = no_node;
    Inputs inputs;             // all that its own code may have read so far
    size_t first_failure = 0;  // an index into `failures_`
    bool has_child_outputs = false, has_selection = false;
    bool has_non_smooth_operator = false, has_selecting_operator = false;
  };

  int32_t find_loss_row(uint16_t segment) const {
    int32_t loss_row = no_node;
    for (int32_t row = 0; row < std::ssize(match_.rows); ++row) {
      const MergedNode* node = match_.get_node(row);
      if (node != nullptr && node->is_api() && node->name.backward && node->segment == segment &&
          (loss_row == no_node || node->has_non_smooth_operator))
        loss_row = row;
    }
    return loss_row;
  }

  void visit_children(int32_t row, Scope& scope) {
    for (int32_t child = row + 1; child < match_.rows[row].end; child = match_.rows[child].end) visit_row(child, scope);
  }

  void visit_row(int32_t row, Scope& parent) {
    const MergedNode* node = match_.get_node(row);
    if (node == nullptr) return visit_children(row, parent);
    if (!is_module_call(match_, row)) {
      for (const Link& link : match_.get_links(row)) {
        if (is_derived_from_weight(link.section) || link.section == Section::updated_buffer) {
          parameter_links_.push_back(match_.get_index(link));
        } else {
          tester_.test_side_value(link);
        }
      }
      return visit_children(row, parent);
    }
    Scope scope = {.row = row, .first_failure = failures_.size()};
    add_operators(row, scope);
    const CallTraits traits = describe_call(match_, row);
    visit_inputs(row, traits, parent, scope);
    visit_children(row, scope);
    visit_outputs(row, traits, scope, parent);
  }

  void visit_inputs(int32_t row, const CallTraits& traits, Scope& parent, Scope& scope) {
    const MergedNode& node = *match_.get_node(row);
    bool has_unknown_input = false, has_known_input = false, has_tensor_input = false;
    Inputs weights;
    for (const Link& link : match_.get_links(row)) {
      if (is_result(link.section)) continue;
      const bool is_data = link.section == Section::input && link.get_value().is_tensor();
      if (!is_data) {
        const std::optional<ErrorProfile> profile = tester_.test_stored_value(link, traits);
        add_input(link, profile, weights);
        continue;
      }
      has_tensor_input = true;
      const bool is_from_outside = parent.row == no_node && !parent.has_child_outputs && !node.in_backward;
      const std::optional<ErrorProfile> profile =
          test_computed(link, parent, make_site(parent, is_from_outside, node.in_backward));
      add_input(link, profile, scope.inputs);
      (profile ? has_known_input : has_unknown_input) |= link.get_value().is_float_tensor();
      scope.has_selection |= profile && !link.get_value().is_float_tensor() && parent.has_selection;
    }
    // What could not be compared, or is hidden in compiled code, carries the errors of the code that made it.
    if (has_unknown_input || (!has_known_input && (node.in_backward || !has_tensor_input)))
      scope.inputs.merge(parent.inputs);
    scope.inputs.merge(weights);
    if (!node.name.backward) {
      forward_inputs_[row] = scope.inputs;
      weight_inputs_[row] = weights;
      return;
    }
    scope.inputs.forward_error = get_forward_inputs(row, forward_inputs_).profile.total_l2;
    gradient_inputs_[row] = scope.inputs;
    // A matmul's input gradient depends on its weight. Any other depends on the forward values too.
    scope.inputs.merge_errors(get_forward_inputs(
        row,
        traits_by_row_.contains(measurements_.forward_rows[row]) && is_linear(row) ? weight_inputs_ : forward_scopes_));
    scope.inputs.forward_error = get_forward_inputs(row, forward_scopes_).profile.total_l2;
  }

  bool is_linear(int32_t row) const {
    const int32_t forward_row = match_.get_node(row)->name.backward ? measurements_.forward_rows[row] : row;
    const auto traits = traits_by_row_.find(forward_row);
    return traits != traits_by_row_.end() && traits->second.is_linear;
  }

  const Inputs& get_forward_inputs(int32_t backward_row, const std::map<int32_t, Inputs>& inputs_by_row) const {
    static const Inputs none;
    const auto entry = inputs_by_row.find(measurements_.forward_rows[backward_row]);
    return entry != inputs_by_row.end() ? entry->second : none;
  }

  // A scope's code includes that of the children that only one run has. If both are compiled, it may be anything.
  void add_operators(int32_t row, Scope& scope) const {
    if (row == no_node) return;
    const int32_t forward_row = measurements_.forward_rows[row];
    bool is_code_unknown = forward_row != no_node && !is_linear(row);
    for (const Side side : match_.input->get_sides()) {
      const MergedNode* node = match_.get_node(row, side);
      scope.has_non_smooth_operator |= node != nullptr && node->has_non_smooth_operator;
      scope.has_selecting_operator |= node != nullptr && node->has_selecting_operator;
      is_code_unknown = is_code_unknown && (match_.get_node(forward_row, side) == nullptr ||
                                            match_.get_node(forward_row, side)->is_compiled);
    }
    scope.has_non_smooth_operator |= is_code_unknown;
    for (int32_t child = row + 1; child < match_.rows[row].end; child = match_.rows[child].end) {
      if (!match_.rows[child].is_paired() && match_.get_node(child) != nullptr) add_operators(child, scope);
    }
  }

  static Site make_site(const Scope& scope, bool is_from_outside, bool is_backward) {
    return {.is_backward = is_backward,
            .is_from_outside = is_from_outside,
            .follows_children = scope.has_child_outputs,
            .is_non_smooth = scope.has_non_smooth_operator || scope.has_selecting_operator,
            .has_hidden_selection = !scope.has_selection && scope.has_selecting_operator};
  }

  std::optional<ErrorProfile> test_computed(const Link& link, Scope& scope, const Site& site) {
    const uint32_t index = match_.get_index(link);
    const bool is_new = !tester_.was_tested(link);
    std::optional<ErrorProfile> profile = tester_.test_computed_value(link, scope.inputs, site);
    const LinkState& state = states_.links[index];
    if (state.fails()) failures_.push_back(index);
    // What the children returned was harmless if the next value that is computed from it agrees.
    if (is_new && state.outcome == Outcome::passes && link.section == Section::input &&
        link.get_value().is_float_tensor() && !link.get_value().is_constant()) {
      const bool is_partial = tester_.is_undeclared_partial_sum(index);
      if (!is_partial) scope.inputs.partial_sum = no_link;
      for (const uint32_t failure : scope.inputs.failed_links) {
        if (match_.links[failure].row != scope.row)
          tester_.contain_failure(failure, state.test.get_outcome(RowTest::l2).value);
      }
      drop_contained(scope.inputs);
    }
    return profile;
  }

  void drop_contained(Inputs& inputs) const {
    const auto [first, last] =
        std::ranges::remove_if(inputs.failed_links, [&](uint32_t link) { return states_.links[link].is_contained; });
    inputs.failed_links.erase(first, last);
  }

  void add_input(const Link& link, const std::optional<ErrorProfile>& profile, Inputs& inputs) {
    const uint32_t index = match_.get_index(link);
    const LinkState& state = states_.links[index];
    if (profile) inputs.profile.merge(*profile);
    if (state.fails() && !state.is_contained) {
      inputs.add_failed_link(index);
      if (link.section != Section::input && link.section != Section::output) failures_.push_back(index);
    }
    if (const uint32_t partial_sum = tester_.find_partial_sum(index); partial_sum != no_link)
      inputs.partial_sum = partial_sum;
  }

  void visit_outputs(int32_t row, const CallTraits& traits, Scope& scope, Scope& parent) {
    const bool is_backward = match_.get_node(row)->name.backward;
    if (!is_backward) traits_by_row_[row] = traits;
    Site site = make_site(scope, false, is_backward);
    site.is_linear = is_linear(row);
    const auto forward_traits = traits_by_row_.find(is_backward ? measurements_.forward_rows[row] : row);
    site.traits = forward_traits != traits_by_row_.end() ? forward_traits->second : traits;
    site.is_model_output = !is_backward && match_.rows[row].is_paired() && !has_paired_ancestor(row);
    Inputs outputs;
    double worst_error = -1;
    bool have_all_passed = true;
    // A selection goes first, since the values that it selects change with it.
    for (const bool is_float : {false, true}) {
      for (const Link& link : match_.get_links(row)) {
        if (link.section != Section::output || link.get_value().is_float_tensor() != is_float) continue;
        const std::optional<ErrorProfile> profile = test_computed(link, scope, site);
        add_input(link, profile, outputs);
        const LinkState& state = states_.links[match_.get_index(link)];
        have_all_passed &= !state.fails();
        if (profile && !is_float && link.get_value().is_tensor()) {
          scope.inputs.profile.merge(*profile);
          parent.has_selection = true;
          site.has_hidden_selection = false;
        }
        if (state.outcome == Outcome::passes && is_float && !link.get_value().is_constant())
          worst_error = std::max(worst_error, state.test.get_outcome(RowTest::l2).value);
      }
    }
    if (have_all_passed && worst_error >= 0) {
      for (const uint32_t failure : std::span(failures_).subspan(scope.first_failure))
        tester_.contain_failure(failure, worst_error);
      drop_contained(parent.inputs);
    } else if (worst_error < 0 && have_all_passed) {
      outputs.merge(scope.inputs);  // nothing that it returns was compared, so its errors pass through
    }
    parent.inputs.merge(outputs);
    parent.has_child_outputs = true;
    scope.inputs.merge_errors(outputs);
    record_parameter_context(row, scope, is_backward);
  }

  bool has_paired_ancestor(int32_t row) const {
    for (int32_t ancestor = match_.rows[row].parent; ancestor != no_node; ancestor = match_.rows[ancestor].parent) {
      if (match_.rows[ancestor].is_paired()) return true;
    }
    return false;
  }

  // Keeps what the gradients of a module's parameters, and its buffers, are computed from.
  void record_parameter_context(int32_t row, const Scope& scope, bool is_backward) {
    ParameterContext& context = parameter_contexts_[match_.get_node(row)->path];
    const auto get_input_statistics = [&]() -> const MergedStatistics* {
      for (const Link& link : match_.get_links(row)) {
        const MergedStatistics& statistics =
            measurements_.links[match_.get_index(link)]->statistics[link.operands[golden_side].exists()];
        if (link.section == Section::input && link.get_value().is_float_tensor() && statistics.element_count > 0)
          return &statistics;
      }
      return nullptr;
    };
    if (const MergedStatistics* statistics = get_input_statistics())
      (is_backward ? context.gradient : context.input) = *statistics;
    if (!is_backward) {
      forward_scopes_[row] = scope.inputs;
      context.forward.merge(scope.inputs);
      return;
    }
    context.is_linear = is_linear(row);
    context.has_backward = true;
    context.backward.merge(context.is_linear ? gradient_inputs_[row] : scope.inputs);
    context.backward.merge_errors(get_forward_inputs(row, forward_inputs_));
    context.is_non_smooth |= make_site(scope, false, true).is_non_smooth;
    context.backward.forward_error = std::max(context.backward.forward_error, scope.inputs.forward_error);
    gradient_inputs_.erase(row);
  }

  const Match& match_;
  const RowMeasurements& measurements_;
  LinkStates states_{std::vector<LinkState>(match_.links.size())};
  LinkTester tester_;
  std::vector<uint32_t> failures_, parameter_links_;
  std::map<int32_t, CallTraits> traits_by_row_;
  // By row: what a forward call took; its weights alone; and all that it saw. And the gradients that arrived.
  std::map<int32_t, Inputs> forward_inputs_, weight_inputs_, forward_scopes_, gradient_inputs_;
  ParameterContexts parameter_contexts_;
};

}  // namespace

LinkStates test_links(const Match& match, const RowMeasurements& measurements) {
  std::vector<PeerGains> peer_gains;
  if (match.input->has_golden())
    peer_gains = measure_peer_gains(match, FlowTester(match, measurements, {}).test_step(/*tests_parameters=*/false));
  return FlowTester(match, measurements, peer_gains).test_step(/*tests_parameters=*/true);
}

}  // namespace rankdiff
