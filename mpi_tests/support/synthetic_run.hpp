#pragma once

#include <fmt/format.h>

#include <deque>
#include <string>
#include <vector>

#include "rankdiff/analysis/classify/work_item.hpp"
#include "rankdiff/import/msprobe/rank_dump.hpp"

// Builders for small synthetic runs, which are compared in process.
namespace rankdiff::test {

// A tensor of 4,096 floats whose statistics derive from `id`. Equal ids give equal values; different ids differ widely.
Value make_tensor(int id, DType dtype = DType::float32);
Value scale_value(Value value, double factor);
Value reshape_value(Value value, const std::vector<int64_t>& shape);
// A tensor of one element.
Value make_scalar(double number, bool requires_grad = true);
// Arguments that are not tensors.
Value make_real(double number);
Value make_integer(int number);

// Builds one rank's dump call by call. The calls between begin_call() and end_call() are children of that call.
class RankBuilder {
 public:
  using Values = std::vector<Value>;

  RankBuilder& begin_call(std::string_view name, const Values& inputs, const Values& weights = {});
  // Adds a keyword argument to the innermost open call.
  RankBuilder& add_keyword_argument(std::string_view name, const Value& value);
  RankBuilder& end_call(const Values& outputs);
  RankBuilder& add_call(std::string_view name, const Values& inputs, const Values& outputs) {
    return begin_call(name, inputs).end_call(outputs);
  }
  RankBuilder& add_module(std::string_view name, const Values& inputs, const Values& weights, const Values& outputs) {
    return begin_call(name, inputs, weights).end_call(outputs);
  }
  // `name` is a module's stem, such as `Module.fc.Linear`.
  RankBuilder& add_gradient(std::string_view name, const Value& value);
  // Sets the source line of the following calls.
  RankBuilder& set_source_line(std::string_view line);

  RankDump build_dump() const;

 private:
  struct OpenCall {
    CallName name;
    std::vector<std::pair<Slot, Value>> slots;
  };
  void add_entry(const OpenCall& call);

  std::vector<OpenCall> open_calls_;
  DumpChunk chunk_{.task = "statistics", .level = "mix", .has_data = true};
  std::vector<ConstructEntry> construct_entries_;
  std::vector<CallStack> stacks_;
  std::string source_line_;
};

struct SyntheticRun {
  std::vector<RankBuilder> ranks;
  int tp = 1, pp = 1, cp = 1;
};

// Runs one work item through all analysis stages.
class SyntheticComparison {
 public:
  // If `golden` has no ranks, only the target's consistency checks run.
  SyntheticComparison(const SyntheticRun& target, const SyntheticRun& golden, int micro_batch = 0);
  SyntheticComparison(const RankBuilder& target, const RankBuilder& golden, int micro_batch = 0)
      : SyntheticComparison(SyntheticRun{{target}}, SyntheticRun{{golden}}, micro_batch) {}

  // Measures and classifies again, with `outcomes` as the results of the elementwise comparison.
  void reclassify_with_elements(const std::vector<std::pair<uint32_t, TensorOutcome>>& outcomes);
  uint32_t find_link(std::string_view node, std::string_view slot) const;
  // The slot's status and reason, such as "unjudged contained".
  std::string format_verdict(std::string_view node, std::string_view slot) const;
  // The node name of the first root cause; empty if there is none.
  std::string get_root_cause_name() const;
  const Run& get_target() const { return input.runs[target_side]; }

  Rules rules = get_default_rules();
  ComparisonInput input;
  Match match;
  Measurements measurements;
  ClassifiedWorkItem work_item;

 private:
  std::deque<Layout> layouts_;
  std::deque<std::vector<Slice>> slices_;
};

}  // namespace rankdiff::test
