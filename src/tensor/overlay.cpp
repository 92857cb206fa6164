#include "rankdiff/tensor/overlay.hpp"

#include "rankdiff/core/error.hpp"

namespace rankdiff {
namespace {

struct SidePiece {
  Piece piece;
  size_t side;
};

bool is_complex_piece(const SidePiece& side_piece) { return is_complex(side_piece.piece.view.dtype); }

void check_piece_bounds(const Piece& piece, const Extents& shape) {
  bool is_inside = piece.view.shape.size() == shape.size() && piece.origin.size() == shape.size();
  for (size_t d = 0; is_inside && d < shape.size(); ++d) {
    is_inside = piece.origin[d] >= 0 && piece.origin[d] + piece.view.shape[d] <= shape[d];
  }
  if (!is_inside) {
    fail("a shard of shape {} at position {} lies outside the full tensor of shape {}",
         format_extents(piece.view.shape), format_extents(piece.origin), format_extents(shape));
  }
}

// A real-valued piece covers only the real parts, so its imaginary parts are zero.
void add_complex_dimension(SidePiece& side_piece) {
  TensorView& view = side_piece.piece.view;
  const int64_t component_count = is_complex_piece(side_piece) ? 2 : 1;
  if (component_count == 2) view.dtype = view.dtype == DType::complex64 ? DType::float32 : DType::float64;
  for (int64_t& stride : view.strides) stride *= component_count;
  view.shape.push_back(component_count);
  view.strides.push_back(1);
  side_piece.piece.origin.push_back(0);
}

void fuse_dimensions(Patch& patch) {
  std::vector<Extents*> all_strides = {&patch.flat_strides};
  for (Patch::Side& side : patch.sides) {
    for (TensorView& term : side.terms) all_strides.push_back(&term.strides);
  }
  Extents& shape = patch.shape;
  size_t fused_count = 0;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] == 1) continue;
    const auto is_contiguous = [&](const Extents* strides) {
      return (*strides)[fused_count - 1] == (*strides)[d] * shape[d];
    };
    if (fused_count > 0 && std::ranges::all_of(all_strides, is_contiguous)) {
      shape[fused_count - 1] *= shape[d];
    } else {
      shape[fused_count++] = shape[d];
    }
    for (Extents* strides : all_strides) (*strides)[fused_count - 1] = (*strides)[d];
  }
  all_strides.push_back(&shape);
  for (Extents* extents : all_strides) {
    extents->resize(fused_count);
    if (fused_count == 0) extents->push_back(1);
  }
  for (Patch::Side& side : patch.sides) {
    for (TensorView& term : side.terms) term.shape = shape;
  }
}

// Partitions the tensor into patches at the edges of the pieces, recursing over the dimensions.
class PatchPartitioner {
 public:
  PatchPartitioner(std::span<const Assembly* const> assemblies, Overlay& overlay)
      : assemblies_(assemblies),
        overlay_(overlay),
        region_origin_(overlay.shape.size()),
        region_shape_(overlay.shape) {}

  void partition_dimension(size_t dimension, std::vector<const SidePiece*> covering_pieces) {
    if (dimension == region_shape_.size()) return add_patch(covering_pieces);
    const auto get_start = [&](const SidePiece* side_piece) { return side_piece->piece.origin[dimension]; };
    const auto get_end = [&](const SidePiece* side_piece) {
      return get_start(side_piece) + side_piece->piece.view.shape[dimension];
    };
    std::ranges::stable_sort(covering_pieces, {}, get_start);
    std::vector<const SidePiece*> active_pieces;
    auto next = covering_pieces.begin();
    for (int64_t start = 0, end = 0; start < overlay_.shape[dimension]; start = end) {
      std::erase_if(active_pieces, [&](const SidePiece* side_piece) { return get_end(side_piece) <= start; });
      for (; next != covering_pieces.end() && get_start(*next) <= start; ++next) active_pieces.push_back(*next);
      end = next != covering_pieces.end() ? get_start(*next) : overlay_.shape[dimension];
      for (const SidePiece* side_piece : active_pieces) end = std::min(end, get_end(side_piece));
      region_origin_[dimension] = start;
      region_shape_[dimension] = end - start;
      partition_dimension(dimension + 1, active_pieces);
    }
  }

 private:
  void add_patch(const std::vector<const SidePiece*>& covering_pieces) {
    Patch patch{.shape = region_shape_, .flat_strides = get_row_major_strides(overlay_.shape)};
    for (size_t d = 0; d < region_shape_.size(); ++d)
      patch.first_flat_index += region_origin_[d] * patch.flat_strides[d];
    for (const Assembly* assembly : assemblies_) patch.sides.push_back({.scale = assembly->scale});
    for (const SidePiece* side_piece : covering_pieces) {
      const Piece& piece = side_piece->piece;
      TensorView term = piece.view;
      for (int d = 0; d < std::ssize(region_shape_); ++d)
        term = narrow_dimension(std::move(term), d, region_origin_[d] - piece.origin[d], region_shape_[d]);
      Patch::Side& side = patch.sides[side_piece->side];
      side.terms.push_back(std::move(term));
      if (!std::ranges::contains(side.sources, piece.source)) side.sources.push_back(piece.source);
    }
    fuse_dimensions(patch);
    overlay_.patches.push_back(std::move(patch));
  }

  std::span<const Assembly* const> assemblies_;
  Overlay& overlay_;
  Extents region_origin_, region_shape_;
};

}  // namespace

int64_t Patch::get_offset(int64_t element_index, const Extents& strides) const {
  int64_t total = 0;
  for (size_t d = shape.size() - 1; d > 0; element_index /= shape[d--]) total += element_index % shape[d] * strides[d];
  return total + element_index * strides[0];
}

Overlay make_overlay(std::span<const Assembly* const> assemblies) {
  Overlay overlay{assemblies.front()->shape};
  std::vector<SidePiece> pieces;
  for (size_t side = 0; side < assemblies.size(); ++side) {
    if (assemblies[side]->shape != overlay.shape) {
      fail("the tensor shapes differ: {} and {}", format_extents(overlay.shape),
           format_extents(assemblies[side]->shape));
    }
    for (const Piece& piece : assemblies[side]->pieces) {
      check_piece_bounds(piece, overlay.shape);
      pieces.push_back({piece, side});
    }
  }
  if (std::ranges::any_of(pieces, is_complex_piece)) {
    std::ranges::for_each(pieces, add_complex_dimension);
    overlay.shape.push_back(2);
  }
  std::vector<const SidePiece*> covering_pieces;
  for (const SidePiece& side_piece : pieces) {
    if (count_elements(side_piece.piece.view.shape) > 0) covering_pieces.push_back(&side_piece);
  }
  PatchPartitioner(assemblies, overlay).partition_dimension(0, covering_pieces);
  return overlay;
}

PatchElement locate_element(const Overlay& overlay, int64_t flat_index) {
  for (const Patch& patch : overlay.patches) {
    int64_t remaining_offset = flat_index - patch.first_flat_index, element_index = 0;
    for (size_t d = 0; d < patch.shape.size() && remaining_offset >= 0; ++d) {
      const int64_t steps = std::min(remaining_offset / patch.flat_strides[d], patch.shape[d] - 1);
      element_index = element_index * patch.shape[d] + steps;
      remaining_offset -= steps * patch.flat_strides[d];
    }
    if (remaining_offset == 0) return {&patch, element_index};
  }
  fail("flat index {1} is out of range for a tensor of shape {0}", format_extents(overlay.shape), flat_index);
}

}  // namespace rankdiff
