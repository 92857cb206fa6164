#include "analysis/classify/row_peers.hpp"

#include <algorithm>
#include <map>
#include <ranges>

namespace rankdiff {

namespace {

// The two largest gains of a group, so that each member can leave its own out.
class LargestGains {
 public:
  void add_gain(double gain) {
    if (gain > largest_) std::swap(gain, largest_);
    second_ = std::fmax(second_, gain);
  }
  float get_largest_other(double gain) const { return static_cast<float>(gain == largest_ ? second_ : largest_); }

 private:
  double largest_ = 0, second_ = 0;
};

struct PeerGroup {
  int passing_count = 0;
  LargestGains l2, row;
};

uint64_t compute_peer_key(const Match& match, const Link& link) {
  const MergedNode& node = *match.get_node(link.row);
  uint64_t key = combine_hashes(node.type, link.name, node.in_backward);
  for (const char character : get_text(node.path)) {
    if (character < '0' || character > '9') key = key * 131 + static_cast<unsigned char>(character);
  }
  return key;
}

}  // namespace

std::vector<PeerGains> measure_peer_gains(const Match& match, const LinkStates& states) {
  constexpr int min_peer_count = 2;
  std::map<uint64_t, PeerGroup> groups;
  std::vector<const PeerGroup*> link_groups(match.links.size());
  for (const auto& [link, state, link_group] : std::views::zip(match.links, states.links, link_groups)) {
    if ((link.section != Section::input && link.section != Section::output) || std::isnan(state.test.gain)) continue;
    PeerGroup& group = groups[compute_peer_key(match, link)];
    link_group = &group;
    if (state.outcome != LinkState::Outcome::passes) continue;
    ++group.passing_count;
    group.l2.add_gain(state.test.gain);
    group.row.add_gain(state.test.row_gain);
  }
  std::vector<PeerGains> gains(match.links.size());
  bool has_error = false;
  for (const auto& [state, group, peers] : std::views::zip(states.links, link_groups, gains)) {
    if (group == nullptr || group->passing_count - (state.outcome == LinkState::Outcome::passes) < min_peer_count)
      continue;
    peers = {group->l2.get_largest_other(state.test.gain), group->row.get_largest_other(state.test.row_gain)};
    has_error |= state.test.gain > 0;
  }
  if (!has_error) gains.clear();
  return gains;
}

void apply_peer_gains(PeerGains peers, const RowLimits& limits, bool is_linear, Computation& computation) {
  if (std::isnan(peers.l2)) return;
  const double min_factor = is_linear ? 1 : 1 / limits.peer_range;
  computation.gain = std::clamp(limits.peer_margin * peers.l2, min_factor * computation.gain, computation.gain);
  // The worst row has a heavy tail, which a few other layers do not bound from above.
  computation.row_gain =
      std::clamp(limits.peer_margin * peers.row, computation.row_gain, limits.peer_range * computation.row_gain);
  computation.limit_source = LimitSource::peers;
}

}  // namespace rankdiff
