#pragma once

#include <algorithm>
#include <deque>
#include <ranges>
#include <vector>

#include "rankdiff/core/hash.hpp"
#include "rankdiff/store/chunk.hpp"
#include "rankdiff/store/reader.hpp"

namespace rankdiff {

// Reads a table in chunk-sized blocks and caches the latest ones, because reading any row decompresses its whole chunk.
template <class Row>
class BlockedTable {
 public:
  BlockedTable(const ResultFile& result, TableIndex table, std::vector<Row> Tables::* rows)
      : result_(result), table_(table), rows_(rows) {}

  std::vector<Row> read_rows(uint64_t first, uint64_t end) {
    std::vector<Row> rows;
    rows.reserve(end - first);
    for (uint64_t next_row = first; next_row < end; next_row = first + rows.size()) {
      const auto remaining_rows = std::span(get_block(next_row / rows_per_chunk)).subspan(next_row % rows_per_chunk);
      rows.insert(rows.end(), remaining_rows.begin(),
                  remaining_rows.begin() + std::min<ptrdiff_t>(std::ssize(remaining_rows), end - next_row));
    }
    return rows;
  }

  // Returns the rows with `key` in [first_key, end_key). The table must be sorted by `key`.
  std::vector<Row> read_rows_by_key(uint32_t Row::* key, uint64_t first_key, uint64_t end_key) {
    const auto blocks =
        std::views::iota(uint64_t{0}, (result_.get_row_count(table_) + rows_per_chunk - 1) / rows_per_chunk);
    const auto ends_before = [&](uint64_t index) {
      return get_or_compute(last_keys_, index, [&] { return get_block(index).back().*key; }) < first_key;
    };
    std::vector<Row> rows;
    for (auto index = std::ranges::partition_point(blocks, ends_before); index != blocks.end(); ++index) {
      const std::vector<Row>& block_rows = get_block(*index);
      const auto first = std::ranges::lower_bound(block_rows, first_key, {}, key);
      const auto end = std::find_if(first, block_rows.end(), [&](const Row& row) { return row.*key >= end_key; });
      // A damaged file may not be sorted.
      std::copy_if(first, end, std::back_inserter(rows), [&](const Row& row) { return row.*key >= first_key; });
      if (end != block_rows.end()) break;
    }
    return rows;
  }

 private:
  static constexpr size_t max_cached_blocks = 4;

  struct Block {
    uint64_t index = 0;
    std::vector<Row> rows;
  };

  const std::vector<Row>& get_block(uint64_t index) {
    const auto cached_block = std::ranges::find(blocks_, index, &Block::index);
    if (cached_block != blocks_.end()) return cached_block->rows;
    Tables tables;
    if (blocks_.size() == max_cached_blocks) {
      tables.*rows_ = std::move(blocks_.front().rows);  // reuse its allocation
      blocks_.pop_front();
    }
    const uint64_t first = index * rows_per_chunk;
    result_.read_table(table_, first, std::min(rows_per_chunk, result_.get_row_count(table_) - first), tables);
    return blocks_.emplace_back(Block{index, std::move(tables.*rows_)}).rows;
  }

  const ResultFile& result_;
  TableIndex table_;
  std::vector<Row> Tables::* rows_;
  std::deque<Block> blocks_;
  FlatMap<uint64_t, uint32_t> last_keys_;
};

// Consecutive nodes, with their slots.
struct NodeRange {
  uint64_t first_row = 0, first_slot = 0;
  std::vector<NodeRow> nodes;
  std::vector<SlotRow> slots;

  uint64_t get_end_slot() const { return first_slot + slots.size(); }
  std::span<const SlotRow> get_slots(const NodeRow& node) const {
    if (node.slot_count == 0) return {};
    return std::span(slots).subspan(node.first_slot - first_slot, node.slot_count);
  }
};

// Reads the rows of a result for the HTML report, one micro-step at a time.
class HtmlRowReader {
 public:
  explicit HtmlRowReader(const ResultFile& result);

  std::vector<NodeRow> read_nodes(uint64_t first_row, uint64_t end_row) { return nodes_.read_rows(first_row, end_row); }
  NodeRange read_node_range(uint64_t first_row, uint64_t end_row);
  std::vector<LinkRow> read_links(uint64_t first_row, uint64_t end_row);
  std::vector<TensorRow> read_tensors(const NodeRange& range);
  // Returns the slots of `range` with their rank values and tensor metrics.
  Tables read_details(NodeRange range);

 private:
  BlockedTable<NodeRow> nodes_;
  BlockedTable<SlotRow> slots_;
  BlockedTable<LinkRow> links_;
  BlockedTable<RankValueRow> rank_values_;
  BlockedTable<TensorRow> tensors_;
};

}  // namespace rankdiff
