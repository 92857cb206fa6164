#include "cli/manual.hpp"

#include <fmt/core.h>

#include "rankdiff/core/text.hpp"
#include "rankdiff/core/version.hpp"

namespace rankdiff {
namespace {

// Escapes `text` so that roff prints it verbatim, and options and examples can be copied into a shell.
std::string escape_roff(std::string_view text) {
  std::string escaped = text.starts_with('.') ? "\\&" : "";
  for (const char character : text) {
    switch (character) {
      case '\\':
        escaped += "\\e";
        break;
      case '-':
        escaped += "\\-";
        break;
      case '\'':
        escaped += "\\(aq";
        break;
      case '`':
        escaped += "\\(ga";
        break;
      case '^':
        escaped += "\\(ha";
        break;
      case '~':
        escaped += "\\(ti";
        break;
      default:
        escaped += character;
    }
  }
  return escaped;
}

std::string format_option_entry(const Option& option) {
  std::string spellings = fmt::format(R"(\fB\-\-{}\fR)", escape_roff(option.name));
  if (!option.alias.empty()) spellings = fmt::format(R"(\fB\-{}\fR, {})", escape_roff(option.alias), spellings);
  if (!option.value_name.empty()) spellings += fmt::format(R"( \fI{}\fR)", escape_roff(option.value_name));
  return fmt::format(".TP\n{}\n{}\n", spellings, escape_roff(option.help));
}

std::string format_command_section(const Command& command) {
  std::string text = fmt::format(".SS \"rankdiff {} {}\"\n", command.name, escape_roff(command.operands));
  for (const std::string_view line : split(command.summary, '\n')) {
    text += escape_roff(line) + (line.ends_with('.') ? "\n" : ".\n");
  }
  for (const Option& option : command.options) text += format_option_entry(option);
  text += ".PP\nExamples:\n.IP\n.EX\n";
  for (const std::string_view example : command.examples) text += escape_roff(example) + '\n';
  return text + ".EE\n";
}

}  // namespace

std::string format_manual_page(std::span<const Command> commands) {
  std::string synopsis, sections;
  for (const Command& command : commands) {
    synopsis +=
        fmt::format("\\fBrankdiff {}\\fR \\fI{}\\fR [options]\n.br\n", command.name, escape_roff(command.operands));
    sections += format_command_section(command);
  }
  return fmt::format(R"roff(.TH RANKDIFF 1 "" "rankdiff {}" "User Commands"
.nh
.ad l
.SH NAME
rankdiff \- find where, and why, two distributed training runs stop agreeing
.SH SYNOPSIS
{}\fBrankdiff\fR [\fICOMMAND\fR] \fB\-\-help\fR
.br
\fBrankdiff \-\-version\fR | \fB\-\-manual\fR | \fB\-\-completion\fR
.SH DESCRIPTION
.B rankdiff
merges the dumps of each run's ranks, recorded by rankdiff_record or msprobe, into one graph, matches the two graphs,
compares every value within a round-off tolerance, and reports the first divergence.
.PP
The commands that read runs work as a single process, or under
.BR mpirun (1)
or
.BR srun (1)
with any number of processes, and give the same result.
Results go to standard output; progress and errors to standard error.
.PP
.B \-\-manual
prints this page, and
.B \-\-completion
a completion script for
.BR bash (1).
.SH COMMANDS
{}.SH EXIT STATUS
.TP
.B 0
The runs are the same, or the command succeeded.
.TP
.B 1
The runs diverge.
.TP
.B 2
Invalid input or usage, or the verdict is inconclusive or incomplete.
.SH FILES
Under the installation's prefix:
.TP
.I share/doc/rankdiff/
The full manual.
.TP
.I share/rankdiff/configs/
The built-in rules, and other files for
.BR \-\-config .
.TP
.I share/rankdiff/rankdiff.sbatch
A job script for Slurm.
.SH SEE ALSO
.BR h5dump (1),
.BR mpirun (1),
.BR sbatch (1)
)roff",
                     get_version(), synopsis, sections);
}

}  // namespace rankdiff
