#include "rankdiff/trace/call_name.hpp"

#include <gtest/gtest.h>

namespace rankdiff {
namespace {

struct Example {
  std::string_view name, stem;
  int call;
  NodeKind kind;
  bool backward;
};

TEST(CallName, EveryFormRoundTripsThroughParseAndFormat) {
  using enum NodeKind;
  for (const Example& example : std::initializer_list<Example>{
           {"Module.enc.layers.3.Block.forward.0", "Module.enc.layers.3.Block", 0, module, false},
           {"Module.0.forward.output.Linear.backward.12", "Module.0.forward.output.Linear", 12, module, true},
           {"Cell.net.fc.Dense.backward.1", "Cell.net.fc.Dense", 1, module, true},
           {"Tensor.__mul__.7.forward", "Tensor.__mul__", 7, api, false},
           {"my.ops.{}.3.backward", "my.ops.{}", 3, api, true},
           {"Module.fc.Linear.parameters_grad.2", "Module.fc.Linear", 2, gradient, true},
           {"Module.fc.Linear.parameters_grad", "Module.fc.Linear", -1, gradient, true},
           {"optimizer", "optimizer", -1, scope, false},
           {"Torch_add_0_forward", "Torch_add_0_forward", -1, scope, false},
           {"Module.fc.Linear.forward.05", "Module.fc.Linear.forward.05", -1, scope, false}}) {
    SCOPED_TRACE(example.name);
    const CallName name = parse_call_name(example.name);
    EXPECT_TRUE(name == (CallName{intern(example.stem), example.call, example.kind, example.backward}));
    EXPECT_EQ(format_name(name), example.name);
  }
}

}  // namespace
}  // namespace rankdiff
