#pragma once

#include <mutex>

#include "rankdiff/analysis/classify/classification.hpp"
#include "rankdiff/analysis/result/work_item_report.hpp"
#include "rankdiff/runtime/runs.hpp"

namespace rankdiff {

// The worst precision index of each module and each rank, over the work items that this process has classified.
class WorstValues {
 public:
  explicit WorstValues(const Runs& runs);

  // Thread-safe.
  void add_work_item(const Match& match, const Classification& classification, const Tables& tables);
  void add_error(Symbol module, std::span<const int> target_ranks);
  void record_last_call(Side side, int rank, std::string_view call);
  // Collective. Reduces over all processes, and returns the tables of ranks and modules.
  Tables reduce_to_tables(Cluster& cluster, const std::vector<StoppedRank>& stopped);

 private:
  static constexpr double no_value = -1;  // replaces NaN, for which MPI_MAX is undefined
  struct WorstMetrics {
    double precision_index = no_value, error_ratio = no_value;
  };

  const Runs& runs_;
  std::mutex mutex_;
  FlatMap<Symbol, WorstMetrics> modules_;
  std::array<std::vector<double>, 2> ranks_;
  std::array<FlatMap<int, Symbol>, 2> last_calls_;
};

}  // namespace rankdiff
