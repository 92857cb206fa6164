#pragma once

#include <cstring>
#include <string>
#include <string_view>

#include "rankdiff/core/dtype.hpp"
#include "rankdiff/tensor/zip.hpp"

namespace rankdiff {

// A one-dimensional array inside a file, whose elements need not be aligned.
template <class Element>
struct Column {
  std::string_view name, bytes;

  size_t size() const { return bytes.size() / sizeof(Element); }
  Element operator[](size_t index) const {
    Element element;
    std::memcpy(&element, &bytes[index * sizeof(Element)], sizeof(Element));
    return element;
  }
};

// An uncompressed NumPy archive in memory.
class ArrayArchive {
 public:
  explicit ArrayArchive(std::string_view file_bytes) : zip_(file_bytes) {}

  // Throws Error if the array is missing, fails its CRC-32, has another type, or has not `row_count` elements.
  template <class Element>
  Column<Element> read_column(std::string_view name, std::optional<size_t> row_count = std::nullopt) {
    constexpr DType dtype = std::is_same_v<Element, double>    ? DType::float64
                            : std::is_same_v<Element, int64_t> ? DType::int64
                            : std::is_same_v<Element, int32_t> ? DType::int32
                                                               : DType::uint8;
    return {name, read_array(name, dtype, row_count)};
  }

 private:
  std::string_view read_array(std::string_view name, DType dtype, std::optional<size_t> row_count);

  ZipArchive zip_;
};

}  // namespace rankdiff
