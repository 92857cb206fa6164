#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace rankdiff {

class Cluster;

enum ExitStatus { exit_same = 0, exit_diverged = 1, exit_failure = 2 };

enum class Arity {
  flag,
  one,
  optional_one,  // the value may be omitted, as in `-lm [yaml]`
  repeated,      // one value per occurrence of the option
  per_run,       // one value for all runs or one per run; the list ends at the first argument that is no valid value
};

struct Option {
  std::string_view name;
  Arity arity = Arity::flag;
  std::string_view value_name;
  std::string_view help;
  std::string_view alias;  // alternative name, with a single dash
  std::span<const std::string_view>
      choices;  // valid values of a per-run option; if empty, it takes sizes or axis orders
};

// A parsed command line. `options` is keyed by long name.
struct Arguments {
  std::vector<std::string> paths;
  std::map<std::string, std::vector<std::string>, std::less<>> options;

  bool has_option(std::string_view name) const { return options.contains(name); }
  // Empty if the option was not given.
  const std::vector<std::string>& get_values(std::string_view name) const;
  std::optional<std::string> get_string(std::string_view name) const;
  std::optional<double> get_number(std::string_view name) const;
  std::optional<int64_t> get_integer(std::string_view name) const;
};

// The definition of a subcommand, from which its parser, help, man page and completion are generated.
struct Command {
  std::string_view name;
  std::string_view operands;  // as in "TARGET GOLDEN"
  size_t min_paths = 0, max_paths = 0;
  std::string_view summary;
  std::vector<Option> options;
  std::vector<std::string_view> examples;
  // If false, only the root process of an MPI job runs the command.
  bool runs_on_every_process = false;
  ExitStatus (*run)(const Arguments&, Cluster&) = nullptr;
};

std::vector<Command> get_all_commands();

Arguments parse_arguments(const Command& command, const std::vector<std::string>& args);
std::string format_help(const Command& command);

// Runs the program and returns its exit status. `args` is argv without the program name.
int run_program(const std::vector<std::string>& args);

}  // namespace rankdiff
