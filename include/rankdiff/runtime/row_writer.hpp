#pragma once

#include <map>

#include "rankdiff/runtime/chunk_sink.hpp"
#include "rankdiff/runtime/string_table.hpp"

namespace rankdiff {

// Encodes the rows of all processes into the result's chunks. The process that produced a chunk's first row compresses
// and writes it, so a process only sends the rows that precede its first chunk boundary.
class RowWriter {
 public:
  // Collective. Only the root passes a `writer`, which it finishes afterwards.
  RowWriter(ResultWriter* writer, Cluster& cluster, Monitor& monitor);

  // Collective. Appends the blocks of all processes in process order. Returns the row of the first node of each of this
  // process's blocks.
  std::vector<int64_t> append_blocks(std::vector<ColumnBlock> local_blocks);
  // Root only.
  void amend_row(const NodeAmendment& amendment) { amendments_[amendment.row] = amendment; }
  // Collective.
  void finish_writing();

 private:
  using RowCounts = std::array<uint64_t, table_count>;
  // Consecutive rows of one table, with the row and string indices of the result file.
  struct RowRange {
    uint32_t table = 0;
    uint64_t first_row = 0;
    ColumnTable columns;

    void visit_fields(auto& visit) { visit(table, first_row, columns); }
    uint64_t get_end_row() const { return first_row + columns.row_count; }
  };
  struct TableState {
    uint64_t row_count = 0;
    uint64_t encoded_rows = 0;     // a whole number of chunks
    std::vector<int> owners;       // the owning process of each chunk after those
    std::vector<RowRange> pieces;  // on this process, in row order
  };

  RowCounts allocate_rows(std::span<const ColumnBlock> local_blocks);
  void send_to_owners(std::vector<RowRange> local_pieces);
  std::vector<ChunkEntry> extract_chunks(bool include_partial);
  std::string encode_entry(const ChunkEntry& entry) const;
  void write_rows(bool include_partial);
  void apply_amendments();
  void encode_texts(uint32_t list, std::vector<Chunk>& output) const;

  Cluster& cluster_;
  Monitor& monitor_;
  ChunkSink sink_;
  StringTable string_table_;
  std::array<TableState, table_count> tables_;
  // The chunks of amendable columns, which are written last. They compress to almost nothing.
  std::vector<Chunk> amendable_chunks_;
  std::map<int64_t, NodeAmendment> amendments_;
};

}  // namespace rankdiff
