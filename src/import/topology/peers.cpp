#include "import/topology/peers.hpp"

#include <algorithm>
#include <ranges>
#include <set>

namespace rankdiff {
namespace {

using Location = RankProfile::Location;

// The threshold allows for tp shards that share routers and position tables, and for a replica with a faulty weight.
constexpr double min_replica_common_fraction = 0.7;

}  // namespace

double compute_common_fraction(const std::vector<uint64_t>& a, const std::vector<uint64_t>& b) {
  if (a.empty() || b.empty()) return NAN;
  std::vector<uint64_t> common;
  std::ranges::set_intersection(a, b, std::back_inserter(common));
  return static_cast<double>(common.size()) / static_cast<double>(std::min(a.size(), b.size()));
}

std::vector<int> make_arithmetic_sequence(int first, int stride, int size) {
  std::vector<int> ranks(size);
  for (int i = 0; i < size; ++i) ranks[i] = first + i * stride;
  return ranks;
}

std::vector<int> PeerFinder::get_group_ranks(Symbol group) const {
  if (group == get_default_group()) return make_arithmetic_sequence(0, 1, recorded_ranks_.back() + 1);
  return get_list(group) | std::ranges::to<std::set<int>>() | std::ranges::to<std::vector>();
}

std::optional<bool> PeerFinder::have_same_weights(int rank, int peer) const {
  if (!is_recorded(peer)) return std::nullopt;
  const double common_fraction = compute_common_fraction(get_profile_(rank).weights, get_profile_(peer).weights);
  return std::isnan(common_fraction) ? std::nullopt : std::optional(common_fraction >= min_replica_common_fraction);
}

bool PeerFinder::splits_sequence(int rank, const RankProfile::Exchange& exchange) const {
  const std::vector<int> members = get_group_ranks(exchange.group);
  const auto is_matching_mesh = [&](const RankProfile::Exchange& item) {
    return item.location == Location::mesh && get_group_ranks(item.group) == members;
  };
  if (std::ranges::any_of(get_profile_(rank).groups, is_matching_mesh)) return false;
  // Check the first other member: in a group over two axes, it lies along the faster one.
  const auto peer = std::ranges::find_if(members, [&](int item) { return item != rank && is_recorded(item); });
  const auto is_same = peer != members.end() ? have_same_weights(rank, *peer) : std::nullopt;
  const auto is_used_with_weights = [&](const RankProfile::Exchange& item) {
    return item.group == exchange.group && item.location != Location::without_weights;
  };
  return is_same.value_or(std::ranges::none_of(get_profile_(rank).groups, is_used_with_weights));
}

bool PeerFinder::is_ring(int rank, const RankProfile::Transfer& transfer) const {
  if (transfer.location == Location::without_weights) return true;
  // Require several weights: the only recorded weight of a pipeline stage may be a tied one.
  return have_same_weights(rank, transfer.peer).value_or(false) &&
         std::min(get_profile_(rank).weights.size(), get_profile_(transfer.peer).weights.size()) > 1;
}

std::vector<int> PeerFinder::find_context_group(int rank, bool attention_only) const {
  std::set<int> reached = {rank};
  std::set<Symbol> visited_groups;
  for (std::vector<int> pending_ranks = {rank}; !pending_ranks.empty();) {
    const int current = pending_ranks.back();
    pending_ranks.pop_back();
    const auto visit_peer = [&](int peer) {
      if (reached.insert(peer).second && is_recorded(peer)) pending_ranks.push_back(peer);
    };
    for (const RankProfile::Exchange& item : get_profile_(current).groups) {
      if ((!attention_only || item.location == Location::without_weights) && visited_groups.insert(item.group).second &&
          splits_sequence(current, item))
        std::ranges::for_each(get_group_ranks(item.group), visit_peer);
    }
    for (const RankProfile::Transfer& item : get_profile_(current).transfers) {
      if (item.sends && is_ring(current, item)) visit_peer(item.peer);
    }
  }
  return reached.size() > 1 ? std::vector(reached.begin(), reached.end()) : std::vector<int>();
}

std::vector<std::vector<int>> PeerFinder::find_tensor_groups(int rank) const {
  const std::vector<int> context_group = find_context_group(rank);
  std::vector<RankProfile::Exchange> exchanges = get_profile_(rank).groups;
  std::ranges::stable_sort(exchanges, std::greater(), [&](const RankProfile::Exchange& item) {
    return std::tuple(item.location == Location::mesh, item.location == Location::with_weights,
                      get_group_ranks(item.group).size());
  });
  std::vector<std::vector<int>> groups;
  for (const RankProfile::Exchange& item : exchanges) {
    std::vector<int> members = get_group_ranks(item.group);
    const auto shares_sequence = [&](int member) {
      return member != rank && std::ranges::binary_search(context_group, member);
    };
    if (std::ranges::none_of(members, shares_sequence) && !std::ranges::contains(groups, members))
      groups.push_back(std::move(members));
  }
  return groups;
}

int PeerFinder::find_next_stage(int rank) const {
  for (const RankProfile::Transfer& item : get_profile_(rank).transfers) {
    if (item.sends && !is_ring(rank, item)) return item.peer;
  }
  return -1;
}

// Only a receive before the first send counts: a later one may be a gradient from the next stage.
int PeerFinder::find_previous_stage(int rank) const {
  for (const RankProfile::Transfer& item : get_profile_(rank).transfers) {
    if (!is_ring(rank, item)) return item.sends ? -1 : item.peer;
  }
  return -1;
}

int PeerFinder::count_expert_holders(int rank, int stride) const {
  const auto holds_other_experts = [&](int peer) {
    return have_same_weights(rank, peer).value_or(false) &&
           compute_common_fraction(get_profile_(rank).expert_weights, get_profile_(peer).expert_weights) == 0;
  };
  int count = 1;
  while (holds_other_experts(rank + count * stride)) ++count;
  return count;
}

}  // namespace rankdiff
