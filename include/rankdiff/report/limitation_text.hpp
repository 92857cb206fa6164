#pragma once

#include <string>

#include "rankdiff/analysis/result/summary.hpp"

// Lists in a summary what limits its comparison.
namespace rankdiff {

// Formats `limitation`, and adds it to the lists of `summary` that its effect selects.
void record_limitation(Summary& summary, const Limitation& limitation);

// Records something that only one run has. It is listed as not compared, and makes the verdict `inconclusive`.
// `description` is a noun phrase, and `suggested_action` an imperative clause.
void record_gap(Summary& summary, LimitationCode code, const std::string& description, std::string suggested_action);

// Records something that the user excluded, or that both runs lack. It is listed, and only narrows what `same` covers.
void record_exclusion(Summary& summary, const std::string& description);

}  // namespace rankdiff
