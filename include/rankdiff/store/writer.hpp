#pragma once

#include <memory>
#include <span>

#include "rankdiff/analysis/result/summary.hpp"
#include "rankdiff/core/output_file.hpp"
#include "rankdiff/store/schema.hpp"

namespace rankdiff {

// `/strings` and `/stacks` are written as the two columns of an additional table with this index.
inline constexpr uint32_t texts_table = table_count;

// The metadata of one chunk, for the file's chunk index.
struct ChunkEntry {
  uint32_t table_index = 0, column_index = 0;
  uint64_t element_bytes = 0, first_row = 0;
  uint64_t dataset_row_count = 0;  // rows so far; a count below one full chunk is the final count
  uint64_t byte_count = 0;
};

// Writes the root process's part of a result file: the HDF5 structure, the chunk index and the summary. Each chunk is
// written by the process that encoded it. The caller commits the file.
class ResultWriter {
 public:
  explicit ResultWriter(const OutputFile& output_file);
  ~ResultWriter();

  const OutputFile& get_file() const { return file_; }
  // Allocates file space for `chunks`, and returns the offsets at which process `writer_rank` must write them.
  std::vector<uint64_t> reserve_chunks(std::span<const ChunkEntry> chunks, int writer_rank);
  void finish_file(const Summary& summary);

 private:
  class State;
  const OutputFile& file_;
  std::unique_ptr<State> state_;
};

}  // namespace rankdiff
