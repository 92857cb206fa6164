#include "rankdiff/runtime/monitor.hpp"

#include <fmt/core.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>

#include "rankdiff/runtime/archive.hpp"

namespace rankdiff {
namespace {

constexpr std::array<std::string_view, 6> phase_names = {"list", "load", "exchange", "judge", "tensors", "write"};
constexpr double megabyte = 1e6;

}  // namespace

Monitor::Monitor(Cluster& cluster, Listener listener) : cluster_(cluster), listener_(std::move(listener)) {}

void Monitor::enter_phase(Phase phase) {
  const Clock::time_point now = Clock::now();
  PhaseCost& cost = costs_[static_cast<size_t>(std::exchange(phase_, phase))];
  const double seconds = std::chrono::duration<double>(now - std::exchange(phase_start_, now)).count();
  cost.seconds += seconds;
  if (std::exchange(is_serial_, false)) serial_seconds_ += seconds;
  cost.bytes_sent += static_cast<double>(cluster_.get_bytes_sent() -
                                         std::exchange(phase_start_bytes_sent_, cluster_.get_bytes_sent()));
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  cost.peak_bytes = 1024.0 * static_cast<double>(usage.ru_maxrss);
}

void Monitor::enter_serial_phase(Phase phase) {
  enter_phase(phase);
  is_serial_ = true;
}

void Monitor::record_loaded(uint64_t bytes, size_t ranks) {
  loaded_bytes_ += bytes;
  loaded_ranks_ += ranks;
  if (!listener_ || !cluster_.is_root()) return;
  // Loaded data has yet to be compared, so loading accounts for less than the whole job.
  constexpr double loading_fraction = 0.9;
  const double fraction =
      static_cast<double>(loaded_bytes_) / static_cast<double>(std::max({expected_bytes_, loaded_bytes_, uint64_t{1}}));
  listener_(loading_fraction * fraction, fmt::format("read {} rank directories, {:.0f} of {:.0f} MB", loaded_ranks_,
                                                     loaded_bytes_ / megabyte, expected_bytes_ / megabyte));
}

void Monitor::finish_job() {
  enter_serial_phase(Phase::write);
  if (listener_ && cluster_.is_root()) listener_(1, "done");
}

std::string Monitor::format_timings() {
  enter_phase(Phase::write);
  std::array<PhaseCost, 7> totals{};  // the phases, then their total
  for (const std::string& message : cluster_.gather_all(pack(costs_))) {
    const auto costs = unpack<decltype(costs_)>(message);
    double seconds = 0;
    for (size_t i = 0; i < costs.size(); ++i) {
      totals[i] = {std::max(totals[i].seconds, costs[i].seconds), totals[i].bytes_sent + costs[i].bytes_sent,
                   std::max(totals[i].peak_bytes, costs[i].peak_bytes)};
      seconds += costs[i].seconds;
      totals.back() = {std::max(totals.back().seconds, seconds), totals.back().bytes_sent + costs[i].bytes_sent,
                       std::max(totals.back().peak_bytes, costs[i].peak_bytes)};
    }
  }
  std::string table = fmt::format("{:<10}{:>10}{:>12}{:>12}   ({} process(es), {:.0f} MB of JSON)\n", "phase",
                                  "seconds", "MB sent", "peak MB", cluster_.size(), loaded_bytes_ / megabyte);
  for (size_t i = 0; i < totals.size(); ++i) {
    table += fmt::format("{:<10}{:>10.3f}{:>12.1f}{:>12.1f}\n", i < phase_names.size() ? phase_names[i] : "total",
                         totals[i].seconds, totals[i].bytes_sent / megabyte, totals[i].peak_bytes / megabyte);
  }
  return table + fmt::format("{:<10}{:>10.3f}\n", "serial", serial_seconds_);
}

Monitor::Listener make_stderr_progress_listener() {
  return
      [on_terminal = isatty(STDERR_FILENO) != 0, last_tenth = -1](double fraction, std::string_view activity) mutable {
        const std::string line = fmt::format("rankdiff: {:3.0f}% {}", 100 * fraction, activity);
        if (on_terminal) {
          // Return the cursor to the start of the line, so that an error message overwrites it.
          std::fputs((fraction < 1 ? "\r\x1b[K" + line + "\r" : "\r\x1b[K").c_str(), stderr);
        } else if (const int tenth = static_cast<int>(10 * fraction); std::exchange(last_tenth, tenth) != tenth) {
          std::fputs((line + "\n").c_str(), stderr);
        }
      };
}

}  // namespace rankdiff
