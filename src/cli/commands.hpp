#pragma once

#include "rankdiff/cli/command.hpp"

namespace rankdiff {

// Each is defined in <name>_command.cpp.
Command make_compare_command();
Command make_merge_command();
Command make_shapes_command();
Command make_show_command();
Command make_export_command();
Command make_graph_visualize_command();
Command make_tensor_command();

}  // namespace rankdiff
