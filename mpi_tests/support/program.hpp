#pragma once

#include <string>
#include <vector>

namespace rankdiff::test {

struct ProcessResult {
  int exit_status = 0;  // 128 + the signal number, if a signal terminated the process
  std::string standard_output, standard_error;
};

// The command line of the built program: run directly if `process_count` is 0, and otherwise under mpirun.
std::vector<std::string> make_rankdiff_command(const std::vector<std::string>& arguments, int process_count = 0);

ProcessResult run_command(const std::vector<std::string>& command);

inline ProcessResult run_rankdiff(const std::vector<std::string>& arguments, int process_count = 0) {
  return run_command(make_rankdiff_command(arguments, process_count));
}

}  // namespace rankdiff::test
