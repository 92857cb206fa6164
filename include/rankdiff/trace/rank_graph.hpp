#pragma once

#include <compare>
#include <vector>

#include "rankdiff/trace/message.hpp"
#include "rankdiff/trace/node.hpp"
#include "rankdiff/trace/recorder_header.hpp"
#include "rankdiff/trace/run_properties.hpp"

namespace rankdiff {

// The micro-batch index of the calls after the last backward pass: gradient reductions and the optimizer. The updated
// weights form a forward pass with this index, which comes last.
inline constexpr int32_t after_micro_batches = -1;

// The forward or backward pass of one micro-batch through one model chunk on one rank.
struct Pass {
  int32_t micro_batch = 0, chunk = 0;
  bool backward = false;

  auto operator<=>(const Pass&) const = default;
};

// The calls of one pass: the unit of transfer between processes. Ranks that made identical calls share a slice.
struct Slice {
  Pass pass;
  std::vector<Node> nodes;
  std::vector<Slot> slots;
  std::vector<int32_t> ranks;
  std::vector<std::vector<Value>> values;  // by rank, then slot
  std::vector<Message> messages;
  bool ends_program = false;   // the rank's last recorded call is here
  bool is_unfinished = false;  // a call began and never returned

  void visit_fields(auto& visit) { visit(pass, nodes, slots, ranks, values, messages, ends_program, is_unfinished); }
};

struct RankGraph {
  int rank = 0;
  std::string task, level, framework;
  int merged_cp = 0;  // as in Layout
  RecorderHeader recorder;
  std::vector<Slice> slices;  // ordered by start time
  std::string last_call;
  // The last entry of dump.json, if construct.json lists later calls whose entries are missing.
  std::string last_call_with_values;
  // The checksum of the group of the batched sends and receives, whose ranks are not recorded. 0 if there is none.
  uint32_t batch_group_id = 0;
  RunProperties properties;
};

// Appends the passes of the rank's next step as further micro-batches. `index` is that step's index among the
// continuation steps.
void append_step(RankGraph& graph, RankGraph continuation_step, int index);

}  // namespace rankdiff
