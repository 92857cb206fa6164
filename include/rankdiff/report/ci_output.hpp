#pragma once

#include <string>

#include "rankdiff/analysis/result/summary.hpp"

// Formats the verdict for CI systems.
namespace rankdiff {

// Returns a few lines of Markdown for a pull request.
std::string format_markdown(const Summary& summary);
// Returns one JUnit test case: a failure if the verdict is `diverged`, an error if it is neither that nor `same`.
std::string format_junit(const Summary& summary);

}  // namespace rankdiff
