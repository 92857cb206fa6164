#include "cli/commands.hpp"
#include "rankdiff/core/output_file.hpp"
#include "rankdiff/report/drift.hpp"
#include "rankdiff/report/node_text.hpp"
#include "rankdiff/report/summary_text.hpp"

namespace rankdiff {
namespace {

ExitStatus run_show_command(const Arguments& arguments, Cluster& /*cluster*/) {
  const ResultFile file(arguments.paths[0]);
  if (arguments.has_option("drift")) {
    print_text(format_drift_table(file));
  } else if (arguments.has_option("tokens")) {
    print_text(format_token_error_table(file));
  } else if (arguments.paths.size() > 1) {
    print_text(format_node_details(file, {arguments.paths[1], arguments.get_integer("step"),
                                          arguments.get_integer("replica"), arguments.get_integer("micro-step")}));
  } else {
    print_text(arguments.has_option("json") ? to_json(file.get_summary()) : format_summary(file.get_summary()));
  }
  return exit_same;
}

}  // namespace

Command make_show_command() {
  return {
      "show",
      "RESULT.h5 [NODE]",
      1,
      2,
      "Print a result's summary, or one node's slots, ranks, stack and reasons\n"
      "NODE is a node's name, a module's path, a pattern with *, or #ROW.",
      {{"step", Arity::one, "N", "only nodes of this step"},
       {"replica", Arity::one, "N", "only nodes of this replica"},
       {"micro-step", Arity::one, "N", "only nodes of this micro-step"},
       {"drift", Arity::flag, "", "print error / tolerance of each layer and weight per step, or one run's history"},
       {"tokens", Arity::flag, "", "print the error of each layer, per token position"},
       {"json", Arity::flag, "", "print the summary as --summary writes it"}},
      {"rankdiff show result.h5", "rankdiff show result.h5 decoder.layers.2.mlp.linear_fc2",
       "rankdiff show result.h5 '*baddbmm*' --micro-step 1"},
      false,
      run_show_command};
}

}  // namespace rankdiff
