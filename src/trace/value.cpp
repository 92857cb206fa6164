#include "rankdiff/trace/value.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>

#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {

uint64_t hash_contents(const Value& value) {
  const auto to_bits = [](double number) { return std::bit_cast<uint64_t>(number); };
  return combine_hashes(value.checksum, value.list, value.is_dtensor ? Symbol{} : value.detail,
                        to_bits(value.stats.max), to_bits(value.stats.min), to_bits(value.stats.mean),
                        to_bits(value.stats.norm));
}

uint64_t compute_fingerprint(const Value& value) {
  if (!value.has_field(known_extremes)) return combine_hashes(value.checksum, value.get_element_count());
  // Mean and Norm are excluded: their last bits depend on the summation order of a view.
  return combine_hashes(std::bit_cast<uint64_t>(value.stats.max), std::bit_cast<uint64_t>(value.stats.min),
                        value.get_element_count());
}

bool is_distinctive(const Value& value) {
  if (!value.is_float_tensor() || value.get_element_count() < 2) return false;
  if (!value.has_field(known_extremes)) return value.has_field(known_checksum) && value.checksum != 0;
  const Statistics& stats = value.stats;
  if (!(stats.min < 0 && stats.max > 0) || stats.max == -stats.min) return false;
  // Masked attention scores consist mostly of the fill value, which determines every statistic but Max.
  constexpr double max_mean_to_rms_ratio = 0.5;
  return !value.has_field(known_norm) ||
         std::abs(stats.mean) < max_mean_to_rms_ratio * stats.norm / std::sqrt(value.get_element_count());
}

Symbol add_continuation_prefix(Symbol file, int continuation_index) {
  return is_empty(file) ? file : intern(fmt::format("{}/{}", continuation_index, get_text(file)));
}

FileName split_file_name(Symbol file) {
  const std::string_view text = get_text(file);
  const size_t slash = text.find('/');
  const auto continuation_index = slash == std::string_view::npos ? std::nullopt : parse_integer(text.substr(0, slash));
  if (!continuation_index || *continuation_index < 0 || *continuation_index > INT32_MAX) return {-1, text};
  return {static_cast<int>(*continuation_index), text.substr(slash + 1)};
}

std::string format_list(std::span<const int64_t> numbers) { return fmt::format("[{}]", fmt::join(numbers, ", ")); }

std::string format_scalar(const Value& value) {
  if (value.kind == ValueKind::sizes || value.kind == ValueKind::group) return format_list(get_list(value.list));
  if (!is_empty(value.detail) || !value.has_field(known_extremes)) return std::string(get_text(value.detail));
  if (value.dtype == DType::boolean) return value.stats.max != 0 ? "True" : "False";
  return fmt::format("{}", value.stats.max);
}

Statistics merge_shard_statistics(const Statistics& first, double first_count, const Statistics& second,
                                  double second_count) {
  return {.max = second.max > first.max || std::isnan(second.max) ? second.max : first.max,
          .min = second.min < first.min || std::isnan(second.min) ? second.min : first.min,
          .mean = (first.mean * first_count + second.mean * second_count) / (first_count + second_count),
          .norm = std::sqrt(first.norm * first.norm + second.norm * second.norm)};
}

void StatisticsPool::add(const Value& part) {
  const auto count = static_cast<double>(part.get_element_count());
  if (count == 0) return;  // an expert without tokens
  stats_ = element_count_ == 0 ? part.stats : merge_shard_statistics(stats_, element_count_, part.stats, count);
  known_fields_ &= part.known_fields;
  element_count_ += count;
}

}  // namespace rankdiff
