#include "rankdiff/analysis/result/sensitivity.hpp"

#include <algorithm>
#include <functional>

namespace rankdiff {

void SizeHistogram::add_sample(double size) {
  const double bin = std::ceil(std::log2(size) * bins_per_octave) + (bin_count - 2);
  ++counts[std::isnan(bin) ? bin_count - 1 : static_cast<size_t>(std::clamp<double>(bin, 0, bin_count - 1))];
}

double SizeHistogram::find_quantile(double fraction) const {
  const auto total = static_cast<double>(std::ranges::fold_left(counts, int64_t{0}, std::plus()));
  double count = 0;
  for (int bin = 0; total > 0 && bin + 1 < bin_count; ++bin) {
    count += counts[bin];
    if (count >= fraction * total) return std::exp2(static_cast<double>(bin - (bin_count - 2)) / bins_per_octave);
  }
  return NAN;
}

Sensitivity& Sensitivity::operator+=(const Sensitivity& other) {
  for (const auto member : {&Sensitivity::scale, &Sensitivity::token}) {
    for (size_t direction = 0; direction < 2; ++direction) {
      auto& counts = (this->*member)[direction].counts;
      std::ranges::transform(counts, (other.*member)[direction].counts, counts.begin(), std::plus());
    }
  }
  return *this;
}

SensitivitySummary summarize_sensitivity(const Sensitivity& sensitivity) {
  constexpr double module_fraction = 0.9;
  SensitivitySummary summary;
  for (size_t direction = 0; direction < 2; ++direction) {
    summary.scale[direction] = sensitivity.scale[direction].find_quantile(module_fraction);
    summary.token[direction] = sensitivity.token[direction].find_quantile(module_fraction);
  }
  return summary;
}

}  // namespace rankdiff
