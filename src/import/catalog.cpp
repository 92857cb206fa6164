#include "rankdiff/import/catalog.hpp"

#include <algorithm>
#include <climits>
#include <filesystem>
#include <map>
#include <optional>
#include <ranges>
#include <set>
#include <span>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/run_path.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {
namespace fs = std::filesystem;

// Returns N if `directory` is named <prefix>N.
std::optional<int> parse_directory_number(std::string_view prefix, const fs::path& directory) {
  const std::string name = to_lower_case(directory.filename().string());
  if (prefix == "rank" && name == prefix) return 0;
  if (!name.starts_with(prefix) || name.size() == prefix.size() ||
      name.find_first_not_of("0123456789", prefix.size()) != std::string::npos) {
    return std::nullopt;
  }
  const int64_t limit = prefix == "rank" ? max_ranks - 1 : INT_MAX;
  const int64_t number = parse_integer(std::string_view(name).substr(prefix.size())).value_or(INT64_MAX);
  if (number > limit) fail("{}: the {} number is above the limit of {}", directory.string(), prefix, limit);
  return static_cast<int>(number);
}

std::vector<fs::path> list_directory(const fs::path& directory) {
  std::error_code error;
  std::vector<fs::path> entries;
  for (fs::directory_iterator iterator(directory, error), end; !error && iterator != end; iterator.increment(error)) {
    entries.push_back(iterator->path());
  }
  if (error) fail("{}: cannot list: {}", directory.string(), error.message());
  std::ranges::sort(entries);
  return entries;
}

std::map<int, fs::path> find_numbered_directories(std::string_view prefix, const std::vector<fs::path>& entries) {
  std::map<int, fs::path> directories;
  for (const fs::path& entry : entries) {
    if (!to_lower_case(entry.filename().string()).starts_with(prefix)) continue;
    std::error_code error;
    const fs::file_status status = fs::status(entry, error);
    const auto number = error || fs::is_directory(status) ? parse_directory_number(prefix, entry) : std::nullopt;
    if (!number) continue;
    if (error && prefix == "step") fail("{}: cannot open: {}", entry.string(), error.message());
    if (!directories.emplace(*number, entry).second) {
      fail("{} and {} are both directories of {} {}; move or rename one of them", directories[*number].string(),
           entry.string(), prefix, *number);
    }
  }
  return directories;
}

std::optional<uint64_t> get_size_if_present(const fs::path& file) {
  std::error_code error;
  const uint64_t size = fs::file_size(file, error);
  if (!error) return size;
  // Report any other kind of directory entry as present, so that the reader rejects it with a specific error.
  return fs::exists(fs::symlink_status(file, error)) ? std::optional<uint64_t>(0) : std::nullopt;
}

// Returns the file name under which `name` exists, preferably uncompressed, or "". Adds its size to `rank.json_bytes`.
std::string find_dump_file(const std::string& name, RankDirectory& rank) {
  constexpr uint64_t typical_compression_ratio = 16;
  const auto try_file = [&](const std::string& file_name, uint64_t ratio) {
    const auto size = get_size_if_present(fs::path(rank.path) / file_name);
    rank.json_bytes += size.value_or(0) * ratio;
    return size.has_value();
  };
  if (try_file(name, 1)) return name;
  for (const std::string_view suffix : compression_suffixes) {
    if (std::string file_name = name + std::string(suffix); try_file(file_name, typical_compression_ratio))
      return file_name;
  }
  return "";
}

std::optional<RankDirectory> scan_rank_directory(const fs::path& directory, int step, int number) {
  RankDirectory rank{step, number, directory.string()};
  rank.dump_file = find_dump_file(std::string(trace_file_name), rank);
  if (const std::string json_file = find_dump_file("dump.json", rank); rank.dump_file.empty()) {
    rank.dump_file = json_file;
  } else if (!json_file.empty()) {
    fail("{} has both {} and {}, which come from different recordings; remove one of them", rank.path, rank.dump_file,
         json_file);
  }
  if (rank.dump_file.empty()) {
    if (std::error_code error; fs::is_directory(directory, error)) return std::nullopt;
    rank.dump_file = "dump.json";  // a dangling symlink: the reader reports it
  }
  rank.construct_file = find_dump_file("construct.json", rank);
  rank.stack_file = find_dump_file("stack.json", rank);
  return rank;
}

// A process of a distributed job writes to a rank directory, so several `proc` directories come from separate runs.
[[noreturn]] void reject_stale_directories(std::span<const RankDirectory> directories) {
  const auto get_write_time = [](const RankDirectory& directory) {
    std::error_code error;
    return std::pair(fs::last_write_time(fs::path(directory.path) / directory.dump_file, error), directory.rank);
  };
  const auto [oldest, newest] = std::ranges::minmax(directories, {}, get_write_time);
  fail(
      "{} looks stale: {} was written to the same step after it. Remove the directory of the run that you do not want "
      "or, if the {} processes were the ranks of one job, give --rank-size {}",
      oldest.path, newest.path, directories.size(), directories.size());
}

void list_step(const fs::path& directory, int step, bool processes_are_ranks, Catalog& catalog) {
  const std::vector<fs::path> entries = list_directory(directory);
  const auto ranks = find_numbered_directories("rank", entries), processes = find_numbered_directories("proc", entries);
  int next_rank = 0;
  for (const auto& [number, path] : ranks.empty() ? processes : ranks) {
    if (auto found = scan_rank_directory(path, step, ranks.empty() ? next_rank : number)) {
      if (catalog.depth == Catalog::Depth::root) found->expected_step = step;
      found->expected_rank = found->rank;
      catalog.directories.push_back(std::move(*found));
      ++next_rank;
    } else {
      catalog.empty_directories.push_back({step, number, path.string()});
      catalog.notes.push_back(fmt::format("{} has no dump.json or trace.npz", path.string()));
    }
  }
  if (ranks.empty() && processes.empty()) {
    catalog.notes.push_back(fmt::format("{} contains no rank directory", directory.string()));
  } else if (!ranks.empty() && !processes.empty()) {
    catalog.notes.push_back(fmt::format("{} has both rank and proc directories; the {} proc directories were not read",
                                        directory.string(), processes.size()));
  } else if (ranks.empty() && next_rank > 1) {
    if (!processes_are_ranks) reject_stale_directories(std::span(catalog.directories).last(next_rank));
    catalog.notes.push_back(fmt::format(
        "{} has no rank directories, so its proc directories were assigned ranks in the order of their pids",
        directory.string()));
  }
}

// Returns the number in the directory name as the user typed it or, for `.` and symlinks, in the resolved name.
int get_directory_number(std::string_view prefix, const fs::path& given_path, const fs::path& resolved_path) {
  return parse_directory_number(prefix, given_path).value_or(parse_directory_number(prefix, resolved_path).value_or(0));
}

}  // namespace

Catalog list_run(const std::string& path, bool processes_are_ranks) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (!fs::exists(status)) fail("{}: cannot open: {}", path, error.message());
  const fs::path given_path = get_run_directory(path), resolved_path = fs::canonical(given_path, error);
  if (!fs::is_directory(resolved_path, error))
    fail("{}: neither a directory nor a dump.json; give a dump root, a step directory or a rank directory", path);
  const fs::path directory = given_path.has_filename() ? given_path : given_path.parent_path();
  Catalog catalog{path};
  if (auto rank_directory = scan_rank_directory(
          directory, get_directory_number("step", directory.parent_path(), resolved_path.parent_path()),
          get_directory_number("rank", directory, resolved_path))) {
    catalog.depth = Catalog::Depth::rank;
    catalog.directories.push_back(std::move(*rank_directory));
    return catalog;
  }
  auto steps = find_numbered_directories("step", list_directory(directory));
  // In a dump of both eager and compiled code, only the `pynative` directory records modules.
  for (const char* mode : {"pynative", "graph"}) {
    if (!fs::is_directory(directory / mode, error)) continue;
    if (steps.empty()) {
      steps = find_numbered_directories("step", list_directory(directory / mode));
    } else {
      catalog.notes.push_back(
          fmt::format("{} was not read; pass it as a separate run to include it", (directory / mode).string()));
    }
  }
  if (steps.empty()) {
    catalog.depth = Catalog::Depth::step;
    steps.emplace(get_directory_number("step", directory, resolved_path), directory);
  }
  for (const auto& [step, step_directory] : steps) list_step(step_directory, step, processes_are_ranks, catalog);
  if (catalog.directories.empty()) fail("{}: no dump found; expected step<N>/rank<R>/dump.json or trace.npz", path);
  return catalog;
}

std::vector<int> Catalog::get_steps() const {
  return directories | std::views::transform(&RankDirectory::step) | std::ranges::to<std::set>() |
         std::ranges::to<std::vector>();
}

std::vector<int> Catalog::get_ranks() const {
  return directories | std::views::transform(&RankDirectory::rank) | std::ranges::to<std::set>() |
         std::ranges::to<std::vector>();
}

const RankDirectory* Catalog::find(int step, int rank) const {
  const auto get_sort_key = [](const RankDirectory& directory) { return std::pair(directory.step, directory.rank); };
  const auto found = std::ranges::lower_bound(directories, std::pair(step, rank), {}, get_sort_key);
  return found != directories.end() && get_sort_key(*found) == std::pair(step, rank) ? &*found : nullptr;
}

}  // namespace rankdiff
