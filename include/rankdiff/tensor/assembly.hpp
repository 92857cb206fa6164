#pragma once

#include <optional>
#include <span>
#include <vector>

#include "rankdiff/tensor/view.hpp"

namespace rankdiff {

// The sketch that a recording stores in place of a tensor's elements. sketch.hpp defines it.
struct StoredSketch {
  const char* data = nullptr;
  int64_t column_count = 0;         // per row of the sketched tensor
  int part_count = 0;               // each row is split into this many equal parts, with one sketch per part
  int64_t first_element_index = 0;  // row-major index, in the sketched tensor, of the piece's first element

  bool has_data() const { return data != nullptr; }
};

// A rectangular region of an assembly, starting at the position `origin`.
struct Piece {
  TensorView view;
  Extents origin;
  int source = 0;       // small consecutive id of the data's source, such as the rank that held it
  StoredSketch sketch;  // if it has data, then view.data is null
};

// A full tensor that is assembled from views without copying. Each element is `scale` times the sum of the pieces that
// cover it: partial sums overlap, and an element that no piece covers is zero.
struct Assembly {
  Extents shape;
  std::vector<Piece> pieces;
  double scale = 1;
  // The dtype of the computation, if it differs from the stored dtype: .npy files store bf16 and fp8 as fp32.
  std::optional<DType> computed_dtype;

  DType get_dtype() const {
    return computed_dtype.value_or(pieces.empty() ? DType::unknown : pieces.front().view.dtype);
  }
};

// Specifies which part of one dimension a shard holds.
struct ShardSpec {
  // zigzag and halves divide the dimension into 2 * shard_count chunks, and each shard holds two of them.
  enum class Order {
    contiguous,
    zigzag,  // chunks `index` and 2 * shard_count - 1 - index, as in context parallelism
    halves,  // chunks `index` and shard_count + index, as in gated linear layers
  };
  int dimension = 0;  // a negative value counts from the last dimension
  int shard_count = 1;
  int index = 0;
  Order order = Order::contiguous;
};

Assembly make_assembly(const TensorView& view, int source = 0, StoredSketch sketch = {});

// Returns the first piece that covers `position`, or null.
const Piece* find_piece_at(const Assembly& assembly, const Extents& position);

// Returns the indices [start, start + length) of `dimension`, like torch.narrow.
Assembly narrow_dimension(const Assembly& assembly, int dimension, int64_t start, int64_t length);
// Keeps only `dimensions`, in the given order. All other dimensions must have size 1.
Assembly select_dimensions(Assembly assembly, std::span<const int> dimensions);
// Concatenates `part` to `assembly`, which may be empty, along `dimension`. Returns false and changes nothing if their
// other dimensions differ.
bool append_assembly(Assembly& assembly, Assembly part, int dimension);

// Adds `shard` to `assembly` at the position that `shard_specs` give. They are ordered outermost first, and several may
// split the same dimension. The first shard sets the assembly's shape. Throws, and changes nothing, if a later shard
// implies another shape or if a dimension is not divisible by its chunk count.
void add_shard(Assembly& assembly, const TensorView& shard, std::span<const ShardSpec> shard_specs, int source,
               StoredSketch sketch = {});

}  // namespace rankdiff
