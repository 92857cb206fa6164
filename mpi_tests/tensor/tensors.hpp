#pragma once

#include <gmock/gmock.h>

#include <random>
#include <vector>

#include "rankdiff/core/error.hpp"
#include "rankdiff/tensor/assembly.hpp"

namespace rankdiff::test {

template <class Element>
TensorView make_view(const std::vector<Element>& elements, DType dtype, Extents shape = {-1}) {
  if (shape == Extents{-1}) shape = {std::ssize(elements)};
  return {dtype, shape, get_row_major_strides(shape), reinterpret_cast<const char*>(elements.data())};
}

inline Assembly make_float_tensor(const std::vector<float>& elements, const Extents& shape = {-1}) {
  return make_assembly(make_view(elements, DType::float32, shape));
}

inline std::vector<float> generate_normal_numbers(size_t count, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  std::vector<float> numbers(count);
  for (float& number : numbers) number = normal(generator);
  return numbers;
}

// Matches a callable that throws an Error whose message contains all of `substrings`.
auto throws_error_containing(const auto&... substrings) {
  return testing::ThrowsMessage<Error>(testing::AllOf(testing::HasSubstr(substrings)...));
}

inline auto is_close_to(double expected, double relative_tolerance = 1e-12) {
  return testing::DoubleNear(expected, std::abs(expected) * relative_tolerance);
}

}  // namespace rankdiff::test
