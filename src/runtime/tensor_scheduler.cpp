#include "runtime/tensor_scheduler.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/parallel.hpp"
#include "rankdiff/runtime/archive.hpp"

namespace rankdiff {
namespace {

// Opening and mapping a job's files takes about as long as reading this many bytes.
constexpr uint64_t job_overhead_bytes = 256 << 10;

// Splits the concatenated jobs of all processes into ranges of equal size, so that only each process's total is sent.
std::vector<int> assign_tensor_jobs(std::span<const TensorJob* const> jobs, Cluster& cluster) {
  uint64_t local_bytes = 0, preceding_bytes = 0, total = 0;
  for (const TensorJob* job : jobs) local_bytes += job->byte_count + job_overhead_bytes;
  const std::vector<std::string> totals = cluster.gather_all(pack(local_bytes));
  for (int process = 0; process < cluster.size(); ++process) {
    if (process == cluster.get_process_index()) preceding_bytes = total;
    total += unpack<uint64_t>(totals[process]);
  }
  std::vector<int> workers;
  for (const TensorJob* job : jobs) {
    const uint64_t cost = job->byte_count + job_overhead_bytes;
    const double middle =
        (static_cast<double>(preceding_bytes) + static_cast<double>(cost) / 2) / static_cast<double>(total);
    workers.push_back(std::clamp(static_cast<int>(middle * cluster.size()), 0, cluster.size() - 1));
    preceding_bytes += cost;
  }
  return workers;
}

template <class Item>
std::vector<std::vector<Item>> exchange_items(std::vector<std::vector<Item>> outgoing, Cluster& cluster) {
  std::vector<std::string> messages(outgoing.size());
  for (int process = 0; process < cluster.size(); ++process) {
    if (process != cluster.get_process_index() && !outgoing[process].empty())
      messages[process] = pack(outgoing[process]);
  }
  messages = cluster.exchange(std::move(messages));
  for (int process = 0; process < cluster.size(); ++process) {
    if (process != cluster.get_process_index()) outgoing[process] = unpack<std::vector<Item>>(messages[process]);
  }
  return outgoing;
}

std::vector<TensorOutcome> run_distributed_jobs(std::span<const TensorJob* const> jobs, const Runs& runs,
                                                Cluster& cluster) {
  const std::vector<int> workers = assign_tensor_jobs(jobs, cluster);
  std::vector<std::vector<TensorJob>> assigned_jobs(cluster.size());
  for (size_t i = 0; i < jobs.size(); ++i) assigned_jobs[workers[i]].push_back(*jobs[i]);
  assigned_jobs = exchange_items(std::move(assigned_jobs), cluster);

  std::vector<std::vector<TensorOutcome>> outcomes(cluster.size());
  std::vector<std::pair<const TensorJob*, TensorOutcome*>> tasks;
  for (int process = 0; process < cluster.size(); ++process) {
    outcomes[process].resize(assigned_jobs[process].size());
    for (size_t i = 0; i < assigned_jobs[process].size(); ++i)
      tasks.emplace_back(&assigned_jobs[process][i], &outcomes[process][i]);
  }
  std::ranges::stable_sort(tasks, std::greater(), [](const auto& item) { return item.first->byte_count; });
  const DumpDirectories directories = make_directory_resolver(runs);
  for_each_index(tasks.size(), [&](size_t i) { *tasks[i].second = run_tensor_job(*tasks[i].first, directories); });

  // Worker indices ascend with the jobs, so concatenating the workers' outcomes restores the order of the jobs.
  std::vector<TensorOutcome> ordered_outcomes;
  for (std::vector<TensorOutcome>& worker_outcomes : exchange_items(std::move(outcomes), cluster))
    std::ranges::move(worker_outcomes, std::back_inserter(ordered_outcomes));
  return ordered_outcomes;
}

// Hashes the fields of a TensorJob.
class JobHasher {
 public:
  template <class... Fields>
  void operator()(Fields&... fields) {
    (hash_field(fields), ...);
  }
  uint64_t key = 0;

 private:
  void hash_field(const ShardFile& file) {
    key = combine_hashes(key, file.name, file.shape, file.bias, file.rank, file.replica_of, file.index[0],
                         file.index[1], file.index[2]);
  }
  void hash_field(double number) { key = combine_hashes(key, std::bit_cast<uint64_t>(number)); }
  void hash_field(ShardedTensor& tensor) { tensor.visit_fields(*this); }
  template <class Field>
  void hash_field(Field& field)
    requires(!std::is_same_v<Field, ShardFile> && !std::is_same_v<Field, double>)
  {
    if constexpr (std::ranges::range<Field>) {
      key = combine_hashes(key, field.size());
      for (auto& item : field) hash_field(item);
    } else {
      key = combine_hashes(key, field);
    }
  }
};

uint64_t hash_tensor_job(TensorJob job) {
  job.slot = job.micro_batch_index = 0;
  JobHasher hasher;
  job.visit_fields(hasher);
  return hasher.key;
}

}  // namespace

DumpDirectories make_directory_resolver(const Runs& runs) {
  return DumpDirectories([&runs](Side side, int step, int rank, int continuation_index) {
    const RankDirectory& directory = *runs.get_catalog(side).find(step, rank);
    if (continuation_index >= std::ssize(directory.continuation_steps))
      fail("{}/dump.json: refused the data_name '{}/...': it must name a file inside dump_tensor_data", directory.path,
           continuation_index);
    return continuation_index < 0 ? directory.path : directory.continuation_steps[continuation_index].path;
  });
}

std::vector<TensorOutcome> run_tensor_jobs(const std::vector<TensorJob>& jobs, const Runs& runs, Cluster& cluster) {
  // The recorder stores a value once, however many modules and micro-batches use it, so equal jobs run only once.
  std::vector<uint64_t> keys(jobs.size());
  for_each_index(jobs.size(), [&](size_t i) { keys[i] = hash_tensor_job(jobs[i]); });
  FlatMap<uint64_t, size_t> job_indices;
  std::vector<const TensorJob*> distinct_jobs;
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (job_indices.try_emplace(keys[i], distinct_jobs.size()).second) distinct_jobs.push_back(&jobs[i]);
  }
  const std::vector<TensorOutcome> outcomes = run_distributed_jobs(distinct_jobs, runs, cluster);
  std::vector<TensorOutcome> job_outcomes(jobs.size());
  for_each_index(jobs.size(), [&](size_t i) { job_outcomes[i] = outcomes[job_indices.at(keys[i])]; });
  return job_outcomes;
}

}  // namespace rankdiff
