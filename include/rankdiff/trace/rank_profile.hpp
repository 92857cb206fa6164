#pragma once

#include <string>
#include <vector>

#include "rankdiff/trace/rank_graph.hpp"

namespace rankdiff {

// The summary of a loaded rank that every process needs to infer the layout and to plan the work.
struct RankProfile {
  // The location of an exchange of activations hints at the parallel axis: in a module that owns weights, in a module
  // without any, such as core attention, or elsewhere. `mesh` means that a DTensor's device mesh declares the group.
  enum class Location : uint8_t { with_weights, without_weights, elsewhere, mesh };

  struct Exchange {
    Symbol group{};  // a list of ranks
    Location location = Location::elsewhere;

    void visit_symbols(auto&& visit) { visit(group); }
    bool operator==(const Exchange&) const = default;
  };

  struct Transfer {
    int peer = 0;
    bool sends = false;
    Location location = Location::elsewhere;

    bool operator==(const Transfer&) const = default;
  };

  std::string task, level, last_call, last_call_with_values;
  bool is_empty = true, has_modules = false, has_values = false, has_experts = false, is_unfinished = false;
  bool communicates = false, has_saved_tensors = false, has_checksums = false;
  bool has_backward = false, is_padded = false;
  bool sends_last_chunk_output = false;  // the forward pass of the highest chunk seen ends in a send
  int chunk_count = 1, micro_batch_count = 0, pass_count = 0;
  uint32_t call_count = 0;
  int merged_cp = 0;  // as in Layout

  RecorderHeader recorder;
  RunProperties properties;

  // The communication of the first forward pass, in order and without duplicates.
  std::vector<Exchange> groups;
  std::vector<Transfer> transfers;
  Symbol expert_group{};    // the group of the all-to-all next to the experts
  Symbol dispatch_group{};  // the largest group next to the experts: etp * ep ranks
  uint32_t pipeline_group_id = 0;

  Symbol first_module{};
  std::vector<uint64_t> weights, expert_weights;  // sorted fingerprints of some matrices
  std::vector<int64_t> batch_sizes;               // element count of the model's first input, per micro-batch
  std::vector<double> batch_means;                // Mean of the first module's output, per micro-batch

  void visit_fields(auto& visit) {
    visit(task, level, last_call, last_call_with_values, is_empty, has_modules, has_values, has_experts, is_unfinished,
          communicates, has_saved_tensors, has_checksums, has_backward, is_padded, sends_last_chunk_output, chunk_count,
          micro_batch_count, pass_count, call_count, properties, groups, transfers, expert_group, dispatch_group,
          pipeline_group_id, first_module, weights, expert_weights, batch_sizes, batch_means, merged_cp, recorder);
  }
};

// A placeholder for the group of all ranks, since a single rank's dump may not record the world size.
Symbol get_default_group();

RankProfile build_rank_profile(const RankGraph& graph, const Rules& rules);

}  // namespace rankdiff
