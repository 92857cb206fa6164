#include "cli/commands.hpp"

namespace rankdiff {

std::vector<Command> get_all_commands() {
  return {
      make_compare_command(),         make_merge_command(),  make_show_command(),   make_export_command(),
      make_graph_visualize_command(), make_tensor_command(), make_shapes_command(),
  };
}

}  // namespace rankdiff
