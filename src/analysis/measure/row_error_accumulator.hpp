#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "rankdiff/analysis/measure/row_comparison.hpp"

namespace rankdiff {

// A smaller float32 may have underflowed.
inline constexpr double min_reliable_squared_norm = 1e-30;

struct RowReference {
  const RowMatrix* matrix = nullptr;
  int64_t row = 0;
  int32_t micro_batch = 0;

  const RowSketch& get_sketch() const { return matrix->sketches[row]; }
};

// Estimates, in this order, the squared norms of two rows, their dot product and their squared distance. It adds each
// angle's two components first, so that the compiler can keep the angles in one vector.
inline std::array<double, 4> estimate_products(const RowSketch& first, const RowSketch& second) {
  std::array<std::array<double, sketch_angle_count>, 4> terms;
  for (int k = 0; k < sketch_angle_count; ++k) {
    const double a = first[k], b = first[k + sketch_angle_count], c = second[k], d = second[k + sketch_angle_count];
    terms[0][k] = a * a + b * b;
    terms[1][k] = c * c + d * d;
    terms[2][k] = a * c + b * d;
    terms[3][k] = (a - c) * (a - c) + (b - d) * (b - d);
  }
  const auto get_mean = [&](size_t i) { return std::reduce(terms[i].begin(), terms[i].end()) / sketch_angle_count; };
  return {get_mean(0), get_mean(1), get_mean(2), get_mean(3)};
}

// Sums the errors of pairs of rows into entries, each of which becomes one RowError.
class RowErrorAccumulator {
 public:
  RowErrorAccumulator(RowPairing pairing, bool is_by_norms) : errors_{.pairing = pairing, .is_by_norms = is_by_norms} {}

  void reserve_entries(size_t count) { entries_.reserve(count); }
  void begin_entry() { entries_.emplace_back(); }

  void add_pair(const RowReference& target, const RowReference& golden) {
    Entry& entry = entries_.back();
    auto [first_energy, second_energy, product, difference] =
        estimate_products(target.get_sketch(), golden.get_sketch());
    double target_energy = first_energy, golden_energy = second_energy;
    if (target.matrix->has_norms() && golden.matrix->has_norms() &&
        !(std::max(first_energy, second_energy) < min_reliable_squared_norm && !errors_.is_by_norms)) {
      target_energy = target.matrix->squared_norms[target.row];
      golden_energy = golden.matrix->squared_norms[golden.row];
      // A sketch is nearly blind to a constant offset, but the norms bound the difference from below.
      const double norm_difference = std::sqrt(target_energy) - std::sqrt(golden_energy);
      difference = std::max(errors_.is_by_norms ? 0 : difference, norm_difference * norm_difference);
    }
    if (errors_.is_by_norms) product = std::sqrt(target_energy * golden_energy);
    entry.sums = {entry.sums[0] + target_energy, entry.sums[1] + golden_energy, entry.sums[2] + difference,
                  entry.sums[3] + product};
    entry.micro_batches = {static_cast<uint16_t>(target.micro_batch), static_cast<uint16_t>(golden.micro_batch)};
    const int32_t rank = target.matrix->ranks[target.row];
    entry.rank = entry.pair_count++ == 0 || entry.rank == rank ? rank : RowMatrix::several_ranks;
    ++pair_count_;
    if (!std::isfinite(target_energy + golden_energy + difference)) return;
    const std::array energies =
        errors_.is_by_norms ? std::array{target_energy, golden_energy} : std::array{first_energy, second_energy};
    sketch_energies_ = {sketch_energies_[0] + energies[0], sketch_energies_[1] + energies[1]};
    product_sum_ += product;
    absolute_product_sum_ += std::abs(product);
    norm_product_sum_ += std::sqrt(energies[0] * energies[1]);
  }

  void add_unmatched_row(const RowSketch& sketch) {
    ++errors_.unmatched_count;
    errors_.unmatched_energy += estimate_dot_product(sketch, sketch);
  }

  RowErrors finish() {
    if (pair_count_ == 0 && errors_.unmatched_count == 0) return {};
    std::array<double, 3> totals{};
    for (const Entry& entry : entries_) {
      for (size_t side = 0; side < 2; ++side) errors_.non_finite_counts[side] += !std::isfinite(entry.sums[side]);
      for (size_t i = 0; i < totals.size() && std::isfinite(entry.sums[0] + entry.sums[1] + entry.sums[2]); ++i)
        totals[i] += entry.sums[i];
    }
    const double energy = std::max(totals[0], totals[1]);
    errors_.energy_unit = energy > 0 ? energy / static_cast<double>(entries_.size()) : 1;
    errors_.relative_l2 = totals[2] > 0 ? std::sqrt(totals[2] / std::max(energy, totals[2] / 4)) : 0;
    if (errors_.unmatched_energy > 0) errors_.unmatched_energy /= errors_.unmatched_energy + totals[0] + totals[1];
    const auto to_sine = [](double cosine) {
      return std::isfinite(cosine) ? std::sqrt(std::max(0.0, 1 - cosine * cosine)) : 1;
    };
    errors_.factor = product_sum_ / sketch_energies_[1];
    errors_.factor_residual = to_sine(product_sum_ / std::sqrt(sketch_energies_[0]) / std::sqrt(sketch_energies_[1]));
    errors_.row_direction_error = to_sine(absolute_product_sum_ / norm_product_sum_);
    errors_.rows.reserve(entries_.size());
    for (const auto& [sums, micro_batches, rank, pair_count] : entries_) {
      const auto normalize = [&](double sum) { return static_cast<float>(sum / errors_.energy_unit); };
      errors_.rows.push_back(
          {normalize(sums[0]), normalize(sums[1]), normalize(sums[2]), normalize(sums[3]), micro_batches, rank});
    }
    return std::move(errors_);
  }

 private:
  struct Entry {
    std::array<double, 4> sums{};  // as in RowError
    std::array<uint16_t, 2> micro_batches{};
    int32_t rank = RowMatrix::several_ranks, pair_count = 0;
  };

  RowErrors errors_;
  std::vector<Entry> entries_;
  int64_t pair_count_ = 0;
  std::array<double, 2> sketch_energies_{};
  double product_sum_ = 0, absolute_product_sum_ = 0, norm_product_sum_ = 0;
};

}  // namespace rankdiff
