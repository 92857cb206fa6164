#include "cli/rank_by_rank.hpp"

#include <algorithm>

#include "rankdiff/analysis/classify/verdict.hpp"
#include "rankdiff/import/catalog.hpp"
#include "rankdiff/report/limitation_text.hpp"
#include "rankdiff/store/reader.hpp"

namespace rankdiff {
namespace {

void append_rank_summary(Summary& combined, const Summary& rank_result, int64_t first_node) {
  if (combined.runs.empty()) combined.runs = rank_result.runs;
  combined.counters += rank_result.counters;
  combined.origin_count += rank_result.origin_count;
  for (const Divergence& origin : rank_result.origins) combined.origins.emplace_back(origin).row += first_node;
  combined.stopped_ranks.append_range(rank_result.stopped_ranks);
  const auto append_unique = [](auto& destination, const auto& source) {
    for (const auto& row : source) {
      if (!std::ranges::contains(destination, row)) destination.push_back(row);
    }
  };
  append_unique(combined.steps, rank_result.steps);
  append_unique(combined.not_compared, rank_result.not_compared);
  append_unique(combined.inconclusive_reasons, rank_result.inconclusive_reasons);
}

void append_rank_result(Result& combined, const Result& rank_result, int rank) {
  Tables& tables = combined.tables;
  const size_t node_offset = tables.nodes.size(), slot_offset = tables.slots.size();
  append_rank_summary(combined.summary, rank_result.summary, static_cast<int64_t>(node_offset));
  for (const NodeRow& row : rank_result.tables.nodes) {
    NodeRow& node = tables.nodes.emplace_back(row);
    for (int64_t* parent : {&node.parent, &node.golden_parent})
      *parent += *parent == no_row ? 0 : static_cast<int64_t>(node_offset);
    node.first_slot += slot_offset;
    node.replica = rank;
  }
  for (const SlotRow& row : rank_result.tables.slots) tables.slots.emplace_back(row).node += node_offset;
  for (const TensorRow& row : rank_result.tables.tensors) tables.tensors.emplace_back(row).slot += slot_offset;
  for (const LinkRow& row : rank_result.tables.links) tables.links.emplace_back(row).node += node_offset;
  tables.ranks.push_back({.rank = rank, .dp = rank});
}

}  // namespace

bool can_run_rank_by_rank(const Job& job) {
  const auto has_layout_options = [](const RunOptions& run) {
    return run.layout.tp || run.layout.pp || run.layout.rank_size;
  };
  return std::ranges::none_of(job.runs, has_layout_options) &&
         list_run(job.runs.front().path).get_ranks() == list_run(job.runs.back().path).get_ranks();
}

Result run_rank_by_rank(const Job& job, const Arguments& arguments, Cluster& cluster, OutputFile* temporary_file) {
  const Catalog target = list_run(job.runs.front().path), golden = list_run(job.runs.back().path);
  const bool are_single_steps = target.depth != Catalog::Depth::root && golden.depth != Catalog::Depth::root;
  Result combined;
  for (const RankDirectory& directory : target.directories) {
    const RankDirectory* golden_directory =
        golden.find(are_single_steps ? golden.directories[0].step : directory.step, directory.rank);
    if (golden_directory == nullptr) {
      record_gap(combined.summary, LimitationCode::ranks_missing,
                 fmt::format("{}, which is missing from the golden run", directory.path),
                 "record this step and rank in the golden run");
      continue;
    }
    Job rank_job{{{directory.path}, {golden_directory->path}}, job.rules};
    rank_job.runs.resize(job.runs.size());
    Monitor quiet_monitor(cluster, {});
    write_result(rank_job, arguments, cluster, quiet_monitor, temporary_file);
    if (cluster.is_root())
      append_rank_result(combined, read_result(temporary_file->get_partial_path()), directory.rank);
  }
  for (size_t run_index = 0; run_index < combined.summary.runs.size(); ++run_index) {
    RunSummary& summary = combined.summary.runs[run_index];
    summary.path = job.runs[run_index].path;
    summary.layout.layout.rank_count = static_cast<int>(target.get_ranks().size());
    summary.layout.assumption =
        "the parallel layout cannot be inferred from the dump, so each rank is processed separately, in rank order; "
        "give --tp and --pp to merge the ranks";
  }
  combined.summary.verdict = derive_verdict(combined.summary);
  return combined;
}

}  // namespace rankdiff
