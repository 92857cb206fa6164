#pragma once

#include <span>
#include <string>
#include <vector>

#include "rankdiff/analysis/result/tables.hpp"

namespace rankdiff {

inline constexpr std::string_view format_name_attribute = "rankdiff result";
// Increment when an older reader could misread a new file. Adding a column does not require it.
inline constexpr int format_version = 2;

// The string datasets that Meaning::text and Meaning::stack columns index into.
inline constexpr std::array<std::string_view, 2> text_datasets = {"strings", "stacks"};

// Describes one field of a row struct, which is stored as one HDF5 dataset.
struct Column {
  enum class Type : uint8_t { uint8, int32, uint32, int64, float32, float64 };
  // How to interpret the stored numbers: as plain numbers, or as indices of strings, enum names or rows.
  enum class Meaning : uint8_t { number, text, stack, name, node_row, slot_row, slot_count };

  std::string name, description;
  size_t offset = 0, size = 0;
  Type type = Type::uint8;
  Meaning meaning = Meaning::number;
  std::string_view enum_name;  // only for Meaning::name
  std::span<const std::string_view> names;

  bool is_optional = false;   // files written by earlier releases lack this column
  bool is_amendable = false;  // the checks at the end of a step may overwrite its values

  bool holds_symbols() const { return meaning == Meaning::text || meaning == Meaning::stack; }
  // Returns the index into text_datasets. Only meaningful for a text or stack column.
  uint32_t get_text_dataset_index() const { return meaning == Meaning::stack ? 1 : 0; }
};

struct TableSchema {
  std::string_view name, description;
  size_t row_bytes = 0;
  std::vector<Column> columns;
};

enum TableIndex {
  nodes_table,
  slots_table,
  rank_values_table,
  tensors_table,
  links_table,
  ranks_table,
  modules_table,
  tokens_table,
  table_count
};

// Returns the schemas of all tables, indexed by TableIndex.
const std::vector<TableSchema>& get_schemas();

// Calls visit(index, rows) for each table.
template <class AllTables, class Visit>
void for_each_table(AllTables& tables, Visit&& visit) {
  visit(nodes_table, tables.nodes);
  visit(slots_table, tables.slots);
  visit(rank_values_table, tables.rank_values);
  visit(tensors_table, tables.tensors);
  visit(links_table, tables.links);
  visit(ranks_table, tables.ranks);
  visit(modules_table, tables.modules);
  visit(tokens_table, tables.tokens);
}

// Rows of one table in column-major form: one byte buffer per column.
struct ColumnTable {
  uint64_t row_count = 0;
  std::vector<std::string> columns;  // empty if there are no rows

  void visit_fields(auto& visit) { visit(row_count, columns); }
  ColumnTable slice_rows(uint64_t first_row, uint64_t count) const;
};

template <class T, class Bytes>
auto view_elements(Bytes& column) {
  using Element = std::conditional_t<std::is_const_v<Bytes>, const T, T>;
  return std::span(reinterpret_cast<Element*>(column.data()), column.size() / sizeof(T));
}

// Indexed by TableIndex. Text columns hold this process's Symbols, and row references are relative to the block.
using ColumnBlock = std::array<ColumnTable, table_count>;

ColumnBlock to_columns(const Tables& tables);
// Makes the row references absolute, for a block that is written at node row `first_node` and slot row `first_slot`.
void shift_references(ColumnBlock& block, uint64_t first_node, uint64_t first_slot);

}  // namespace rankdiff
