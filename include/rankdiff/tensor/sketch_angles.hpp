#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>

// The recorder's kernel includes this header and links no layer, so everything here is inline.
namespace rankdiff {

// The sketch of a row x is sum(x[j] * exp(i * theta * j)) for four angles theta, stored as the four real parts and then
// the four imaginary parts. It is linear: rotating each shard's sketch by theta times the shard's first column, and
// adding the results, gives the sketch of the full row.
inline constexpr int sketch_angle_count = 4, sketch_width = 2 * sketch_angle_count;

// The angles theta, in units of 2 * pi / 2^32. They must equal TURNS in the recorder's value_format.py.
inline constexpr std::array<uint32_t, sketch_angle_count> sketch_angle_turns = {0x12318008, 0x298B075B, 0xBB67AE86,
                                                                                0x9E3779B9};

using Sketch = std::array<double, sketch_width>;

// Returns the sketch of a row whose only nonzero element is a 1 in `column`.
inline Sketch get_column_rotation(int64_t column) {
  Sketch rotation{};
  for (int k = 0; k < sketch_angle_count; ++k) {
    const uint32_t turns = static_cast<uint32_t>(column) * sketch_angle_turns[k];
    const double angle = turns * (2 * std::numbers::pi / 0x1p32);
    rotation[k] = std::cos(angle);
    rotation[sketch_angle_count + k] = std::sin(angle);
  }
  return rotation;
}

// Adds to `sum` the sketch that a row has after its columns are shifted by the column of `rotation`.
inline void add_rotated_sketch(const Sketch& sketch, const Sketch& rotation, double* sum) {
  for (int real = 0; real < sketch_angle_count; ++real) {
    const int imaginary = sketch_angle_count + real;
    sum[real] += sketch[real] * rotation[real] - sketch[imaginary] * rotation[imaginary];
    sum[imaginary] += sketch[real] * rotation[imaginary] + sketch[imaginary] * rotation[real];
  }
}

}  // namespace rankdiff
