#pragma once

#include <string_view>

#include "rankdiff/tensor/pickle.hpp"

namespace rankdiff {

using TensorPredicate = bool (*)(const Pickle::Value&);

// Returns the tensor that `key`, such as `model.layers.0.weight`, names in nested dictionaries, lists and tuples.
// Throws an Error that lists the first names if `key` is empty, or suggests the nearest name if `key` is unknown.
const Pickle::Value& select_tensor(const Pickle::Value& root, std::string_view key, TensorPredicate is_tensor);

}  // namespace rankdiff
