#include "rankdiff/shapes/model.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "rankdiff/core/parallel.hpp"
#include "shapes/fold.hpp"

namespace rankdiff {
namespace {

using ObservationGroup = std::span<const ShapeObservation* const>;

// Returns the signature observed under the most layouts. Ties go to the first one.
const CallSignature* find_common_signature(ObservationGroup group) {
  const CallSignature* common_signature = group[0]->signature;
  if (std::ranges::all_of(
          group, [&](const ShapeObservation* observation) { return observation->signature == common_signature; }))
    return common_signature;
  std::map<const CallSignature*, std::set<const AxisSizes*>> layouts;
  for (const ShapeObservation* observation : group) layouts[observation->signature].insert(observation->layout);
  for (const ShapeObservation* observation : group) {
    if (layouts[observation->signature].size() > layouts[common_signature].size())
      common_signature = observation->signature;
  }
  return common_signature;
}

std::vector<SignatureMismatch> find_signature_mismatches(ObservationGroup group,
                                                         const CallSignature& common_signature) {
  std::vector<SignatureMismatch> signature_mismatches;
  for (const ShapeObservation* observation : group) {
    if (!have_same_tensors(*observation->signature, common_signature))
      signature_mismatches.push_back({*observation, {observation->source}});
  }
  merge_signature_mismatches(signature_mismatches);
  return signature_mismatches;
}

class LawFitter {
 public:
  explicit LawFitter(const ShapeObservations& observations) : observations_(observations) {}

  void fit_operator(ObservationGroup group, OperatorLaws& fitted) {
    if (group.empty()) return;
    fitted.signature = find_common_signature(group);
    fitted.signature_mismatches = find_signature_mismatches(group, *fitted.signature);
    fitted.laws.reserve(std::transform_reduce(fitted.signature->begin(), fitted.signature->end(), size_t{0},
                                              std::plus(), [](const TensorSignature& tensor) { return tensor.rank; }));
    for_each_tensor(*fitted.signature, [&](const TensorSignature& tensor, size_t first) {
      collect_shapes(group, *fitted.signature, {&tensor, first});
      for (size_t dimension = 0; dimension < tensor.rank; ++dimension) {
        samples_.clear();
        for (const auto& [sizes, layout] : shapes_) samples_.push_back({sizes[dimension], layout});
        fitted.laws.push_back(fit_law(samples_));
      }
    });
  }

 private:
  // Collects the observed shapes of one tensor. In runs, tensors are named, so observations with another signature
  // also contribute. In a table, tensors have only positions, so those observations are skipped.
  void collect_shapes(ObservationGroup group, const CallSignature& common_signature, TensorPosition requested) {
    shapes_.clear();
    for (const ShapeObservation* observation : group) {
      if (observations_.is_table && observation->signature != &common_signature) continue;
      const TensorPosition position = observation->signature == &common_signature
                                          ? requested
                                          : find_tensor(*observation->signature, requested.tensor->slot);
      if (position.tensor != nullptr && position.tensor->rank == requested.tensor->rank)
        shapes_.emplace_back(observations_.sizes.data() + observation->size_offset + position.first_dimension,
                             observation->layout);
    }
  }

  const ShapeObservations& observations_;
  std::vector<std::pair<const int64_t*, const AxisSizes*>> shapes_;
  std::vector<DimensionSample> samples_;
};

}  // namespace

TensorPosition find_tensor(const CallSignature& signature, Symbol slot) {
  size_t first = 0;
  for (const TensorSignature& tensor : signature) {
    if (tensor.slot == slot) return {&tensor, first};
    first += tensor.rank;
  }
  return {};
}

bool have_same_tensors(const CallSignature& first, const CallSignature& second) {
  return &first == &second ||
         std::ranges::is_permutation(first, second, [](const TensorSignature& a, const TensorSignature& b) {
           return a.slot == b.slot && a.rank == b.rank;
         });
}

ShapeModel fit_laws(const ShapeObservations& observations) {
  const size_t operator_count = observations.operators.size();
  std::vector<size_t> starts(operator_count + 2);
  for (const ShapeObservation& observation : observations.fitted) ++starts[observation.op + 2];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<const ShapeObservation*> by_operator(observations.fitted.size());
  for (const ShapeObservation& observation : observations.fitted)
    by_operator[starts[observation.op + 1]++] = &observation;

  constexpr size_t batch_size = 2048;
  std::vector<LawRow> rows(operator_count);
  for_each_index((operator_count + batch_size - 1) / batch_size, [&](size_t index) {
    LawFitter fitter(observations);
    for (size_t op = index * batch_size; op < std::min(operator_count, (index + 1) * batch_size); ++op)
      fitter.fit_operator(ObservationGroup(by_operator).subspan(starts[op], starts[op + 1] - starts[op]), rows[op]);
  });
  ShapeModel model = fold_operators(observations, std::move(rows));
  for (const LawRow& row : model.rows) {
    for (const Law& law : row.laws) model.varied |= law.varied;
  }
  return model;
}

}  // namespace rankdiff
