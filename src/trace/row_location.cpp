#include "rankdiff/trace/row_location.hpp"

#include <cstring>
#include <type_traits>

namespace rankdiff {

static_assert(std::has_unique_object_representations_v<RowLocation>);

Symbol intern_row_location(const RowLocation& location, std::span<const int64_t> source_offsets) {
  thread_local std::string bytes;
  bytes.assign(1, sketch_prefix).append(reinterpret_cast<const char*>(&location), sizeof location);
  if (!source_offsets.empty())
    bytes.append(reinterpret_cast<const char*>(source_offsets.data()), source_offsets.size_bytes());
  return intern(bytes);
}

std::vector<int64_t> get_source_offsets(Symbol file) {
  if (!get_row_location(file)) return {};
  const std::string_view bytes = split_file_name(file).name.substr(1 + sizeof(RowLocation));
  std::vector<int64_t> offsets(bytes.size() / sizeof(int64_t));
  if (!offsets.empty()) std::memcpy(offsets.data(), bytes.data(), offsets.size() * sizeof(int64_t));
  return offsets;
}

std::optional<RowLocation> get_row_location(Symbol file) {
  const FileName name = split_file_name(file);
  RowLocation location;
  if (!name.is_sketch() || name.name.size() < 1 + sizeof location) return std::nullopt;
  std::memcpy(&location, &name.name[1], sizeof location);
  return location;
}

std::string_view get_row_file_name(const RowLocation& location) {
  return location.format_version == 1 ? "sketches.bin" : "trace.npz";
}

}  // namespace rankdiff
