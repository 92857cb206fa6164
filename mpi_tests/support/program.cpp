#include "support/program.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <stdexcept>

#include "rankdiff/core/file.hpp"
#include "support/files.hpp"

namespace rankdiff::test {

std::vector<std::string> make_rankdiff_command(const std::vector<std::string>& arguments, int process_count) {
  std::vector<std::string> command;
  if (process_count > 0) {
    command = {RANKDIFF_MPIEXEC, "--oversubscribe", "-np", std::to_string(process_count)};
    if (geteuid() == 0) command.emplace_back("--allow-run-as-root");
  }
  command.emplace_back(RANKDIFF_PROGRAM);
  command.append_range(arguments);
  return command;
}

ProcessResult run_command(const std::vector<std::string>& command) {
  const TemporaryDirectory temp_directory;
  posix_spawn_file_actions_t file_actions;
  posix_spawn_file_actions_init(&file_actions);
  posix_spawn_file_actions_addopen(&file_actions, 0, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&file_actions, 1, (temp_directory / "out").c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&file_actions, 2, (temp_directory / "err").c_str(), O_WRONLY | O_CREAT, 0600);
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (const std::string& argument : command) argv.push_back(const_cast<char*>(argument.c_str()));
  argv.push_back(nullptr);
  pid_t child = 0;
  const int error_code = posix_spawnp(&child, argv[0], &file_actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&file_actions);
  if (error_code != 0) throw std::runtime_error("cannot start " + command[0]);
  int status = 0;
  waitpid(child, &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), read_file(temp_directory / "out"),
          read_file(temp_directory / "err")};
}

}  // namespace rankdiff::test
