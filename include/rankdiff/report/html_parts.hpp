#pragma once

#include <string>
#include <vector>

#include "rankdiff/report/html_digest.hpp"
#include "rankdiff/report/html_overview.hpp"

namespace rankdiff {

// Encodes rows as the data parts that the page's script reads. A part is one JSON line that describes each column of
// each table as [array type, offset, bytes], followed by the column data. All parts share one string table.
class HtmlPartEncoder {
 public:
  // Only the page of a single run plots magnitudes, so `with_magnitudes` is false for comparisons.
  std::string encode_tree(const std::vector<NodeRow>& nodes, const std::vector<SlotDigest>& digests,
                          const HtmlOverview& overview, bool with_magnitudes);
  // Encodes the slots with their rank values and tensor metrics.
  std::string encode_details(const Tables& tables);
  std::string encode_step(const std::vector<HeatCell>& heat_cells, const std::vector<LinkRow>& links);
  std::string encode_ranks(const std::vector<RankRow>& rank_rows);

  const std::vector<std::string_view>& get_strings() const { return strings_; }

 private:
  class PartBuilder;

  uint32_t get_string_index(Symbol text);

  FlatMap<Symbol, uint32_t> string_indices_ = {{Symbol{}, 0}};
  std::vector<std::string_view> strings_ = {""};
};

}  // namespace rankdiff
