#include "runtime/profile_probe.hpp"

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/parallel.hpp"
#include "rankdiff/import/rank_import.hpp"
#include "rankdiff/runtime/archive.hpp"

namespace rankdiff {
namespace {

ProfileProbe probe_profile(const RankDirectory& directory, const Rules& rules) {
  try {
    return {.profile = build_rank_profile(import_rank(directory, rules), rules)};
  } catch (const Error&) {
    return {.is_unreadable = true};
  }
}

}  // namespace

std::vector<ProfileProbe> probe_profiles(std::span<const RankDirectory> directories, const Rules& rules,
                                         Cluster& cluster) {
  const size_t process_count = cluster.size(), local_process = cluster.get_process_index();
  std::vector<ProfileProbe> local_probes((directories.size() + process_count - 1 - local_process) / process_count),
      probes(directories.size());
  for_each_index(local_probes.size(), [&](size_t i) {
    local_probes[i] = probe_profile(directories[i * process_count + local_process], rules);
  });
  const std::vector<std::string> messages = cluster.gather_all(pack(local_probes));
  for (size_t process = 0; process < process_count; ++process) {
    local_probes = unpack<std::vector<ProfileProbe>>(messages[process]);
    for (size_t i = 0; i < local_probes.size(); ++i) probes[i * process_count + process] = std::move(local_probes[i]);
  }
  return probes;
}

}  // namespace rankdiff
