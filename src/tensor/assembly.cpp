#include "rankdiff/tensor/assembly.hpp"

#include <algorithm>
#include <utility>

#include "rankdiff/core/error.hpp"

namespace rankdiff {
namespace {

struct ShardRange {
  int64_t start, length;
};
// The index ranges of one dimension of the full tensor that a shard holds, in the shard's storage order.
using ShardRanges = std::vector<ShardRange>;

void append_subranges(const ShardRanges& ranges, ShardRange requested, ShardRanges& subranges) {
  int64_t offset = 0;
  for (const ShardRange& range : ranges) {
    const int64_t from = std::max(requested.start, offset);
    const int64_t to = std::min(requested.start + requested.length, offset + range.length);
    if (from < to) subranges.push_back({range.start + from - offset, to - from});
    offset += range.length;
  }
}

ShardRanges apply_shard_spec(const ShardRanges& ranges, const ShardSpec& shard_spec) {
  int64_t length = 0;
  for (const ShardRange& range : ranges) length += range.length;
  if (shard_spec.shard_count == 1 || length == 0) return ranges;
  const int64_t chunk_count =
      int64_t{shard_spec.shard_count} * (shard_spec.order == ShardSpec::Order::contiguous ? 1 : 2);
  if (length % chunk_count != 0)
    fail("a dimension of size {} cannot be split into {} equal chunks", length, chunk_count);
  const int64_t chunk_length = length / chunk_count;
  ShardRanges subranges;
  append_subranges(ranges, {shard_spec.index * chunk_length, chunk_length}, subranges);
  if (shard_spec.order == ShardSpec::Order::zigzag)
    append_subranges(ranges, {(chunk_count - 1 - shard_spec.index) * chunk_length, chunk_length}, subranges);
  if (shard_spec.order == ShardSpec::Order::halves)
    append_subranges(ranges, {(shard_spec.shard_count + shard_spec.index) * chunk_length, chunk_length}, subranges);
  return subranges;
}

int resolve_shard_dimension(const ShardSpec& shard_spec, const Extents& shape) {
  const int dimension = shard_spec.dimension + (shard_spec.dimension < 0 ? static_cast<int>(shape.size()) : 0);
  if (dimension < 0 || dimension >= std::ssize(shape) || shard_spec.index < 0 ||
      shard_spec.index >= shard_spec.shard_count) {
    fail("a shard of shape {} cannot be shard {} of {} along dimension {}", format_extents(shape), shard_spec.index,
         shard_spec.shard_count, shard_spec.dimension);
  }
  return dimension;
}

// Leaves piece.origin unchanged.
Piece narrow_dimension(Piece piece, int dimension, int64_t start, int64_t length) {
  if (piece.sketch.has_data()) {
    piece.sketch.first_element_index += start * piece.view.strides[dimension];
    piece.view.shape[dimension] = length;
  } else {
    piece.view = rankdiff::narrow_dimension(std::move(piece.view), dimension, start, length);
  }
  return piece;
}

std::vector<Piece> split_pieces_by_ranges(const std::vector<Piece>& pieces, int dimension, const ShardRanges& ranges) {
  std::vector<Piece> parts;
  for (const Piece& piece : pieces) {
    int64_t offset = 0;
    for (const ShardRange& range : ranges) {
      parts.push_back(narrow_dimension(piece, dimension, offset, range.length));
      parts.back().origin[dimension] = range.start;
      offset += range.length;
    }
  }
  return parts;
}

}  // namespace

Assembly make_assembly(const TensorView& view, int source, StoredSketch sketch) {
  return {view.shape, {{view, Extents(view.shape.size()), source, sketch}}};
}

const Piece* find_piece_at(const Assembly& assembly, const Extents& position) {
  const auto found = std::ranges::find_if(assembly.pieces, [&](const Piece& piece) {
    for (size_t d = 0; d < position.size(); ++d) {
      if (position[d] < piece.origin[d] || position[d] >= piece.origin[d] + piece.view.shape[d]) return false;
    }
    return true;
  });
  return found == assembly.pieces.end() ? nullptr : &*found;
}

Assembly narrow_dimension(const Assembly& assembly, int dimension, int64_t start, int64_t length) {
  Assembly part{assembly.shape, {}, assembly.scale, assembly.computed_dtype};
  part.shape[dimension] = length;
  for (const Piece& piece : assembly.pieces) {
    const int64_t origin = piece.origin[dimension];
    const int64_t from = std::max(start, origin), to = std::min(start + length, origin + piece.view.shape[dimension]);
    if (from >= to) continue;
    part.pieces.push_back(narrow_dimension(piece, dimension, from - origin, to - from));
    part.pieces.back().origin[dimension] = from - start;
  }
  return part;
}

Assembly select_dimensions(Assembly assembly, std::span<const int> dimensions) {
  const auto select_extents = [&](Extents& extents) {
    Extents selected(dimensions.size());
    std::ranges::transform(dimensions, selected.begin(), [&](int dimension) { return extents[dimension]; });
    extents = std::move(selected);
  };
  select_extents(assembly.shape);
  for (Piece& piece : assembly.pieces) {
    for (Extents* extents : {&piece.view.shape, &piece.view.strides, &piece.origin}) select_extents(*extents);
  }
  return assembly;
}

bool append_assembly(Assembly& assembly, Assembly part, int dimension) {
  if (assembly.shape.empty()) {
    assembly = std::move(part);
    return true;
  }
  if (part.shape.size() != assembly.shape.size()) return false;
  const int64_t length = std::exchange(part.shape[dimension], assembly.shape[dimension]);
  if (part.shape != assembly.shape) return false;
  for (Piece& piece : part.pieces) piece.origin[dimension] += assembly.shape[dimension];
  assembly.shape[dimension] += length;
  std::ranges::move(part.pieces, std::back_inserter(assembly.pieces));
  return true;
}

void add_shard(Assembly& assembly, const TensorView& shard, std::span<const ShardSpec> shard_specs, int source,
               StoredSketch sketch) {
  Assembly shard_assembly = make_assembly(shard, source, sketch);
  for (const ShardSpec& shard_spec : shard_specs)
    shard_assembly.shape[resolve_shard_dimension(shard_spec, shard.shape)] *= shard_spec.shard_count;
  if (!assembly.pieces.empty() && assembly.shape != shard_assembly.shape) {
    fail("a shard of shape {} implies the full shape {}, but the other shards imply {}", format_extents(shard.shape),
         format_extents(shard_assembly.shape), format_extents(assembly.shape));
  }
  for (int d = 0; d < std::ssize(shard.shape); ++d) {
    if (shard_assembly.shape[d] == shard.shape[d]) continue;
    ShardRanges ranges = {{0, shard_assembly.shape[d]}};
    for (const ShardSpec& shard_spec : shard_specs) {
      if (resolve_shard_dimension(shard_spec, shard.shape) == d) ranges = apply_shard_spec(ranges, shard_spec);
    }
    shard_assembly.pieces = split_pieces_by_ranges(shard_assembly.pieces, d, ranges);
  }
  assembly.shape = std::move(shard_assembly.shape);
  std::ranges::move(shard_assembly.pieces, std::back_inserter(assembly.pieces));
}

}  // namespace rankdiff
