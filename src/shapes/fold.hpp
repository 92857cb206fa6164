#pragma once

#include <vector>

#include "rankdiff/shapes/model.hpp"

namespace rankdiff {

// Takes one row per operator, and merges the rows of layers and experts that have identical laws.
ShapeModel fold_operators(const ShapeObservations& observations, std::vector<LawRow> rows);

// Merges the mismatches that have the same signature, in order of first appearance.
void merge_signature_mismatches(std::vector<SignatureMismatch>& signature_mismatches);

// Sorts `numbers` and removes duplicates.
void sort_unique_numbers(std::vector<int>& numbers);

}  // namespace rankdiff
