#include "shapes/gather.hpp"

#include <algorithm>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/parallel.hpp"
#include "rankdiff/runtime/archive.hpp"
#include "rankdiff/runtime/runs.hpp"

namespace rankdiff {
namespace {

// Returns a job for the first selected step of one run. The runs need not have a step in common.
Job make_first_step_job(const Job& job, size_t run_index, Cluster& cluster) {
  std::string first;
  if (cluster.is_root()) {
    const std::vector<int> steps = list_run(job.runs[run_index].path).get_steps();
    const auto found = std::ranges::find_if(steps, [&](int step) { return job.steps.contains(step); });
    if (found != steps.end()) first = std::to_string(*found);
  }
  first = cluster.broadcast(first);
  return {.runs = {job.runs[run_index]},
          .rules = job.rules,
          .steps = first.empty() ? job.steps : Selection("steps", first)};
}

// Hashes the structure and tensor shapes of `slices`. The hash is comparable only within one process.
uint64_t hash_slice_shapes(const std::vector<Slice>& slices) {
  uint64_t key = 0;
  for (const Slice& slice : slices) {
    key = combine_hashes(key, slice.ranks[0], slice.pass.chunk, slice.pass.backward);
    for (const Node& node : slice.nodes) key = combine_hashes(key, node.name.stem, node.parent, node.slot_count);
    for (size_t i = 0; i < slice.slots.size(); ++i) {
      const Value& value = slice.values[0][i];
      if (value.is_tensor()) key = combine_hashes(key, i, slice.slots[i].name, value.list);
    }
  }
  return key;
}

// Returns this process's slices per micro-batch. A micro-batch that repeats its predecessor's shapes on every rank is
// empty.
std::vector<std::vector<Slice>> take_distinct_batches(Loader& loader, const std::vector<DirectoryKey>& directories,
                                                      Cluster& cluster) {
  int micro_batch_count = 0;
  for (const DirectoryKey& key : directories)
    micro_batch_count = std::max(micro_batch_count, loader.load_profile(key).micro_batch_count);
  std::vector<std::vector<Slice>> batches(micro_batch_count);
  for (int batch = 0; batch < micro_batch_count; ++batch) {
    for (const DirectoryKey& key : directories) loader.extract_slices(key, batch, batches[batch]);
  }
  std::vector<uint64_t> keys(micro_batch_count);
  for_each_index(micro_batch_count, [&](size_t batch) { keys[batch] = hash_slice_shapes(batches[batch]); });
  std::vector<double> is_new(micro_batch_count);
  for (int batch = 0; batch < micro_batch_count; ++batch) is_new[batch] = batch == 0 || keys[batch] != keys[batch - 1];
  cluster.reduce_max(is_new);
  for (int batch = 0; batch < micro_batch_count; ++batch) {
    if (is_new[batch] == 0) batches[batch].clear();
  }
  return batches;
}

void send_to_root(std::vector<std::vector<Slice>>& batches, const Layout& layout, Cluster& cluster) {
  std::vector<std::string> messages(cluster.size());
  if (!cluster.is_root()) {
    for (std::vector<Slice>& slices : batches) deduplicate_slices(slices, layout);
    messages[0] = pack(batches);
    batches.clear();
  }
  for (const std::string& message : cluster.exchange(std::move(messages))) {
    auto received_batches = unpack<std::vector<std::vector<Slice>>>(message);
    for (size_t batch = 0; batch < received_batches.size(); ++batch)
      std::ranges::move(received_batches[batch], std::back_inserter(batches[batch]));
  }
}

}  // namespace

GatheredRun gather_run(const Job& job, size_t run_index, Cluster& cluster) {
  const Job run_job = make_first_step_job(job, run_index, cluster);
  const std::string& path = run_job.runs[0].path;
  Monitor monitor(cluster, {});
  Runs runs(run_job, cluster, monitor, false);
  if (runs.is_single_rank_job())
    fail("{}: the parallel layout cannot be inferred from one rank's directory; give --tp, --cp and --ep", path);
  GatheredRun gathered{runs.get_layout(0), runs.get_steps()[0], runs.get_catalog(0).notes};
  const Layout& layout = gathered.layout;
  if (const std::string& assumption = runs.get_summary().runs[0].layout.assumption; !assumption.empty())
    gathered.notes.push_back(fmt::format("{}: {}", path, assumption));

  const int replica_count = layout.count_replicas_per_expert_group();
  const int first_replica = layout.get_coordinates(runs.get_selected_ranks(0)[0]).dp / replica_count * replica_count;
  std::vector<DirectoryKey> directories;
  for (int replica = first_replica; replica < first_replica + replica_count; ++replica)
    directories.append_range(runs.get_directory_keys(0, gathered.step, replica));
  if (const int expected_rank_count = replica_count * layout.tp * layout.cp * layout.pp;
      std::ssize(directories) < expected_rank_count)
    gathered.notes.push_back(fmt::format("{}: only {} of the {} ranks that hold one copy of the model were recorded",
                                         path, directories.size(), expected_rank_count));
  runs.get_loader().set_prefetch_order({});
  runs.get_loader().load_directories(directories, false);

  std::vector<std::vector<Slice>> batches = take_distinct_batches(runs.get_loader(), directories, cluster);
  send_to_root(batches, layout, cluster);
  for (int batch = 0; batch < std::ssize(batches); ++batch) {
    if (batches[batch].empty()) continue;
    GatheredBatch& gathered_batch = gathered.batches.emplace_back(GatheredBatch{.slices = std::move(batches[batch])});
    for (int replica = first_replica; replica < first_replica + replica_count; ++replica)
      gathered_batch.micro_batch_keys.push_back({replica, batch});
  }
  return gathered;
}

}  // namespace rankdiff
