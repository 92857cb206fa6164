#include "rankdiff/core/dtype.hpp"

#include <array>
#include <ranges>
#include <utility>

#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

struct DTypeInfo {
  std::string_view name;
  int size_bytes;
  double epsilon;
};

constexpr std::array<DTypeInfo, dtype_count> dtype_infos = {{
    {"unknown", 0, 0},
    {"bool", 1, 0},
    {"int8", 1, 0},
    {"int16", 2, 0},
    {"int32", 4, 0},
    {"int64", 8, 0},
    {"uint8", 1, 0},
    {"uint16", 2, 0},
    {"uint32", 4, 0},
    {"uint64", 8, 0},
    {"float8_e4m3fn", 1, 0x1p-3},
    {"float8_e4m3fnuz", 1, 0x1p-3},
    {"float8_e5m2", 1, 0x1p-2},
    {"float8_e5m2fnuz", 1, 0x1p-2},
    {"float16", 2, 0x1p-10},
    {"bfloat16", 2, 0x1p-7},
    {"hifloat32", 4, 0x1p-11},
    {"float32", 4, 0x1p-23},
    {"float64", 8, 0x1p-52},
    {"complex64", 8, 0x1p-23},
    {"complex128", 16, 0x1p-52},
    {"float8_e8m0fnu", 1, 0},  // block scales: powers of two, which are exact
}};

}  // namespace

DType parse_dtype(std::string_view name) {
  const std::string unqualified_name = to_lower_case(name.substr(name.rfind('.') + 1));
  for (const auto& [index, info] : std::views::enumerate(dtype_infos)) {
    if (info.name == unqualified_name) return static_cast<DType>(index);
  }
  return DType::unknown;
}

std::string_view get_name(DType dtype) { return dtype_infos[std::to_underlying(dtype)].name; }

int get_size_bytes(DType dtype) { return dtype_infos[std::to_underlying(dtype)].size_bytes; }

double get_epsilon(DType dtype) { return dtype_infos[std::to_underlying(dtype)].epsilon; }

}  // namespace rankdiff
