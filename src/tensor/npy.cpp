#include "rankdiff/tensor/npy.hpp"

#include <algorithm>
#include <bit>

#include "rankdiff/core/text.hpp"
#include "tensor/byte_reader.hpp"

namespace rankdiff {
namespace {

constexpr size_t max_header_bytes = size_t{1} << 16;

// The header is a Python dictionary with three keys. Returns the rest of `header`, starting at the value of `key`.
std::string_view find_header_value(std::string_view header, std::string_view key) {
  for (const char quote : {'\'', '"'}) {
    const size_t key_offset = header.find(fmt::format("{0}{1}{0}", quote, key));
    if (key_offset == std::string_view::npos) continue;
    const std::string_view rest = trim(header.substr(key_offset + key.size() + 2));
    if (rest.starts_with(':')) return trim(rest.substr(1));
  }
  fail("the .npy header has no key '{}'", key);
}

// `code` is a NumPy type code without the byte order, such as "f4".
DType parse_npy_type_code(std::string_view code) {
  if (code == "b1") return DType::boolean;
  const auto bytes = code.empty() ? std::nullopt : parse_integer(code.substr(1));
  if (!bytes || *bytes < 1 || *bytes > 16) return DType::unknown;
  for (const std::string_view family : {"float", "int", "uint", "complex"}) {
    if (family[0] == code[0]) return parse_dtype(fmt::format("{}{}", family, *bytes * 8));
  }
  return DType::unknown;
}

void read_npy_dtype(std::string_view value, TensorView& view) {
  if (!value.starts_with('\'') && !value.starts_with('"'))
    fail("structured arrays are not supported; save one field as a numeric array");
  const std::string_view description = ByteReader(value.substr(1), "the .npy header").read_until(value[0]);
  const bool has_byte_order = description.find_first_of("<>|=") == 0;
  view.dtype = parse_npy_type_code(description.substr(has_byte_order ? 1 : 0));
  if (view.dtype == DType::unknown) fail("the dtype '{}' is not supported", description.substr(0, 40));
  view.byte_swapped = description.starts_with(std::endian::native == std::endian::little ? '>' : '<');
}

Extents read_npy_shape(std::string_view value) {
  if (!value.starts_with('(')) fail("'shape' in the .npy header is not a tuple");
  std::vector<std::string_view> sizes = split(ByteReader(value.substr(1), "the .npy header").read_until(')'), ',');
  if (!sizes.empty() && trim(sizes.back()).empty()) sizes.pop_back();
  Extents shape;
  for (std::string_view size : sizes) {
    size = trim(size);
    if (size.ends_with('L')) size.remove_suffix(1);  // Python 2
    const auto number = parse_integer(size);
    if (!number) fail("'shape' in the .npy header contains '{}', which is not a valid size", size.substr(0, 40));
    shape.push_back(*number);
  }
  validate_shape(shape);
  return shape;
}

Extents read_npy_strides(std::string_view fortran_order, const Extents& shape) {
  if (fortran_order.starts_with("False")) return get_row_major_strides(shape);
  if (!fortran_order.starts_with("True")) fail("'fortran_order' in the .npy header is neither True nor False");
  Extents strides = get_row_major_strides({shape.rbegin(), shape.rend()});
  std::ranges::reverse(strides);
  return strides;
}

}  // namespace

TensorView parse_npy(std::string_view file_bytes) {
  ByteReader reader(file_bytes, "the .npy header");
  if (reader.read_bytes(npy_magic.size()) != npy_magic) fail("not a .npy file");
  const uint64_t version = reader.read_little_endian(1);
  if (version < 1 || version > 3) fail("version {} of the .npy format is not supported", version);
  reader.read_bytes(1);
  const size_t header_bytes = reader.read_little_endian(version == 1 ? 2 : 4);
  if (header_bytes > max_header_bytes) fail("the .npy header is longer than the limit of {} bytes", max_header_bytes);
  const std::string_view header = reader.read_bytes(header_bytes);

  TensorView view;
  read_npy_dtype(find_header_value(header, "descr"), view);
  view.shape = read_npy_shape(find_header_value(header, "shape"));
  view.strides = read_npy_strides(find_header_value(header, "fortran_order"), view.shape);
  return bind_storage(std::move(view), reader.get_remaining(), 0);
}

}  // namespace rankdiff
