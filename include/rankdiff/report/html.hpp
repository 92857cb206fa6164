#pragma once

#include "rankdiff/core/output_file.hpp"
#include "rankdiff/store/reader.hpp"

namespace rankdiff {

inline constexpr int default_html_megabytes = 40;

// Writes a self-contained HTML report. If it would exceed about `megabytes`, the lowest-priority micro-steps are
// omitted and the page says so. The origins listed in the summary are always included.
void write_html(const ResultFile& result, OutputFile& page, double megabytes = default_html_megabytes);

}  // namespace rankdiff
