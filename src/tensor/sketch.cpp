#include "rankdiff/tensor/sketch.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "rankdiff/tensor/widen.hpp"

namespace rankdiff {
namespace {

constexpr int angle_count = sketch_angle_count;

// Calls visit(offset) for each position in the dimensions [begin, end), in row-major order.
template <class Visit>
void for_each_offset(const TensorView& view, size_t begin, size_t end, int64_t offset, Visit&& visit) {
  if (begin == end) return visit(offset);
  for (int64_t i = 0; i < view.shape[begin]; ++i)
    for_each_offset(view, begin + 1, end, offset + i * view.strides[begin], visit);
}

class Sketcher {
 public:
  Sketcher(const Assembly& tensor, int row_dimension_count, SketchBuffers& buffers)
      : tensor_(tensor),
        row_dimension_count_(row_dimension_count),
        strides_(get_row_major_strides(tensor.shape)),
        buffers_(buffers) {}

  std::optional<Assembly> sketch_pieces() {
    Assembly assembly{make_sketch_extents(tensor_.shape, sketch_width), {}, tensor_.scale};
    for (const Piece& piece : tensor_.pieces) {
      if (is_complex(piece.view.dtype) || (piece.sketch.has_data() && !covers_complete_parts(piece)))
        return std::nullopt;
      if (!piece.sketch.has_data()) assembly.pieces.push_back(sketch_elements(piece));
      const int64_t length = piece.sketch.has_data() ? piece.sketch.column_count / piece.sketch.part_count : 0;
      for (int64_t column = 0; length > 0 && column < count_columns(piece); column += length)
        assembly.pieces.push_back(load_stored_sketch(piece, column));
    }
    return assembly;
  }

 private:
  Extents make_sketch_extents(Extents extents, int64_t last) const {
    extents.resize(row_dimension_count_);
    extents.push_back(last);
    return extents;
  }

  int64_t count_columns(const Piece& piece) const {
    return std::accumulate(piece.view.shape.begin() + row_dimension_count_, piece.view.shape.end(), int64_t{1},
                           std::multiplies());
  }
  int64_t get_first_column(const Piece& piece) const {
    return std::inner_product(piece.origin.begin() + row_dimension_count_, piece.origin.end(),
                              strides_.begin() + row_dimension_count_, int64_t{0});
  }

  bool covers_complete_parts(const Piece& piece) const {
    const StoredSketch& sketch = piece.sketch;
    for (int d = 0; d < std::ssize(strides_); ++d) {
      const bool fits = d < row_dimension_count_ ? piece.view.strides[d] % sketch.column_count == 0
                                                 : piece.view.strides[d] == strides_[d];
      if ((piece.view.shape[d] > 1 && !fits) || (d > row_dimension_count_ && piece.view.shape[d] != tensor_.shape[d]))
        return false;
    }
    const int64_t length = sketch.column_count / sketch.part_count,
                  start = sketch.first_element_index % sketch.column_count;
    return start % length == 0 && count_columns(piece) % length == 0 &&
           start + count_columns(piece) <= sketch.column_count;
  }

  // Allocates zeroed sketches for the rows of `piece`. Returns them as a piece, with a writable pointer to its data.
  std::pair<Piece, double*> allocate_sketch_piece(const Piece& piece) {
    const Extents shape = make_sketch_extents(piece.view.shape, sketch_width);
    double* data = buffers_.emplace_back(count_elements(shape)).data();
    return {{{DType::float64, shape, get_row_major_strides(shape), reinterpret_cast<const char*>(data)},
             make_sketch_extents(piece.origin, 0),
             piece.source},
            data};
  }

  Piece load_stored_sketch(const Piece& piece, int64_t column) {
    const StoredSketch& sketch = piece.sketch;
    const int64_t length = sketch.column_count / sketch.part_count;
    TensorView stored{DType::float32, make_sketch_extents(piece.view.shape, sketch_width),
                      make_sketch_extents(piece.view.strides, 1),
                      sketch.data + (sketch.first_element_index + column) / length * sketch_width * sizeof(float),
                      piece.view.byte_swapped};
    for (int d = 0; d < row_dimension_count_; ++d) stored.strides[d] = stored.strides[d] / length * sketch_width;
    if (get_first_column(piece) + column == 0)
      return {std::move(stored), make_sketch_extents(piece.origin, 0), piece.source};
    const Sketch rotation = get_column_rotation(get_first_column(piece) + column);
    std::pair<Piece, double*> rotated = allocate_sketch_piece(piece);
    for_each_offset(stored, 0, row_dimension_count_, 0, [&](int64_t offset) {
      Sketch local_sketch{};
      widen_row(stored, stored.data + offset * sizeof(float), sketch_width, local_sketch.data());
      add_rotated_sketch(local_sketch, rotation, std::exchange(rotated.second, rotated.second + sketch_width));
    });
    return std::move(rotated.first);
  }

  Piece sketch_elements(const Piece& piece) {
    const TensorView& view = piece.view;
    const size_t last = view.shape.size() - 1;
    std::vector<double> values(view.shape[last]);
    while (rotations_.size() < values.size()) rotations_.push_back(get_column_rotation(std::ssize(rotations_)));
    // A row may span several dimensions. It is then read in segments along the last one, each with its own rotation.
    std::vector<Sketch> segment_rotations;
    for_each_offset({.shape = view.shape, .strides = strides_}, row_dimension_count_, last, get_first_column(piece),
                    [&](int64_t column) { segment_rotations.push_back(get_column_rotation(column)); });
    std::pair<Piece, double*> sketched = allocate_sketch_piece(piece);
    size_t segment_index = 0;
    for_each_offset(view, 0, last, 0, [&](int64_t offset) {
      widen_row(view, view.data + offset * get_size_bytes(view.dtype), view.shape[last], values.data());
      Sketch local_sketch{};
      for (size_t j = 0; j < values.size(); ++j) {
#pragma GCC unroll 8
        for (int k = 0; k < sketch_width; ++k) local_sketch[k] += values[j] * rotations_[j][k];
      }
      add_rotated_sketch(local_sketch, segment_rotations[segment_index % segment_rotations.size()],
                         sketched.second + segment_index / segment_rotations.size() * sketch_width);
      ++segment_index;
    });
    return std::move(sketched.first);
  }

  const Assembly& tensor_;
  const int row_dimension_count_;
  const Extents strides_;
  SketchBuffers& buffers_;
  std::vector<Sketch> rotations_;
};

}  // namespace

std::optional<int> count_row_dimensions(const Assembly& tensor) {
  std::optional<int> min_dimension_count;
  for (const Piece& piece : tensor.pieces) {
    if (!piece.sketch.has_data()) continue;
    int dimension_count = 0;
    while (dimension_count + 1 < std::ssize(tensor.shape) &&
           (piece.view.shape[dimension_count] == 1 || piece.view.strides[dimension_count] >= piece.sketch.column_count))
      ++dimension_count;
    min_dimension_count = std::min(min_dimension_count.value_or(dimension_count), dimension_count);
  }
  return min_dimension_count;
}

std::optional<Assembly> sketch_rows(const Assembly& tensor, int row_dimension_count, SketchBuffers& buffers) {
  return Sketcher(tensor, row_dimension_count, buffers).sketch_pieces();
}

void estimate_from_sketches(TensorMetrics& metrics, double golden_norm) {
  metrics.euclidean_distance /= std::sqrt(angle_count);
  const double sketched_norm = metrics.golden_norm;
  metrics.golden_norm = std::isfinite(golden_norm) ? golden_norm : sketched_norm / std::sqrt(angle_count);
  const auto to_relative_error = [&](double distance) { return distance == 0 ? 0 : distance / metrics.golden_norm; };
  metrics.relative_l2 = to_relative_error(metrics.euclidean_distance);
  metrics.baseline_relative_l2 =
      to_relative_error(metrics.baseline_relative_l2 * sketched_norm / std::sqrt(angle_count));
  for (SourceError& source : metrics.sources) {
    source.squared_error /= angle_count;
    source.squared_golden = metrics.golden_norm * metrics.golden_norm * static_cast<double>(source.element_count) /
                            static_cast<double>(metrics.element_count);
  }
}

}  // namespace rankdiff
