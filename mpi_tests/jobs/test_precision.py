"""Faults below the round-off of bf16. Every target uses other kernels than its golden run."""

import functools

import pytest
import torch
from torch.nn import functional

from detection.faults import corrupt_input_gradient, corrupt_output, make_row_transform, make_scaling
from detection.models import Architecture
from training import build_network, generate_tokens, record_run, train_step
from verdicts import assert_diverged, assert_same

TOKENS = generate_tokens(8, 64)
SITE = "layers.2.mlp.down"


def build_deep_network(dtype=torch.bfloat16, uses_fused_kernels=True, **options):
    return build_network(width=64, layer_count=4, uses_fused_kernels=uses_fused_kernels, **options).to(dtype)


@pytest.fixture(scope="module")
def get_golden(tmp_path_factory):
    @functools.cache
    def record_golden(dtype=torch.bfloat16, **options):
        model = build_deep_network(dtype, uses_fused_kernels=False, **options)
        return record_run(tmp_path_factory.mktemp("precision"), model, tokens=TOKENS)

    return record_golden


@pytest.fixture
def record_fault(record):
    def record_faulty_run(corrupt, transform, site=SITE, **options):
        model = build_deep_network(**options)
        corrupt(model.get_submodule(site), transform)
        return record(model, tokens=TOKENS)

    return record_faulty_run


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return record_run(tmp_path_factory.mktemp("healthy"), build_deep_network(), tokens=TOKENS)


def test_same_states_a_sensitivity_at_which_faults_are_found(healthy, get_golden, record_fault):
    comparison = assert_same(healthy, get_golden())
    assert "would have been found" in comparison.output
    sensitivity = comparison.summary["sensitivity"]
    assert sensitivity["scale"]["forward"] <= 0.01
    for direction, corrupt in ("forward", corrupt_output), ("backward", corrupt_input_gradient):
        scale, token = sensitivity["scale"][direction], sensitivity["token"][direction]
        assert 0 < scale < token < (0.5 if direction == "forward" else 1)
        # The stated size holds for nine of ten modules, so one module gets a margin.
        for transform in make_scaling(1 + 2 * scale), make_row_transform(make_scaling(1 - 2 * token), 100):
            assert_diverged(record_fault(corrupt, transform), get_golden(), module=SITE, direction=direction)


def test_a_factor_of_one_percent_is_found_with_its_value(record_fault, get_golden):
    target = record_fault(corrupt_output, make_scaling(1.01))
    assert_diverged(target, get_golden(), r"1\.01|1\.009", module=SITE, direction="forward", kind="scale")


def test_a_factor_of_two_percent_on_a_gradient_is_found(record_fault, get_golden):
    target = record_fault(corrupt_input_gradient, make_scaling(1.02))
    assert_diverged(target, get_golden(), module=SITE, direction="backward", kind="scale")


@pytest.mark.parametrize("factor", [0.75, 0])
def test_one_wrong_token_is_found_with_its_position(record_fault, get_golden, factor):
    target = record_fault(corrupt_output, make_row_transform(make_scaling(factor), 37))
    assert_diverged(target, get_golden(), r"\b37\b", module=SITE, direction="forward")


def test_truncation_is_found_as_a_bias_toward_zero(record, get_golden):
    model = build_deep_network()
    linear = model.get_submodule(SITE)
    linear.forward = lambda x: functional.linear(x.float(), linear.weight.float())
    corrupt_output(linear, lambda x: (x.view(torch.int32) & -(1 << 18)).view(torch.float32).bfloat16())
    assert_diverged(record(model, tokens=TOKENS), get_golden(), "toward zero", module=SITE, direction="forward")


@pytest.mark.parametrize("site, name, value", [("layers.2.mixer", "scaling", 0.2), ("layers.2.mlp_norm", "eps", 0.01)])
def test_a_setting_that_differs_is_named(record, get_golden, site, name, value):
    model = build_deep_network()
    setattr(model.get_submodule(site), name, value)
    assert_diverged(record(model, tokens=TOKENS), get_golden(), name, module=site)


def test_bf16_is_compared_with_fp32_without_a_third_run(healthy, get_golden, record_fault):
    assert "bf16" in assert_same(healthy, get_golden(torch.float32)).output.replace("bfloat16", "bf16")
    assert_same(get_golden(torch.float32), healthy)
    assert_diverged(record_fault(corrupt_output, make_scaling(1.02)), get_golden(torch.float32), module=SITE)


def test_one_module_in_bf16_diverges_from_fp32(record, get_golden):
    model = build_deep_network(torch.float32)
    linear = model.get_submodule(SITE)
    linear.forward = lambda x: functional.linear(x.bfloat16(), linear.weight.bfloat16())
    assert_diverged(record(model, tokens=TOKENS), get_golden(torch.float32), module=SITE, kind="dtype")


def test_one_module_that_computes_in_bf16_and_returns_fp32_diverges(record_fault, get_golden):
    target = record_fault(corrupt_output, lambda x: x.bfloat16().float(), dtype=torch.float32)
    assert_diverged(target, get_golden(torch.float32), module=SITE, direction="forward")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_kernels_agree_under_autocast(record, dtype):
    def record_kernels(uses_fused_kernels):
        model = build_network(uses_fused_kernels=uses_fused_kernels)
        model.forward = torch.autocast("cpu", dtype)(model.forward)
        return record(model, train_step)

    assert_same(record_kernels(True), record_kernels(False))


def test_a_state_space_model_agrees_across_kernels(record, get_golden):
    options = {"architecture": Architecture.STATE_SPACE}
    assert_same(record(build_deep_network(**options), tokens=TOKENS), get_golden(**options))


def test_tokens_may_be_rerouted_where_scores_nearly_tie(record, get_golden):
    def list_routes(model):
        routes = []
        for layer in model.layers:
            layer.mlp.router.register_forward_hook(lambda _, __, scores: routes.append(scores.topk(2).indices))
        model(TOKENS[:, :-1])
        return torch.cat(routes).sort().values

    models = [build_deep_network(uses_fused_kernels=each, architecture=Architecture.EXPERTS) for each in (True, False)]
    assert not torch.equal(*map(list_routes, models))
    assert_same(record(models[0], tokens=TOKENS), get_golden(architecture=Architecture.EXPERTS))


@pytest.mark.parametrize("site", ["layers.2.mlp.experts.1.down", "layers.3.mixer.output"])
def test_a_small_factor_is_found_despite_rerouted_tokens(record_fault, get_golden, site):
    target = record_fault(corrupt_output, make_scaling(1.02), site, architecture=Architecture.EXPERTS)
    assert_diverged(target, get_golden(architecture=Architecture.EXPERTS), module=site, direction="forward")


def test_no_more_tokens_may_be_rerouted_than_ties_explain(record, get_golden):
    model = build_deep_network(architecture=Architecture.EXPERTS)
    select_experts = model.layers[2].mlp.select_experts

    def misroute_tokens(scores):
        weights, indices = select_experts(scores)
        indices = indices.clone()
        indices[::4, 0] = scores[::4].argmin(1)
        return weights, indices

    model.layers[2].mlp.select_experts = misroute_tokens
    assert_diverged(record(model, tokens=TOKENS), get_golden(architecture=Architecture.EXPERTS), module="layers.2.mlp")


def test_a_learning_rate_that_bf16_rounds_away_is_named(record):
    def record_rate(rate):
        model = build_network().bfloat16()
        return record(model, optimizer=torch.optim.SGD(model.parameters(), rate))

    assert_diverged(record_rate(1.1e-9), record_rate(1e-9), "lr is 1.1e-09 against 1e-09", kind="update")
