#pragma once

#include <string>
#include <vector>

#include "rankdiff/shapes/observations.hpp"

namespace rankdiff {

// Observations of an operator whose tensors differ in number or rank from its most common signature.
struct SignatureMismatch {
  ShapeObservation example;
  std::vector<int> sources;  // sorted
};

struct OperatorLaws {
  const CallSignature* signature = nullptr;  // null if only the checked run has this operator
  std::vector<Law> laws;                     // one per dimension, concatenated over all tensors
  std::vector<SignatureMismatch> signature_mismatches;
};

// Operators that have the same laws, and whose paths differ only in their indices.
struct LawRow : OperatorLaws {
  std::vector<uint32_t> operators;
  std::string path;  // as in `layers.{0-3}.mlp`
};

// Holds pointers into the ShapeObservations that it was fitted to.
struct ShapeModel {
  std::vector<LawRow> rows;              // in the order of first appearance
  std::vector<int32_t> row_by_operator;  // per operator: index into `rows`, or -1 if it has no laws
  AxisSet varied = 0;                    // axes that vary for at least one operator
};

ShapeModel fit_laws(const ShapeObservations& observations);

// Folds the paths of `operators` into one, as in `layers.{0-3}.mlp`. They must belong to the same LawRow.
std::string fold_paths(const ShapeObservations& observations, std::span<const uint32_t> operators);

// A tensor of a signature, and the offset of its first dimension in the signature's concatenated dimensions.
struct TensorPosition {
  const TensorSignature* tensor = nullptr;
  size_t first_dimension = 0;
};

template <class Visit>
void for_each_tensor(const CallSignature& signature, Visit&& visit) {
  size_t first = 0;
  for (const TensorSignature& tensor : signature) {
    visit(tensor, first);
    first += tensor.rank;
  }
}

// Returns the tensor of `signature` in `slot`. Its `tensor` is null if there is none.
TensorPosition find_tensor(const CallSignature& signature, Symbol slot);
// True if both signatures have the same slots with the same tensor ranks, in any order.
bool have_same_tensors(const CallSignature& first, const CallSignature& second);

}  // namespace rankdiff
