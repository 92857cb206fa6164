#include "rankdiff/shapes/table.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <simdjson.h>
#include <tsl/robin_map.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <charconv>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/trace/call_name.hpp"
#include "shapes/csv_record.hpp"
#include "shapes/table_header.hpp"

namespace rankdiff {
namespace {

constexpr size_t max_tensors = 4096, max_dimensions = 64;

std::string quote_cell(std::string_view cell) {
  constexpr size_t max_length = 60;
  return fmt::format("'{}{}'", cell.substr(0, max_length), cell.size() > max_length ? "..." : "");
}

// Parses a number such as 4.096E+03. Rejects it if the mantissa has fewer digits than the integer, since it may be
// rounded.
std::optional<int64_t> parse_scientific(std::string_view digits, std::string_view exponent) {
  std::string plain_digits(digits);
  if (plain_digits.size() > 1 && (plain_digits[1] == '.' || plain_digits[1] == ',')) plain_digits.erase(1, 1);
  const int64_t power = parse_integer(exponent).value_or(-1);
  if (power < 0 || power >= std::ssize(plain_digits) || (digits.size() > 1 && digits.size() == plain_digits.size()) ||
      plain_digits.find_first_not_of('0', power + 1) != std::string::npos)
    return std::nullopt;
  return parse_integer(plain_digits.substr(0, power + 1));
}

// Parses spreadsheet formats: 2.0 and 2,00 are 2; 4,096 and 4.096 are 4096. 4,000 is ambiguous and is rejected.
std::optional<int64_t> parse_count(std::string_view cell) {
  if (const auto number = parse_integer(cell)) return number;
  if (const size_t offset = cell.find("E+"); offset != std::string_view::npos)
    return parse_scientific(cell.substr(0, offset), cell.substr(offset + 2));
  for (const std::string_view non_breaking_space : {"\u00a0", "\u202f"}) {
    if (const size_t offset = cell.find(non_breaking_space); offset <= 3)
      return parse_count(boost::replace_all_copy(std::string(cell), non_breaking_space, " "));
  }
  const size_t separator_offset = cell.find_first_of("., ");
  if (separator_offset == std::string_view::npos) return std::nullopt;
  const std::vector<std::string_view> groups = split(cell, cell[separator_offset]);
  if (cell[separator_offset] != ' ' && cell.find_last_not_of('0') == separator_offset)
    return groups[1].size() == 3 ? std::nullopt : parse_integer(groups[0]);
  const bool has_thousands =
      separator_offset >= 1 && separator_offset <= 3 && cell[0] != '0' &&
      std::all_of(groups.begin() + 1, groups.end(), [](auto group) { return group.size() == 3; });
  return has_thousands ? parse_integer(fmt::to_string(fmt::join(groups, ""))) : std::nullopt;
}

// Case-insensitive hash and equality for operator names.
struct CaseInsensitiveHash {
  size_t operator()(std::string_view name) const {
    constexpr uint64_t case_bits = 0x2020202020202020;
    uint64_t hash = name.size();
    for (size_t offset = 0; offset < name.size(); offset += sizeof hash) {
      uint64_t characters = 0;
      name.copy(reinterpret_cast<char*>(&characters), sizeof characters, offset);
      hash = combine_hashes(hash, characters | case_bits);
    }
    return hash;
  }
};

struct CaseInsensitiveEqual {
  static char to_lower(char character) {
    return character >= 'A' && character <= 'Z' ? static_cast<char>(character | ' ') : character;
  }
  bool operator()(std::string_view a, std::string_view b) const {
    return std::ranges::equal(a, b, {}, to_lower, to_lower);
  }
};

class TableReader {
 public:
  explicit TableReader(ShapeObservations& observations) : observations_(observations) {}

  void read_table(const TableText& table, std::vector<ShapeObservation>& output) {
    path_ = table.path;
    header_ = find_header(table);
    record_missing_axes();
    std::string_view text = header_.body;
    for (row_ = header_.row + 1; !text.empty(); ++row_) {
      if (!consume_csv_record(text, header_.separator, cells_))
        fail("{}: row {}, column {}: a quote is not closed, or text follows it", path_, row_, cells_.size() + 1);
      if (is_data_row()) output.push_back(read_row());
    }
    if (output.empty()) fail("{}: no rows follow the header in row {}", path_, header_.row);
    const AxisSizes& first = *output[0].layout;
    observations_.sources.push_back(
        {path_, fmt::format("{} row{}", output.size(), output.size() == 1 ? "" : "s"), {first, first[0]}});
  }

 private:
  [[noreturn]] void fail_at(size_t column, std::string_view message) const {
    fail("{}: row {}, column {} ({}): {}", path_, row_, header_.cell_indices[column] + 1, get_column_name(column),
         message);
  }

  void record_missing_axes() {
    const bool has_lengths = header_.cell_indices[length_axis] != TableHeader::absent;
    if (!observations_.sources.empty() && has_lengths != observations_.has_lengths)
      fail("{}: only one of the two tables has a seq_length column; add it to both or to neither", path_);
    observations_.has_lengths = has_lengths;
    for (const ShapeAxis axis : {tp_axis, cp_axis, ep_axis}) {
      if (header_.cell_indices[axis] == TableHeader::absent)
        observations_.notes.push_back(fmt::format("{0} has no column {1}; assuming {1}=1", path_, get_axis_name(axis)));
    }
  }

  // False for empty rows and for repeated headers, which concatenated tables contain.
  bool is_data_row() const {
    size_t filled_count = cells_.size();
    while (filled_count > 0 && strip_cell(cells_[filled_count - 1]).empty()) --filled_count;
    if (filled_count > header_.cells.size())
      fail("{}: row {}, column {}: the header has only {} columns; a shape that contains '{}' must be quoted", path_,
           row_, filled_count, header_.cells.size(), header_.separator);
    return filled_count > 0 && cells_ != header_.cells;
  }

  std::string_view get_cell(size_t column) const {
    if (header_.cell_indices[column] >= cells_.size())
      fail_at(column, fmt::format("the row ends after {} cell{}", cells_.size(), cells_.size() == 1 ? "" : "s"));
    return strip_cell(cells_[header_.cell_indices[column]]);
  }

  ShapeObservation read_row() {
    const uint32_t op = read_operator();
    AxisSizes layout = {1, 1, 1, 1};
    for (size_t axis = 0; axis < layout.size(); ++axis) {
      if (header_.cell_indices[axis] == TableHeader::absent) continue;
      layout[axis] = parse_count(get_cell(axis)).value_or(0);
      if (layout[axis] < 1 || layout[axis] > max_axis_sizes[axis])
        fail_at(axis, fmt::format("expected an integer from 1 to {} in plain digits, but found {}",
                                  max_axis_sizes[axis], quote_cell(get_cell(axis))));
    }
    const size_t size_offset = observations_.sizes.size();
    signature_.clear();
    read_tensors(input_column);
    read_tensors(output_column);
    if (last_signature_ == nullptr || *last_signature_ != signature_)
      last_signature_ = observations_.intern_value(signature_);
    return {observations_.intern_value(layout), last_signature_, size_offset, op, row_};
  }

  uint32_t read_operator() {
    std::string_view name = get_cell(op_column);
    std::string unescaped;
    if (name.contains('"')) name = unescaped = boost::replace_all_copy(std::string(name), R"("")", R"(")");
    // Fast path: rows are usually grouped by operator, or by layout with the same operator order.
    for (const uint32_t candidate : {last_op_, last_op_ + 1}) {
      if (candidate < observations_.operators.size() && observations_.operators[candidate].path == name)
        return last_op_ = candidate;
    }
    if (const auto found = operators_.find(name); found != operators_.end()) {
      if (found->first != name && !std::exchange(has_reported_case_, true))
        observations_.notes.push_back(
            fmt::format("operator names are case-insensitive: {} and {} in row {} are treated as one operator",
                        quote_cell(found->first), quote_cell(name), row_));
      return last_op_ = found->second;
    }
    if (name.empty()) fail_at(op_column, "the operator has no name");
    if (name.size() > max_name_bytes)
      fail_at(op_column, fmt::format("the name is longer than the limit of {} bytes", max_name_bytes));
    if (!simdjson::validate_utf8(name)) fail_at(op_column, "the name is not UTF-8; save the table as CSV in UTF-8");
    last_op_ = static_cast<uint32_t>(observations_.operators.size());
    operators_.emplace(observations_.operators.emplace_back(Operator{std::string(name)}).path, last_op_);
    return last_op_;
  }

  void read_tensors(TableColumn column) {
    const std::string_view text = get_cell(column);
    if (text.empty()) return;
    const char *next = text.data(), *const end = next + text.size();
    const auto skip_spaces = [&] {
      while (next != end && *next == ' ') ++next;
    };
    const auto fail_with = [&](std::string_view message) {
      fail_at(column, fmt::format("{} {}", quote_cell(text), message));
    };
    constexpr std::string_view invalid_shape_message = "is not a list of shapes such as \"4096,1024;1024,3072\"";
    for (size_t index = 0;; ++index, ++next) {
      if (index == max_tensors) fail_with(fmt::format("has more than the limit of {} tensors", max_tensors));
      TensorSignature& tensor = signature_.emplace_back(make_tensor_signature(column, index));
      skip_spaces();
      for (bool has_next_dimension = next != end && *next != ';'; has_next_dimension; ++tensor.rank) {
        if (tensor.rank == max_dimensions)
          fail_with(fmt::format("has more than the limit of {} dimensions", max_dimensions));
        skip_spaces();
        uint64_t size = 0;
        const auto [after, error] = std::from_chars(next, end, size);
        if (after == next) fail_with(invalid_shape_message);
        if (error != std::errc() || size > max_dimension_size)
          fail_with(fmt::format("has a size above the limit of {}", max_dimension_size));
        if (*next == '0' && after - next > 1) fail_with("has a size with a leading 0; remove thousands separators");
        observations_.sizes.push_back(static_cast<int64_t>(size));
        next = after;
        skip_spaces();
        has_next_dimension = next != end && *next == ',';
        next += has_next_dimension;
      }
      if (next == end) return;
      if (*next != ';') fail_with(invalid_shape_message);
    }
  }

  TensorSignature make_tensor_signature(TableColumn column, size_t index) {
    const bool is_output = column == output_column;
    std::vector<Symbol>& names = slot_names_[is_output];
    if (index == names.size()) names.push_back(intern(fmt::format("{}.{}", is_output ? "output" : "input", index)));
    return {names[index], is_output ? Section::output : Section::input, observations_.table_dtype};
  }

  ShapeObservations& observations_;
  std::string path_;
  TableHeader header_;
  int row_ = 0;
  std::vector<std::string_view> cells_;
  CallSignature signature_;
  const CallSignature* last_signature_ = nullptr;
  uint32_t last_op_ = 0;
  bool has_reported_case_ = false;
  std::array<std::vector<Symbol>, 2> slot_names_;
  // StoreHash is true, so that rehashing does not read the names again.
  tsl::robin_map<std::string_view, uint32_t, CaseInsensitiveHash, CaseInsensitiveEqual,
                 std::allocator<std::pair<std::string_view, uint32_t>>, true>
      operators_;
};

}  // namespace

ShapeObservations read_shape_tables(const TableText& table, const std::optional<TableText>& checked, DType dtype) {
  ShapeObservations observations;
  observations.is_table = true;
  observations.has_check = checked.has_value();
  observations.table_dtype = dtype;
  TableReader reader(observations);
  reader.read_table(table, observations.fitted);
  if (checked) reader.read_table(*checked, observations.checked);
  return observations;
}

}  // namespace rankdiff
