#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "rankdiff/store/schema.hpp"

// Encodes chunks in the format of HDF5's shuffle, deflate and Fletcher-32 filters, so that any HDF5 reader can verify
// and decode them. Unlike the library's own filters, these functions are fast, need no open file, and are thread-safe.
namespace rankdiff {

struct ChunkFormat {
  uint64_t element_bytes = 1;
  bool is_shuffled = false;
  // Level 0 adds zlib framing without compression. The framing is needed because Fletcher-32 accepts an all-zero chunk.
  int deflate_level = 1;

  static ChunkFormat for_column(const Column& column);
  static ChunkFormat for_texts(uint64_t max_text_bytes) { return {max_text_bytes}; }

  // Returns the row count of a full chunk. A dataset with fewer rows is stored as one chunk of its own size.
  uint64_t get_full_row_count() const;
};

// The row count of a full chunk, which is the same for every column.
inline constexpr uint64_t rows_per_chunk = 1 << 14;

std::string encode_chunk(std::string_view elements, const ChunkFormat& chunk_format);
// Returns the size of encode_chunk's output for `byte_count` bytes at level 0, where it does not depend on the data.
uint64_t get_framed_size(uint64_t byte_count);
// Does not validate `chunk`, which must be the output of encode_chunk for `row_count` elements.
std::string decode_chunk(std::string_view chunk, const ChunkFormat& chunk_format, uint64_t row_count);

uint32_t compute_crc32(std::string_view bytes);

}  // namespace rankdiff
