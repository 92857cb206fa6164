#include "rankdiff/core/text.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <numeric>
#include <tuple>

namespace rankdiff {
namespace {

// Returns the first code point of `text` if it is a bidirectional control or a line separator, and otherwise 0.
char32_t decode_layout_control(std::string_view text) {
  if (text.starts_with("\xd8\x9c")) return 0x61c;
  if (text.size() < 3 || text[0] != '\xe2' || (text[1] & 0xc0) != 0x80 || (text[2] & 0xc0) != 0x80) return 0;
  const char32_t code = 0x2000 | (text[1] & 0x3f) << 6 | (text[2] & 0x3f);
  const bool is_layout_control =
      code == 0x200e || code == 0x200f || (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return is_layout_control ? code : 0;
}

// Edit distance from one word to a sequence of others. Sorted paths share prefixes, so the matrix rows for the prefix
// in common with the previous word are reused.
class EditDistance {
 public:
  explicit EditDistance(std::string word) : word_(std::move(word)), rows_(word_.size() + 1) {
    std::iota(rows_.begin(), rows_.end(), 0);
  }

  int compute_distance(std::string_view other) {
    const size_t width = word_.size() + 1;
    rows_.resize((other.size() + 1) * width);
    for (size_t i = std::ranges::mismatch(other, previous_word_).in1 - other.begin(); i < other.size(); ++i) {
      const int* previous_row = &rows_[i * width];
      int* row = &rows_[(i + 1) * width];
      row[0] = previous_row[0] + 1;
      for (size_t j = 1; j < width; ++j)
        row[j] =
            std::min(row[j - 1] + 1, std::min(previous_row[j] + 1, previous_row[j - 1] + (other[i] != word_[j - 1])));
    }
    previous_word_ = other;
    return rows_.back();
  }

 private:
  std::string word_;
  std::string_view previous_word_;
  std::vector<int> rows_;  // one matrix row per prefix length of `previous_word_`
};

}  // namespace

std::string escape_control_characters(std::string_view text) {
  std::string escaped;
  escaped.reserve(text.size());
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const auto next = static_cast<unsigned char>(i + 1 < text.size() ? text[i + 1] : 0);
    if (byte < 0x20 || byte == 0x7f) {
      escaped += fmt::format("\\x{:02x}", byte);
    } else if (byte == 0xc2 && next >= 0x80 && next < 0xa0) {  // the C1 controls, in UTF-8
      escaped += fmt::format("\\x{:02x}", next);
      ++i;
    } else if (const char32_t control_code = byte < 0x80 ? 0 : decode_layout_control(text.substr(i))) {
      escaped += fmt::format("\\u{:04x}", uint32_t{control_code});
      i += control_code < 0x800 ? 1 : 2;
    } else {
      escaped += text[i];
    }
  }
  return escaped;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t end = 0; (end = text.find(separator)) != std::string_view::npos; text.remove_prefix(end + 1)) {
    parts.push_back(text.substr(0, end));
  }
  parts.push_back(text);
  return parts;
}

std::string_view trim(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
}

std::string to_lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

std::optional<int64_t> parse_integer(std::string_view text) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

std::string format_ranges(std::span<const int> sorted) {
  std::string text;
  for (size_t first = 0, last = 0; first < sorted.size(); first = ++last) {
    while (last + 1 < sorted.size() && sorted[last + 1] == sorted[last] + 1) ++last;
    text += (first > 0 ? "," : "") + std::to_string(sorted[first]);
    if (last > first) text += "-" + std::to_string(sorted[last]);
  }
  return text;
}

std::string format_ranks(std::span<const int> sorted) {
  return (sorted.size() == 1 ? "rank " : "ranks ") + format_ranges(sorted);
}

bool matches_pattern(std::string_view pattern, std::string_view text) {
  const size_t first_star = pattern.find('*'), last_star = pattern.rfind('*');
  if (first_star == std::string_view::npos) return pattern == text;
  const std::string_view prefix = pattern.substr(0, first_star), suffix = pattern.substr(last_star + 1);
  if (prefix.size() + suffix.size() > text.size() || !text.ends_with(suffix) || !text.starts_with(prefix)) return false;
  text = text.substr(prefix.size(), text.size() - prefix.size() - suffix.size());
  for (size_t star = first_star, next = 0; star != last_star; star = next) {
    next = pattern.find('*', star + 1);
    const size_t found = text.find(pattern.substr(star + 1, next - star - 1));
    if (found == std::string_view::npos) return false;
    text.remove_prefix(found + next - star - 1);
  }
  return true;
}

std::string_view find_nearest_word(std::string_view word, std::span<const std::string_view> candidates) {
  EditDistance edit_distance(to_lower_case(word.substr(0, 200)));
  std::string_view nearest;
  int min_distance = INT_MAX;
  for (const std::string_view candidate : candidates) {
    if (const int distance = edit_distance.compute_distance(candidate); distance < min_distance)
      std::tie(min_distance, nearest) = std::pair(distance, candidate);
  }
  return nearest;
}

}  // namespace rankdiff
