#pragma once

#include <string>
#include <vector>

#include "rankdiff/core/output_file.hpp"

namespace rankdiff {

// Writes the HTML, CSS and script of the report, with numbered data parts that the browser decompresses on demand.
class HtmlPage {
 public:
  explicit HtmlPage(OutputFile& file);

  // Returns the index of the new part.
  int add_part(std::string content);
  // Returns the page size so far, with an estimate for the parts that are not compressed yet.
  uint64_t get_byte_count() const;
  // Appends `index` as the last part, which the page's script reads first, and ends the page.
  void finish_page(std::string index);

 private:
  void flush_parts();

  OutputFile& file_;
  std::string after_parts_;
  std::vector<std::string> pending_parts_;
  uint64_t written_bytes_ = 0, pending_bytes_ = 0;
  int part_count_ = 0;
};

}  // namespace rankdiff
