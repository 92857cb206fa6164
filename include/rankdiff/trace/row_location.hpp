#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "rankdiff/trace/value.hpp"

namespace rankdiff {

// The values are those of `values.encoding` in docs/trace-format.md.
enum class RowEncoding : uint8_t { none, elements, sketches, sketches_with_norms };

// Where a rank's file stores a tensor's rows. It has no padding, so that equal locations intern to one symbol.
struct RowLocation {
  int64_t offset = 0;  // in bytes, from the start of the file
  // If not -1, the tensor is the rows at `offset` minus the rows at this offset.
  int64_t subtrahend_offset = -1;
  // The flattened elements that the rank holds of a parameter that data parallelism shards; otherwise -1.
  int64_t piece_begin = -1, piece_end = -1;
  RowEncoding encoding = RowEncoding::none;
  DType storage_dtype = DType::unknown;  // of the elements
  uint8_t row_dimension_count = 0;
  uint8_t sketches_per_row = 1;  // 2 if each half of a row has its own sketch
  uint32_t format_version = 2;   // of the recorder, which determines the file's name

  bool is_piece() const { return piece_begin >= 0; }
};

// Returns the symbol for Value::file. `source_offsets` are the offsets of the values from which the autograd graph
// derives this one.
Symbol intern_row_location(const RowLocation& location, std::span<const int64_t> source_offsets = {});

std::vector<int64_t> get_source_offsets(Symbol file);

// Returns nothing if `file` is empty or names a tensor file.
std::optional<RowLocation> get_row_location(Symbol file);

// The name, inside the rank's directory, of the file that `location` points into.
std::string_view get_row_file_name(const RowLocation& location);

}  // namespace rankdiff
