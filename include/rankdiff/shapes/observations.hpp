#pragma once

#include <deque>
#include <set>
#include <string>
#include <vector>

#include "rankdiff/shapes/law.hpp"
#include "rankdiff/trace/value.hpp"

// The tensor shapes observed in runs or in a profiler's table.
namespace rankdiff {

struct TensorSignature {
  Symbol slot{};
  Section section = Section::input;
  DType dtype = DType::unknown;
  uint32_t rank = 0;

  auto operator<=>(const TensorSignature&) const = default;
};

// The signature of a call: the slot, dtype and rank of each tensor, without sizes.
using CallSignature = std::vector<TensorSignature>;

// One call of a model, across all layouts and micro-batches.
struct Operator {
  std::string path;  // path of the module itself or of the enclosing module; in a table, the `op` column
  Symbol call{};     // a module's class, or an API's name; empty in a table
  bool is_module = false, backward = false, in_experts = false;
  bool in_numbered_expert = false;  // inside a numbered expert, which only one ep rank holds
};

// One observation of an operator's shapes.
struct ShapeObservation {
  const AxisSizes* layout = nullptr;
  const CallSignature* signature = nullptr;
  size_t size_offset = 0;  // offset of its concatenated dimensions in ShapeObservations::sizes
  uint32_t op = 0;
  int source = 0;  // table row number, or run index
};

// A parallel layout and sequence length. Dense layers use `dense`; experts use `etp` instead of its tp.
struct ShapeLayout {
  AxisSizes dense = {1, 1, 1, 1};
  int64_t etp = 1;

  AxisSizes get_axis_sizes(bool in_experts) const {
    return {in_experts ? etp : dense[0], dense[1], dense[2], dense[3]};
  }
};

struct ShapeSource {
  std::string path;
  std::string description;   // a run's layout and step, or a table's row count
  ShapeLayout shape_layout;  // for a table, the layout of its first row
};

class ShapeObservations {
 public:
  ShapeObservations() = default;
  ShapeObservations(ShapeObservations&&) noexcept = default;
  ShapeObservations(const ShapeObservations&) = delete;  // a copy would point into the original
  ShapeObservations& operator=(const ShapeObservations&) = delete;

  // Interns a value: equal values get the same address, which is valid for the lifetime of this object.
  const AxisSizes* intern_value(const AxisSizes& layout) { return &*layouts_.insert(layout).first; }
  const CallSignature* intern_value(const CallSignature& signature) { return &*signatures_.insert(signature).first; }

  std::span<const int64_t> get_sizes(const ShapeObservation& observation) const {
    size_t count = 0;
    for (const TensorSignature& tensor : *observation.signature) count += tensor.rank;
    return std::span(sizes).subspan(observation.size_offset, count);
  }

  std::deque<Operator> operators;
  std::vector<ShapeObservation> fitted, checked;
  std::vector<int64_t> sizes;
  std::vector<ShapeSource> sources;  // if has_check, the last one is the checked source
  std::vector<std::string> notes;
  bool is_table = false, has_check = false, has_lengths = false;
  DType table_dtype = DType::unknown;

 private:
  std::set<AxisSizes> layouts_;
  std::set<CallSignature> signatures_;
};

}  // namespace rankdiff
