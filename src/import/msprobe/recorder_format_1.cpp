#include "import/msprobe/recorder_format_1.hpp"

#include <algorithm>
#include <filesystem>
#include <map>
#include <ranges>

#include "import/msprobe/calls.hpp"
#include "import/native/row_index.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/tensor/mapped_file.hpp"

namespace rankdiff {
namespace {

constexpr std::string_view sketches_magic = "rankdiff sketch\1";

// The text of `value.file` is "byte offset:number of row dimensions:sketches per row". 0 sketches means elements.
RowLocation parse_sketch_key(const Value& value, bool is_parameter_shaped) {
  const std::string_view text = get_text(value.file).substr(1);
  std::vector<int64_t> numbers;
  for (const std::string_view field : split(text, ':')) numbers.push_back(parse_integer(field).value_or(-1));
  if (numbers.size() != 3 || std::ranges::min(numbers) < 0 || numbers[1] > 2 || numbers[2] > 2)
    fail("dump.json has the invalid sketch location '{}'", escape_control_characters(text));
  RowLocation location{.offset = numbers[0], .format_version = 1};
  if (numbers[2] == 0) {
    location.encoding = RowEncoding::elements;
    location.storage_dtype = value.dtype;
    location.row_dimension_count = get_default_row_dimension_count(value.get_shape().size(), is_parameter_shaped);
  } else {
    location.encoding = RowEncoding::sketches;
    location.row_dimension_count = static_cast<uint8_t>(numbers[1]);
    location.sketches_per_row = static_cast<uint8_t>(numbers[2]);
  }
  return location;
}

// Makes `after` describe the difference of the two weights, or leaves it only its statistics.
void subtract_weight(const Value& before, Value& after) {
  std::optional<RowLocation> location = get_row_location(std::exchange(after.file, {}));
  const std::optional<RowLocation> subtrahend = get_row_location(before.file);
  if (!location || !subtrahend || before.list != after.list || location->encoding != subtrahend->encoding ||
      location->storage_dtype != subtrahend->storage_dtype ||
      location->row_dimension_count != subtrahend->row_dimension_count ||
      location->sketches_per_row != subtrahend->sketches_per_row)
    return;
  location->subtrahend_offset = subtrahend->offset;
  after.file = intern_row_location(*location);
  after.checksum = combine_hashes(after.checksum, before.checksum);
}

std::string_view strip_section(Symbol slot_name) {
  return get_text(slot_name).substr(get_text(slot_name).find('.') + 1);
}

bool is_update_entry(const Call& call) { return call.entry != nullptr && call.entry->is_update; }

class Format1Converter {
 public:
  Format1Converter(Calls calls, std::string_view sketches, int rank, const Rules& rules)
      : calls_(std::move(calls)),
        rules_(rules),
        rows_(sketches, sketches_magic.size(), sketches.size()),
        message_reader_(rank, rules),
        module_names_(parse_module_names(
            calls_.all | std::views::transform(&Call::name) | std::ranges::to<std::vector>(), rules)),
        trace_indices_(calls_.all.size(), no_index) {}

  Trace convert_calls(const RecorderHeader& header, std::span<const int32_t> update_calls) {
    trace_.header = header;
    for (const int32_t index : calls_.timeline) {
      if (std::optional<TraceCall> call = convert_call(calls_[index])) {
        trace_indices_[index] = static_cast<int32_t>(trace_.calls.size());
        call->stack = calls_[index].stack;
        call->first_slot = trace_.slots.size();
        for (const auto& [slot, value] : std::views::zip(calls_[index].get_slots(), calls_[index].get_values()))
          add_slot(slot, convert_value(value, slot.section != Section::input && slot.section != Section::output));
        add_call(*call);
      }
    }
    convert_updates(update_calls);
    return std::move(trace_);
  }

 private:
  int32_t get_module_index(Symbol stem) {
    return get_or_compute(module_indices_, stem, [&] {
      const ModuleName& name = module_names_.at(stem);
      trace_.modules.push_back({stem, name.path, name.type, no_index, name.chunk, name.in_experts});
      return static_cast<int32_t>(trace_.modules.size() - 1);
    });
  }

  int32_t get_trace_index(int32_t call) const { return call == no_node ? no_index : trace_indices_[call]; }

  // Returns the forward call of the trace that `call` is or recomputes.
  int32_t get_original_index(int32_t call) const {
    const int32_t index = get_trace_index(call);
    if (index == no_index || trace_.calls[index].kind == CallKind::forward) return index;
    return trace_.calls[index].forward_call;
  }

  Value convert_value(Value value, bool is_parameter_shaped) {
    if (!get_text(value.file).starts_with(sketch_prefix) || !value.is_tensor()) {
      value.file = {};
      return value;
    }
    const auto key = combine_hashes(value.file, value.list, value.dtype, is_parameter_shaped);
    std::tie(value.file, value.checksum) = get_or_compute(converted_files_, key, [&] {
      const RowLocation location = parse_sketch_key(value, is_parameter_shaped);
      return std::pair(intern_row_location(location), rows_.hash_rows(location, value.get_shape()));
    });
    return value;
  }

  void add_slot(Slot slot, const Value& value) {
    trace_.slots.push_back({slot, static_cast<uint32_t>(trace_.values.size())});
    trace_.values.push_back(value);
  }

  void add_call(TraceCall call) {
    call.slot_count = trace_.slots.size() - call.first_slot;
    trace_.calls.push_back(call);
  }

  std::optional<TraceCall> convert_call(const Call& call) {
    if (call.name.kind == NodeKind::api) return convert_collective(call);
    if (call.name.kind == NodeKind::gradient) {
      return TraceCall{
          .kind = CallKind::gradient,
          .module = get_module_index(call.name.stem),
          .forward_call = call.parent != no_node ? get_original_index(calls_[call.parent].counterpart) : no_index};
    }
    if (!call.is_module()) return std::nullopt;
    if (!call.name.backward) return convert_forward_call(call);
    const int32_t forward_call = get_original_index(call.counterpart);
    if (forward_call == no_index) return std::nullopt;
    return TraceCall{
        .kind = CallKind::backward, .module = get_module_index(call.name.stem), .forward_call = forward_call};
  }

  // Inside a recomputation, the k-th call of a module repeats the k-th call of that module inside the original.
  std::optional<TraceCall> convert_forward_call(const Call& call) {
    const int32_t module = get_module_index(call.name.stem);
    const int32_t parent = call.original == no_node ? get_trace_index(call.parent) : no_index;
    const int32_t sibling_index = child_counts_[combine_hashes(parent, module)]++;
    int32_t original = get_original_index(call.original);
    if (parent != no_index && trace_.calls[parent].kind == CallKind::recomputation) {
      original =
          get_or_default(children_, combine_hashes(trace_.calls[parent].forward_call, module, sibling_index), no_index);
    } else if (call.original == no_node) {
      if (parent == no_index && call.parent != no_node) return std::nullopt;
      children_[combine_hashes(parent, module, sibling_index)] = static_cast<int32_t>(trace_.calls.size());
      return TraceCall{.flags = get_operator_flags(trace_.modules[module].type), .module = module, .parent = parent};
    }
    if (original == no_index) return std::nullopt;
    return TraceCall{.kind = CallKind::recomputation, .module = module, .parent = parent, .forward_call = original};
  }

  // The format does not record operators, so the class name has to show them.
  uint8_t get_operator_flags(Symbol type) {
    return get_or_compute(operator_flags_, type, [&] {
      const std::string name = to_lower_case(get_text(type));
      const bool selects = name.contains("router") || name.contains("topk") || name.contains("moe");
      return static_cast<uint8_t>((rules_.non_smooth_activations.matches(name) ? TraceCall::non_smooth_operator : 0) |
                                  (selects ? TraceCall::selecting_operator : 0));
    });
  }

  TraceCall convert_collective(const Call& call) {
    const std::string_view stem = get_text(call.name.stem);
    TraceCall collective{.kind = CallKind::collective,
                         .flags = static_cast<uint8_t>(call.in_backward ? TraceCall::inside_backward : 0),
                         .parent = get_trace_index(call.listed_parent),
                         .function = intern(stem.substr(stem.rfind('.') + 1))};
    const size_t message_index = trace_.messages.size();
    message_reader_.read_messages(call, trace_.messages);
    if (trace_.messages.size() > message_index) collective.message = static_cast<int32_t>(message_index);
    return collective;
  }

  // A module has up to two entries: its reduced gradients, and a forward call from its old weights to the new ones.
  void convert_updates(std::span<const int32_t> update_calls) {
    std::map<int32_t, std::vector<int32_t>> calls_by_module;
    for (const int32_t index : update_calls) {
      if (module_names_.contains(calls_[index].name.stem))
        calls_by_module[get_module_index(calls_[index].name.stem)].push_back(index);
    }
    for (const auto& [module, indices] : calls_by_module) {
      const auto first_slot = static_cast<uint32_t>(trace_.slots.size());
      for (const int32_t index : indices) add_update_slots(calls_[index]);
      add_call({.kind = CallKind::update, .module = module, .first_slot = first_slot});
    }
  }

  void add_update_slots(const Call& call) {
    const std::span<const Slot> slots = call.get_slots();
    for (const auto& [slot, recorded_value] : std::views::zip(slots, call.get_values())) {
      const std::string name(strip_section(slot.name));
      Value value = convert_value(recorded_value, true);
      if (slot.section == Section::gradient) {
        // The gradients were read before any clipping.
        add_slot({intern("reduced_grad." + name), Section::reduced_gradient}, value);
        if (!trace_.header.has_update) add_slot({intern("final_grad." + name), Section::final_gradient}, value);
      } else if (slot.section == Section::output && name.contains('.')) {
        add_slot({intern("optimizer_state." + name), Section::optimizer_state}, value);
      } else if (slot.section == Section::output) {
        const auto before = std::ranges::find(slots, intern("parameters." + name), &Slot::name);
        subtract_weight(
            before != slots.end() ? convert_value(call.get_values()[before - slots.begin()], true) : Value{}, value);
        add_slot({intern("update." + name), Section::update}, value);
      }
    }
  }

  Calls calls_;
  const Rules& rules_;
  RowIndex rows_;
  MessageReader message_reader_;
  FlatMap<Symbol, ModuleName> module_names_;
  std::vector<int32_t> trace_indices_;  // by call
  Trace trace_;
  FlatMap<Symbol, int32_t> module_indices_;
  FlatMap<Symbol, uint8_t> operator_flags_;
  FlatMap<uint64_t, int32_t> child_counts_, children_;
  FlatMap<uint64_t, std::pair<Symbol, uint64_t>> converted_files_;
};

}  // namespace

Trace convert_format_1(const RankDump& dump, int rank, const Rules& rules) {
  const std::string path = fmt::format("{}/{}", dump.directory, get_row_file_name({.format_version = 1}));
  if (std::error_code ignored; !std::filesystem::exists(path, ignored))
    fail("{}: missing, although dump.json refers to it; restore or decompress it, or record the run again", path);
  const MappedFile sketches(path);
  if (!sketches.get_bytes().starts_with(sketches_magic))
    fail("{}: not a sketch file of format version 1; record the run again with this version of rankdiff", path);
  Calls calls = gather_calls(dump);
  const auto updates =
      std::ranges::stable_partition(calls.timeline, [&](int32_t index) { return !is_update_entry(calls[index]); });
  const auto update_calls = std::ranges::to<std::vector>(updates);
  calls.timeline.erase(updates.begin(), updates.end());
  repair_parents(calls, rules);
  try {
    return Format1Converter(std::move(calls), sketches.get_bytes(), rank, rules)
        .convert_calls(dump.recorder, update_calls);
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
}

}  // namespace rankdiff
