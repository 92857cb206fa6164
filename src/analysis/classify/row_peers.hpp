#pragma once

#include <cmath>
#include <vector>

#include "analysis/classify/row_states.hpp"

namespace rankdiff {

// How much the same slot of the same module amplified its inputs' errors in the other layers and calls, at most.
struct PeerGains {
  float l2 = NAN, row = NAN;  // NaN if there are too few
};

// Returns an entry for each link; or none if no link has both peers and an error.
std::vector<PeerGains> measure_peer_gains(const Match& match, const LinkStates& states);

// Replaces the default gains of `computation`. The range is bounded, since all peers may have the same fault.
void apply_peer_gains(PeerGains peers, const RowLimits& limits, bool is_linear, Computation& computation);

}  // namespace rankdiff
