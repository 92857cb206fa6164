#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "import/native/array_archive.hpp"
#include "import/native/header.hpp"
#include "import/native/row_index.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/trace/layout.hpp"

namespace rankdiff {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t max_row_count = size_t{1} << 27, max_dimensions = 64, max_source_count = 1024;
constexpr int64_t max_elements = int64_t{1} << 50, max_chunks = 1024;

// The values of `values.kind`, and the bits of `values.flags`.
constexpr std::array value_kinds = {ValueKind::tensor, ValueKind::integer, ValueKind::real, ValueKind::text,
                                    ValueKind::unmeasured};
enum ValueFlag : uint8_t { requires_grad = 1, dtensor = 2, sharded = 4, partial_sum = 8, partial_mean = 16 };

constexpr std::array<std::pair<std::string_view, Section>, 11> sections_by_prefix = {{
    {"input", Section::input},
    {"output", Section::output},
    {"parameters", Section::parameter},
    {"parameters_grad", Section::gradient},
    {"buffers", Section::buffer},
    {"settings", Section::setting},
    {"reduced_grad", Section::reduced_gradient},
    {"final_grad", Section::final_gradient},
    {"update", Section::update},
    {"optimizer_state", Section::optimizer_state},
    {"updated_buffers", Section::updated_buffer},
}};

// Returns `column[row]`. Throws Error unless it is at least `begin` and less than `end`.
template <class Element>
Element get_in_range(const Column<Element>& column, size_t row, int64_t begin, auto end) {
  const Element element = column[row];
  if (element < begin || std::cmp_greater_equal(element, end))
    fail("{}[{}] is {}, outside the range from {} to {}", column.name, row, element, begin,
         static_cast<int64_t>(end) - 1);
  return element;
}

Section find_section(Symbol slot_name) {
  const std::string_view name = get_text(slot_name);
  for (const auto& [prefix, section] : sections_by_prefix) {
    if (name.substr(0, name.find('.')) == prefix) return section;
  }
  fail("the slot '{}' has no known role", escape_control_characters(name));
}

// Returns true if a call of `kind` can have slots in `section`.
bool is_valid_section(CallKind kind, Section section) {
  if (section == Section::setting) return true;
  switch (kind) {
    case CallKind::gradient:
      return section == Section::gradient;
    case CallKind::update:
      return section >= Section::reduced_gradient;
    case CallKind::state:
      return section == Section::parameter || section == Section::buffer;
    default:
      return !is_result(section) || section == Section::output;
  }
}

class TraceParser {
 public:
  TraceParser(std::string_view file_bytes, const Rules& rules)
      : file_(file_bytes), archive_(file_bytes), rules_(rules) {}

  Trace parse_tables() {
    parse_trace_header(archive_.read_column<uint8_t>("header").bytes, trace_);
    strings_ = read_symbols<uint8_t>("strings.bytes", "strings.ends");
    lists_ = read_symbols<int64_t>("lists.items", "lists.ends");
    read_modules();
    read_calls();
    read_values();
    read_slots();
    read_collectives();
    return std::move(trace_);
  }

 private:
  // Reads the column that determines the number of rows of its table.
  template <class Element>
  Column<Element> read_first_column(std::string_view name) {
    const auto column = archive_.read_column<Element>(name);
    row_count_ = column.size();
    if (row_count_ > max_row_count) fail("the array '{}' has more than the limit of {} rows", name, max_row_count);
    return column;
  }

  template <class Element>
  Column<Element> read_column(std::string_view name) {
    return archive_.read_column<Element>(name, row_count_);
  }

  template <class Element>
  std::vector<Symbol> read_symbols(std::string_view items_name, std::string_view ends_name) {
    const auto items = archive_.read_column<Element>(items_name);
    const auto ends = read_first_column<int64_t>(ends_name);
    std::vector<Symbol> symbols(row_count_);
    for (size_t row = 0, begin = 0; row < row_count_; ++row) {
      const size_t end = get_in_range(ends, row, static_cast<int64_t>(begin), items.size() + 1);
      symbols[row] = intern(items.bytes.substr(begin * sizeof(Element), (end - begin) * sizeof(Element)));
      begin = end;
    }
    return symbols;
  }

  static Symbol get_symbol(const std::vector<Symbol>& symbols, const Column<int32_t>& column, size_t row) {
    const int32_t index = get_in_range(column, row, no_index, symbols.size());
    return index == no_index ? Symbol{} : symbols[index];
  }

  Symbol get_name_symbol(const Column<int32_t>& column, size_t row) const {
    const Symbol name = get_symbol(strings_, column, row);
    if (get_text(name).size() > max_name_bytes)
      fail("{}[{}] is longer than the limit of {} bytes", column.name, row, max_name_bytes);
    return name;
  }

  Symbol get_rank_list(const Column<int32_t>& column, size_t row, int64_t end) {
    const Symbol list = get_symbol(lists_, column, row);
    const auto is_in_range = [&](int64_t rank) { return rank >= 0 && rank < end; };
    if (checked_rank_lists_.insert(combine_hashes(list, end)).second &&
        !std::ranges::all_of(get_list(list), is_in_range))
      fail("{}[{}] has a number outside the range from 0 to {}", column.name, row, end - 1);
    return list;
  }

  void read_modules() {
    const auto paths = read_first_column<int32_t>("modules.path"), types = read_column<int32_t>("modules.type"),
               parents = read_column<int32_t>("modules.parent"), chunks = read_column<int32_t>("modules.chunk");
    std::vector<int> depths(row_count_);
    for (size_t row = 0; row < row_count_; ++row) {
      TraceModule& module = trace_.modules.emplace_back(TraceModule{.path = get_name_symbol(paths, row),
                                                                    .type = get_name_symbol(types, row),
                                                                    .parent = get_in_range(parents, row, no_index, row),
                                                                    .chunk = get_in_range(chunks, row, 0, max_chunks)});
      if (module.parent != no_index) depths[row] = depths[module.parent] + 1;
      if (depths[row] > max_call_depth) fail("module {} is nested deeper than the limit of {}", row, max_call_depth);
      module.in_experts = std::ranges::any_of(split(get_text(module.path), '.'), [&](std::string_view component) {
        return rules_.experts.matches(component);
      });
    }
    const bool has_chunks = std::ranges::any_of(trace_.modules, [](const auto& module) { return module.chunk > 0; });
    for (TraceModule& module : trace_.modules) {
      module.stem = intern(fmt::format("Module.{}{}{}{}", has_chunks ? fmt::format("{}.", module.chunk) : "",
                                       get_text(module.path), is_empty(module.path) ? "" : ".", get_text(module.type)));
    }
  }

  void read_calls() {
    const auto kinds = read_first_column<uint8_t>("calls.kind");
    const auto modules = read_column<int32_t>("calls.module"), parents = read_column<int32_t>("calls.parent"),
               forward_calls = read_column<int32_t>("calls.forward_call"),
               segments = read_column<int32_t>("calls.segment"), stacks = read_column<int32_t>("calls.stack");
    const auto flags = read_column<uint8_t>("calls.flags");
    trace_.calls.reserve(row_count_);
    std::vector<int> depths(row_count_);
    for (size_t row = 0; row < row_count_; ++row) {
      const auto kind = CallKind{get_in_range(kinds, row, 0, std::to_underlying(CallKind::shape_inference) + 1)};
      const bool needs_module =
          kind != CallKind::loss && kind != CallKind::collective && kind != CallKind::shape_inference;
      const bool needs_forward_call = kind == CallKind::recomputation || kind == CallKind::backward;
      const TraceCall& call = trace_.calls.emplace_back(
          TraceCall{.kind = kind,
                    .flags = flags[row],
                    .segment = static_cast<uint16_t>(get_in_range(segments, row, 0, UINT16_MAX + 1)),
                    .module = get_in_range(modules, row, needs_module ? 0 : no_index, trace_.modules.size()),
                    .parent = get_in_range(parents, row, no_index, row),
                    .forward_call = get_in_range(forward_calls, row, needs_forward_call ? 0 : no_index, row),
                    .stack = get_symbol(strings_, stacks, row)});
      if (call.forward_call != no_index && trace_.calls[call.forward_call].kind != CallKind::forward)
        fail("calls.forward_call[{}] is {}, which is not a forward call", row, call.forward_call);
      if (call.parent != no_index) depths[row] = depths[call.parent] + 1;
      if (depths[row] > max_call_depth) fail("call {} is nested deeper than the limit of {}", row, max_call_depth);
    }
  }

  struct ValueColumns {
    Column<uint8_t> kind;
    Column<int32_t> text, dtype, shape;
    Column<double> max, min, sum, square_sum;
    Column<int64_t> masked_count;
    Column<uint8_t> encoding;
    Column<int32_t> storage_dtype;
    Column<int64_t> offset;
    Column<uint8_t> row_dimensions;
    Column<int64_t> piece_begin, piece_end;
    Column<uint8_t> flags;
    Column<int32_t> mesh, sources;
  };

  void read_values() {
    const ValueColumns columns = {read_first_column<uint8_t>("values.kind"),
                                  read_column<int32_t>("values.text"),
                                  read_column<int32_t>("values.dtype"),
                                  read_column<int32_t>("values.shape"),
                                  read_column<double>("values.max"),
                                  read_column<double>("values.min"),
                                  read_column<double>("values.sum"),
                                  read_column<double>("values.square_sum"),
                                  read_column<int64_t>("values.masked_count"),
                                  read_column<uint8_t>("values.encoding"),
                                  read_column<int32_t>("values.storage_dtype"),
                                  read_column<int64_t>("values.offset"),
                                  read_column<uint8_t>("values.row_dimensions"),
                                  read_column<int64_t>("values.piece_begin"),
                                  read_column<int64_t>("values.piece_end"),
                                  read_column<uint8_t>("values.flags"),
                                  read_column<int32_t>("values.mesh"),
                                  read_column<int32_t>("values.sources")};
    data_ = archive_.read_column<uint8_t>("data").bytes;
    RowIndex rows(file_, get_data_offset(), get_data_offset() + data_.size());
    trace_.values.reserve(row_count_);
    for (size_t row = 0; row < row_count_; ++row) {
      Value& value = trace_.values.emplace_back();
      value.kind = value_kinds[get_in_range(columns.kind, row, 0, value_kinds.size())];
      if (value.is_tensor()) {
        read_tensor(columns, row, rows, value);
      } else if (value.kind == ValueKind::text || value.kind == ValueKind::unmeasured) {
        value.detail = get_symbol(strings_, columns.text, row);
      } else {
        const double number = columns.max[row];
        value.stats = {number, number, number, std::abs(number)};
        value.known_fields = known_extremes | known_mean | known_norm;
        value.dtype = value.kind == ValueKind::real                     ? DType::float64
                      : get_dtype(columns.dtype, row) == DType::boolean ? DType::boolean
                                                                        : DType::int64;
      }
    }
  }

  int64_t get_data_offset() const { return data_.data() - file_.data(); }

  DType get_dtype(const Column<int32_t>& column, size_t row) {
    const Symbol name = get_symbol(strings_, column, row);
    return get_or_compute(dtypes_, name, [&] { return parse_dtype(get_text(name)); });
  }

  Symbol get_shape(const Column<int32_t>& column, size_t row) const {
    const Symbol shape = get_symbol(lists_, column, row);
    if (get_list(shape).size() > max_dimensions)
      fail("{}[{}] has more than the limit of {} dimensions", column.name, row, max_dimensions);
    for (int64_t element_count = 1; const int64_t size : get_list(shape)) {
      if (size < 0 || __builtin_mul_overflow(element_count, std::max<int64_t>(size, 1), &element_count) ||
          element_count > max_elements)
        fail("{}[{}] has a negative size, or more than the limit of 2^50 elements", column.name, row);
    }
    return shape;
  }

  void read_tensor(const ValueColumns& columns, size_t row, RowIndex& rows, Value& value) {
    value.dtype = get_dtype(columns.dtype, row);
    value.list = get_shape(columns.shape, row);
    const uint8_t flags = columns.flags[row];
    value.records_requires_grad = true;
    value.requires_grad = (flags & requires_grad) != 0;
    value.declared_sharded = (flags & sharded) != 0;
    value.declared_partial = (flags & (partial_sum | partial_mean)) != 0;
    if ((flags & dtensor) != 0) value.detail = get_rank_list(columns.mesh, row, max_ranks + 1);
    value.is_dtensor = !is_empty(value.detail);
    int64_t element_count = value.get_element_count();
    if (element_count == 0) return;
    RowLocation location;
    if (columns.piece_begin[row] != no_index || columns.piece_end[row] != no_index) {
      location.piece_begin = get_in_range(columns.piece_begin, row, 0, element_count);
      location.piece_end = get_in_range(columns.piece_end, row, location.piece_begin + 1, element_count + 1);
      element_count = location.piece_end - location.piece_begin;
    }
    value.stats = {columns.max[row], columns.min[row], columns.sum[row] / static_cast<double>(element_count),
                   std::sqrt(columns.square_sum[row])};
    value.known_fields = known_extremes | known_mean | known_norm;
    const int64_t masked_count = get_in_range(columns.masked_count, row, 0, element_count + 1);
    value.is_fully_masked = masked_count == element_count;
    location.encoding =
        RowEncoding{get_in_range(columns.encoding, row, 0, std::to_underlying(RowEncoding::sketches_with_norms) + 1)};
    if (location.encoding == RowEncoding::none) return;
    location.offset = get_file_offset(columns, row);
    location.row_dimension_count = columns.row_dimensions[row];
    if (location.encoding == RowEncoding::elements) {
      location.storage_dtype = get_dtype(columns.storage_dtype, row);
      if (location.row_dimension_count == 0)
        location.row_dimension_count = get_default_row_dimension_count(value.get_shape().size(), false);
    }
    // The rows hold zeros in place of masked elements.
    value.checksum = rows.hash_rows(location, value.get_shape()) + masked_count;
    value.file = intern_row_location(location, list_source_offsets(columns, row));
  }

  int64_t get_file_offset(const ValueColumns& columns, size_t row) const {
    return get_data_offset() + get_in_range(columns.offset, row, 0, data_.size() + 1);
  }

  std::span<const int64_t> list_source_offsets(const ValueColumns& columns, size_t row) {
    const std::span<const int64_t> sources = get_list(get_symbol(lists_, columns.sources, row));
    source_offsets_.clear();
    for (const int64_t source : sources.first(std::min(sources.size(), max_source_count))) {
      if (source < 0 || std::cmp_greater_equal(source, row_count_))
        fail("values.sources[{}] contains {}, which is not a value", row, source);
      if (RowEncoding{columns.encoding[source]} != RowEncoding::none)
        source_offsets_.push_back(get_file_offset(columns, source));
    }
    return source_offsets_;
  }

  void read_slots() {
    const auto calls = read_first_column<int32_t>("slots.call"), names = read_column<int32_t>("slots.name"),
               values = read_column<int32_t>("slots.value");
    struct NameInfo {
      Section section = Section::input;
      int32_t last_call = no_index;
    };
    FlatMap<Symbol, NameInfo> name_infos;
    trace_.slots.reserve(row_count_);
    int32_t call_index = 0;
    for (size_t row = 0; row < row_count_; ++row) {
      call_index = get_in_range(calls, row, call_index, trace_.calls.size());
      TraceCall& call = trace_.calls[call_index];
      if (call.slot_count++ == 0) call.first_slot = row;
      const Symbol name = get_name_symbol(names, row);
      const auto [entry, is_new] = name_infos.try_emplace(name);
      NameInfo& info = entry.value();
      if (is_new) info.section = find_section(name);
      if (std::exchange(info.last_call, call_index) == call_index || !is_valid_section(call.kind, info.section))
        fail("the slot '{}' of call {} is a duplicate, or does not fit the call's kind",
             escape_control_characters(get_text(name)), call_index);
      trace_.header.has_update |= info.section == Section::update;
      trace_.slots.push_back(
          {{name, info.section}, static_cast<uint32_t>(get_in_range(values, row, 0, trace_.values.size()))});
    }
  }

  Value get_message_value(const TraceCall& call, Section section) const {
    for (const TraceSlot& slot : trace_.get_slots(call)) {
      if (slot.section == section && trace_.values[slot.value].is_tensor()) return trace_.values[slot.value];
    }
    return {};
  }

  void read_collectives() {
    const auto calls = read_first_column<int32_t>("collectives.call"),
               functions = read_column<int32_t>("collectives.function");
    const auto operations = read_column<uint8_t>("collectives.operation"),
               reductions = read_column<uint8_t>("collectives.reduction");
    const auto groups = read_column<int32_t>("collectives.group"), peers = read_column<int32_t>("collectives.peer");
    for (size_t row = 0; row < row_count_; ++row) {
      TraceCall& call = trace_.calls[get_in_range(calls, row, 0, trace_.calls.size())];
      if (call.kind != CallKind::collective || !is_empty(call.function))
        fail("collectives.call[{}] is {}, which is no collective, or has an earlier row", row, calls[row]);
      call.function = get_name_symbol(functions, row);
      Message message{
          .sent = get_message_value(call, Section::input),
          .received = get_message_value(call, Section::output),
          .channel = get_rank_list(groups, row, trace_.header.world_size),
          .root = get_in_range(peers, row, no_index, trace_.header.world_size),
          .operation = Operation{get_in_range(operations, row, 0, std::to_underlying(Operation::barrier) + 1)},
          .reduction = Reduction{get_in_range(reductions, row, 0, std::to_underlying(Reduction::other) + 1)}};
      if (message.is_point_to_point() ? message.root == no_index : is_empty(message.channel)) continue;
      call.message = static_cast<int32_t>(trace_.messages.size());
      trace_.messages.push_back(message);
    }
    for (const TraceCall& call : trace_.calls) {
      if (call.kind == CallKind::collective && is_empty(call.function))
        fail("call {} is a collective without a function", &call - trace_.calls.data());
    }
  }

  std::string_view file_, data_;
  ArrayArchive archive_;
  const Rules& rules_;
  Trace trace_;
  size_t row_count_ = 0;  // of the table that is being read
  std::vector<Symbol> strings_, lists_;
  FlatMap<Symbol, DType> dtypes_;
  FlatSet<uint64_t> checked_rank_lists_;
  std::vector<int64_t> source_offsets_;
};

}  // namespace

Trace parse_trace(std::string_view file_bytes, const Rules& rules) {
  return TraceParser(file_bytes, rules).parse_tables();
}

}  // namespace rankdiff
