// A module's calls, backward calls and gradients are anchors: the trace determines their pass. A loss or a top-level
// collective gets the pass whose data it carries, or else that of a neighboring anchor.
#include "import/native/call_passes.hpp"

#include <algorithm>
#include <set>

#include "rankdiff/core/hash.hpp"

namespace rankdiff {
namespace {

constexpr Pass final_pass = {after_micro_batches, 0, true};

Pass to_backward_pass(Pass pass) { return {pass.micro_batch, pass.chunk, true}; }

class CallPassFinder {
 public:
  explicit CallPassFinder(const Trace& trace)
      : trace_(trace), passes_(trace.calls.size()), outermost_call_counts_(trace.modules.size()) {}

  std::vector<std::optional<Pass>> assign_passes() {
    for (int32_t index = 0; index < std::ssize(passes_); ++index) {
      passes_[index] = find_own_pass(trace_.calls[index]);
      if (passes_[index] && is_anchor(trace_.calls[index])) anchors_.push_back(index);
    }
    index_boundary_values();
    for (int32_t index = 0; index < std::ssize(passes_); ++index) {
      const TraceCall& call = trace_.calls[index];
      // Reentrant checkpointing starts backward passes of its own.
      if (call.kind == CallKind::loss && !call.has_flag(TraceCall::inside_backward)) {
        passes_[index] = find_loss_pass(index);
      } else if (call.kind == CallKind::collective) {
        passes_[index] = find_collective_pass(index);
      }
    }
    return std::move(passes_);
  }

 private:
  static bool is_anchor(const TraceCall& call) {
    return call.kind == CallKind::forward ? call.parent == no_index
                                          : call.kind == CallKind::backward || call.kind == CallKind::gradient;
  }

  std::optional<Pass> find_own_pass(const TraceCall& call) {
    const std::optional<Pass> forward_pass = call.forward_call != no_index ? passes_[call.forward_call] : std::nullopt;
    switch (call.kind) {
      case CallKind::forward:
        if (call.parent != no_index)
          return trace_.calls[call.parent].kind == CallKind::forward ? passes_[call.parent] : std::nullopt;
        latest_micro_batch_ = outermost_call_counts_[call.module]++;
        return Pass{latest_micro_batch_, trace_.modules[call.module].chunk, false};
      case CallKind::recomputation:
      case CallKind::backward:
        return forward_pass.transform(to_backward_pass);
      case CallKind::gradient:
        return Pass{forward_pass ? forward_pass->micro_batch : latest_micro_batch_, trace_.modules[call.module].chunk,
                    true};
      case CallKind::update:
        return Pass{after_micro_batches, trace_.modules[call.module].chunk, true};
      default:
        return std::nullopt;
    }
  }

  static uint64_t compute_boundary_key(const Value& value, Section section) {
    return combine_hashes(compute_fingerprint(value), section);
  }

  // Indexes the tensors that enter and leave the outermost calls, in both directions.
  void index_boundary_values() {
    if (std::ranges::none_of(trace_.messages, &Message::is_point_to_point)) return;
    for (const int32_t index : anchors_) {
      const TraceCall& call = trace_.calls[index];
      if (call.kind == CallKind::backward && trace_.calls[call.forward_call].parent != no_index) continue;
      for (const TraceSlot& slot : trace_.get_slots(call)) {
        const Value& value = trace_.values[slot.value];
        if (value.is_float_tensor() && (slot.section == Section::input || slot.section == Section::output))
          boundary_values_.emplace(compute_boundary_key(value, slot.section), index);
      }
    }
  }

  // Returns the pass of the latest call that produced the sent tensor, or of the next that consumes the received one.
  std::optional<Pass> find_pass_by_data(int32_t index, const Message& message) {
    const bool sends = message.operation == Operation::send;
    const uint64_t key = sends ? compute_boundary_key(message.sent, Section::output)
                               : compute_boundary_key(message.received, Section::input);
    auto found = boundary_values_.lower_bound({key, index});
    if (found == (sends ? boundary_values_.begin() : boundary_values_.end())) return std::nullopt;
    if (sends) --found;
    if (found->first != key) return std::nullopt;
    // Two micro-batches may hold equal data, and each has its own transfer.
    return passes_[boundary_values_.extract(found).value().second];
  }

  struct Neighbors {
    std::optional<Pass> previous, next;
  };

  Neighbors find_neighbors(int32_t index) const {
    const auto next = std::ranges::lower_bound(anchors_, index);
    return {next != anchors_.begin() ? passes_[next[-1]] : std::nullopt,
            next != anchors_.end() ? passes_[*next] : std::nullopt};
  }

  Pass find_loss_pass(int32_t index) const {
    const auto [previous, next] = find_neighbors(index);
    return next && next->backward ? *next : to_backward_pass(previous.value_or(Pass{}));
  }

  std::optional<Pass> find_collective_pass(int32_t index) {
    const TraceCall& call = trace_.calls[index];
    if (call.parent != no_index) {
      // The outputs of a recomputation show whether its collectives were right.
      const CallKind parent_kind = trace_.calls[call.parent].kind;
      return parent_kind == CallKind::forward || parent_kind == CallKind::backward ? passes_[call.parent]
                                                                                   : std::nullopt;
    }
    const auto [previous, next] = find_neighbors(index);
    if (call.message != no_index && trace_.messages[call.message].is_point_to_point()) {
      const Message& message = trace_.messages[call.message];
      if (const std::optional<Pass> pass = find_pass_by_data(index, message)) return pass;
      if (message.operation == Operation::send && previous) return previous;
      if (next) return next;
    }
    if (!previous) return next.value_or(Pass{});
    if (call.has_flag(TraceCall::inside_backward)) return previous->backward ? previous : find_loss_pass(index);
    return previous->backward ? next.value_or(final_pass) : previous;
  }

  const Trace& trace_;
  std::vector<std::optional<Pass>> passes_;
  std::vector<int32_t> outermost_call_counts_;  // by module
  int32_t latest_micro_batch_ = 0;
  std::vector<int32_t> anchors_;
  std::set<std::pair<uint64_t, int32_t>> boundary_values_;  // key and call
};

}  // namespace

std::vector<std::optional<Pass>> assign_call_passes(const Trace& trace) {
  return CallPassFinder(trace).assign_passes();
}

}  // namespace rankdiff
