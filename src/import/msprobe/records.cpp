#include "import/msprobe/records.hpp"

#include <bit>
#include <charconv>
#include <limits>
#include <optional>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/import/catalog.hpp"
#include "rankdiff/trace/call_name.hpp"
#include "rankdiff/trace/row_location.hpp"

namespace rankdiff {
namespace {

constexpr size_t max_dimensions = 64;
constexpr int64_t max_elements = int64_t{1} << 50;
constexpr double exact_integer_limit = 0x1p53;

// True if the raw JSON string at `text` equals `word`. The buffer is padded, so the comparison cannot overrun it.
template <size_t Size>
bool equals_raw_string(const char* text, const char (&word)[Size]) {
  return std::memcmp(text, word, Size - 1) == 0 && text[Size - 1] == '"';
}

// Skips the raw JSON string at `text` past its first dot: `Size` for `package.Size`.
const char* skip_package_prefix(const char* text) {
  const char* end = text;
  while (*end != '.' && *end != '"') ++end;
  return *end == '.' ? end + 1 : text;
}

std::string_view get_token(json::value& value) { return trim(value.raw_json_token()); }

// Reads a token that is not a JSON number: Python's NaN and Infinity, a boolean or a string. Returns nullopt for `null`
// and for a string that is not a number.
std::optional<double> read_special_number(json::value& value) {
  const std::string_view token = get_token(value);
  if (token == "null") return std::nullopt;
  if (token == "true" || token == "false") return token == "true" ? 1 : 0;
  // Dumps of static graphs store numbers as strings.
  const bool quoted = token.starts_with('"');
  const std::string_view digits = quoted ? get_json_string(value) : token;
  double number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error == std::errc() && end == digits.data() + digits.size()) return std::isnan(number) ? NAN : number;
  if (quoted) return std::nullopt;
  fail("'{}' is not a number", token.substr(0, 40));
}

std::optional<double> read_number(json::value& value) {
  double number = 0;
  if (value.get_double().get(number) != simdjson::SUCCESS) return read_special_number(value);
  // Tools such as jq save an infinity as the largest double.
  return std::abs(number) == std::numeric_limits<double>::max() ? number * INFINITY : number;
}

Symbol read_shape(json::value& source) {
  std::array<int64_t, max_dimensions> sizes;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  size_t count = 0;
  int64_t elements = 1;
  for (auto item : source.get_array()) {
    const int64_t size = item.get_int64();
    if (count == max_dimensions) fail("a shape has more than the limit of {} dimensions", max_dimensions);
    if (size < 0) fail("a shape has the negative size {}", size);
    if (__builtin_mul_overflow(elements, std::max<int64_t>(size, 1), &elements) || elements > max_elements) {
      fail("a shape has more than the limit of 2^50 elements");
    }
    sizes[count++] = size;
  }
  return intern_list({sizes.data(), count});
}

// Appends the ranks of a list of any nesting, and returns the length of its innermost lists.
size_t read_ranks(json::value source, std::vector<int64_t>& ranks, size_t depth = 0) {
  if (depth > max_dimensions) fail("a device mesh has more than the limit of {} dimensions", max_dimensions);
  size_t length = 0;
  for (json::value item : source.get_array()) {
    if (peek_first_character(item) == '[') {
      length = read_ranks(item, ranks, depth + 1);
      continue;
    }
    const int64_t rank = item.get_int64();
    if (rank < 0 || rank >= max_ranks) fail("rank {} is outside the limits of 0 and {}", rank, max_ranks - 1);
    ranks.push_back(rank);
    ++length;
  }
  return length;
}

void read_placements(json::value& source, Value& value) {
  for (json::value placement : source.get_array()) {
    if (peek_first_character(placement) != '{') continue;
    for (json::field field : placement.get_object()) {
      const std::string_view name = get_json_key(field);
      value.declared_sharded |= name.ends_with("Shard");
      value.declared_partial |= name.ends_with("Partial");
    }
  }
}

void read_checksum(json::value& source, Value& value) {
  if (peek_first_character(source) != '"') {
    const auto number = read_number(source);  // the xor of a 0-d tensor is its value
    if (!number) return;
    value.checksum = std::bit_cast<uint64_t>(*number);
  } else {
    std::string_view digits = get_json_string(source);
    if (digits.starts_with("0x")) digits.remove_prefix(2);
    if (digits.empty()) return;
    if (std::from_chars(digits.begin(), digits.end(), value.checksum, 16).ptr != digits.end() || digits.size() > 16) {
      value.checksum = std::hash<std::string_view>()(digits);
    }
  }
  value.known_fields |= known_checksum;
}

DType read_dtype(json::value& source) {
  const char* name = skip_package_prefix(source.raw_json_token().data() + 1);
  if (equals_raw_string(name, "float32")) return DType::float32;
  if (equals_raw_string(name, "bfloat16")) return DType::bfloat16;
  return parse_dtype(get_json_string(source));
}

// The `value` of a Size or a slice.
void read_list_value(json::value& source, Value& value) {
  std::vector<int64_t> numbers;
  std::string text;
  bool all_integers = true;
  for (json::value item : source.get_array()) {
    const std::string_view token = get_token(item);
    const auto number = parse_integer(token);
    all_integers = all_integers && number;
    numbers.push_back(number.value_or(0));
    text += fmt::format("{}{}", numbers.size() > 1 ? ":" : "", token == "null" ? "" : token);
  }
  value.kind = all_integers ? ValueKind::sizes : ValueKind::text;
  if (all_integers) {
    value.list = intern_list(numbers);
  } else {
    value.detail = intern(text);
  }
}

class RecordReader {
 public:
  explicit RecordReader(Value& value) : value_(value) {}

  void read_field(const char* key, json::value& source) {
    if (equals_raw_string(key, "Max")) return read_statistic(seen_max, source, value_.stats.max);
    if (equals_raw_string(key, "Min")) return read_statistic(seen_min, source, value_.stats.min);
    if (equals_raw_string(key, "Mean")) return read_statistic(seen_mean, source, value_.stats.mean);
    if (equals_raw_string(key, "Norm")) return read_statistic(seen_norm, source, value_.stats.norm);
    if (equals_raw_string(key, "dtype")) {
      mark_seen(seen_dtype);
      value_.dtype = read_dtype(source);
    } else if (equals_raw_string(key, "shape")) {
      mark_seen(seen_shape);
      value_.list = read_shape(source);
    } else if (peek_first_character(source) != 'n') {
      read_optional_field(key, source);
    }
  }

  void finish(const char* type) {
    if ((seen_fields_ & seen_shape) == 0) return finish_scalar(type);
    if (value_.kind != ValueKind::tensor) fail("a record has both a shape and a value");
    if ((non_null_fields_ & seen_max) != 0 && (non_null_fields_ & seen_min) != 0) value_.known_fields |= known_extremes;
    if ((non_null_fields_ & seen_mean) != 0) value_.known_fields |= known_mean;
    if ((non_null_fields_ & seen_norm) != 0) value_.known_fields |= known_norm;
    value_.stats.norm = std::abs(value_.stats.norm);  // the recorded Norm of a 0-d tensor is its signed value
    if (!digits_.empty() && !is_floating(value_.dtype) && !value_.is_dtensor) value_.detail = intern(digits_);
  }

 private:
  enum FieldFlag {
    seen_max = 1,
    seen_min = 2,
    seen_mean = 4,
    seen_norm = 8,
    seen_dtype = 16,
    seen_shape = 32,
    seen_value = 64
  };

  void mark_seen(FieldFlag field) {
    if ((seen_fields_ & field) != 0) fail("a record has a duplicate key");
    seen_fields_ |= field;
  }

  void read_statistic(FieldFlag field, json::value& source, double& destination) {
    mark_seen(field);
    const auto number = read_number(source);
    if (!number) return;
    destination = *number;
    non_null_fields_ |= field;
    if (std::abs(destination) >= exact_integer_limit && field <= seen_min)
      digits_ += fmt::format("{} ", get_token(source));
  }

  void read_optional_field(const char* key, json::value& source) {
    if (equals_raw_string(key, "requires_grad")) {
      value_.records_requires_grad = true;
      value_.requires_grad = source.get_bool();
    } else if (equals_raw_string(key, "value") || equals_raw_string(key, "format")) {
      mark_seen(seen_value);
      if (peek_first_character(source) == '[') return read_list_value(source, value_);
      if (peek_first_character(source) != '{') read_scalar(source, value_);
    } else if (equals_raw_string(key, "md5")) {
      read_checksum(source, value_);
    } else if (equals_raw_string(key, "data_name")) {
      const std::string_view name = get_json_string(source);
      if (name.contains(sketch_prefix)) fail("refused a data_name that contains a null character");
      if (name != "-1") value_.file = intern(name);
    } else if (equals_raw_string(key, "sketch")) {
      const std::string_view location = get_json_string(source);
      if (location.size() >= sizeof(RowLocation)) fail("a sketch location is longer than three integers can be");
      value_.file = intern(sketch_prefix + std::string(location));
    } else if (equals_raw_string(key, "group_ranks")) {
      mark_seen(seen_value);
      std::vector<int64_t> ranks;
      read_ranks(source, ranks);
      value_.list = intern_list(ranks);
      value_.kind = ValueKind::group;
    } else if (equals_raw_string(key, "device_mesh")) {
      std::vector<int64_t> mesh = {0};
      const size_t length = read_ranks(source, mesh);
      mesh[0] = static_cast<int64_t>(length);
      value_.detail = intern_list(mesh);
      value_.is_dtensor = true;
    } else if (equals_raw_string(key, "placements")) {
      read_placements(source, value_);
    }
  }

  void finish_scalar(const char* type) {
    if ((seen_fields_ & (seen_max | seen_min)) != 0 && value_.is_tensor()) fail("a tensor's record has no shape");
    if (value_.is_dtensor) fail("a record has a device mesh, but no shape");
    const char* name = skip_package_prefix(type);
    if (equals_raw_string(name, "device")) {
      value_.kind = ValueKind::device;
    } else if (equals_raw_string(name, "ProcessGroup")) {
      if (value_.kind != ValueKind::group) value_ = {.kind = ValueKind::group};
    } else if (equals_raw_string(name, "dtype")) {
      const DType dtype = parse_dtype(get_text(value_.detail));
      if (dtype != DType::unknown) value_.detail = intern(get_name(dtype));
    } else if (equals_raw_string(type, "float") && value_.kind == ValueKind::integer) {
      value_.kind = ValueKind::real;  // tools such as jq save 1.0 as 1
    }
    if (value_.is_tensor()) value_.kind = ValueKind::text;
  }

  Value& value_;
  int seen_fields_ = 0, non_null_fields_ = 0;
  std::string digits_;
};

// Returns the start of the object's `type` string, or null. Only needed if `type` is not the first key.
const char* find_record_type(json::object& object) {
  const char* type = nullptr;
  for (json::field field : object) {
    if (equals_raw_string(field.key().raw(), "type") && peek_first_character(field.value()) == '"') {
      type = field.value().raw_json_token().data() + 1;
    }
  }
  object.reset().value();
  return type;
}

}  // namespace

bool read_scalar(json::value& source, Value& value) {
  if (peek_first_character(source) == '"') {
    const std::string_view text = get_json_string(source);
    value.kind = ValueKind::text;
    // Long strings, such as prompts, would bloat the symbol table, so store their length and hash instead.
    value.detail = text.size() <= max_name_bytes
                       ? intern(text)
                       : intern(fmt::format("({} bytes, hash {:x})", text.size(), std::hash<std::string_view>()(text)));
    return true;
  }
  const std::string_view token = get_token(source);
  const auto number = read_number(source);
  if (!number) return false;
  const bool is_boolean = token[0] == 't' || token[0] == 'f';
  const bool is_integer = is_boolean || token.find_first_of(".eEIN") == std::string_view::npos;
  value.kind = is_integer ? ValueKind::integer : ValueKind::real;
  value.dtype = is_boolean ? DType::boolean : is_integer ? DType::int64 : DType::float64;
  value.stats = {*number, *number, *number, std::abs(*number)};
  value.known_fields = known_extremes | known_mean | known_norm;
  if (is_integer && std::abs(*number) >= exact_integer_limit) value.detail = intern(token);
  return true;
}

bool read_record(json::object& object, const char* opening_brace, Value& value) {
  const char* first_key = opening_brace + 1 + std::strspn(opening_brace + 1, " \t\r\n");
  const bool type_is_first = std::memcmp(first_key, R"("type": ")", 9) == 0;
  const char* type = type_is_first ? first_key + 9 : find_record_type(object);
  if (type == nullptr) return false;
  RecordReader reader(value);
  for (json::field field : object) reader.read_field(field.key().raw(), field.value());
  reader.finish(type);
  return true;
}

}  // namespace rankdiff
