#pragma once

#include <deque>
#include <optional>

#include "rankdiff/tensor/order_statistics.hpp"
#include "rankdiff/tensor/report_kernels.hpp"

namespace rankdiff {

// Exact percentiles, interpolated linearly between two adjacent order statistics as in NumPy.
// A random sample gives a bracket (a lower and an upper bound) for each percentile, and one pass then stores only the
// numbers inside the brackets. Falls back to OrderStatistics if a bracket misses its percentile or there is no sample.
class Percentiles {
 public:
  // Returns how many of `count` numbers to sample, or 0 if the brackets would hold too many numbers.
  static int64_t get_sample_size(int64_t count);

  explicit Percentiles(std::vector<double> quantiles) : quantiles_(std::move(quantiles)) {}
  // Call before the first pass.
  void init_brackets(std::vector<double> sample);

  bool needs_pass() const { return adjacent_values_.empty(); }
  // Thread-safe. Every pass must observe the same numbers, in any order.
  void observe_numbers(std::span<const double> numbers);
  // `count` is how many numbers the pass observed, and must be at least 1.
  void finish_pass(int64_t count);
  // Returns the value at quantiles[i]. Valid once needs_pass() is false.
  double operator[](size_t i) const;

 private:
  class Bracket {
   public:
    Bracket(double lower_bound, double upper_bound) : lower_bound_(lower_bound), upper_bound_(upper_bound) {}
    void observe_numbers(std::span<const double> numbers);
    // Returns the number at each of `ranks`, or nullopt if any of them lies outside the bracket.
    std::optional<std::vector<double>> find_values(std::span<const int64_t> ranks);

   private:
    struct ThreadState {
      kernels::BracketCounts counts;
      std::deque<double> inside;
    };
    double lower_bound_, upper_bound_;
    tbb::enumerable_thread_specific<ThreadState> thread_states_;
  };

  double get_fractional_rank(size_t i) const { return quantiles_[i] * static_cast<double>(last_rank_); }
  std::vector<int64_t> get_requested_ranks() const;
  void search_brackets();

  std::vector<double> quantiles_, adjacent_values_;
  int64_t last_rank_ = 0;
  std::deque<Bracket> brackets_;
  OrderStatistics fallback_search_;
  bool has_selected_ = false;
};

}  // namespace rankdiff
