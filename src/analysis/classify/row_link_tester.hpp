#pragma once

#include <map>
#include <optional>

#include "analysis/classify/call_traits.hpp"
#include "analysis/classify/row_peers.hpp"
#include "analysis/classify/row_states.hpp"
#include "rankdiff/trace/rule_finder.hpp"

namespace rankdiff {

// What a computation read.
struct Inputs {
  // A link that failed contributes the errors that it should have had, so that a fault widens no later limit.
  ErrorProfile profile;
  LinkList failed_links;
  uint32_t partial_sum = no_link;  // the latest module output that agrees only as a sum over the ranks
  double forward_error = 0;        // in a backward pass: the error of the forward values

  void add_failed_link(uint32_t link);
  void merge_errors(const Inputs& other) { profile.merge(other.profile); }
  void merge(const Inputs& other);
};

// Where a value was computed.
struct Site {
  bool is_backward = false;
  bool is_from_outside = false;   // the model's input
  bool follows_children = false;  // by a module's own code, after one of its children returned
  bool is_non_smooth = false, has_hidden_selection = false;
  // For a module's output.
  bool is_linear = false, is_model_output = false;
  CallTraits traits;
};

// Tests single links, and records their states in causal order.
class LinkTester {
 public:
  LinkTester(const Match& match, const RowMeasurements& measurements, std::span<const PeerGains> peer_gains,
             LinkStates& states);

  // Each returns the errors that later computations inherit; nothing if the link could not be compared.
  std::optional<ErrorProfile> test_computed_value(const Link& link, const Inputs& inputs, const Site& site);
  // A weight, a buffer or a setting, as a call found it.
  std::optional<ErrorProfile> test_stored_value(const Link& link, const CallTraits& traits);
  // A slot that is not on the path of the data: of a loss, a collective or a recomputation, or a hyperparameter.
  void test_side_value(const Link& link);

  // Returns the state of a link whose rows can be tested. For any other link, it completes the state and returns null.
  LinkState* begin_test(const Link& link);
  // Applies the baseline, the user's tolerances and --exact to `test`, and stores the outcome.
  std::optional<ErrorProfile> finish_test(const Link& link, RowTestResult test, const Inputs& inputs);

  // Marks a failed link as harmless if a consumer's relative error, `consumer_error`, is far smaller than its own.
  void contain_failure(uint32_t link, double consumer_error);

  // True if an earlier link holds the same tensors in both runs.
  bool was_tested(const Link& link) const { return first_links_.contains(&get_measurement(link)); }
  bool is_undeclared_partial_sum(uint32_t link) const;
  // Returns the module output that `link` is, or repeats, if that agrees only as a sum over the target's ranks.
  uint32_t find_partial_sum(uint32_t link) const;

  // The defaults for a computation that produces `link`.
  Computation make_computation(const Link& link, double gain) const;
  double compute_flip_error(const Link& link, double forward_error) const;

  const RowMeasurement& get_measurement(const Link& link) const { return *measurements_.links[match_.get_index(link)]; }
  LinkState& get_state(const Link& link) { return states_.links[match_.get_index(link)]; }
  const Match& get_match() const { return match_; }
  const RowMeasurements& get_measurements() const { return measurements_; }
  const RowLimits& get_limits() const { return limits_; }

 private:
  struct FirstLink {
    uint32_t link = no_link;
    std::optional<ErrorProfile> profile;
  };

  void compare_scalars(const Link& link, LinkState& state) const;
  bool check_samples(const Link& link);
  void check_dtype(const Link& link, const Site& site);
  RowTestResult test_tensor(const Link& link, const Inputs& inputs, const Site& site) const;
  void settle_untested(const Link& link, const Site& site);

  const Match& match_;
  const RowMeasurements& measurements_;
  RowLimits limits_;
  std::span<const PeerGains> peer_gains_;
  LinkStates& states_;
  RuleFinder tolerance_rules_;
  std::map<const RowMeasurement*, FirstLink> first_links_;
  // By class: how many modules there are, and how many of them return another dtype than their counterparts.
  std::map<Symbol, std::array<int, 2>> dtype_counts_;
  bool is_training_ = false;
};

// What one module's gradients and buffers are computed from.
struct ParameterContext {
  Inputs forward, backward;
  MergedStatistics input, gradient;
  bool has_backward = false, is_linear = false, is_non_smooth = false;
};
using ParameterContexts = std::map<Symbol, ParameterContext>;  // by module path

// row_parameter_tests.cpp. Tests the gradients, updates, optimizer states and buffers of one segment.
void test_parameter_results(std::vector<uint32_t> links, const ParameterContexts& contexts, LinkTester& tester);

}  // namespace rankdiff
