#pragma once

#include <span>
#include <vector>

#include "rankdiff/import/catalog.hpp"
#include "rankdiff/runtime/cluster.hpp"
#include "rankdiff/trace/rank_profile.hpp"

namespace rankdiff {

struct ProfileProbe {
  bool is_unreadable = false;
  RankProfile profile;  // empty if the directory is unreadable

  void visit_fields(auto& visit) { visit(is_unreadable, profile); }
};

// Collective. Reads the profiles of directories that the user excluded, whose errors must therefore not end the job.
// Their calls are discarded.
std::vector<ProfileProbe> probe_profiles(std::span<const RankDirectory> directories, const Rules& rules,
                                         Cluster& cluster);

}  // namespace rankdiff
