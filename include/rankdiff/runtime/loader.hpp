#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "rankdiff/import/catalog.hpp"
#include "rankdiff/import/msprobe/rank_dump.hpp"
#include "rankdiff/runtime/cluster.hpp"
#include "rankdiff/runtime/load_scheduler.hpp"
#include "rankdiff/runtime/monitor.hpp"
#include "rankdiff/trace/rank_profile.hpp"

namespace rankdiff {

// Identifies one rank's directory in one step of one run.
struct DirectoryKey {
  int step = 0, run = 0, rank = 0;

  auto operator<=>(const DirectoryKey&) const = default;
};

// Assigns rank directories to the processes, which parse each once and keep its slices until they are extracted.
// All processes make the same calls, so they agree on which directories are loaded.
class Loader {
 public:
  Loader(const std::vector<Catalog>& catalogs, const Rules& rules, Cluster& cluster, Monitor& monitor);

  // Sets the directories that will be needed, in order. Processes that a load would leave idle prefetch from them.
  void set_prefetch_order(std::vector<DirectoryKey> upcoming);
  bool is_loaded(const DirectoryKey& key) const { return loaded_.contains(key); }
  // Collective. With `prefetch`, each process loads a full batch; otherwise only as much as the busiest process must.
  void load_directories(std::span<const DirectoryKey> required_keys, bool prefetch);
  // Collective if the directory is not yet loaded.
  const RankProfile& load_profile(const DirectoryKey& key);

  // Moves the slices of one micro-batch of a directory to `output`, if this process loaded that directory.
  void extract_slices(const DirectoryKey& key, int micro_batch, std::vector<Slice>& output);
  // Frees the run's directories, so that they are read again when needed.
  void release_run(int run);
  // Frees all remaining data of the steps up to and including `step`.
  void release_steps_through(int step);

 private:
  struct LoadedRank {
    RankProfile profile;
    std::multimap<int, Slice> slices;  // by micro-batch; only on the process that loaded it
  };

  const RankDirectory& get_directory(const DirectoryKey& key) const {
    return *catalogs_[key.run].find(key.step, key.rank);
  }
  uint64_t estimate_cost(const DirectoryKey& key) const;
  std::vector<DirectoryKey> select_round(std::span<const DirectoryKey> required_keys, bool prefetch);
  std::map<size_t, std::vector<DumpChunk>> parse_file_ranges(std::span<const DirectoryKey> keys,
                                                             const LoadSchedule& schedule);

  const std::vector<Catalog>& catalogs_;
  const Rules& rules_;
  Cluster& cluster_;
  Monitor& monitor_;
  std::vector<DirectoryKey> upcoming_;
  size_t next_index_ = 0;
  int last_released_step_ = -1;
  std::map<DirectoryKey, LoadedRank> loaded_;
  std::map<int, std::pair<RankDirectory, RecorderHeader>> first_headers_;  // by run
};

}  // namespace rankdiff
