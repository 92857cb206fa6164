#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

namespace rankdiff {

// Framework-independent element types. The values are stored in result files: append only.
enum class DType : uint8_t {
  unknown,
  boolean,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float8_e4m3fn,
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
  float16,
  bfloat16,
  hifloat32,
  float32,
  float64,
  complex64,
  complex128,
  float8_e8m0fnu,
};
inline constexpr int dtype_count = std::to_underlying(DType::float8_e8m0fnu) + 1;

// Ignores letter case and a package prefix such as `torch.`. Returns DType::unknown for an unrecognized name.
DType parse_dtype(std::string_view name);
std::string_view get_name(DType dtype);
int get_size_bytes(DType dtype);
// The machine epsilon: the distance from 1 to the next representable number. 0 for exact types.
double get_epsilon(DType dtype);

inline bool is_complex(DType dtype) { return dtype == DType::complex64 || dtype == DType::complex128; }
inline bool is_floating(DType dtype) { return dtype >= DType::float8_e4m3fn; }

}  // namespace rankdiff
