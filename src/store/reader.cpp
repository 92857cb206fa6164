#include "rankdiff/store/reader.hpp"

#include <cstring>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/file.hpp"
#include "rankdiff/store/chunk.hpp"
#include "store/hdf5.hpp"
#include "store/text_heap.hpp"

namespace rankdiff {
namespace {
using hdf5::check_result;
using hdf5::Handle;
using Meaning = Column::Meaning;

template <class Function>
auto run_with_read_context(const std::string& path, Function&& function) {
  hdf5::initialize_library();
  try {
    return function();
  } catch (const Error& error) {
    fail("{}: not a readable rankdiff result: {}", path, error.what());
  }
}

int64_t read_column_integer(const char* data, const Column& column) {
  int64_t wide = 0;
  uint32_t narrow = 0;
  if (column.size == 1) return static_cast<uint8_t>(*data);
  std::memcpy(column.size == 8 ? static_cast<void*>(&wide) : &narrow, data, column.size);
  return column.size == 8 ? wide : narrow;
}

// Rows are in the target's order, so a golden parent may follow its child, and the row order cannot rule out a cycle.
void check_golden_parents_acyclic(const std::vector<NodeRow>& nodes) {
  std::vector<int64_t> first_reached_from(nodes.size(), no_row);
  for (int64_t start = 0; start < std::ssize(nodes); ++start) {
    int64_t node_row = start;
    for (; node_row != no_row && first_reached_from[node_row] == no_row; node_row = nodes[node_row].golden_parent)
      first_reached_from[node_row] = start;
    if (node_row != no_row && first_reached_from[node_row] == start)
      fail("nodes/golden_parent has a cycle: node {} is its own ancestor", node_row);
  }
}

}  // namespace

class ResultFile::State {
 public:
  explicit State(const std::string& path) : input_file_(path) {}

  void open_file(const std::string& path) {
    file_ = Handle(H5Fopen(path.c_str(), H5F_ACC_RDONLY, hdf5::make_unlocked_access_list()));
    const int64_t version = read_integer_attribute(file_, "format_version");
    if (version < 1 || version > format_version)
      fail("its format version is {}, but this rankdiff reads only versions 1 to {}", version, format_version);
    const std::vector<Symbol> texts = read_texts("summary");
    if (texts.size() != 1) fail("the dataset 'summary' holds {} strings instead of 1", texts.size());
    if (version > 1 && read_integer_attribute(Handle(H5Dopen2(file_, "summary", H5P_DEFAULT)), "crc32") !=
                           compute_crc32(get_text(texts[0])))
      fail("the summary is corrupt: its checksum does not match");
    parsed_summary = parse_summary_json(get_text(texts[0]));
    for (const TableSchema& schema : get_schemas()) {
      const bool is_absent = schema.columns[0].is_optional && !has_object(std::string(schema.name));
      row_counts.push_back(is_absent ? 0 : get_dataset_length(open_column(schema, schema.columns[0])));
    }
    for (const Divergence& origin : parsed_summary.origins) {
      if (origin.row < 0 || static_cast<uint64_t>(origin.row) >= row_counts[nodes_table])
        fail("the summary refers to node {}, but the file has {} nodes", origin.row, row_counts[nodes_table]);
    }
  }

  void read_table(TableIndex table, hsize_t first_row, hsize_t count, char* output) {
    if (row_counts[table] == 0 && get_schemas()[table].columns[0].is_optional) return;
    if (strings_.empty()) {
      stacks_ = read_texts("stacks");
      strings_ = read_texts("strings");
    }
    const TableSchema& schema = get_schemas()[table];
    if (columns_[table].empty()) columns_[table] = open_columns(table);
    std::vector<char> buffer(std::min<hsize_t>(count, rows_per_chunk) * sizeof(double));
    // Reads all columns for one chunk of rows at a time, so that the output rows stay in the cache.
    for (hsize_t offset = 0, length = 0; offset < count; offset += length) {
      length = std::min<hsize_t>(rows_per_chunk - (first_row + offset) % rows_per_chunk, count - offset);
      for (const auto& [column, dataset] : columns_[table]) {
        read_rows(dataset, hdf5::get_native_type(column.type), first_row + offset, length, buffer.data());
        if (column.meaning != Meaning::number) resolve_references(schema, column, buffer.data(), length);
        const auto copy_column = column.size == 1   ? scatter_column<1>
                                 : column.size == 4 ? scatter_column<4>
                                                    : scatter_column<8>;
        copy_column(buffer.data(), length, output + offset * schema.row_bytes + column.offset, schema.row_bytes);
      }
    }
  }

  Summary parsed_summary;
  std::vector<uint64_t> row_counts;

 private:
  struct OpenColumn {
    const Column& column;
    Handle dataset;
  };

  static int64_t read_integer_attribute(hid_t object, const char* name) {
    if (check_result(H5Aexists(object, name)) == 0) fail("the attribute '{}' is missing", name);
    const Handle attribute(H5Aopen(object, name, H5P_DEFAULT));
    if (H5Sget_simple_extent_npoints(Handle(H5Aget_space(attribute))) != 1)
      fail("the attribute '{}' is not a single number", name);
    int64_t number = 0;
    check_result(H5Aread(attribute, H5T_NATIVE_INT64, &number));
    return number;
  }

  static void read_rows(hid_t dataset, hid_t type, hsize_t first_row, hsize_t count, char* output) {
    const Handle memory_space(H5Screate_simple(1, &count, nullptr)), file_space(H5Dget_space(dataset));
    if (check_result(H5Sget_simple_extent_ndims(file_space)) > 0)
      check_result(H5Sselect_hyperslab(file_space, H5S_SELECT_SET, &first_row, nullptr, &count, nullptr));
    check_result(H5Dread(dataset, type, memory_space, file_space, H5P_DEFAULT, output));
  }

  template <size_t Size>
  static void scatter_column(const char* column, size_t count, char* row_data, size_t row_bytes) {
    for (size_t i = 0; i < count; ++i) std::memcpy(row_data + i * row_bytes, column + i * Size, Size);
  }

  static std::string get_dataset_path(const TableSchema& schema, const Column& column) {
    return fmt::format("{}/{}", schema.name, column.name);
  }

  bool has_object(const std::string& path) const {
    return check_result(H5Lexists(file_, path.c_str(), H5P_DEFAULT)) > 0;
  }

  // The dataset caches its last chunk, so that small sequential reads decompress each chunk only once.
  Handle open_column(const TableSchema& schema, const Column& column) const {
    const Handle access(H5Pcreate(H5P_DATASET_ACCESS));
    check_result(H5Pset_chunk_cache(access, 1, rows_per_chunk * column.size, H5D_CHUNK_CACHE_W0_DEFAULT));
    return Handle(H5Dopen2(file_, get_dataset_path(schema, column).c_str(), access));
  }

  std::vector<OpenColumn> open_columns(TableIndex table) const {
    const TableSchema& schema = get_schemas()[table];
    std::vector<OpenColumn> columns;
    for (const Column& column : schema.columns) {
      if (column.is_optional && !has_object(get_dataset_path(schema, column))) continue;
      columns.push_back({column, open_column(schema, column)});
      if (get_dataset_length(columns.back().dataset) != row_counts[table])
        fail("the columns of the table '{}' differ in length", schema.name);
    }
    return columns;
  }

  // A corrupt file may declare any length, so bound it by the file size: even compressed rows take some space.
  uint64_t get_dataset_length(const Handle& dataset) const {
    constexpr uint64_t max_rows_per_byte = 4;
    const Handle space(H5Dget_space(dataset));
    const auto length = static_cast<uint64_t>(check_result(H5Sget_simple_extent_npoints(space)));
    if (check_result(H5Sget_simple_extent_ndims(space)) > 1 || length > max_rows_per_byte * input_file_.size())
      fail("a dataset is not one-dimensional, or has more rows than the file can hold");
    return length;
  }

  std::vector<Symbol> read_texts(const char* name) const {
    const Handle dataset(H5Dopen2(file_, name, H5P_DEFAULT));
    const Handle type(H5Dget_type(dataset));
    const uint64_t count = get_dataset_length(dataset);
    if (count == 0) fail("the dataset '{}' is empty", name);
    if (check_result(H5Tis_variable_str(type)) > 0) return read_variable_length_texts(dataset, count);
    constexpr uint64_t max_compression_ratio = 1032;  // the highest ratio that deflate can reach
    const size_t width = H5Tget_size(type);
    if (width == 0 || width > max_compression_ratio * input_file_.size() / count)
      fail("the dataset '{}' has an invalid string width of {} bytes", name, width);
    const uint64_t slab_rows = ChunkFormat::for_texts(width).get_full_row_count();
    std::string slab(std::min(slab_rows, count) * width, '\0');
    std::vector<Symbol> interned;
    while (interned.size() < count) {
      const uint64_t length = std::min(slab_rows, count - interned.size());
      read_rows(dataset, hdf5::make_text_type(width), interned.size(), length, slab.data());
      for (uint64_t i = 0; i < length; ++i)
        interned.push_back(intern({&slab[i * width], strnlen(&slab[i * width], width)}));
    }
    return interned;
  }

  std::vector<Symbol> read_variable_length_texts(const Handle& dataset, uint64_t count) const {
    std::vector<char*> pointers(count);
    if (const haddr_t offset = H5Dget_offset(dataset); offset != HADDR_UNDEF)
      hdf5::check_text_heaps(input_file_, offset, pointers.size());
    check_result(H5Dread(dataset, hdf5::make_text_type(H5T_VARIABLE), H5S_ALL, H5S_ALL, H5P_DEFAULT,
                         static_cast<void*>(pointers.data())));
    std::vector<Symbol> interned;
    interned.reserve(pointers.size());
    for (char* text : pointers) {
      interned.push_back(intern(text != nullptr ? text : ""));
      H5free_memory(text);
    }
    return interned;
  }

  // Checks that every index in `data` is in range, and replaces the indices of strings by symbols.
  void resolve_references(const TableSchema& schema, const Column& column, char* data, size_t count) const {
    const std::vector<Symbol>& texts = column.meaning == Meaning::stack ? stacks_ : strings_;
    const bool is_range = &schema == &get_schemas()[nodes_table];
    const uint64_t limit = column.holds_symbols()                ? texts.size()
                           : column.meaning == Meaning::name     ? column.names.size()
                           : column.meaning == Meaning::node_row ? row_counts[nodes_table]
                                                                 : row_counts[slots_table] + is_range;
    for (size_t i = 0; i < count; ++i, data += column.size) {
      const int64_t number = read_column_integer(data, column);
      if (number != no_row && static_cast<uint64_t>(number) >= limit)
        fail("{}/{} holds the index {}, which must be below {}", schema.name, column.name, number, limit);
      if (column.holds_symbols()) std::memcpy(data, &texts[number], sizeof(Symbol));
    }
  }

  InputFile input_file_;
  Handle file_;
  std::array<std::vector<OpenColumn>, table_count> columns_;
  std::vector<Symbol> strings_, stacks_;
};

ResultFile::ResultFile(const std::string& path) : path_(path), state_(std::make_unique<State>(path)) {
  run_with_read_context(path_, [&] { state_->open_file(path); });
}

ResultFile::~ResultFile() = default;

const Summary& ResultFile::get_summary() const { return state_->parsed_summary; }

uint64_t ResultFile::get_row_count(TableIndex table) const { return state_->row_counts[table]; }

void ResultFile::read_table(TableIndex table, uint64_t first_row, uint64_t count, Tables& output) const {
  run_with_read_context(path_, [&] {
    for_each_table(output, [&](TableIndex index, auto& table_rows) {
      if (index != table) return;
      table_rows.assign(count, {});
      state_->read_table(table, first_row, count, reinterpret_cast<char*>(table_rows.data()));
    });
    for (uint64_t i = 0; table == nodes_table && i < count; ++i) {
      const NodeRow& node = output.nodes[i];
      if (node.parent >= static_cast<int64_t>(first_row + i) ||
          uint64_t{node.first_slot} + node.slot_count > get_row_count(slots_table))
        fail("node {} has an invalid parent or slot range", first_row + i);
    }
    if (table == nodes_table && count == get_row_count(table)) check_golden_parents_acyclic(output.nodes);
  });
}

Result read_result(const std::string& path) {
  const ResultFile file(path);
  Result result{file.get_summary()};
  for (int table = 0; table < table_count; ++table) file.read_table(static_cast<TableIndex>(table), result.tables);
  return result;
}

}  // namespace rankdiff
