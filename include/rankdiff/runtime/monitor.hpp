#pragma once

#include <array>
#include <chrono>
#include <functional>
#include <string>

#include "rankdiff/runtime/cluster.hpp"

namespace rankdiff {

enum class Phase : uint8_t { list, load, exchange, judge, tensors, write };

// Tracks a job's progress, and the time, traffic and memory of each phase.
class Monitor {
 public:
  // Called on the root only, with the completed fraction of the job and the current activity.
  using Listener = std::function<void(double fraction, std::string_view activity)>;

  Monitor(Cluster& cluster, Listener listener);

  // Charges the time and the bytes sent since the last call to the previous phase, and starts `phase`. Main thread
  // only.
  void enter_phase(Phase phase);
  // The same for serial work, which only the root does or which every process repeats. A job starts and ends in a
  // serial phase, so only work that is known to be parallel counts as such.
  void enter_serial_phase(Phase phase);
  void set_expected_bytes(uint64_t bytes) { expected_bytes_ = bytes; }
  void record_loaded(uint64_t bytes, size_t ranks);
  void finish_job();
  // Collective. Returns the table that --timings prints.
  std::string format_timings();

 private:
  using Clock = std::chrono::steady_clock;
  struct PhaseCost {
    double seconds = 0, bytes_sent = 0, peak_bytes = 0;
  };

  Cluster& cluster_;
  Listener listener_;
  std::array<PhaseCost, 6> costs_{};
  Phase phase_ = Phase::list;
  bool is_serial_ = true;
  double serial_seconds_ = 0;
  Clock::time_point phase_start_ = Clock::now();
  uint64_t phase_start_bytes_sent_ = 0, expected_bytes_ = 0, loaded_bytes_ = 0;
  size_t loaded_ranks_ = 0;
};

// On a terminal, the listener rewrites one line. Otherwise it prints a line for every 10% of progress.
Monitor::Listener make_stderr_progress_listener();

}  // namespace rankdiff
