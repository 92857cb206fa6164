#include "cli/html_options.hpp"

#include "rankdiff/core/error.hpp"
#include "rankdiff/report/html.hpp"

namespace rankdiff {

double get_html_megabytes(const Arguments& arguments) {
  constexpr double max_megabytes = 1000;
  const double megabytes = arguments.get_number(html_size_option.name).value_or(default_html_megabytes);
  if (megabytes > 0 && megabytes <= max_megabytes) return megabytes;
  fail("--html-size must be above 0 and at most {}, but {} was given", max_megabytes, megabytes);
}

}  // namespace rankdiff
