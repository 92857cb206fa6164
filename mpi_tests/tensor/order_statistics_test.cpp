#include "rankdiff/tensor/order_statistics.hpp"

#include <algorithm>
#include <functional>

#include "rankdiff/tensor/error_report.hpp"
#include "rankdiff/tensor/percentiles.hpp"
#include "tensor/tensors.hpp"

namespace rankdiff {
namespace {

TEST(OrderStatistics, MatchSortingForAnyDistribution) {
  const std::map<std::string, std::function<double(double)>> distributions = {
      {"smooth", [](double x) { return std::abs(x); }},
      {"all exponents", [](double x) { return std::exp(400 * x); }},
      {"few values", [](double x) { return std::round(x * x); }},
      {"last bits only", [](double x) { return 1 + std::round(std::abs(x) * 9) * 0x1p-52; }},
      {"constant", [](double) { return 0.3; }}};
  const std::vector<int64_t> ranks = {0, 1, 1499, 1500, 2850, 2999};
  for (const auto& [name, transform] : distributions) {
    std::vector<double> numbers;
    std::ranges::transform(test::generate_normal_numbers(3000, 1), std::back_inserter(numbers), transform);
    std::vector<double> sorted = numbers;
    std::ranges::sort(sorted);
    for (const int64_t max_stored_count : {0, 20, 3000}) {
      OrderStatistics search(max_stored_count);
      search.observe_numbers(numbers);
      search.select_ranks(ranks);
      int pass_count = 1;
      for (; search.needs_pass(); ++pass_count) {
        search.observe_numbers(numbers);
        search.finish_pass();
      }
      EXPECT_LE(pass_count, 4) << name;
      for (size_t i = 0; i < ranks.size(); ++i)
        EXPECT_EQ(search.get_values()[i], sorted[ranks[i]]) << name << ", rank " << ranks[i];
    }
  }
}

TEST(Percentiles, AreExactForAnySampleAndTakeOnePassIfItIsUnbiased) {
  for (const double quantization_step : {1e-9, 0.5, 3.0}) {
    std::vector<double> numbers;
    for (const float x : test::generate_normal_numbers(4001, 1))
      numbers.push_back(std::round(std::abs(x) / quantization_step));
    std::vector<double> sorted = numbers;
    std::ranges::sort(sorted);
    const std::map<std::string, std::vector<double>> samples = {{"fair", {numbers.begin(), numbers.begin() + 400}},
                                                                {"tiny", {numbers[0]}},
                                                                {"too low", std::vector(400, 0.0)},
                                                                {"too high", std::vector(400, 1e30)},
                                                                {"none", {}}};
    for (const auto& [name, sample] : samples) {
      Percentiles percentiles({0.5, 0.99});
      percentiles.init_brackets(sample);
      int pass_count = 0;
      for (; percentiles.needs_pass(); ++pass_count) {
        percentiles.observe_numbers(numbers);
        percentiles.finish_pass(4001);
      }
      EXPECT_EQ(std::pair(percentiles[0], percentiles[1]), std::pair(sorted[2000], sorted[3960])) << name;
      EXPECT_LE(pass_count, name == "fair" || name == "tiny" ? 1 : 5) << name;
    }
  }
}

TEST(OrderStatistics, ErrorReportIsExactForTensorSplitAcrossThreads) {
  // The errors are a permutation of 0, 1, ..., count - 1 plus a large base, on which a raw sum of squares would cancel.
  constexpr int64_t count = 600'001;
  constexpr double base = 1e12;
  std::vector<double> target(count);
  for (int64_t i = 0; i < count; ++i) target[i] = 1 + base + static_cast<double>(i * 7919 % count);
  const std::vector<float> golden(count, 1);
  const ErrorReport report = make_error_report(make_assembly(test::make_view(target, DType::float64)),
                                               test::make_float_tensor(golden), nullptr, {});
  EXPECT_EQ(report.absolute.median, base + 300'000);
  EXPECT_EQ(report.relative.p95, base + 570'000);
  EXPECT_EQ(report.relative.p99, base + 594'000);
  EXPECT_THAT(report.absolute.standard_deviation, test::is_close_to(std::sqrt((count * count - 1) / 12.0), 1e-9));
  ASSERT_EQ(report.first_failures.size(), 10);
  EXPECT_EQ(report.first_failures.back().position, Extents{9});
}

}  // namespace
}  // namespace rankdiff
