#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "rankdiff/core/dialect.hpp"

namespace rankdiff {

// The coefficients of one statistic's round-off tolerance, in epsilons: see docs/tolerances.md.
struct ToleranceCoefficients {
  double storage = 0, per_depth = 0, accumulation = 0;
};

struct RoundOff {
  ToleranceCoefficients extremes, mean, norm, elementwise;
  double backward_factor = 0, gradient_factor = 0, input_gain = 0, input_ceiling = 0, drift_per_step = 0;
  double baseline_factor = 0, error_margin = 0;
  // The epsilon of a storage type with the same round-off as a TF32 or FP8 matmul.
  double tf32_epsilon = 0, fp8_epsilon = 0;

  double get_matmul_epsilon(MatmulPrecision matmul) const {
    return matmul == MatmulPrecision::fp8 ? fp8_epsilon : matmul == MatmulPrecision::tf32 ? tf32_epsilon : 0;
  }
};

// Module class in the target -> child path in the target -> child path in the golden run.
using LayerMapping = std::map<std::string, std::map<std::string, std::string, std::less<>>, std::less<>>;

// Thresholds of the classifier: see docs/judging.md. config.cpp maps the members to their config keys.
struct Thresholds {
  double min_coverage = 0, min_call_fraction = 0, min_same_code_fraction = 0;
  double small_element_count = 0, persistent_call_count = 0, typical_error = 0, jump_factor = 0, first_matmul_count = 0,
         drift_jump_factor = 0, max_in_reduction_fraction = 0;
  double spike_window = 0, spike_min_steps = 0;  // in recorded steps: see docs/many-steps.md
  double weight_spike_factor = 0, loss_spike_factor = 0, gradient_spike_factor = 0;
};

// The constants of the limits for sketched rows: see docs/tolerances.md.
struct RowLimits {
  double rounding = 0;         // a module's own relative error, in epsilons of the run's precision
  double accumulation = 0;     // the same for sums in fp32, in its epsilons
  double linear_gain = 0;      // how much a matmul may amplify the error of its inputs
  double forward_gain = 0;     // any other forward computation
  double backward_gain = 0;    // any other backward computation
  double peer_margin = 0;      // how much a module's gain may exceed that of the same module in other layers
  double peer_range = 0;       // the factor by which other layers may lower a gain, or raise that of a row
  double row_factor = 0;       // the gain for one row, relative to that for the whole tensor
  double slope_gain = 0;       // how much a nonlinear computation may amplify a slope
  double slope_sigmas = 0;     // standard errors
  double slope_per_error = 0;  // the part of the L2 error that may be correlated over all rows
  double slope_rounding = 0;   // a systematic rounding error, in epsilons
  double flip_factor = 0;      // times the root of an error: the effect of elements that change their sign
  double tie_factor = 0;       // times an error: the fraction of selections that may change
  double state_error = 0;      // the error that an optimizer's state may carry from earlier steps
  double contained_ratio = 0;  // a consumer refutes a mismatch if its error is below this fraction of it
  double unrelated_error = 0;  // from this error on, two tensors may be different quantities
  double max_drift = 0;        // the error beyond which a weight or a row of its gradient is mostly noise
  double max_limit = 0;        // a tensor whose slope and L2 limits both exceed this does not count as compared
};

struct Rules : FrameworkPatterns {
  std::vector<Dialect> dialects;
  RoundOff round_off;
  Thresholds thresholds;
  RowLimits row_limits;
  SlotRules tolerances, accept;
  LayerMapping mapping;
  bool is_exact = false;  // require bitwise equality of the runs
};

// Returns the rules of configs/default.json and configs/dialects, which are embedded in the binary.
Rules get_default_rules();

// Returns the default rules plus the `wrappers` and `dialects` of `config_text`, the config that a result's summary
// stores (empty if there was none). These determine the module paths. Other keys are ignored.
Rules restore_naming_rules(const std::string& config_text);

// Adds the rules of the config file at `path` to `rules`. The other keys must be among `option_names`, and are returned
// with their values as command-line arguments. A flag that is false is omitted; one that is true has no arguments.
std::map<std::string, std::vector<std::string>> read_config(const std::string& path,
                                                            const std::vector<std::string_view>& option_names,
                                                            Rules& rules);

// For example "Block: norm".
std::string format_mapping_name(std::string_view class_name, std::string_view child);
// Returns a description of each entry of `mapping` whose format_mapping_name() is not in `used_names`.
std::vector<std::string> list_unused_mappings(const LayerMapping& mapping, const std::set<std::string>& used_names);

// Adds the entries of a YAML file in msprobe's layer mapping format to `mapping`.
void read_layer_mapping(const std::string& path, LayerMapping& mapping);

}  // namespace rankdiff
