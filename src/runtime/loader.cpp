#include "rankdiff/runtime/loader.hpp"

#include <algorithm>
#include <set>

#include "rankdiff/core/parallel.hpp"
#include "rankdiff/import/rank_import.hpp"
#include "rankdiff/runtime/list_exchange.hpp"

namespace rankdiff {
namespace {

// The JSON that each process loads in a round: enough to balance the load, and a bound on the memory.
constexpr uint64_t batch_bytes = 96 << 20;
// The fixed cost of opening a directory, which limits the number of tiny directories in a batch.
constexpr uint64_t directory_overhead_bytes = 32 << 10;

struct ParsedRange {
  size_t directory_index = 0;
  bool is_parsed = false;
  std::vector<DumpChunk> pieces;

  void visit_fields(auto& visit) { visit(directory_index, is_parsed, pieces); }
};

}  // namespace

Loader::Loader(const std::vector<Catalog>& catalogs, const Rules& rules, Cluster& cluster, Monitor& monitor)
    : catalogs_(catalogs), rules_(rules), cluster_(cluster), monitor_(monitor) {}

void Loader::set_prefetch_order(std::vector<DirectoryKey> upcoming) {
  upcoming_ = std::move(upcoming);
  next_index_ = 0;
}

uint64_t Loader::estimate_cost(const DirectoryKey& key) const {
  return get_directory(key).json_bytes + directory_overhead_bytes;
}

std::vector<DirectoryKey> Loader::select_round(std::span<const DirectoryKey> required_keys, bool prefetch) {
  std::set<DirectoryKey> selected;
  std::vector<uint64_t> costs;
  for (const DirectoryKey& key : required_keys) {
    if (!is_loaded(key) && selected.insert(key).second) costs.push_back(estimate_cost(key));
  }
  if (selected.empty()) return {};
  const auto peek_next = [&]() -> std::optional<uint64_t> {
    for (; next_index_ < upcoming_.size(); ++next_index_) {
      const DirectoryKey& key = upcoming_[next_index_];
      if (!is_loaded(key) && key.step > last_released_step_ && !selected.contains(key)) return estimate_cost(key);
    }
    return std::nullopt;
  };
  fill_round(costs, cluster_.size(), prefetch ? batch_bytes : 0, peek_next,
             [&] { selected.insert(upcoming_[next_index_]); });
  return {selected.begin(), selected.end()};
}

// Parses this process's ranges of the split directories. Returns the pieces of the split directories that this process
// owns, except those of which a range failed to parse.
std::map<size_t, std::vector<DumpChunk>> Loader::parse_file_ranges(std::span<const DirectoryKey> keys,
                                                                   const LoadSchedule& schedule) {
  if (schedule.ranges[0].empty()) return {};
  std::vector<int> owners(keys.size());
  for (int process = 0; process < cluster_.size(); ++process) {
    for (const size_t index : schedule.directories[process]) owners[index] = process;
  }
  std::vector<std::vector<ParsedRange>> outgoing(cluster_.size());
  for (const auto& [index, from, to] : schedule.ranges[cluster_.get_process_index()]) {
    auto pieces = read_chunk_range(get_directory(keys[index]), from, to);
    outgoing[owners[index]].push_back(
        {index, pieces.has_value(), std::move(pieces).value_or(std::vector<DumpChunk>())});
  }
  std::map<size_t, std::vector<DumpChunk>> joined;
  std::set<size_t> failed;
  for (std::vector<ParsedRange>& ranges : exchange_lists(cluster_, std::move(outgoing))) {
    for (ParsedRange& range : ranges) {
      if (!range.is_parsed) failed.insert(range.directory_index);
      std::ranges::move(range.pieces, std::back_inserter(joined[range.directory_index]));
    }
  }
  for (const size_t index : failed) joined.erase(index);
  return joined;
}

void Loader::load_directories(std::span<const DirectoryKey> required_keys, bool prefetch) {
  const std::vector<DirectoryKey> keys = select_round(required_keys, prefetch);
  if (keys.empty()) return;
  std::vector<uint64_t> costs(keys.size());
  std::ranges::transform(keys, costs.begin(), [&](const DirectoryKey& key) { return estimate_cost(key); });
  const LoadSchedule schedule = schedule_directories(costs, cluster_.size());
  monitor_.enter_phase(Phase::load);
  std::map<size_t, std::vector<DumpChunk>> split_pieces = parse_file_ranges(keys, schedule);
  const std::vector<size_t>& local_indices = schedule.directories[cluster_.get_process_index()];
  std::vector<RankGraph> graphs(local_indices.size());
  std::vector<RankProfile> profiles(local_indices.size());
  for_each_index(local_indices.size(), [&](size_t i) {
    const DirectoryKey& key = keys[local_indices[i]];
    std::vector<DumpChunk> pieces;
    if (const auto entry = split_pieces.find(local_indices[i]); entry != split_pieces.end())
      pieces = std::move(entry->second);
    graphs[i] = import_rank(get_directory(key), rules_, std::move(pieces));
    profiles[i] = build_rank_profile(graphs[i], rules_);
  });
  for (size_t i = 0; i < local_indices.size(); ++i) {
    for (Slice& slice : graphs[i].slices)
      loaded_[keys[local_indices[i]]].slices.emplace(int{slice.pass.micro_batch}, std::move(slice));
  }
  const std::vector<std::string> messages = cluster_.gather_all(pack(profiles));
  monitor_.enter_serial_phase(Phase::load);
  uint64_t bytes = 0;
  for (int process = 0; process < cluster_.size(); ++process) {
    profiles = unpack<std::vector<RankProfile>>(messages[process]);
    for (size_t i = 0; i < profiles.size(); ++i) {
      const DirectoryKey& key = keys[schedule.directories[process][i]];
      const auto& [first_directory, first_header] =
          first_headers_.try_emplace(key.run, get_directory(key), profiles[i].recorder).first->second;
      check_same_recording(first_directory, first_header, get_directory(key), profiles[i].recorder);
      loaded_[key].profile = std::move(profiles[i]);
      bytes += get_directory(key).json_bytes;
    }
  }
  monitor_.record_loaded(bytes, keys.size());
}

const RankProfile& Loader::load_profile(const DirectoryKey& key) {
  if (!is_loaded(key)) load_directories({&key, 1}, loaded_.empty());
  return loaded_.at(key).profile;
}

void Loader::extract_slices(const DirectoryKey& key, int micro_batch, std::vector<Slice>& output) {
  auto& slices = loaded_.at(key).slices;
  while (auto node = slices.extract(micro_batch)) output.push_back(std::move(node.mapped()));
}

void Loader::release_run(int run) {
  std::erase_if(loaded_, [&](const auto& item) { return item.first.run == run; });
}

void Loader::release_steps_through(int step) {
  last_released_step_ = step;
  std::erase_if(loaded_, [&](const auto& item) { return item.first.step <= step; });
}

}  // namespace rankdiff
