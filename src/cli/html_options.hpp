#pragma once

#include "rankdiff/cli/command.hpp"

namespace rankdiff {

inline constexpr Option html_option = {"html", Arity::one, "F.html", "a self-contained HTML report"};
inline constexpr Option html_size_option = {"html-size", Arity::one, "MB",
                                            "limit the HTML report to about this size (default: 40)"};

double get_html_megabytes(const Arguments& arguments);

}  // namespace rankdiff
