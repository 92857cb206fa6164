#include "rankdiff/tensor/percentiles.hpp"

#include <algorithm>
#include <array>

#include "rankdiff/core/parallel.hpp"

namespace rankdiff {
namespace {

// A bracket's half-width, in standard deviations of the percentile's index in the sample. About 1 in 15,000 misses.
constexpr double bracket_deviations = 4;
// The largest input that is bracketed. One bracket then holds up to 6 million numbers.
constexpr int64_t max_bracketed_count = int64_t{1} << 30;
// Bounds what one thread stores for one bracket, in case the sample is not representative.
constexpr size_t max_stored_count = size_t{1} << 23;
constexpr size_t batch_size = 1024;

}  // namespace

// A larger sample would cost more time than its narrower brackets save.
int64_t Percentiles::get_sample_size(int64_t count) {
  return count > max_bracketed_count ? 0 : std::llround(std::pow(static_cast<double>(count), 2.0 / 3) / 2);
}

void Percentiles::init_brackets(std::vector<double> sample) {
  if (sample.empty()) return;
  const auto sample_count = static_cast<double>(sample.size());
  const auto get_sample_value = [&](double index) {
    if (index < 0 || index >= sample_count) return index < 0 ? 0 : HUGE_VAL;
    const auto nth = sample.begin() + static_cast<int64_t>(index);
    std::ranges::nth_element(sample, nth);
    return *nth;
  };
  for (const double quantile : quantiles_) {
    const double margin = 1 + bracket_deviations * std::sqrt(sample_count * quantile * (1 - quantile));
    const double lower_bound = get_sample_value(quantile * sample_count - margin);
    brackets_.emplace_back(lower_bound, get_sample_value(quantile * sample_count + margin));
  }
}

void Percentiles::Bracket::observe_numbers(std::span<const double> numbers) {
  ThreadState& local_state = thread_states_.local();
  std::array<double, batch_size> inside;
  for (size_t offset = 0; offset < numbers.size(); offset += batch_size) {
    const kernels::BracketCounts counts =
        kernels::partition_by_bracket(numbers.subspan(offset, std::min(batch_size, numbers.size() - offset)),
                                      lower_bound_, upper_bound_, inside.data());
    local_state.counts.add(counts);
    if (local_state.inside.size() < max_stored_count)
      local_state.inside.insert(local_state.inside.end(), inside.data(), inside.data() + counts.inside_count);
  }
}

std::optional<std::vector<double>> Percentiles::Bracket::find_values(std::span<const int64_t> ranks) {
  kernels::BracketCounts counts;
  std::vector<double> inside, values;
  for (const ThreadState& part : thread_states_) {
    if (std::ssize(part.inside) < part.counts.inside_count) return std::nullopt;
    counts.add(part.counts);
  }
  inside.reserve(counts.inside_count);
  for (const ThreadState& part : thread_states_) inside.append_range(part.inside);
  // `ranks` is ascending, so each search starts at the previous result.
  auto unsorted = inside.begin();
  for (const int64_t rank : ranks) {
    if (rank < counts.below_count || rank >= counts.up_to_upper_count) return std::nullopt;
    const int64_t index = rank - counts.up_to_lower_count;
    if (index < 0 || index >= counts.inside_count) {
      values.push_back(index < 0 ? lower_bound_ : upper_bound_);
      continue;
    }
    std::nth_element(unsorted, inside.begin() + index, inside.end());
    unsorted = inside.begin() + index;
    values.push_back(*unsorted);
  }
  return values;
}

void Percentiles::observe_numbers(std::span<const double> numbers) {
  if (!needs_pass()) return;
  if (brackets_.empty()) return fallback_search_.observe_numbers(numbers);
  for (Bracket& bracket : brackets_) bracket.observe_numbers(numbers);
}

// Returns the two adjacent ranks for each quantile.
std::vector<int64_t> Percentiles::get_requested_ranks() const {
  std::vector<int64_t> ranks;
  for (size_t i = 0; i < quantiles_.size(); ++i) {
    const auto below = static_cast<int64_t>(get_fractional_rank(i));
    ranks.insert(ranks.end(), {below, std::min(below + 1, last_rank_)});
  }
  return ranks;
}

void Percentiles::search_brackets() {
  const std::vector<int64_t> ranks = get_requested_ranks();
  std::vector<std::optional<std::vector<double>>> found(brackets_.size());
  for_each_index(found.size(),
                 [&](size_t i) { found[i] = brackets_[i].find_values(std::span(ranks).subspan(2 * i, 2)); });
  brackets_.clear();
  for (const auto& pair : found) {
    if (!pair) return adjacent_values_.clear();
    adjacent_values_.append_range(*pair);
  }
}

void Percentiles::finish_pass(int64_t count) {
  if (!needs_pass()) return;
  last_rank_ = count - 1;
  if (!brackets_.empty()) return search_brackets();
  std::exchange(has_selected_, true) ? fallback_search_.finish_pass()
                                     : fallback_search_.select_ranks(get_requested_ranks());
  if (!fallback_search_.needs_pass()) adjacent_values_ = fallback_search_.get_values();
}

double Percentiles::operator[](size_t i) const {
  const double below = adjacent_values_[2 * i], above = adjacent_values_[2 * i + 1];
  const double fraction = get_fractional_rank(i) - std::floor(get_fractional_rank(i));
  return fraction == 0 || below == above ? below : below + fraction * (above - below);
}

}  // namespace rankdiff
