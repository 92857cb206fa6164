#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

// Assigns the directories of one loading round to processes. A directory is identified by its index in `costs`, which
// are in bytes of JSON.
namespace rankdiff {

// Appends the costs that `peek_next` returns to `costs` while a process would be idle, that is, until each has
// `batch_bytes` or the load of the busiest one. Calls `accept_next` for each cost that is appended.
void fill_round(std::vector<uint64_t>& costs, int process_count, uint64_t batch_bytes,
                const std::function<std::optional<uint64_t>()>& next, const std::function<void()>& accept_next);

// The part of a directory's dump.json between the fractions `from` and `to` of its size.
struct FileRange {
  size_t directory_index = 0;
  double from = 0, to = 1;
};

struct LoadSchedule {
  std::vector<std::vector<size_t>> directories;  // by process, largest first
  // By process, in file order. They are parsed first, and sent to the processes that own their directories.
  std::vector<std::vector<FileRange>> ranges;
};

// If assigning whole directories would leave processes idle, splits the largest dump.json files among the processes.
LoadSchedule schedule_directories(std::span<const uint64_t> costs, int process_count);

}  // namespace rankdiff
