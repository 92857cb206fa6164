#pragma once

#include <array>
#include <cmath>
#include <cstdint>

namespace rankdiff {

// Counts sizes in bins that are a sixteenth of an octave wide, from 2^-24 to 1. Larger sizes go into the last bin.
struct SizeHistogram {
  static constexpr int bins_per_octave = 16, bin_count = 24 * bins_per_octave + 2;
  std::array<int32_t, bin_count> counts{};

  void add_sample(double size);
  // The upper edge of the bin below which `fraction` of the samples lie; NaN if there are none, or if that is above 1.
  double find_quantile(double fraction) const;
};

// The smallest fault that each module's limits would have found, by Direction.
struct Sensitivity {
  std::array<SizeHistogram, 2> scale, token;

  Sensitivity& operator+=(const Sensitivity& other);
};

// The sizes that would have been found in nine of ten modules, by Direction; NaN where nothing was measured.
struct SensitivitySummary {
  std::array<double, 2> scale = {NAN, NAN}, token = {NAN, NAN};
};

SensitivitySummary summarize_sensitivity(const Sensitivity& sensitivity);

}  // namespace rankdiff
