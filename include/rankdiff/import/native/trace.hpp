#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "rankdiff/core/rules.hpp"
#include "rankdiff/trace/rank_graph.hpp"

// One rank's step as rankdiff_record saw it, in either of its formats. docs/trace-format.md defines the fields.
namespace rankdiff {

inline constexpr int32_t no_index = -1;
inline constexpr int max_call_depth = 1000;

struct TraceModule {
  Symbol stem{}, path{}, type{};
  int32_t parent = no_index, chunk = 0;
  bool in_experts = false;
};

// The values are those of `calls.kind`.
enum class CallKind : uint8_t {
  forward,
  recomputation,
  backward,
  gradient,
  loss,
  collective,
  update,
  state,
  shape_inference,
};

struct TraceCall {
  // The bits of `calls.flags`.
  enum Flag : uint8_t {
    did_not_return = 1,
    non_smooth_operator = 2,
    selecting_operator = 4,
    inside_backward = 8,
    compiled = 16
  };

  CallKind kind = CallKind::forward;
  uint8_t flags = 0;
  uint16_t segment = 0;
  int32_t module = no_index;
  int32_t parent = no_index, forward_call = no_index;  // earlier calls
  int32_t message = no_index;                          // of a collective whose participants are known
  Symbol function{};                                   // of a collective
  Symbol stack{};
  uint32_t first_slot = 0, slot_count = 0;

  bool has_flag(Flag flag) const { return (flags & flag) != 0; }
};

struct TraceSlot : Slot {
  uint32_t value = 0;
};

struct Trace {
  RecorderHeader header;
  int step = 0, rank = 0;
  std::vector<TraceModule> modules;
  std::vector<TraceCall> calls;  // in the order in which they began
  std::vector<TraceSlot> slots;
  std::vector<Value> values;
  std::vector<Message> messages;  // without `node`, `rank` and `time`

  std::span<const TraceSlot> get_slots(const TraceCall& call) const {
    return std::span(slots).subspan(call.first_slot, call.slot_count);
  }
};

// Parses the bytes of a trace.npz. Throws Error if a checksum, an index or a range is invalid, or a limit is exceeded.
Trace parse_trace(std::string_view file_bytes, const Rules& rules);

// Arranges the calls into the trees of their passes.
RankGraph build_trace_graph(const Trace& trace, int rank, const Rules& rules);

}  // namespace rankdiff
