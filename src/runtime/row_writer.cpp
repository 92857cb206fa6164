#include "rankdiff/runtime/row_writer.hpp"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/runtime/list_exchange.hpp"
#include "rankdiff/store/chunk.hpp"

namespace rankdiff {
namespace {

const Column& get_chunk_column(const ChunkEntry& entry) {
  return get_schemas()[entry.table_index].columns[entry.column_index];
}

bool is_compressed(const ChunkEntry& entry) {
  return ChunkFormat::for_column(get_chunk_column(entry)).deflate_level > 0;
}

uint64_t get_chunk_row_count(const ChunkEntry& entry) { return std::min(rows_per_chunk, entry.dataset_row_count); }

// Escapes a string that contains NUL, which would terminate it in the file.
std::string to_stored_text(Symbol symbol) {
  const std::string_view text = get_text(symbol);
  return text.contains('\0') ? escape_control_characters(text) : std::string(text);
}

}  // namespace

RowWriter::RowWriter(ResultWriter* writer, Cluster& cluster, Monitor& monitor)
    : cluster_(cluster), monitor_(monitor), sink_(writer, cluster, monitor) {}

std::vector<int64_t> RowWriter::append_blocks(std::vector<ColumnBlock> local_blocks) {
  monitor_.enter_phase(Phase::write);
  string_table_.add_blocks(local_blocks, cluster_, monitor_);
  std::vector<RowCounts> starts = {allocate_rows(local_blocks)};
  std::vector<int64_t> first_nodes;
  for (const ColumnBlock& block : local_blocks) {
    RowCounts next = starts.back();
    first_nodes.push_back(static_cast<int64_t>(next[nodes_table]));
    for (size_t t = 0; t < table_count; ++t) next[t] += block[t].row_count;
    starts.push_back(next);
  }
  for_each_index(local_blocks.size(), [&](size_t i) {
    string_table_.replace_symbols(local_blocks[i]);
    shift_references(local_blocks[i], starts[i][nodes_table], starts[i][slots_table]);
  });
  std::vector<RowRange> pieces;
  for (size_t i = 0; i < local_blocks.size(); ++i) {
    for (uint32_t t = 0; t < table_count; ++t) {
      if (local_blocks[i][t].row_count > 0) pieces.push_back({t, starts[i][t], std::move(local_blocks[i][t])});
    }
  }
  send_to_owners(std::move(pieces));
  write_rows(false);
  return first_nodes;
}

void RowWriter::finish_writing() {
  write_rows(true);
  apply_amendments();
  for (Chunk& chunk : amendable_chunks_) chunk.entry.dataset_row_count = tables_[nodes_table].row_count;
  for (uint32_t list = 0; list < text_datasets.size(); ++list) encode_texts(list, amendable_chunks_);
  sink_.write_chunks(amendable_chunks_);
  sink_.close_file();
}

// Returns the first row of this process's blocks in each table, and assigns an owner to each new chunk.
RowWriter::RowCounts RowWriter::allocate_rows(std::span<const ColumnBlock> local_blocks) {
  RowCounts counts{}, starts{};
  for (const ColumnBlock& block : local_blocks) {
    for (size_t t = 0; t < table_count; ++t) counts[t] += block[t].row_count;
  }
  const std::vector<std::string> messages = cluster_.gather_all(pack(counts));
  for (int process = 0; process < cluster_.size(); ++process) {
    counts = unpack<RowCounts>(messages[process]);
    for (size_t t = 0; t < table_count; ++t) {
      TableState& table = tables_[t];
      if (process == cluster_.get_process_index()) starts[t] = table.row_count;
      table.row_count += counts[t];
      if (t <= slots_table && table.row_count > UINT32_MAX)
        fail("the result exceeds the limit of 2^32 {}; compare fewer --steps at once", get_schemas()[t].name);
      table.owners.resize((table.row_count - table.encoded_rows + rows_per_chunk - 1) / rows_per_chunk,
                          sink_.get_writing_process(process));
    }
  }
  return starts;
}

void RowWriter::send_to_owners(std::vector<RowRange> local_pieces) {
  std::vector<std::vector<RowRange>> outgoing(cluster_.size());
  for (RowRange& piece : local_pieces) {
    const TableState& table = tables_[piece.table];
    bool is_needed_here = false;
    for (uint64_t row = piece.first_row, end = 0; row < piece.get_end_row(); row = end) {
      end = std::min(piece.get_end_row(), (row / rows_per_chunk + 1) * rows_per_chunk);
      const int owner = table.owners[(row - table.encoded_rows) / rows_per_chunk];
      is_needed_here |= owner == cluster_.get_process_index();
      if (owner == cluster_.get_process_index()) continue;
      outgoing[owner].push_back({piece.table, row, piece.columns.slice_rows(row - piece.first_row, end - row)});
    }
    if (is_needed_here) outgoing[cluster_.get_process_index()].push_back(std::move(piece));
  }
  for (std::vector<RowRange>& pieces : exchange_lists(cluster_, std::move(outgoing))) {
    for (RowRange& piece : pieces) tables_[piece.table].pieces.push_back(std::move(piece));
  }
}

// Returns this process's full chunks, or with `include_partial` all its chunks.
std::vector<ChunkEntry> RowWriter::extract_chunks(bool include_partial) {
  std::vector<ChunkEntry> chunks;
  for (uint32_t t = 0; t < table_count; ++t) {
    TableState& table = tables_[t];
    const size_t count =
        include_partial ? table.owners.size() : (table.row_count - table.encoded_rows) / rows_per_chunk;
    for (size_t k = 0; k < count; ++k, table.encoded_rows += rows_per_chunk) {
      for (uint32_t c = 0; table.owners[k] == cluster_.get_process_index() && c < get_schemas()[t].columns.size(); ++c)
        chunks.push_back({t, c, get_schemas()[t].columns[c].size, table.encoded_rows, table.row_count});
    }
    table.owners.erase(table.owners.begin(), table.owners.begin() + static_cast<ptrdiff_t>(count));
  }
  return chunks;
}

std::string RowWriter::encode_entry(const ChunkEntry& entry) const {
  const std::vector<RowRange>& pieces = tables_[entry.table_index].pieces;
  const uint64_t end = entry.first_row + get_chunk_row_count(entry);
  thread_local std::string elements;
  elements.clear();
  for (auto piece = std::ranges::upper_bound(pieces, entry.first_row, {}, &RowRange::get_end_row);
       piece != pieces.end() && piece->first_row < end; ++piece) {
    const uint64_t from = std::max(entry.first_row, piece->first_row);
    elements.append(piece->columns.columns[entry.column_index], (from - piece->first_row) * entry.element_bytes,
                    (end - from) * entry.element_bytes);
  }
  elements.resize(get_chunk_row_count(entry) * entry.element_bytes);
  return encode_chunk(elements, ChunkFormat::for_column(get_chunk_column(entry)));
}

// Most bytes are in uncompressed chunks, whose offsets can be reserved before they are encoded. They are written while
// other chunks are compressed, which matters because the kernel serializes a host's writes to one file.
void RowWriter::write_rows(bool include_partial) {
  std::vector<ChunkEntry> entries = extract_chunks(include_partial), uncompressed_entries;
  std::vector<Chunk> compressed_chunks;
  std::vector<size_t> list_indices;  // an index into `compressed_chunks` or `uncompressed_entries`
  for (ChunkEntry& entry : entries) {
    if (is_compressed(entry)) {
      list_indices.push_back(compressed_chunks.size());
      compressed_chunks.push_back({entry});
    } else {
      list_indices.push_back(uncompressed_entries.size());
      uncompressed_entries.emplace_back(entry).byte_count =
          get_framed_size(get_chunk_row_count(entry) * entry.element_bytes);
    }
  }
  const std::vector<uint64_t> offsets = sink_.reserve_offsets(std::move(uncompressed_entries));
  // Adjacent entries are of the same kind, so shuffle them to overlap writing with compression.
  std::vector<size_t> order(entries.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return combine_hashes(i, cluster_.get_process_index()); });
  for_each_index(order.size(), [&](size_t k) {
    const size_t i = order[k];
    if (!is_compressed(entries[i])) return sink_.write_at(offsets[list_indices[i]], encode_entry(entries[i]));
    compressed_chunks[list_indices[i]].bytes = encode_entry(entries[i]);
  });
  for (TableState& table : tables_)
    std::erase_if(table.pieces, [&](const RowRange& piece) { return piece.get_end_row() <= table.encoded_rows; });
  std::vector<Chunk> final_chunks;
  for (Chunk& chunk : compressed_chunks)
    (get_chunk_column(chunk.entry).is_amendable ? amendable_chunks_ : final_chunks).push_back(std::move(chunk));
  sink_.write_chunks(final_chunks);
}

void RowWriter::apply_amendments() {
  auto amendments = amendments_ | std::views::values | std::ranges::to<std::vector>();
  amendments = unpack<std::vector<NodeAmendment>>(cluster_.broadcast(pack(amendments)));
  if (amendments.empty()) return;
  Tables amended;
  for (const NodeAmendment& amendment : amendments) {
    amended.nodes.push_back({.blamed_ranks = amendment.blamed_ranks,
                             .precision_index = get_precision_index(amendment.status),
                             .status = amendment.status,
                             .cause = amendment.cause,
                             .reason = amendment.reason});
  }
  ColumnBlock block = to_columns(amended);
  string_table_.add_blocks({&block, cluster_.is_root() ? 1U : 0U}, cluster_, monitor_);
  string_table_.replace_symbols(block);
  for_each_index(amendable_chunks_.size(), [&](size_t i) {
    auto& [entry, bytes] = amendable_chunks_[i];
    const auto find_first_amendment = [&](uint64_t row) -> size_t {
      return std::ranges::lower_bound(amendments, static_cast<int64_t>(row), {}, &NodeAmendment::row) -
             amendments.begin();
    };
    const size_t first = find_first_amendment(entry.first_row),
                 end = find_first_amendment(entry.first_row + rows_per_chunk);
    if (first == end) return;
    const ChunkFormat form = ChunkFormat::for_column(get_chunk_column(entry));
    std::string elements = decode_chunk(bytes, form, get_chunk_row_count(entry));
    for (size_t k = first; k < end; ++k) {
      block[nodes_table].columns[entry.column_index].copy(
          &elements[(amendments[k].row - entry.first_row) * form.element_bytes], form.element_bytes,
          k * form.element_bytes);
    }
    bytes = encode_chunk(elements, form);
  });
}

// Every process has all strings, so the chunks are assigned round-robin.
void RowWriter::encode_texts(uint32_t list, std::vector<Chunk>& output) const {
  const std::vector<Symbol>& texts = string_table_.get_texts(list);
  size_t max_length = 1;
  for (const Symbol text : texts) max_length = std::max(max_length, to_stored_text(text).size());
  const ChunkFormat form = ChunkFormat::for_texts(max_length);
  const uint64_t rows = std::min<uint64_t>(form.get_full_row_count(), texts.size());
  const size_t first = output.size();
  for (uint64_t row = 0; row < texts.size(); row += rows) {
    if (sink_.get_writing_process(static_cast<int>(row / rows % cluster_.size())) == cluster_.get_process_index())
      output.push_back({{texts_table, list, max_length, row, texts.size()}});
  }
  for_each_index(output.size() - first, [&](size_t i) {
    auto& [entry, bytes] = output[first + i];
    std::string elements(rows * max_length, '\0');
    for (uint64_t k = 0; k < std::min(rows, texts.size() - entry.first_row); ++k)
      to_stored_text(texts[entry.first_row + k]).copy(&elements[k * max_length], max_length);
    bytes = encode_chunk(elements, form);
  });
}

}  // namespace rankdiff
