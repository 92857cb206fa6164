#pragma once

#include "rankdiff/analysis/measure/measurement.hpp"
#include "rankdiff/analysis/result/work_item_report.hpp"

// What a work item reports about weights and their update, for the checks that span the step.
namespace rankdiff {

// If `row` is a call of the optimizer, returns the fingerprint that its weight had in the forward pass; otherwise 0.
uint64_t find_updated_weight(const Match& match, int32_t row);

// Returns the role of the optimizer call in `row`, such as "the learning rate". The user's terms override the defaults.
std::string find_update_term(const Match& match, int32_t row);

// Returns nothing unless this is the first work item of the step.
std::vector<NamedWeight> collect_weight_names(const Match& match);

// Returns the median in tolerances; NaN if no trainable weight was compared.
double compute_median_weight_error(const Match& match, const Measurements& measurements);

// Returns no_link if all links are bitwise equal. Different layouts sum in a different order, so between them only the
// modules' tensors that are not summed over the data count.
uint32_t find_first_inexact_link(const Match& match, const Measurements& measurements);

}  // namespace rankdiff
