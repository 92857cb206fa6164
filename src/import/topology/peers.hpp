#pragma once

#include "rankdiff/import/topology/inference.hpp"

namespace rankdiff {

// The number of common elements of two sorted lists, as a fraction of the shorter list. NaN if either is empty.
double compute_common_fraction(const std::vector<uint64_t>& a, const std::vector<uint64_t>& b);

std::vector<int> make_arithmetic_sequence(int first, int stride, int size);

// Finds a rank's peers along each parallel axis. The location of an exchange is only a hint, and the weights decide:
// peers with equal weights split the sequence (cp), and the others split the weights (tp) or are pipeline stages.
class PeerFinder {
 public:
  PeerFinder(const std::vector<int>& recorded_ranks, const ProfileSource& source)
      : recorded_ranks_(recorded_ranks), get_profile_(source) {}

  bool is_recorded(int rank) const { return std::ranges::binary_search(recorded_ranks_, rank); }
  std::vector<int> get_group_ranks(Symbol group) const;

  // Returns the ranks that `rank` reaches transitively through rings and groups that split the sequence; empty if none.
  // With `attention_only`, follows only the groups in modules without weights, which dp cannot explain.
  std::vector<int> find_context_group(int rank, bool attention_only = false) const;
  // The candidates for the tp group of `rank`, most likely first.
  std::vector<std::vector<int>> find_tensor_groups(int rank) const;
  // Return the rank of the adjacent pipeline stage, or -1 if there is none.
  int find_next_stage(int rank) const;
  int find_previous_stage(int rank) const;
  // Counts the ranks, from `rank` on in steps of `stride`, that hold the same dense weights but different experts.
  int count_expert_holders(int rank, int stride) const;

 private:
  // Returns nullopt unless both ranks recorded weights.
  std::optional<bool> have_same_weights(int rank, int peer) const;
  bool splits_sequence(int rank, const RankProfile::Exchange& exchange) const;
  bool is_ring(int rank, const RankProfile::Transfer& transfer) const;

  const std::vector<int>& recorded_ranks_;
  const ProfileSource& get_profile_;
};

}  // namespace rankdiff
