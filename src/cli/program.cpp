#include <fcntl.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <ranges>

#include "cli/completion.hpp"
#include "cli/manual.hpp"
#include "rankdiff/cli/command.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/core/output_file.hpp"
#include "rankdiff/core/parallel.hpp"
#include "rankdiff/core/signals.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/core/version.hpp"
#include "rankdiff/runtime/cluster.hpp"

namespace rankdiff {
namespace {

// Each work batch frees memory that the next one allocates again. Returning it to the kernel would cost a page fault
// per 4 KB.
void retain_freed_memory() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 128 << 20);
}

// Opens /dev/null on closed standard streams. Otherwise the next opened file would get that descriptor and receive the
// printed output.
void reopen_closed_streams() {
  int descriptor = 0;
  do {
    descriptor = open("/dev/null", O_RDWR);
  } while (descriptor >= 0 && descriptor <= STDERR_FILENO);
  close(descriptor);
}

std::string format_usage_overview(const std::vector<Command>& commands) {
  std::string text =
      "Usage: rankdiff COMMAND [options]\n\n"
      "Finds where and why two distributed training runs diverge, from rankdiff_record or msprobe "
      "dumps.\n\nCommands:\n";
  for (const Command& command : commands) {
    text += fmt::format("  {:<17}{}\n", command.name, split(command.summary, '\n')[0]);
  }
  return text +
         "\nOptions:\n  -h, --help       print this help; after a command, its options and examples\n"
         "  --version        print the version\n"
         "  --manual         print the man page\n"
         "  --completion     print the completion script for bash\n\n"
         "Exit status: 0 same, 1 diverged, 2 inconclusive, incomplete or error.\n";
}

ExitStatus dispatch_command(const std::vector<std::string>& args, Cluster& cluster) {
  const auto print_on_root = [&](const std::string& text) {
    if (cluster.is_root()) print_text(text);
    return exit_same;
  };
  const std::vector<Command> commands = get_all_commands();
  if (args.empty()) fail("no command was given; see rankdiff --help");
  if (args[0] == "--help" || args[0] == "-h" || args[0] == "help")
    return print_on_root(format_usage_overview(commands));
  if (args[0] == "--version") return print_on_root(fmt::format("rankdiff {}\n", get_version()));
  if (args[0] == "--manual") return print_on_root(format_manual_page(commands));
  if (args[0] == "--completion") return print_on_root(format_bash_completion(commands));
  const auto command = std::ranges::find(commands, args[0], &Command::name);
  if (command == commands.end()) {
    const auto names = commands | std::views::transform(&Command::name) | std::ranges::to<std::vector>();
    fail("unknown command '{}'; did you mean {}?", args[0], find_nearest_word(args[0], names));
  }
  const Arguments arguments = parse_arguments(*command, {args.begin() + 1, args.end()});
  if (arguments.has_option("help")) return print_on_root(format_help(*command));
  return command->runs_on_every_process || cluster.is_root() ? command->run(arguments, cluster) : exit_same;
}

}  // namespace

int run_program(const std::vector<std::string>& args) {
  reopen_closed_streams();
  retain_freed_memory();
  Cluster cluster;
  if (cluster.is_redundant_task()) return exit_same;
  limit_threads(cluster.get_thread_count());
  install_signal_handlers(cluster.is_root());
  try {
    ExitStatus status = exit_same;
    cluster.run_collectively([&] { status = dispatch_command(args, cluster); });
    // Only the root returns a non-zero status, so that the MPI launcher does not kill it while it is still printing.
    return cluster.is_root() ? status : exit_same;
  } catch (const std::exception& error) {
    if (!cluster.is_root()) return exit_same;
    std::fputs(fmt::format("rankdiff: {}\n", escape_control_characters(error.what())).c_str(), stderr);
    return exit_failure;
  }
}

}  // namespace rankdiff
