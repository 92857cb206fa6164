#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace rankdiff {

// A set of steps or ranks, such as "0-3,8". A default-constructed selection contains every number.
class Selection {
 public:
  Selection() = default;
  Selection(std::string_view option, std::string_view text);

  bool contains(int number) const;
  // Formats the selected numbers that are not in `sorted`, such as "2-11". Empty if there are none.
  std::string format_missing(const std::vector<int>& sorted) const;
  int64_t get_first() const { return selects_all() ? 0 : std::ranges::min(ranges_).first; }
  bool selects_all() const { return ranges_.empty(); }

 private:
  std::vector<std::pair<int64_t, int64_t>> ranges_;
};

}  // namespace rankdiff
