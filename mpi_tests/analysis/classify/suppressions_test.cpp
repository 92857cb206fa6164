// Each suppression applies to a pair of correct runs, and does not hide a similar real fault.
#include <gtest/gtest.h>

#include "support/synthetic_run.hpp"

namespace rankdiff {
namespace {
using namespace test;

constexpr std::string_view fc = "Module.fc.Linear.forward.0", head = "Module.head.Linear.forward.0";
constexpr std::string_view fc_gradient = "Module.fc.Linear.parameters_grad.0";

RankBuilder make_forward_pass() {
  return RankBuilder().add_module(fc, {make_tensor(0)}, {make_tensor(50)}, {make_tensor(1)});
}

RankBuilder& add_backward_pass(RankBuilder& rank, double scale, const Value& gradient = make_tensor(22)) {
  return rank
      .add_call("Module.fc.Linear.backward.0", {scale_value(make_tensor(20), scale)},
                {scale_value(make_tensor(21), scale)})
      .add_gradient("Module.fc.Linear", scale_value(gradient, scale));
}

// Two dp replicas, of which the first is compared. Against a single device, the layouts explain a factor of 2.
SyntheticRun make_replicas(const RankBuilder& rank) { return {{rank, rank}}; }

TEST(Suppression, Contained) {
  const auto make_model = [](int inner, int consumer_output, int output) {
    return RankBuilder()
        .begin_call(fc, {make_tensor(0)}, {make_tensor(50)})
        .add_call("Torch.max.0.forward", {make_tensor(0)}, {make_tensor(inner)})
        .add_call("Torch.exp.0.forward", {make_tensor(0)}, {make_tensor(3)})
        .add_call("Torch.sub.0.forward", {make_tensor(inner)}, {make_tensor(consumer_output)})
        .end_call({make_tensor(output)});
  };
  EXPECT_EQ(
      SyntheticComparison(make_model(1, 4, 4), make_model(2, 4, 4)).format_verdict("Torch.max.0.forward", "output.0"),
      "unjudged contained");
  // The next call in program order agrees, but does not consume the value.
  EXPECT_EQ(SyntheticComparison(make_model(1, 5, 5), make_model(2, 4, 4)).get_root_cause_name(), "Torch.max.0.forward");
}

TEST(Suppression, NoneForUnconsumedResultOfSameCode) {
  const auto make_model = [](int logged) {
    return RankBuilder()
        .begin_call(fc, {make_tensor(0)}, {make_tensor(50)})
        .add_call("Torch.var.0.forward", {make_tensor(0)}, {make_tensor(logged)})
        .end_call({make_tensor(4)});
  };
  EXPECT_EQ(SyntheticComparison(make_model(1), make_model(2)).format_verdict("Torch.var.0.forward", "output.0"),
            "unjudged unconfirmed");
}

RankBuilder make_rank_with_loss(double loss_factor, double divisor) {
  const double scale = loss_factor / divisor;
  RankBuilder rank = make_forward_pass();
  rank.add_call("Tensor.sum.0.forward", {make_tensor(1)}, {make_scalar(12 * loss_factor)})
      .add_call("Tensor.div.0.forward", {make_scalar(12 * loss_factor), make_real(divisor)}, {make_scalar(12 * scale)})
      .add_call("Tensor.neg.0.forward", {make_scalar(12 * scale)}, {make_scalar(-12 * scale)})
      .add_call("Tensor.neg.0.backward", {make_scalar(1)}, {make_scalar(-1)});
  return add_backward_pass(rank, scale);
}

TEST(Suppression, LayoutFactor) {
  const SyntheticComparison correct_trial(make_replicas(make_rank_with_loss(1, 2)), {{make_rank_with_loss(1, 4)}});
  EXPECT_EQ(correct_trial.format_verdict("Tensor.div.0.forward", "output.0"), "pass layout_factor");
  EXPECT_EQ(correct_trial.get_root_cause_name(), "");
  EXPECT_EQ(correct_trial.measurements.gradient_scale, 2);
  // The same factor, but before any call that takes a parallel size as an argument.
  EXPECT_EQ(SyntheticComparison(make_replicas(make_rank_with_loss(2, 4)), {{make_rank_with_loss(1, 4)}})
                .get_root_cause_name(),
            "Tensor.sum.0.forward");
}

TEST(Suppression, LayoutArgument) {
  EXPECT_EQ(SyntheticComparison(make_replicas(make_rank_with_loss(1, 2)), {{make_rank_with_loss(1, 4)}})
                .format_verdict("Tensor.div.0.forward", "input.1"),
            "unjudged layout_argument");
  const auto make_norm_model = [](double epsilon) {
    return RankBuilder()
        .begin_call(fc, {make_tensor(0)}, {make_tensor(50)})
        .add_call("Functional.layer_norm.0.forward", {make_tensor(0), make_real(epsilon)}, {make_tensor(1)})
        .end_call({make_tensor(1)});
  };
  EXPECT_EQ(SyntheticComparison(make_replicas(make_norm_model(2e-5)), {{make_norm_model(1e-5)}}).get_root_cause_name(),
            "Functional.layer_norm.0.forward");
}

TEST(Suppression, Setting) {
  const auto make_model = [](int offset, int result) {
    return make_forward_pass().add_call("Tensor.narrow.0.forward", {make_tensor(7), make_integer(offset)},
                                        {make_scalar(result)});
  };
  EXPECT_EQ(SyntheticComparison(make_replicas(make_model(3, 5)), {{make_model(7, 5)}})
                .format_verdict("Tensor.narrow.0.forward", "input.1"),
            "unjudged setting");
  EXPECT_EQ(SyntheticComparison(make_replicas(make_model(3, 6)), {{make_model(7, 5)}}).get_root_cause_name(),
            "Tensor.narrow.0.forward");
}

TEST(Suppression, LikeItsWeight) {
  const auto make_model = [](int64_t weight_rows, int64_t gradient_size) {
    RankBuilder rank = RankBuilder().add_module(fc, {make_tensor(0)},
                                                {reshape_value(make_tensor(50), {weight_rows, 128})}, {make_tensor(1)});
    return add_backward_pass(rank, 1, reshape_value(make_tensor(22), {gradient_size}));
  };
  const SyntheticComparison padded(make_replicas(make_model(40, 40 * 128)), {{make_model(32, 32 * 128)}});
  EXPECT_EQ(padded.format_verdict(fc_gradient, "parameters_grad.weight"), "unjudged like_its_weight");
  EXPECT_EQ(padded.get_root_cause_name(), "");
  EXPECT_EQ(
      SyntheticComparison(make_replicas(make_model(32, 40 * 128)), {{make_model(32, 32 * 128)}}).get_root_cause_name(),
      fc_gradient);
}

TEST(Suppression, PartialTiedGradient) {
  const auto make_model = [](std::string_view name, int gradient) {
    return RankBuilder()
        .add_module(fmt::format("{}.forward.0", name), {make_tensor(0)}, {make_tensor(50)}, {make_tensor(1)})
        .add_call(fmt::format("{}.backward.0", name), {make_tensor(20)}, {make_tensor(21)})
        .add_gradient(name, make_tensor(gradient));
  };
  // The last of two stages is missing.
  const auto comparison = [&](std::string_view name) {
    return SyntheticComparison({{make_model(name, 23)}, 1, 2}, {{make_model(name, 22)}});
  };
  EXPECT_EQ(comparison("Module.fc.Linear").format_verdict(fc_gradient, "parameters_grad.weight"),
            "unjudged ranks_missing");
  EXPECT_EQ(comparison("Module.fc.Linear").work_item.report.counters.coverage[target_side].gradients.compared_count, 0);
  EXPECT_EQ(comparison("Module.layers.0.Linear").get_root_cause_name(), "Module.layers.0.Linear.parameters_grad.0");
}

RankBuilder make_rank_with_bucket(const Value& bucket, bool is_reduced) {
  RankBuilder rank = make_forward_pass();
  add_backward_pass(rank, 1).add_call("Tensor.mul_.0.forward", {bucket}, {scale_value(bucket, 0.5)});
  return is_reduced
             ? rank.add_call("Distributed.all_reduce.0.forward", {scale_value(bucket, 0.5)}, {scale_value(bucket, 0.5)})
             : rank;
}

TEST(Suppression, SizesDiffer) {
  const RankBuilder small = make_rank_with_bucket(reshape_value(make_tensor(30), {1000}), false),
                    large = make_rank_with_bucket(reshape_value(make_tensor(30), {3000}), false);
  EXPECT_EQ(SyntheticComparison(make_replicas(small), {{large}}, after_micro_batches)
                .format_verdict("Tensor.mul_.0.forward", "input.0"),
            "unjudged sizes_differ");
  EXPECT_EQ(SyntheticComparison(small, large, after_micro_batches).format_verdict("Tensor.mul_.0.forward", "input.0"),
            "unjudged unconfirmed");
}

TEST(Suppression, BeforeReduction) {
  for (const auto& [is_reduced, verdict] :
       {std::pair(true, "unjudged before_reduction"), {false, "unjudged unconfirmed"}}) {
    const SyntheticComparison comparison(make_replicas(make_rank_with_bucket(make_tensor(30), is_reduced)),
                                         {{make_rank_with_bucket(make_tensor(31), is_reduced)}}, after_micro_batches);
    EXPECT_EQ(comparison.format_verdict("Tensor.mul_.0.forward", "input.0"), verdict);
  }
}

TEST(Suppression, Fused) {
  const auto make_model = [](bool has_adapter, int output) {
    RankBuilder rank = make_forward_pass();
    if (has_adapter)
      rank.add_module("Module.adapter.Linear.forward.0", {make_tensor(1)}, {reshape_value(make_tensor(51), {4, 128})},
                      {make_tensor(output - 1)});
    return rank.add_module(head, {make_tensor(output - 1)}, {make_tensor(52)}, {make_tensor(output)});
  };
  EXPECT_EQ(SyntheticComparison(make_model(false, 3), make_model(true, 3))
                .format_verdict("Module.adapter.Linear.forward.0", "parameters.weight"),
            "unmatched fused");
  EXPECT_EQ(SyntheticComparison(make_model(false, 2), make_model(true, 3)).get_root_cause_name(),
            "Module.adapter.Linear.forward.0");
}

TEST(Suppression, ReducedLater) {
  const auto make_model = [](const Value& smaller_shape, int output) {
    return RankBuilder()
        .add_module(fc, {make_tensor(0)}, {make_tensor(50)}, {smaller_shape})
        .add_module(head, {make_tensor(output - 1)}, {make_tensor(52)}, {make_tensor(output)});
  };
  const auto comparison = [&](int output) {
    return SyntheticComparison(
        {{make_model(scale_value(make_tensor(1), 0.25), output), make_model(scale_value(make_tensor(1), 0.75), output)},
         2},
        {{make_model(make_tensor(1), 2)}});
  };
  EXPECT_EQ(comparison(2).format_verdict(fc, "output.0"), "pass reduced_later");
  EXPECT_EQ(comparison(5).format_verdict(fc, "output.0"), "error missing_reduction");
}

TEST(Suppression, Reordered) {
  RankBuilder rank = make_forward_pass();
  add_backward_pass(rank, 1);
  SyntheticComparison comparison(rank, rank);
  const TensorOutcome reordered_outcome = {.is_compared = true, .row = {.relative_l2 = 1.4}, .is_split = true};
  const uint32_t weight = comparison.find_link(fc, "parameters.weight"),
                 gradient = comparison.find_link(fc_gradient, "parameters_grad.weight");
  comparison.reclassify_with_elements({{weight, reordered_outcome}, {gradient, reordered_outcome}});
  EXPECT_EQ(comparison.format_verdict(fc, "parameters.weight"), "pass reordered");
  EXPECT_EQ(comparison.format_verdict(fc_gradient, "parameters_grad.weight"), "unjudged like_its_weight");
  comparison.reclassify_with_elements({{gradient, reordered_outcome}});
  EXPECT_EQ(comparison.get_root_cause_name(), fc_gradient);
  comparison.reclassify_with_elements(
      {{weight, reordered_outcome},
       {comparison.find_link(fc, "output.0"), {.is_compared = true, .row = {.relative_l2 = 0.1}}}});
  EXPECT_EQ(comparison.format_verdict(fc, "parameters.weight"), "error parameter");
}

TEST(Suppression, Rerouted) {
  const auto value = [](int id) { return make_tensor(id, DType::bfloat16); };
  const auto make_model = [&](int chosen, int output) {
    return RankBuilder()
        .begin_call("Module.moe.MoE.forward.0", {value(0)})
        .add_module("Module.moe.router.Router.forward.0", {value(0)}, {value(50)}, {value(chosen)})
        .add_module("Module.moe.experts.Experts.forward.0", {value(0), value(chosen)}, {value(51)}, {value(output)})
        .end_call({value(output)});
  };
  EXPECT_EQ(SyntheticComparison(make_model(1, 5), make_model(2, 5))
                .format_verdict("Module.moe.router.Router.forward.0", "output.0"),
            "unjudged rerouted");
  EXPECT_EQ(SyntheticComparison(make_model(1, 9), make_model(2, 5)).get_root_cause_name(),
            "Module.moe.router.Router.forward.0");
}

TEST(Suppression, Incidental) {
  const auto make_model = [](const Value& input, double result) {
    return make_forward_pass().add_call("Tensor.max.0.forward", {input}, {make_scalar(result, false)});
  };
  EXPECT_EQ(SyntheticComparison(make_model(make_scalar(17, false), 17), make_model(make_scalar(19, false), 19))
                .format_verdict("Tensor.max.0.forward", "output.0"),
            "unjudged incidental");
  EXPECT_EQ(SyntheticComparison(make_model(make_tensor(1), 17), make_model(make_tensor(1), 19)).get_root_cause_name(),
            "Tensor.max.0.forward");
}

TEST(Suppression, OtherCall) {
  const auto make_model = [](std::string_view line, int input, int output) {
    return make_forward_pass().set_source_line(line).add_call("Tensor.mul.0.forward", {make_tensor(input)},
                                                              {make_tensor(output)});
  };
  EXPECT_EQ(SyntheticComparison(make_model("a.py", 5, 6), make_model("b.py", 7, 8))
                .format_verdict("Tensor.mul.0.forward", "output.0"),
            "unjudged other_call");
  EXPECT_EQ(SyntheticComparison(make_model("a.py", 1, 6), make_model("b.py", 1, 8))
                .format_verdict("Tensor.mul.0.forward", "output.0"),
            "unjudged unconfirmed");
}

}  // namespace
}  // namespace rankdiff
