#include "import/native/array_archive.hpp"

#include <libdeflate.h>

#include "rankdiff/core/error.hpp"
#include "rankdiff/tensor/npy.hpp"

namespace rankdiff {

std::string_view ArrayArchive::read_array(std::string_view name, DType dtype, std::optional<size_t> row_count) {
  const std::optional<ZipMember> member = zip_.find_member(fmt::format("{}.npy", name));
  if (!member) fail("the array '{}' is missing: the file is damaged, or is not a rankdiff trace", name);
  if (libdeflate_crc32(0, member->bytes.data(), member->bytes.size()) != member->crc32)
    fail("the array '{}' does not match its CRC-32: the file is damaged", name);
  const TensorView array = parse_npy(member->bytes);
  if (array.dtype != dtype || array.shape.size() != 1 || array.byte_swapped)
    fail("the array '{}' is not a little-endian vector of {}", name, get_name(dtype));
  const auto size = static_cast<size_t>(array.shape[0]);
  if (row_count && size != *row_count)
    fail("the array '{}' has {} elements, but its table has {} rows", name, size, *row_count);
  // An empty view has no data pointer.
  return size == 0 ? member->bytes.substr(0, 0) : std::string_view(array.data, size * get_size_bytes(dtype));
}

}  // namespace rankdiff
