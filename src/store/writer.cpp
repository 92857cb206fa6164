#include "rankdiff/store/writer.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/core/version.hpp"
#include "rankdiff/store/chunk.hpp"
#include "store/reserving_driver.hpp"

namespace rankdiff {
namespace {
using hdf5::check_result;
using hdf5::Handle;
using Meaning = Column::Meaning;

template <class Function>
auto run_with_write_context(const OutputFile& output_file, Function&& function) {
  try {
    return function();
  } catch (const Error& error) {
    fail("{}: cannot write: {}", output_file.get_path(), error.what());
  }
}

// Disables timestamps, so that equal results produce identical HDF5 objects.
Handle make_untimed_properties(hid_t list_class) {
  Handle properties(H5Pcreate(list_class));
  check_result(H5Pset_obj_track_times(properties, false));
  return properties;
}

Handle make_dataset(hid_t parent, std::string_view name, hid_t type, hid_t space, hid_t properties) {
  return Handle(H5Dcreate2(parent, std::string(name).c_str(), type, space, H5P_DEFAULT, properties, H5P_DEFAULT));
}

Handle make_chunked_properties(const ChunkFormat& chunk_format, hsize_t row_count) {
  Handle properties = make_untimed_properties(H5P_DATASET_CREATE);
  check_result(H5Pset_chunk(properties, 1, &row_count));
  if (chunk_format.is_shuffled) check_result(H5Pset_shuffle(properties));
  check_result(H5Pset_deflate(properties, chunk_format.deflate_level));
  check_result(H5Pset_fletcher32(properties));
  return properties;
}

}  // namespace

class ResultWriter::State {
 public:
  explicit State(const std::string& path) : shared_file_(path) {
    const Handle access = driver_.make_access_list();
    check_result(H5Pset_libver_bounds(access, H5F_LIBVER_V110, H5F_LIBVER_V110));  // whose chunk indices have checksums
    file_ = Handle(H5Fcreate(path.c_str(), H5F_ACC_TRUNC, make_untimed_properties(H5P_FILE_CREATE), access));
    for (const TableSchema& schema : get_schemas())
      set_attribute(groups_.emplace_back(make_group(schema.name)), "about", schema.description);
  }

  uint64_t reserve_chunk(const ChunkEntry& chunk, int writer_rank) {
    driver_.rethrow_failure();
    auto& [dataset, row_count] = datasets_[{chunk.table_index, chunk.column_index}];
    if (!dataset.is_open()) {
      row_count = chunk.dataset_row_count;
      dataset = chunk.table_index == texts_table
                    ? make_text_dataset(text_datasets[chunk.column_index], row_count, chunk.element_bytes)
                    : make_column(chunk.table_index, chunk.column_index, row_count);
    }
    if (std::exchange(row_count, chunk.dataset_row_count) < chunk.dataset_row_count)
      check_result(H5Dset_extent(dataset, &row_count));
    return driver_.reserve_chunk(dataset, chunk.first_row, chunk.byte_count, writer_rank);
  }

  void finish_file(const Summary& summary) {
    for (uint32_t table = 0; table < table_count; ++table) {
      for (uint32_t column = 0; column < get_schemas()[table].columns.size(); ++column) {
        if (!datasets_.contains({table, column})) make_column(table, column, 0);
      }
    }
    write_enum_names();
    write_summary(to_json(summary));
    set_variable_length_attribute("format", format_name_attribute);
    set_variable_length_attribute("rankdiff_version", get_version());
    set_variable_length_attribute("verdict", get_name(summary.verdict));
    set_variable_length_attribute("headline", escape_control_characters(summary.headline));
    set_scalar_attribute(file_, "format_version", H5T_NATIVE_INT, &format_version);
    datasets_.clear();
    groups_.clear();
    file_.close();
    driver_.rethrow_failure();
    shared_file_.close();
  }

 private:
  struct ExtendableDataset {
    Handle dataset;
    hsize_t row_count = 0;
  };

  Handle make_group(std::string_view name) const {
    const Handle properties = make_untimed_properties(H5P_GROUP_CREATE);
    constexpr unsigned max_compact_links = 255;  // keeps the links in the group's header, which is faster than an index
    check_result(H5Pset_link_phase_change(properties, max_compact_links, max_compact_links));
    return Handle(H5Gcreate2(file_, std::string(name).c_str(), H5P_DEFAULT, properties, H5P_DEFAULT));
  }

  void set_attribute(hid_t object, const char* name, std::string_view value) const {
    const std::string text(value);
    check_result(H5Tset_size(attribute_type_, std::max<size_t>(text.size(), 1)));
    check_result(H5Awrite(Handle(H5Acreate2(object, name, attribute_type_, scalar_space_, H5P_DEFAULT, H5P_DEFAULT)),
                          attribute_type_, text.c_str()));
  }

  void set_scalar_attribute(hid_t object, const char* name, hid_t type, const void* value) const {
    check_result(
        H5Awrite(Handle(H5Acreate2(object, name, type, scalar_space_, H5P_DEFAULT, H5P_DEFAULT)), type, value));
  }

  // Writes a variable-length string, which h5py returns as `str`. A fixed-length string would be returned as `bytes`,
  // and would never compare equal to a string in a user's script.
  void set_variable_length_attribute(const char* name, std::string_view value) const {
    const std::string text(value);
    const char* pointer = text.c_str();
    set_scalar_attribute(file_, name, hdf5::make_text_type(H5T_VARIABLE), static_cast<const void*>(&pointer));
  }

  // HDF5 applies no filters to a scalar dataset, so the checksum is stored in an attribute.
  void write_summary(const std::string& json) const {
    const Handle type = hdf5::make_text_type(json.size()),
                 dataset = make_dataset(file_, "summary", type, scalar_space_, contiguous_properties_);
    check_result(H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, json.data()));
    const uint32_t checksum = compute_crc32(json);
    set_scalar_attribute(dataset, "crc32", H5T_NATIVE_UINT32, &checksum);
  }

  Handle make_chunked_dataset(hid_t parent, std::string_view name, hid_t type, const ChunkFormat& chunk_format,
                              hsize_t row_count) const {
    const hsize_t max_row_count = row_count >= chunk_format.get_full_row_count() ? H5S_UNLIMITED : row_count;
    const Handle space(H5Screate_simple(1, &row_count, &max_row_count));
    if (row_count == 0) return make_dataset(parent, name, type, space, contiguous_properties_);
    return make_dataset(
        parent, name, type, space,
        make_chunked_properties(chunk_format, std::min<hsize_t>(row_count, chunk_format.get_full_row_count())));
  }

  Handle make_column(uint32_t table, uint32_t column_index, hsize_t row_count) const {
    const Column& column = get_schemas()[table].columns[column_index];
    Handle dataset = make_chunked_dataset(groups_[table], column.name, hdf5::get_native_type(column.type),
                                          ChunkFormat::for_column(column), row_count);
    set_attribute(dataset, "about", column.description);
    if (column.holds_symbols())
      set_attribute(dataset, "lookup", fmt::format("/{}", text_datasets[column.get_text_dataset_index()]));
    if (column.meaning == Meaning::name) set_attribute(dataset, "lookup", fmt::format("/names/{}", column.enum_name));
    return dataset;
  }

  Handle make_text_dataset(std::string_view name, hsize_t count, size_t max_text_bytes) const {
    return make_chunked_dataset(file_, name, hdf5::make_text_type(max_text_bytes),
                                ChunkFormat::for_texts(max_text_bytes), count);
  }

  // Each list is short enough to be stored in its dataset's header, which has a checksum.
  void write_enum_names() const {
    const Handle group = make_group("names"), compact = make_untimed_properties(H5P_DATASET_CREATE);
    check_result(H5Pset_layout(compact, H5D_COMPACT));
    std::set<std::string_view> written;
    for (const TableSchema& schema : get_schemas()) {
      for (const Column& column : schema.columns) {
        if (column.meaning != Meaning::name || !written.insert(column.enum_name).second) continue;
        const hsize_t count = column.names.size();
        const size_t max_text_bytes = std::ranges::max(column.names, {}, &std::string_view::size).size();
        std::string padded_names(count * max_text_bytes, '\0');
        for (size_t i = 0; i < count; ++i) column.names[i].copy(&padded_names[i * max_text_bytes], max_text_bytes);
        const Handle type = hdf5::make_text_type(max_text_bytes), space(H5Screate_simple(1, &count, nullptr));
        check_result(H5Dwrite(make_dataset(group, column.enum_name, type, space, compact), type, H5S_ALL, H5S_ALL,
                              H5P_DEFAULT, padded_names.data()));
      }
    }
  }

  SharedFile shared_file_;
  hdf5::ReservingDriver driver_{shared_file_};
  Handle scalar_space_{H5Screate(H5S_SCALAR)}, attribute_type_ = hdf5::make_text_type(1),
                                               contiguous_properties_ = make_untimed_properties(H5P_DATASET_CREATE);
  Handle file_;
  std::vector<Handle> groups_;
  std::map<std::pair<uint32_t, uint32_t>, ExtendableDataset> datasets_;  // keyed by table and column index
};

ResultWriter::ResultWriter(const OutputFile& output_file)
    : file_(output_file), state_(run_with_write_context(output_file, [&] {
        return std::make_unique<State>(output_file.get_partial_path());
      })) {}

ResultWriter::~ResultWriter() = default;

std::vector<uint64_t> ResultWriter::reserve_chunks(std::span<const ChunkEntry> chunks, int writer_rank) {
  std::vector<uint64_t> offsets;
  run_with_write_context(file_, [&] {
    for (const ChunkEntry& chunk : chunks) offsets.push_back(state_->reserve_chunk(chunk, writer_rank));
  });
  return offsets;
}

void ResultWriter::finish_file(const Summary& summary) {
  run_with_write_context(file_, [&] { state_->finish_file(summary); });
}

}  // namespace rankdiff
