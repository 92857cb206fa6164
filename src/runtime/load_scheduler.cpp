#include "rankdiff/runtime/load_scheduler.hpp"

#include <algorithm>
#include <numeric>
#include <queue>

namespace rankdiff {
namespace {

// Fractions of a directory's cost: parsing its dump.json, and sending the parsed pieces to another process.
constexpr double parse_cost_fraction = 0.6, send_cost_fraction = 0.1;
// A smaller range does not pay for opening the file. Each process that parses a range also searches for all the file's
// split points, which limits the useful number of ranges.
constexpr double min_range_bytes = 1 << 20, max_ranges_per_directory = 32;

// Assigns each directory to the process with the lowest load. Among equal loads, the root is chosen last.
class LoadBalancer {
 public:
  explicit LoadBalancer(int process_count) {
    for (int process = 0; process < process_count; ++process) queue_.emplace(0, -process);
  }

  double get_min_load() const { return queue_.top().first; }
  double get_max_load() const { return max_load_; }
  int assign_cost(double cost) {
    const auto [load, negated] = queue_.top();
    queue_.pop();
    queue_.emplace(load + cost, negated);
    max_load_ = std::max(max_load_, load + cost);
    return -negated;
  }

 private:
  using Load = std::pair<double, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> queue_;
  double max_load_ = 0;
};

template <class Cost>
std::vector<size_t> sort_by_descending_cost(std::span<const Cost> costs) {
  std::vector<size_t> order(costs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return costs[i]; });
  return order;
}

// Concatenates the directories in `split_indices`, and splits them into equal ranges. Returns the estimated time.
double assign_file_ranges(std::span<const uint64_t> costs, std::span<const size_t> split_indices,
                          LoadSchedule& schedule) {
  if (split_indices.empty()) return 0;
  double total = 0;
  for (const size_t directory : split_indices) total += static_cast<double>(costs[directory]);
  const double min_bytes =
      std::max(min_range_bytes, static_cast<double>(costs[split_indices[0]]) / max_ranges_per_directory);
  const size_t parser_count = std::clamp<size_t>(static_cast<size_t>(total / min_bytes), 1, schedule.ranges.size());
  const double range_bytes = total / static_cast<double>(parser_count);
  size_t process = 0;
  for (double start = 0; const size_t directory : split_indices) {
    const auto cost = static_cast<double>(costs[directory]);
    for (double from = 0; from < 1;) {
      const double end = (range_bytes * static_cast<double>(process + 1) - start) / cost;
      const double to = process + 1 == parser_count ? 1 : std::clamp(end, from, 1.0);
      if (to > from) schedule.ranges[process].push_back({directory, from, to});
      if (to < 1) ++process;
      from = to;
    }
    start += cost;
  }
  return (parse_cost_fraction + send_cost_fraction) * range_bytes;
}

// Returns the estimated time and the schedule.
std::pair<double, LoadSchedule> schedule_with_split(std::span<const uint64_t> costs,
                                                    std::span<const size_t> split_indices, int process_count) {
  LoadSchedule schedule{std::vector<std::vector<size_t>>(process_count),
                        std::vector<std::vector<FileRange>>(process_count)};
  const double split_time = assign_file_ranges(costs, split_indices, schedule);
  std::vector<double> remaining_costs(costs.begin(), costs.end());
  for (const size_t directory : split_indices) remaining_costs[directory] *= 1 - parse_cost_fraction;
  LoadBalancer balancer(process_count);
  for (const size_t directory : sort_by_descending_cost<double>(remaining_costs))
    schedule.directories[balancer.assign_cost(remaining_costs[directory])].push_back(directory);
  return {split_time + balancer.get_max_load(), std::move(schedule)};
}

}  // namespace

void fill_round(std::vector<uint64_t>& costs, int process_count, uint64_t batch_bytes,
                const std::function<std::optional<uint64_t>()>& next, const std::function<void()>& accept_next) {
  LoadBalancer balancer(process_count);
  for (const size_t directory : sort_by_descending_cost<uint64_t>(costs))
    balancer.assign_cost(static_cast<double>(costs[directory]));
  double target_load = std::max(balancer.get_max_load(), static_cast<double>(batch_bytes));
  while (const std::optional<uint64_t> cost = next()) {
    const auto work = static_cast<double>(*cost);
    if (balancer.get_min_load() >= target_load ||
        balancer.get_min_load() + work / 2 > std::max(target_load, balancer.get_max_load()))
      return;
    balancer.assign_cost(work);
    target_load = std::max(target_load, work);
    costs.push_back(*cost);
    accept_next();
  }
}

LoadSchedule schedule_directories(std::span<const uint64_t> costs, int process_count) {
  const std::vector<size_t> order = sort_by_descending_cost(costs);
  auto best = schedule_with_split(costs, {}, process_count);
  for (size_t count = 1; process_count > 1 && count < 2 * order.size(); count *= 2) {
    auto other = schedule_with_split(costs, std::span(order).first(std::min(count, order.size())), process_count);
    if (other.first < best.first) best = std::move(other);
  }
  return std::move(best.second);
}

}  // namespace rankdiff
