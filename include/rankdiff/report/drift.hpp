#pragma once

#include <string>
#include <vector>

#include "rankdiff/store/reader.hpp"

namespace rankdiff {

// A table of errors. Its lines are layers and weights; its columns are steps or token positions.
struct DriftTable {
  // The most severe node of one line in one column.
  struct Cell {
    float value = NAN;  // error / tolerance; in a history, a norm; by token position, the relative L2 error
    int64_t row = no_row;
    Status status = Status::unjudged;
    bool is_origin = false;
  };

  struct Line {
    std::string name;
    bool is_weight = false;
    std::vector<Cell> cells;
  };

  std::vector<std::string> columns;  // a step or position, or a range such as "0-3"
  std::vector<Line> lines;           // all layers, then the weights with the largest errors
  size_t weight_count = 0;           // total, including the weights omitted from `lines`
};

DriftTable compute_drift_table(const ResultFile& result, size_t max_columns, size_t max_weights);

// Returns the history of a run without a golden run: the loss, the total gradient norm, and the norms of the
// `max_weights` weights and gradients that vary most. A column of several steps has their largest value.
DriftTable compute_history_table(const ResultFile& result, size_t max_columns, size_t max_weights);

// Returns the largest output error of each layer per token position. If there is a divergence, later steps are
// excluded, because they inherit its error at all positions. `lines` is empty if the result has no token errors.
DriftTable compute_token_error_table(const ResultFile& result, size_t max_columns);

std::string format_drift_table(const ResultFile& result);
std::string format_token_error_table(const ResultFile& result);

}  // namespace rankdiff
