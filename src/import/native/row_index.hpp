#pragma once

#include <span>
#include <string_view>

#include "rankdiff/core/hash.hpp"
#include "rankdiff/trace/row_location.hpp"

namespace rankdiff {

// Returns how many leading dimensions count the rows of a tensor, by the rule of docs/trace-format.md.
uint8_t get_default_row_dimension_count(size_t dimension_count, bool is_parameter_shaped);

// Validates and hashes the rows that a rank's values point to.
class RowIndex {
 public:
  // The rows lie in the bytes of `file` from `begin` to `end`.
  RowIndex(std::string_view file, size_t begin, size_t end);

  // Returns a hash of the rows of a tensor of `shape`. Throws Error if `location` does not fit the shape or the file.
  uint64_t hash_rows(const RowLocation& location, std::span<const int64_t> shape);

 private:
  std::string_view file_;
  int64_t begin_, end_;
  int64_t remaining_bytes_;             // bounds the time that overlapping ranges can take
  FlatMap<uint64_t, uint64_t> hashes_;  // by offset and size
};

}  // namespace rankdiff
