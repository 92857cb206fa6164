#include "rankdiff/runtime/runs.hpp"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/import/topology/inference.hpp"
#include "rankdiff/report/limitation_text.hpp"
#include "rankdiff/runtime/archive.hpp"
#include "runtime/profile_probe.hpp"

namespace rankdiff {
namespace {

// Only the root lists directories, because metadata operations are slow on a shared file system.
std::vector<Catalog> list_runs(const Job& job, Cluster& cluster) {
  std::vector<Catalog> catalogs;
  for (size_t run = 0; cluster.is_root() && run < job.runs.size(); ++run)
    catalogs.push_back(list_run(job.runs[run].path, job.runs[run].layout.implies_several_ranks()));
  return unpack<std::vector<Catalog>>(cluster.broadcast(pack(catalogs)));
}

std::vector<int> intersect_sorted(const std::vector<int>& a, const std::vector<int>& b) {
  std::vector<int> common;
  std::ranges::set_intersection(a, b, std::back_inserter(common));
  return common;
}

std::vector<int> subtract_sorted(const std::vector<int>& a, const std::vector<int>& b) {
  std::vector<int> remainder;
  std::ranges::set_difference(a, b, std::back_inserter(remainder));
  return remainder;
}

std::string get_run_label(size_t run) {
  if (run == golden_side) return "golden run";
  return run <= baseline_side ? std::string(get_name(static_cast<Side>(run))) : fmt::format("run {}", run + 1);
}

// Returns the run's first rank if --ranks selects none of its ranks.
int find_first_selected_rank(const Catalog& catalog, const Job& job) {
  const auto selected = std::ranges::find_if(catalog.directories,
                                             [&](const auto& directory) { return job.ranks.contains(directory.rank); });
  return (selected != catalog.directories.end() ? *selected : catalog.directories[0]).rank;
}

bool has_layout_options(const RunOptions& run) {
  return run.layout.tp || run.layout.pp || run.layout.cp || run.layout.ep;
}

// Two ranks can be compared without merging only if their runs partition the model equally, as this signature shows.
auto compute_partition_signature(const RankProfile& rank) {
  std::set<std::pair<RankProfile::Location, size_t>> sizes;
  for (const auto& [group, location] : rank.groups) {
    if (location != RankProfile::Location::elsewhere && (group == get_default_group() || get_list(group).size() > 1))
      sizes.emplace(location, get_list(group).size());
  }
  const auto is_between_stages = [](const RankProfile::Transfer& item) {
    return item.location == RankProfile::Location::elsewhere;
  };
  auto transfers = rank.transfers | std::views::filter(is_between_stages);
  return std::tuple(sizes, !transfers.empty() && !transfers.front().sends,
                    std::ranges::any_of(transfers, &RankProfile::Transfer::sends));
}

std::set<int> collect_stages(const std::vector<int>& ranks, const Layout& layout) {
  std::set<int> stages;
  for (const int rank : ranks) stages.insert(layout.get_coordinates(rank).pp);
  return stages;
}

// Returns `common_ranks` plus one of `available_ranks` for each replica and each missing stage that precedes them (each
// missing stage with vpp). Those supply the layer counts that make the layer numbers global.
std::vector<int> add_auxiliary_ranks(const std::vector<int>& common_ranks, const std::vector<int>& available_ranks,
                                     const Layout& layout) {
  const std::set<int> stages = collect_stages(common_ranks, layout);
  const int end = layout.vpp > 1 ? layout.pp : *stages.rbegin();
  std::set<int> ranks(common_ranks.begin(), common_ranks.end());
  std::set<std::pair<int, int>> covered_stages;  // replica and stage
  for (const int rank : common_ranks) {
    Coordinates coordinates = layout.get_coordinates(rank);
    for (coordinates.pp = 0; coordinates.pp < end; ++coordinates.pp) {
      if (!stages.contains(coordinates.pp) &&
          std::ranges::binary_search(available_ranks, layout.get_rank(coordinates)) &&
          covered_stages.emplace(coordinates.dp, coordinates.pp).second)
        ranks.insert(layout.get_rank(coordinates));
    }
  }
  return {ranks.begin(), ranks.end()};
}

// rankdiff_record creates a rank's directory only for its trace, so an empty one shows that a trace was lost. If all of
// a step's traces are lost in both runs, nothing else shows it.
void record_lost_traces(const Job& job, const std::vector<Catalog>& catalogs, Summary& summary) {
  for (const auto& [run, catalog] : std::views::enumerate(catalogs)) {
    const auto is_selected = [&](const RankDirectory& directory) {
      const int step = directory.step - (run == target_side ? 0 : job.step_shift);
      return step >= 0 && job.steps.contains(step) && job.ranks.contains(directory.rank);
    };
    const auto first = std::ranges::find_if(catalog.empty_directories, is_selected);
    if (first != catalog.empty_directories.end() && catalog.directories[0].has_native_trace())
      record_gap(summary, LimitationCode::ranks_missing, fmt::format("{}, which has no trace", first->path),
                 "restore the trace, record the run again, or select other steps with --steps");
  }
}

std::map<std::string_view, std::string_view> parse_settings(Symbol settings) {
  std::map<std::string_view, std::string_view> values;
  for (const std::string_view line : split(get_text(settings), '\n')) {
    if (const size_t tab = line.find('\t'); tab != std::string_view::npos)
      values[line.substr(0, tab)] = line.substr(tab + 1);
  }
  return values;
}

InferredLayout infer_with_fallbacks(const RunOptions& run, const std::vector<int>& recorded_ranks,
                                    const ProfileSource& source) {
  std::string first_error_message;
  bool is_ambiguous = false;
  for (size_t attempt = 0; attempt <= run.fallback_layouts.size(); ++attempt) {
    // An error in a file propagates and ends the job. Only errors of the layout inference are caught.
    bool is_loading = false;
    try {
      return infer_layout(recorded_ranks, attempt == 0 ? run.layout : run.fallback_layouts[attempt - 1],
                          [&](int rank) -> const RankProfile& {
                            is_loading = true;
                            const RankProfile& profile = source(rank);
                            is_loading = false;
                            return profile;
                          });
    } catch (const Error& error) {
      if (is_loading) throw;
      if (attempt > 0) continue;
      first_error_message = fmt::format("{}: {}", run.path, error.what());
      is_ambiguous = dynamic_cast<const AmbiguousLayoutError*>(&error) != nullptr;
    }
  }
  if (is_ambiguous) throw AmbiguousLayoutError(first_error_message);
  throw Error(first_error_message);
}

}  // namespace

Runs::Runs(const Job& job, Cluster& cluster, Monitor& monitor, bool pair_ranks)
    : catalogs_(list_runs(job, cluster)),
      cluster_(cluster),
      monitor_(monitor),
      loader_(catalogs_, job.rules, cluster, monitor) {
  for (const Catalog& catalog : catalogs_) summary_.not_compared.append_range(catalog.notes);
  for (size_t run = golden_side; run < get_run_count(); ++run) {
    for (RankDirectory& directory : catalogs_[run].directories) directory.step -= job.step_shift;
    // The steps before the target resumed are dropped on purpose, and are not reported.
    std::erase_if(catalogs_[run].directories, [](const RankDirectory& directory) { return directory.step < 0; });
    if (catalogs_[run].directories.empty())
      fail("{}: --step-shift {} is greater than the last step of this run", catalogs_[run].path, job.step_shift);
  }
  for (int run = 0; get_run_count() == 2 && job.steps.selects_all() && run < 2; ++run) join_decode_steps(job, run);
  select_steps(job);
  is_single_rank_job_ =
      std::ranges::all_of(catalogs_, [](const Catalog& item) { return item.depth == Catalog::Depth::rank; }) &&
      std::ranges::none_of(job.runs, has_layout_options);
  const auto get_signature = [&](int run) {
    return compute_partition_signature(loader_.load_profile({steps_[0], run, catalogs_[run].directories[0].rank}));
  };
  for (int run = 1; is_single_rank_job_ && run < std::ssize(catalogs_); ++run)
    is_single_rank_job_ = get_signature(run) == get_signature(0);
  for (Catalog& catalog : catalogs_) {
    if (is_single_rank_job_) catalog.directories[0].rank = catalogs_[0].directories[0].rank;
  }
  for (const Catalog& catalog : catalogs_) {
    ranks_.push_back(catalog.get_ranks());
    // Until the layouts are known, --ranks applies to every run.
    std::erase_if(ranks_.back(), [&](int rank) { return !job.ranks.contains(rank); });
  }
  set_prefetch_order(false);
  infer_layouts(job);
  select_ranks(job, pair_ranks);
  record_lost_traces(job, catalogs_, summary_);
  set_prefetch_order(true);
}

// A rank that --ranks excludes still helps to infer the layout. If it is unreadable, its profile is empty.
const RankProfile& Runs::load_layout_profile(const Job& job, const DirectoryKey& key) {
  if (job.ranks.contains(key.rank)) return loader_.load_profile(key);
  if (!excluded_profiles_.contains(key)) {
    const std::span directory(catalogs_[key.run].find(key.step, key.rank), 1);
    excluded_profiles_[key] = probe_profiles(directory, job.rules, cluster_)[0].profile;
  }
  return excluded_profiles_.at(key);
}

// An auxiliary rank that --ranks excludes is probed first, and replaced if any of its steps is unreadable.
std::vector<int> Runs::add_readable_auxiliary_ranks(const Job& job, int run, const std::vector<int>& common_ranks) {
  std::vector<int> available_ranks = run == target_side ? ranks_[run] : catalogs_[run].get_ranks();
  for (std::set<int> probed_ranks;;) {
    std::vector<int> ranks = add_auxiliary_ranks(common_ranks, available_ranks, layouts_[run]);
    std::vector<RankDirectory> directories;
    std::ranges::copy_if(catalogs_[run].directories, std::back_inserter(directories), [&](const RankDirectory& item) {
      return !job.ranks.contains(item.rank) && std::ranges::binary_search(ranks, item.rank) &&
             !probed_ranks.contains(item.rank);
    });
    if (directories.empty()) return ranks;
    const std::vector<ProfileProbe> probes = probe_profiles(directories, job.rules, cluster_);
    for (size_t i = 0; i < directories.size(); ++i) {
      probed_ranks.insert(directories[i].rank);
      if (probes[i].is_unreadable) std::erase(available_ranks, directories[i].rank);
    }
  }
}

// An inference engine may record each decode iteration as a step. Joins these steps into one if the other run processes
// their tokens in a single step.
void Runs::join_decode_steps(const Job& job, int run) {
  Catalog& catalog = catalogs_[run];
  const Catalog& other = catalogs_[1 - run];
  const std::vector<int> steps = catalog.get_steps();
  if (steps.size() < 2 || other.get_steps() != std::vector{steps[0]} || other.depth != Catalog::Depth::root) return;
  const auto count_tokens = [&](int run_index, int step, int rank) -> int64_t {
    if (catalogs_[run_index].find(step, rank) == nullptr) return 0;
    const RankProfile& profile = load_layout_profile(job, {step, run_index, rank});
    return profile.has_backward ? 0 : std::reduce(profile.batch_sizes.begin(), profile.batch_sizes.end());
  };
  const int rank = find_first_selected_rank(catalog, job);
  const int64_t first = count_tokens(run, steps[0], rank);
  if (first == 0 || first >= count_tokens(1 - run, steps[0], find_first_selected_rank(other, job))) return;
  const auto later_directories = std::ranges::find(catalog.directories, steps[1], &RankDirectory::step);
  for (RankDirectory& directory : std::span(catalog.directories.begin(), later_directories)) {
    for (const int step : std::span(steps).subspan(1)) {
      const RankDirectory* continuation_step = catalog.find(step, directory.rank);
      if (continuation_step == nullptr) continue;
      directory.json_bytes += continuation_step->json_bytes;
      directory.continuation_steps.push_back(*continuation_step);
    }
  }
  catalog.directories.erase(later_directories, catalog.directories.end());
  loader_.release_run(run);
  excluded_profiles_.clear();
}

void Runs::select_steps(const Job& job) {
  const bool are_single_steps =
      std::ranges::none_of(catalogs_, [](const Catalog& item) { return item.depth == Catalog::Depth::root; });
  std::set<int> unselected;
  bool has_missing_steps = false;
  for (Catalog& catalog : catalogs_) {
    for (RankDirectory& directory : catalog.directories) {
      if (are_single_steps) directory.step = catalogs_[0].directories[0].step;
    }
    const std::string recorded = format_ranges(catalog.get_steps());
    const std::vector<int> recorded_steps = catalog.get_steps();
    std::ranges::copy_if(recorded_steps, std::inserter(unselected, unselected.end()),
                         [&](int step) { return !job.steps.contains(step); });
    if (const std::string missing = job.steps.format_missing(recorded_steps);
        !missing.empty() && !std::exchange(has_missing_steps, true)) {
      record_gap(summary_, LimitationCode::selected_steps_missing,
                 fmt::format("step(s) {}, which --steps selects but {} lacks", missing, catalog.path),
                 "record these steps, or select only steps that both runs have");
    }
    std::erase_if(catalog.directories,
                  [&](const RankDirectory& directory) { return !job.steps.contains(directory.step); });
    if (catalog.directories.empty())
      fail("{}: --steps selects none of its steps, which are {}", catalog.path, recorded);
    steps_ = &catalog == catalogs_.data() ? catalog.get_steps() : intersect_sorted(steps_, catalog.get_steps());
    if (steps_.empty())
      fail("nothing to compare: {} has step(s) {}, and {} has {}", catalogs_[0].path,
           format_ranges(catalogs_[0].get_steps()), catalog.path, format_ranges(catalog.get_steps()));
  }
  if (!unselected.empty())
    record_exclusion(summary_, fmt::format("step(s) {}, which --steps leaves out",
                                           format_ranges(std::vector(unselected.begin(), unselected.end()))));
  for (size_t run = 0; run < get_run_count(); ++run) {
    const std::vector<int> unmatched_steps = subtract_sorted(catalogs_[run].get_steps(), steps_);
    const std::string description = fmt::format("step(s) {} of the {}, which the other run lacks",
                                                format_ranges(unmatched_steps), get_run_label(run));
    // Passing a single step's directory is an explicit selection of that step.
    const bool is_explicit_selection =
        std::ranges::any_of(catalogs_, [](const Catalog& item) { return item.depth != Catalog::Depth::root; });
    if (!unmatched_steps.empty() && (is_explicit_selection || run == baseline_side)) {
      record_exclusion(summary_, description);
    } else if (!unmatched_steps.empty()) {
      record_gap(summary_, LimitationCode::steps_in_one_run, description,
                 fmt::format("give --steps {} to compare only the common steps", format_ranges(steps_)));
    }
    std::erase_if(catalogs_[run].directories, [&](const RankDirectory& directory) {
      return std::ranges::binary_search(unmatched_steps, directory.step);
    });
  }
}

void Runs::infer_layouts(const Job& job) {
  for (int run = 0; run < std::ssize(catalogs_); ++run) {
    const Catalog& catalog = catalogs_[run];
    const std::vector<int> recorded_ranks = catalog.get_ranks();
    const RankProfile empty_profile;
    const auto get_profile = [&](int rank) -> const RankProfile& {
      return catalog.find(steps_[0], rank) != nullptr ? load_layout_profile(job, {steps_[0], run, rank})
                                                      : empty_profile;
    };
    const RankProfile& first = get_profile(find_first_selected_rank(catalog, job));
    headers_.push_back(first.recorder);
    if (!is_empty(first.recorder.module_filter))
      record_exclusion(summary_, fmt::format("the modules of the {} that the filter modules={} leaves out",
                                             get_run_label(run), get_text(first.recorder.module_filter)));
    RunSummary& summary = summary_.runs.emplace_back(RunSummary{
        catalog.path, first.has_checksums && first.task == "statistics" ? "checksums" : first.task, first.level});
    if (is_single_rank_job_) {
      summary.layout.assumption = "a single rank's directory, used without merging";
      layouts_.emplace_back().rank_count = recorded_ranks[0] + 1;
      layouts_.back().merged_cp = first.merged_cp;
      layouts_.back().finalize();
      continue;
    }
    summary.layout = infer_with_fallbacks(job.runs[run], recorded_ranks, get_profile);
    layouts_.emplace_back(summary.layout.layout).merged_cp = first.merged_cp;
  }
}

std::vector<std::string> Runs::list_differing_settings() const {
  std::vector<std::string> descriptions;
  if (get_run_count() <= golden_side) return descriptions;
  const auto golden_settings = parse_settings(headers_[golden_side].settings);
  for (const auto& [name, value] : parse_settings(headers_[target_side].settings)) {
    const auto golden = golden_settings.find(name);
    if (golden != golden_settings.end() && golden->second != value)
      descriptions.push_back(fmt::format("{} is {} against {}", name, value, golden->second));
  }
  return descriptions;
}

bool Runs::have_equal_layouts() const {
  const auto get_sizes = [](const Layout& item) {
    return std::tuple(item.rank_count, item.tp, item.cp, item.pp, item.vpp, item.ep, item.etp, item.order);
  };
  return std::ranges::all_of(layouts_, [&](const Layout& item) { return get_sizes(item) == get_sizes(layouts_[0]); });
}

void Runs::select_ranks(const Job& job, bool pair_ranks) {
  const bool rank_by_rank = pair_ranks && have_equal_layouts();
  if (ranks_[0].empty())
    fail("{}: --ranks selects none of its ranks, which are {}", catalogs_[0].path,
         format_ranges(catalogs_[0].get_ranks()));
  std::vector<int> common_ranks = ranks_[0];
  for (size_t run = 0; run < get_run_count(); ++run) {
    // --ranks selects ranks of the target. In a different layout the same numbers denote other ranks.
    if (run > 0 && !rank_by_rank) ranks_[run] = catalogs_[run].get_ranks();
    common_ranks = intersect_sorted(common_ranks, ranks_[run]);
  }
  if (rank_by_rank && common_ranks.empty())
    fail("nothing to compare: {} has rank(s) {}, and {} has {}", catalogs_[0].path, format_ranges(ranks_[0]),
         catalogs_[1].path, format_ranges(catalogs_[1].get_ranks()));
  if (const std::string missing = job.ranks.format_missing(catalogs_[0].get_ranks()); !missing.empty())
    record_gap(summary_, LimitationCode::selected_ranks_missing,
               fmt::format("rank(s) {}, which --ranks selects but the target lacks", missing),
               "select only ranks that were recorded");
  for (size_t run = 0; run < get_run_count() && !is_single_rank_job_; ++run)
    record_missing_ranks(job, run, rank_by_rank);
  for (size_t run = 0; run < get_run_count() && !is_single_rank_job_ && rank_by_rank; ++run)
    ranks_[run] = add_readable_auxiliary_ranks(job, static_cast<int>(run), common_ranks);
  for (size_t run = 0; rank_by_rank && run < get_run_count(); ++run) {
    if (collect_stages(ranks_[run], layouts_[run]).contains(0)) return;
  }
  if (rank_by_rank && !is_single_rank_job_)
    record_exclusion(summary_,
                     "the first pipeline stage; without it, stage-local layer numbers are not offset by its layers");
}

void Runs::record_missing_ranks(const Job& job, size_t run, bool rank_by_rank) {
  const std::vector<int> recorded = catalogs_[run].get_ranks();
  std::vector<int> missing_ranks, excluded_ranks;
  const auto all_ranks = std::views::iota(0, layouts_[run].rank_count) | std::ranges::to<std::vector>();
  for (const int rank : subtract_sorted(all_ranks, recorded)) {
    const auto contains_rank = [&](const std::vector<int>& ranks) { return std::ranges::binary_search(ranks, rank); };
    // Between different layouts, rank numbers do not correspond; with --ranks, the coverage shows if a rank was needed.
    // A trace states its world size, so a rank that both runs lack is known to be missing too.
    const bool is_expected = headers_[run].version > 1 || std::ranges::any_of(ranks_, contains_rank);
    const bool is_needed = rank_by_rank ? job.ranks.contains(rank) && is_expected : job.ranks.selects_all();
    (is_needed && run != baseline_side ? missing_ranks : excluded_ranks).push_back(rank);
  }
  const auto format_ranks = [&](const std::vector<int>& ranks, std::string_view reason) {
    return fmt::format("rank(s) {} of the {}, which {}", format_ranges(ranks), get_run_label(run), reason);
  };
  if (!missing_ranks.empty()) {
    record_gap(summary_, LimitationCode::ranks_missing, format_ranks(missing_ranks, "were not recorded"),
               run == target_side || rank_by_rank
                   ? fmt::format("record these ranks, or give --ranks {} to compare only the recorded ones",
                                 format_ranges(intersect_sorted(recorded, ranks_[0])))
                   : "record these ranks");
  }
  if (!excluded_ranks.empty()) record_exclusion(summary_, format_ranks(excluded_ranks, "were not recorded"));
  if (const std::vector<int> unselected = subtract_sorted(recorded, ranks_[run]); !unselected.empty())
    record_exclusion(summary_, format_ranks(unselected, "--ranks leaves out"));
}

std::vector<DirectoryKey> Runs::get_directory_keys(int run, int step, int replica) const {
  const Layout& run_layout = layouts_[run];
  std::vector<DirectoryKey> keys;
  for (int index = 0; replica < run_layout.dp && index < run_layout.tp * run_layout.cp * run_layout.pp; ++index) {
    const int rank = run_layout.get_rank({index % run_layout.tp, index / run_layout.tp % run_layout.cp, replica,
                                          index / (run_layout.tp * run_layout.cp)});
    if (std::ranges::binary_search(ranks_[run], rank) && catalogs_[run].find(step, rank) != nullptr)
      keys.push_back({step, run, rank});
  }
  return keys;
}

// Orders the directories as the work items will need them: the runs interleaved, each from its first replica to its
// last.
void Runs::set_prefetch_order(bool by_replica) {
  std::vector<std::pair<double, DirectoryKey>> order;
  uint64_t bytes = 0;
  for (int run = 0; run < std::ssize(catalogs_); ++run) {
    for (const RankDirectory& directory : catalogs_[run].directories) {
      if (!std::ranges::binary_search(ranks_[run], directory.rank)) continue;
      const double position =
          by_replica ? static_cast<double>(layouts_[run].get_coordinates(directory.rank).dp) / layouts_[run].dp
                     : directory.rank;
      order.push_back({position, {directory.step, run, directory.rank}});
      bytes += directory.json_bytes;
    }
  }
  std::ranges::sort(order, {}, [](const auto& item) { return std::tuple(item.second.step, item.first, item.second); });
  loader_.set_prefetch_order(order | std::views::values | std::ranges::to<std::vector>());
  monitor_.set_expected_bytes(bytes);
}

}  // namespace rankdiff
