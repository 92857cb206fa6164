#include "rankdiff/core/selection.hpp"

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {

Selection::Selection(std::string_view option, std::string_view text) {
  for (const std::string_view item : split(text, ',')) {
    const size_t dash = item.find('-');
    const auto first = parse_integer(trim(item.substr(0, dash)));
    const auto last = dash == std::string_view::npos ? first : parse_integer(trim(item.substr(dash + 1)));
    if (!first || !last || *last < *first)
      fail("--{} {}: expected numbers and ascending ranges, such as 0-3,8, but found '{}'", option, text, item);
    ranges_.emplace_back(*first, *last);
  }
}

bool Selection::contains(int number) const {
  return selects_all() || std::ranges::any_of(ranges_, [&](const auto& range) {
           return range.first <= number && number <= range.second;
         });
}

std::string Selection::format_missing(const std::vector<int>& sorted) const {
  std::string text;
  const auto append_range_text = [&](int64_t first, int64_t last) {
    if (first <= last)
      text += fmt::format("{}{}{}", text.empty() ? "" : ",", first, first < last ? fmt::format("-{}", last) : "");
  };
  for (auto [next, last] : ranges_) {
    for (auto position = std::ranges::lower_bound(sorted, next); position != sorted.end() && *position <= last;
         next = *position++ + int64_t{1})
      append_range_text(next, *position - 1);
    append_range_text(next, last);
  }
  return text;
}

}  // namespace rankdiff
