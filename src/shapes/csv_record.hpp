#pragma once

#include <string_view>
#include <vector>

namespace rankdiff {

// Parses one record into `cells` and removes it, with its line ending, from the front of `text`. Quoted cells keep
// their quotes. Returns false for an unclosed quote or text after a closing quote; `cells` then has the preceding
// cells.
bool consume_csv_record(std::string_view& text, char separator, std::vector<std::string_view>& cells);

}  // namespace rankdiff
