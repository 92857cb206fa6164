#pragma once

#include <tbb/enumerable_thread_specific.h>

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

namespace rankdiff {

// Finds exact order statistics of more numbers than fit in memory, by radix selection over several passes.
// Doubles from +0 to infinity sort like their bit patterns, so each pass determines 16 more leading bits of every
// requested number, until few enough candidates remain to store. This usually takes two passes, and at most four.
class OrderStatistics {
 public:
  static constexpr int64_t default_max_stored_count = int64_t{1} << 19;

  // Begins the first pass.
  explicit OrderStatistics(int64_t max_stored_count = default_max_stored_count);

  // Thread-safe. Every pass must observe the same numbers, in any order.
  void observe_numbers(std::span<const double> numbers);
  // Ends the first pass and requests `ranks`, which are zero-based indices into the ascending order.
  void select_ranks(std::span<const int64_t> ranks);
  bool needs_pass() const { return !windows_.empty(); }
  // Ends any pass after the first.
  void finish_pass();
  // Returns one value for each requested rank. Valid once needs_pass() is false.
  const std::vector<double>& get_values() const { return values_; }

 private:
  struct RankRequest {
    size_t value_index;  // index into `values_`
    int64_t rank;        // within the window
  };
  // The range of numbers whose bit patterns share a prefix.
  struct Window {
    uint64_t lowest_bits = 0;
    int undetermined_bit_count = 63;
    bool stores_numbers = false;
    std::vector<RankRequest> requests;

    int get_bin_shift() const;
  };
  struct Histogram {
    std::vector<int64_t> bins;
    std::vector<double> stored_numbers;
    double min_value = HUGE_VAL, max_value = 0;
  };

  static void record_numbers(const Window& window, std::span<const double> numbers, Histogram& histogram);
  Histogram merge_histograms(size_t window_index);
  void refine_window(const Window& window, const Histogram& histogram, std::vector<Window>& next_windows);

  int64_t max_stored_count_;
  std::vector<Window> windows_;
  tbb::enumerable_thread_specific<std::vector<Histogram>> thread_histograms_;
  std::vector<double> values_;
};

}  // namespace rankdiff
