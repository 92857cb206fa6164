#pragma once

#include "rankdiff/core/symbol.hpp"

namespace rankdiff {

// What rankdiff_record states about one rank's step. See docs/trace-format.md for the format.
struct RecorderHeader {
  int version = 0;  // 0: another program wrote the dump
  int world_size = 0;
  Symbol run_id{};
  Symbol module_filter{};  // the patterns of `modules=`, separated by commas; empty if all modules are recorded
  Symbol settings{};       // one line for each setting: its name, a tab and its value
  Symbol error{};          // why the step is incomplete
  bool is_on_accelerator = false, uses_tf32_matmul = false;
  bool uses_tf32_convolution = true;  // PyTorch's default
  bool has_update = false;            // an optimizer made a step
  bool is_incomplete = false;         // the job raised an exception, or the recorder had to stop

  void visit_symbols(auto&& visit) { visit(run_id), visit(module_filter), visit(settings), visit(error); }
};

}  // namespace rankdiff
