#include "cli/completion.hpp"

#include <fmt/core.h>

namespace rankdiff {

std::string format_bash_completion(std::span<const Command> commands) {
  std::string names, cases;
  for (const Command& command : commands) {
    std::string options;
    for (const Option& option : command.options) {
      options += fmt::format("--{} ", option.name);
      if (!option.alias.empty()) options += fmt::format("-{} ", option.alias);
    }
    names += fmt::format("{} ", command.name);
    cases += fmt::format("      {}) words='{}--help' ;;\n", command.name, options);
  }
  return fmt::format(R"bash(# Bash completion for rankdiff, from `rankdiff --completion`.
_rankdiff() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} words=
  if ((COMP_CWORD == 1)); then
    words='{}--help --version --manual --completion'
  elif [[ $word == -* ]]; then
    case ${{COMP_WORDS[1]}} in
{}    esac
  fi
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}}
complete -o bashdefault -o default -F _rankdiff rankdiff
)bash",
                     names, cases);
}

}  // namespace rankdiff
