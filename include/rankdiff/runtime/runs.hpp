#pragma once

#include <memory>

#include "rankdiff/runtime/job.hpp"
#include "rankdiff/runtime/loader.hpp"

namespace rankdiff {

// The runs of a job, with their directories listed and their layouts inferred. Identical on every process.
class Runs {
 public:
  // Collective: the root lists the directories, and all processes infer the layouts from the few ranks that this needs.
  // With `pair_ranks`, runs of equal layout are restricted to their common ranks.
  Runs(const Job& job, Cluster& cluster, Monitor& monitor, bool pair_ranks);

  size_t get_run_count() const { return catalogs_.size(); }
  int get_recorder_version(size_t run) const { return headers_[run].version; }
  const Catalog& get_catalog(int run) const { return catalogs_[run]; }
  const Layout& get_layout(int run) const { return layouts_[run]; }
  // The runs' layouts, and the steps and ranks that are not compared.
  const Summary& get_summary() const { return summary_; }
  // The steps that all runs have, numbered as in the target.
  const std::vector<int>& get_steps() const { return steps_; }
  // True if each run is a single rank's directory, which is compared without merging.
  bool is_single_rank_job() const { return is_single_rank_job_; }
  bool have_equal_layouts() const;
  // The recorded settings that differ between the target and the golden run, as in "torch is 2.13 against 2.12".
  std::vector<std::string> list_differing_settings() const;
  // The selected directories of one replica.
  std::vector<DirectoryKey> get_directory_keys(int run, int step, int replica) const;
  // The selected ranks over all steps, sorted.
  const std::vector<int>& get_selected_ranks(int run) const { return ranks_[run]; }
  Loader& get_loader() { return loader_; }

 private:
  const RankProfile& load_layout_profile(const Job& job, const DirectoryKey& key);
  std::vector<int> add_readable_auxiliary_ranks(const Job& job, int run, const std::vector<int>& common_ranks);
  void join_decode_steps(const Job& job, int run);
  void select_steps(const Job& job);
  void infer_layouts(const Job& job);
  void select_ranks(const Job& job, bool pair_ranks);
  void record_missing_ranks(const Job& job, size_t run, bool rank_by_rank);
  void set_prefetch_order(bool by_replica);

  std::vector<Catalog> catalogs_;
  Cluster& cluster_;
  Monitor& monitor_;
  Loader loader_;
  std::map<DirectoryKey, RankProfile> excluded_profiles_;
  std::vector<Layout> layouts_;
  std::vector<RecorderHeader> headers_;  // by run: that of its first selected rank
  Summary summary_;
  std::vector<int> steps_;
  std::vector<std::vector<int>> ranks_;
  bool is_single_rank_job_ = false;
};

}  // namespace rankdiff
