#include "rankdiff/tensor/order_statistics.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>

#include "rankdiff/core/error.hpp"
#include "rankdiff/tensor/report_kernels.hpp"

namespace rankdiff {
namespace {

constexpr int bits_per_pass = 16;
constexpr size_t bin_count = size_t{1} << bits_per_pass;
constexpr size_t batch_size = 1024;

[[noreturn]] void throw_file_changed_error() {
  fail("a tensor file changed while it was being read; run again once it is completely written");
}

}  // namespace

int OrderStatistics::Window::get_bin_shift() const { return std::max(undetermined_bit_count - bits_per_pass, 0); }

OrderStatistics::OrderStatistics(int64_t max_stored_count) : max_stored_count_(max_stored_count), windows_(1) {}

void OrderStatistics::record_numbers(const Window& window, std::span<const double> numbers, Histogram& histogram) {
  if (numbers.empty()) return;
  if (window.stores_numbers) {
    histogram.stored_numbers.append_range(numbers);
    return;
  }
  const kernels::ValueRange range = kernels::compute_value_range(numbers);
  histogram.min_value = std::min(histogram.min_value, range.min);
  histogram.max_value = std::max(histogram.max_value, range.max);
  histogram.bins.resize(bin_count);
  const auto get_bin = [bins = histogram.bins.data(), lowest = window.lowest_bits, shift = window.get_bin_shift()](
                           double x) { return bins + ((std::bit_cast<uint64_t>(x) - lowest) >> shift); };
  // Repeated increments of one bin form a dependency chain, and equal errors are common.
  if (range.min == range.max) {
    *get_bin(range.min) += std::ssize(numbers);
    return;
  }
  for (const double number : numbers) ++*get_bin(number);
}

void OrderStatistics::observe_numbers(std::span<const double> numbers) {
  std::vector<Histogram>& histograms = thread_histograms_.local();
  histograms.resize(windows_.size());
  for (size_t w = 0; w < windows_.size(); ++w) {
    const Window& window = windows_[w];
    if (window.requests.empty()) return record_numbers(window, numbers, histograms[w]);
    const uint64_t highest_bits = window.lowest_bits + (uint64_t{1} << window.undetermined_bit_count) - 1;
    // Bit patterns above that of infinity are NaN.
    const double max_value = std::bit_cast<double>(std::min(highest_bits, std::bit_cast<uint64_t>(HUGE_VAL)));
    std::array<double, batch_size> inside;
    for (size_t offset = 0; offset < numbers.size(); offset += batch_size) {
      const auto batch = numbers.subspan(offset, std::min(batch_size, numbers.size() - offset));
      const int64_t count =
          kernels::copy_between(batch, std::bit_cast<double>(window.lowest_bits), max_value, inside.data());
      record_numbers(window, std::span(inside).first(count), histograms[w]);
    }
  }
}

void OrderStatistics::select_ranks(std::span<const int64_t> ranks) {
  values_.resize(ranks.size());
  for (size_t value_index = 0; value_index < ranks.size(); ++value_index)
    windows_[0].requests.push_back({value_index, ranks[value_index]});
  finish_pass();
}

OrderStatistics::Histogram OrderStatistics::merge_histograms(size_t window_index) {
  Histogram merged{.bins = std::vector<int64_t>(bin_count)};
  for (const std::vector<Histogram>& thread_histogram : thread_histograms_) {
    const Histogram& part = thread_histogram[window_index];
    std::transform(part.bins.begin(), part.bins.end(), merged.bins.begin(), merged.bins.begin(), std::plus());
    merged.stored_numbers.append_range(part.stored_numbers);
    merged.min_value = std::min(merged.min_value, part.min_value);
    merged.max_value = std::max(merged.max_value, part.max_value);
  }
  return merged;
}

void OrderStatistics::refine_window(const Window& window, const Histogram& histogram,
                                    std::vector<Window>& next_windows) {
  for (auto [value_index, rank] : window.requests) {
    size_t bin = 0;
    while (bin < bin_count && rank >= histogram.bins[bin]) rank -= histogram.bins[bin++];
    if (bin == bin_count) throw_file_changed_error();
    const uint64_t lowest_bits = window.lowest_bits + (bin << window.get_bin_shift());
    if (histogram.min_value == histogram.max_value) {
      values_[value_index] = histogram.min_value;
    } else if (window.get_bin_shift() == 0) {
      values_[value_index] = std::bit_cast<double>(lowest_bits);
    } else {
      auto found = std::ranges::find(next_windows, lowest_bits, &Window::lowest_bits);
      if (found == next_windows.end())
        found =
            next_windows.insert(found, {lowest_bits, window.get_bin_shift(), histogram.bins[bin] <= max_stored_count_});
      found->requests.push_back({value_index, rank});
    }
  }
}

void OrderStatistics::finish_pass() {
  std::vector<Window> next_windows;
  for (size_t w = 0; w < windows_.size(); ++w) {
    Histogram histogram = merge_histograms(w);
    if (!windows_[w].stores_numbers) {
      refine_window(windows_[w], histogram, next_windows);
      continue;
    }
    for (const auto& [value_index, rank] : windows_[w].requests) {
      if (rank >= std::ssize(histogram.stored_numbers)) throw_file_changed_error();
      std::ranges::nth_element(histogram.stored_numbers, histogram.stored_numbers.begin() + rank);
      values_[value_index] = histogram.stored_numbers[rank];
    }
  }
  windows_ = std::move(next_windows);
  thread_histograms_.clear();
}

}  // namespace rankdiff
