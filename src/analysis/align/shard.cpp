#include "analysis/align/shard.hpp"

#include <algorithm>
#include <bit>
#include <ranges>

#include "rankdiff/core/error.hpp"
#include "rankdiff/tensor/sketch.hpp"
#include "rankdiff/trace/row_location.hpp"

namespace rankdiff {
namespace {

TensorView create_sketch_view(DType dtype, const Extents& shape, std::string_view bytes, int64_t offset) {
  if (offset < 0 || offset > std::ssize(bytes) || get_size_bytes(dtype) == 0)
    fail("cannot read a sketch at byte offset {} of {} bytes: the offset or the dtype is invalid; record the run again",
         offset, bytes.size());
  return bind_storage({dtype, shape, get_row_major_strides(shape), nullptr, std::endian::native == std::endian::big},
                      bytes.substr(offset), 0);
}

Shard read_rows(std::string_view bytes, const RowLocation& location, const Extents& shape, DType dtype) {
  if (location.encoding == RowEncoding::elements) {
    const TensorView elements = create_sketch_view(location.storage_dtype, shape, bytes, location.offset);
    return {{}, elements, elements};
  }
  const int64_t columns = count_elements({shape.begin() + location.row_dimension_count, shape.end()});
  const TensorView stored =
      create_sketch_view(DType::float32, {count_elements(shape) / columns, location.sketches_per_row, sketch_width},
                         bytes, location.offset);
  return {{},
          {dtype, shape, get_row_major_strides(shape), nullptr, stored.byte_swapped},
          stored,
          {stored.data, columns, location.sketches_per_row}};
}

}  // namespace

std::string_view DumpDirectories::get_sketch_bytes(const std::string& path) const {
  const std::lock_guard lock(mutex_);
  return sketches_.try_emplace(path, path).first->second.get_bytes();
}

Shard open_shard(const ShardFile& file, Side side, int step, const DumpDirectories& directories) {
  const FileName name = split_file_name(file.name);
  const std::string directory = directories.get_path(side, step, file.rank, name.continuation_index);
  const auto shape = std::ranges::to<Extents>(get_list(file.shape));
  if (const std::optional<RowLocation> location = get_row_location(file.name)) {
    const std::string path = fmt::format("{}/{}", directory, get_row_file_name(*location));
    const std::string_view bytes = directories.get_sketch_bytes(path);
    try {
      return read_rows(bytes, *location, shape, file.dtype);
    } catch (const Error& error) {
      fail("{}: {}", path, error.what());
    }
  }
  if (name.name.find_first_of(std::string_view("/\0", 2)) != std::string_view::npos || name.name == "..")
    fail("{}/dump.json: refused the data_name '{}': it must name a file inside dump_tensor_data", directory, name.name);
  const std::string path = fmt::format("{}/dump_tensor_data/{}", directory, name.name);
  Shard shard;
  shard.view = shard.stored = shard.file.emplace(path).get_view();
  if (shard.view.shape != shape)
    fail("{}: the tensor has shape {}, but dump.json records shape {}; check that both files come from the same run",
         path, format_extents(shard.view.shape), format_extents(shape));
  return shard;
}

}  // namespace rankdiff
