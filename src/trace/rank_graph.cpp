#include "rankdiff/trace/rank_graph.hpp"

#include <algorithm>

#include "rankdiff/core/hash.hpp"

namespace rankdiff {

void append_step(RankGraph& graph, RankGraph continuation_step, int index) {
  int32_t micro_batch_count = 0;
  uint32_t end_time = 0;
  FlatMap<uint64_t, uint32_t> sequences;
  for (Slice& slice : graph.slices) {
    micro_batch_count = std::max(micro_batch_count, slice.pass.micro_batch + 1);
    for (const Node& node : slice.nodes) end_time = std::max(end_time, node.time + 1);
    slice.ends_program &= continuation_step.slices.empty();
    for (const Message& message : slice.messages) ++sequences[combine_hashes(message.channel, message.operation)];
  }
  graph.recorder.is_incomplete |= continuation_step.recorder.is_incomplete;
  for (Slice& slice : continuation_step.slices) {
    if (slice.pass.micro_batch != after_micro_batches) slice.pass.micro_batch += micro_batch_count;
    for (Node& node : slice.nodes) node.time += end_time;
    for (Message& message : slice.messages) {
      message.time += end_time;
      message.sequence += sequences[combine_hashes(message.channel, message.operation)];
    }
    for (Value& value : slice.values[0]) value.file = add_continuation_prefix(value.file, index);
    graph.slices.push_back(std::move(slice));
    graph.last_call = continuation_step.last_call;
  }
}

}  // namespace rankdiff
