#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "rankdiff/tensor/assembly.hpp"

namespace rankdiff {

// A rectangular region in which, for each of several assemblies, the same pieces cover every element. Elements are
// indexed in row-major order. Adjacent dimensions are fused where all strides allow it, to make the rows long.
struct Patch {
  struct Side {
    std::vector<TensorView> terms;  // views with the patch's shape, whose sum is this side's value
    std::vector<int> sources;       // the distinct Piece::source values of the terms
    double scale = 1;
  };
  Extents shape;  // at least one dimension, and none of size 0
  std::vector<Side> sides;
  int64_t first_flat_index = 0;
  Extents flat_strides;

  // Returns the offset, in elements, of `element_index` from the patch's first element under `strides`.
  int64_t get_offset(int64_t element_index, const Extents& strides) const;
  const char* get_address(int64_t element_index, const TensorView& term) const {
    return term.data + get_offset(element_index, term.strides) * get_size_bytes(term.dtype);
  }
  // Converts an index in the patch to the row-major index in the full tensor.
  int64_t get_flat_index(int64_t element_index) const {
    return first_flat_index + get_offset(element_index, flat_strides);
  }

  // Splits the elements [begin, end) at row boundaries, and calls visit(first_index, count) for each segment.
  template <class Visit>
  void for_each_row(int64_t begin, int64_t end, Visit visit) const {
    const int64_t length = shape.back();
    for (int64_t row_end = begin - begin % length + length; begin < end; begin = row_end, row_end += length) {
      visit(begin, std::min(row_end, end) - begin);
    }
  }
};

// Several assemblies of the same shape, partitioned into patches at the edges of all their pieces.
struct Overlay {
  // If any piece is complex, an extra last dimension of size 2 holds the real and the imaginary part.
  Extents shape;
  std::vector<Patch> patches;
};

// Throws if the shapes differ, or if a piece lies outside its assembly.
Overlay make_overlay(std::span<const Assembly* const> assemblies);

struct PatchElement {
  const Patch* patch;
  int64_t element_index;
};

// The inverse of Patch::get_flat_index.
PatchElement locate_element(const Overlay& overlay, int64_t flat_index);

}  // namespace rankdiff
