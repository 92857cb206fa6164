#pragma once

#include <string>

#include "rankdiff/analysis/result/summary.hpp"
#include "rankdiff/core/hash.hpp"

namespace rankdiff {

// Formats the JSON for the TensorBoard plugin's detail panels of one run's nodes. Use one instance per thread.
class VisDetailsFormatter {
 public:
  VisDetailsFormatter(const Result& result, Side side) : result_(result), side_(side) {}

  // Formats the output slots of `row` if `selects_outputs`, else all other slots. `name` is the node's name as a JSON
  // string.
  std::string format_slots(int64_t row, std::string_view name, bool selects_outputs);
  // Formats a JSON list of lines: the node's ranks and status, and the per-rank statistics of an origin's failing
  // slots.
  std::string format_remarks(int64_t row) const;

 private:
  const std::string& get_quoted(Symbol text);
  void add_record(const SlotRow& slot);
  void add_metrics(const SlotRow& slot);
  void add_verdict(const SlotRow& slot);
  void add_rank_values(const SlotRow& slot, std::vector<std::string>& lines) const;
  void add_field(std::string_view key, std::string_view plain_text);
  void add_number(std::string_view key, auto number, std::string_view unit = "");

  const Result& result_;
  Side side_;
  std::string json_;
  FlatMap<Symbol, std::string> quoted_;
};

}  // namespace rankdiff
