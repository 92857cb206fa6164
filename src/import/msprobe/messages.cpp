#include <algorithm>
#include <array>
#include <charconv>

#include "import/msprobe/calls.hpp"
#include "rankdiff/trace/stack.hpp"

namespace rankdiff {
namespace {

// Searches backward, so that the entries of the user's config override the built-in ones.
const Collective* find_collective(const Call& call, const Rules& rules) {
  const auto found =
      std::find_if(rules.collectives.rbegin(), rules.collectives.rend(),
                   [&](const Collective& collective) { return collective.call.matches(get_text(call.name.stem)); });
  return found == rules.collectives.rend() ? nullptr : &*found;
}

// Returns `input.0` for the slot `input.0.3`.
std::string_view get_argument_name(const Slot& slot) {
  const std::string_view name = get_text(slot.name);
  return name.substr(0, name.find('.', name.find('.') + 1));
}

// Returns the first tensor argument in `section` for which is_selected(name) is true. A list of tensors is pooled.
template <class Filter>
Value get_tensor_argument(const Call& call, Section section, Filter&& is_selected) {
  const auto slots = call.get_slots();
  const auto values = call.get_values();
  std::string_view argument;
  for (size_t i = 0; i < slots.size() && argument.empty(); ++i) {
    if (slots[i].section == section && values[i].is_tensor() && is_selected(get_argument_name(slots[i])))
      argument = get_argument_name(slots[i]);
  }
  Value pooled;
  StatisticsPool pool;
  int tensor_count = 0;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (!values[i].is_tensor() || get_argument_name(slots[i]) != argument) continue;
    pooled = values[i];
    pool.add(pooled);
    ++tensor_count;
  }
  if (tensor_count > 1) {
    const auto elements = static_cast<int64_t>(std::min(pool.get_element_count(), 0x1p62));
    pooled = {.stats = pool.get_stats(),
              .list = intern_list({&elements, 1}),
              .dtype = pooled.dtype,
              .known_fields = pool.get_known_fields()};
  }
  pooled.file = {};
  return pooled;
}

Reduction parse_reduction(std::string_view text) {
  const std::string_view name = text.substr(text.rfind('.') + 1);
  if (name == "SUM" || name == "sum") return Reduction::sum;
  if (name == "AVG" || name == "avg") return Reduction::average;
  if (name == "MAX" || name == "max") return Reduction::max;
  return name == "MIN" || name == "min" ? Reduction::min : Reduction::other;
}

int32_t to_rank(const Value& value) {
  const bool valid = value.kind == ValueKind::integer && value.stats.max >= 0 && value.stats.max < max_ranks;
  return valid ? static_cast<int32_t>(value.stats.max) : -1;
}

// Reads the group, the reduction, and the peer or root rank: the first integer argument, unless a keyword gives it.
void read_message_options(const Call& call, Message& message) {
  int32_t rank_in_group = -1;
  for (size_t i = 0; i < call.get_slots().size(); ++i) {
    if (call.get_slots()[i].section != Section::input) continue;
    const std::string_view name = get_text(call.get_slots()[i].name);
    const Value& value = call.get_values()[i];
    if (value.kind == ValueKind::group) message.channel = value.list;
    if (value.kind == ValueKind::text) message.reduction = parse_reduction(get_text(value.detail));
    if (name == "input.async_op") message.is_asynchronous = value.stats.max != 0;
    if (name == "input.group_src" || name == "input.group_dst") rank_in_group = to_rank(value);
    const bool positional = (name == "input.1" || name == "input.2") && message.root < 0;
    if (name == "input.src" || name == "input.dst" || (positional && value.dtype == DType::int64)) {
      message.root = to_rank(value);
    }
  }
  if (rank_in_group < 0) return;
  const auto group = get_list(message.channel);
  message.root = rank_in_group < std::ssize(group) ? static_cast<int32_t>(group[rank_in_group]) : rank_in_group;
}

// The outputs normally repeat the arguments, but msprobe overwrites those of the last single transfer with the outputs
// of a later batched transfer.
bool has_overwritten_outputs(const Call& call) {
  const auto get_slot_kind = [&](std::string_view name) {
    const auto slot = std::ranges::find(call.get_slots(), intern(name), &Slot::name);
    return slot == call.get_slots().end() ? std::nullopt
                                          : std::optional(call.get_values()[slot - call.get_slots().begin()].kind);
  };
  return get_slot_kind("input.1") && get_slot_kind("output.1") && get_slot_kind("input.1") != get_slot_kind("output.1");
}

// A group that is recorded without its ranks, or by name, must not be mistaken for the default group.
bool has_unknown_group(const Call& call) {
  for (size_t i = 0; i < call.get_slots().size(); ++i) {
    const Value& value = call.get_values()[i];
    const bool is_group = value.kind == ValueKind::group || get_text(call.get_slots()[i].name) == "input.group";
    if (is_group && is_empty(value.list)) return true;
  }
  return false;
}

}  // namespace

TransferDirection get_transfer_direction(const Call& call, const Rules& rules) {
  if (!rules.communication.matches(get_text(call.name.stem))) return {};
  if (const Collective* collective = find_collective(call, rules))
    return {collective->operation == Operation::send, collective->operation == Operation::receive};
  if (!rules.batched_transfers.matches(get_text(call.name.stem))) return {};
  const auto has_operation = [&](std::string_view operation) {
    return std::ranges::any_of(call.get_values(),
                               [&](const Value& value) { return get_text(value.detail) == operation; });
  };
  return {call.entry == nullptr || has_operation("isend"), has_operation("irecv")};
}

void MessageReader::read_messages(const Call& call, std::vector<Message>& messages) {
  // `data_mode` may exclude the arguments, without which the group and the peer are unknown.
  if (call.name.backward || !std::ranges::contains(call.get_slots(), Section::input, &Slot::section)) return;
  const Collective* collective =
      get_or_compute(collectives_, call.name.stem, [&] { return find_collective(call, rules_); });
  if (collective == nullptr) {
    if (rules_.batched_transfers.matches(get_text(call.name.stem))) read_batch(call, messages);
    return;
  }
  Message message{.operation = collective->operation, .is_coalescible = collective->is_coalescible};
  read_message_options(call, message);
  if (!message.is_point_to_point() && has_unknown_group(call)) return;
  message.sent = get_tensor_argument(call, Section::input,
                                     [&](std::string_view name) { return collective->sent_argument.matches(name); });
  // The outputs repeat the arguments. The receive buffer is the first of them, except in a gather.
  const auto is_receive_buffer = [&](std::string_view name) {
    return message.operation != Operation::gather || name != "output.0";
  };
  if (message.operation != Operation::send && !(message.is_point_to_point() && has_overwritten_outputs(call)))
    message.received = get_tensor_argument(call, Section::output, is_receive_buffer);
  message.is_deferred = get_or_compute(deferred_stacks_, call.stack, [&] {
    return rules_.deferred_sources.matches(get_source_line(get_text(call.stack), rules_.library_frames));
  });
  add_message(message, call, messages);
}

// Each operation of a batch is an object whose slots share a prefix. Receive buffers are recorded before they are
// filled.
void MessageReader::read_batch(const Call& call, std::vector<Message>& messages) {
  const auto get_prefix = [&](size_t i) {
    const std::string_view name = get_text(call.get_slots()[i].name);
    return name.substr(0, name.rfind('.') + 1);
  };
  const size_t count = call.get_slots().size();
  for (size_t first = 0, i = 0; first < count; first = i) {
    Message message{.operation = Operation::receive};
    for (; i < count && get_prefix(i) == get_prefix(first); ++i) {
      const std::string_view key = get_text(call.get_slots()[i].name).substr(get_prefix(i).size());
      const Value& value = call.get_values()[i];
      const std::string_view text = get_text(value.detail);
      if (key == "tensor") message.sent = value;
      if (key == "op" && text == "isend") message.operation = Operation::send;
      if (key == "peer") message.root = to_rank(value);
      if (key == "group_id" && call.parent == no_node) {
        std::from_chars(text.begin(), text.end(), batch_group_id_, 16);
      }
    }
    if (message.operation == Operation::receive) message.sent = {};
    if (call.get_slots()[first].section == Section::input) add_message(message, call, messages);
  }
}

void MessageReader::add_message(Message message, const Call& call, std::vector<Message>& messages) {
  if (message.is_point_to_point()) {
    if (message.root < 0) return;  // a receive from any source
    const bool sends = message.operation == Operation::send;
    const std::array<int64_t, 2> endpoints = {sends ? rank_ : message.root, sends ? message.root : rank_};
    message.channel = intern_list(endpoints);
  }
  message.rank = rank_;
  message.time = call.time;
  message.sequence = sequence_counters_[combine_hashes(message.channel, message.operation)]++;
  messages.push_back(message);
}

}  // namespace rankdiff
