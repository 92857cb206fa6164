"""The update is compared with the update. No test passes its optimizer to the recorder."""

import pytest
import torch

from training import build_network, compute_batch_loss, record_run, train_step
from verdicts import assert_diverged, assert_same

ADAM_OPTIONS = {"lr": 1e-6, "weight_decay": 0.0}


def record_adam(record, model, step_count=2, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM_OPTIONS | options)
    return record(model, optimizer=optimizer, step_count=step_count)


@pytest.fixture(scope="module")
def adam_golden(tmp_path_factory):
    model = build_network()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM_OPTIONS)
    return record_run(tmp_path_factory.mktemp("adam"), model, optimizer=optimizer, step_count=2)


@pytest.mark.parametrize("implementation", ["foreach", "fused"])
def test_implementations_of_adam_agree(record, adam_golden, implementation):
    assert_same(record_adam(record, build_network(uses_fused_kernels=True), **{implementation: True}), adam_golden)


@pytest.mark.parametrize(
    "options, explanation",
    [
        pytest.param({"lr": 2e-6}, "lr is 2e-06 against 1e-06", id="doubled rate"),
        pytest.param({"lr": 0.0}, "lr is 0 against 1e-06", id="zero rate"),
        pytest.param({"maximize": True}, "maximize", id="gradient ascent"),
        pytest.param({"eps": 1e-4}, "eps", id="epsilon"),
        pytest.param({"betas": (0.8, 0.999)}, "betas", id="state only"),
    ],
)
def test_a_wrong_hyperparameter_is_named(record, adam_golden, options, explanation):
    assert_diverged(record_adam(record, build_network(), **options), adam_golden, explanation, kind="update", step=0)


def test_an_update_that_is_one_percent_too_large_diverges(record, golden):
    model = build_network()
    assert_diverged(record(model, optimizer=torch.optim.SGD(model.parameters(), 0.101)), golden, kind="update")


def test_biases_have_no_allowance(record):
    def record_bias_rate(learning_rate, **options):
        model = build_network(has_bias=True, **options)
        bias = model.layers[1].mlp.up.bias
        others = [parameter for parameter in model.parameters() if parameter is not bias]
        groups = [{"params": others}, {"params": [bias], "lr": learning_rate}]
        return record(model, optimizer=torch.optim.Adam(groups, 1e-3))

    golden = record_bias_rate(1e-3)
    # The gradient of a key's bias is pure round-off, which Adam amplifies.
    assert_same(record_bias_rate(1e-3, uses_fused_kernels=True), golden)
    assert_diverged(record_bias_rate(1.1e-3), golden, kind="update", module="layers.1.mlp.up")


def test_a_parameter_that_the_optimizer_omits_diverges(record, golden):
    model = build_network()
    parameters = [parameter for name, parameter in model.named_parameters() if name != "layers.0.mlp.up.weight"]
    target = record(model, optimizer=torch.optim.SGD(parameters, 0.1))
    assert_diverged(target, golden, kind="update", module="layers.0.mlp.up")


def test_every_optimizer_of_a_step_is_compared(record, golden):
    def run_step(model, head_learning_rate):
        body = [parameter for parameter in model.parameters() if parameter is not model.head.weight]
        train_step(model, optimizer=torch.optim.SGD(body, 0.1))
        torch.optim.SGD(model.head.parameters(), head_learning_rate).step()

    assert_same(record(build_network(), run_step, head_learning_rate=0.1), golden)
    assert_diverged(record(build_network(), run_step, head_learning_rate=0.2), golden, kind="update", module="head")


def test_master_weights_are_compared_where_bf16_weights_do_not_change(record):
    def run_step(model, learning_rate):
        masters = [parameter.detach().float() for parameter in model.parameters()]
        compute_batch_loss(model).backward()
        for master, parameter in zip(masters, model.parameters()):
            master.grad = parameter.grad.float()
        torch.optim.Adam(masters, learning_rate).step()
        for master, parameter in zip(masters, model.parameters()):
            parameter.data.copy_(master)

    golden, healthy, faulty = (
        record(build_network(uses_fused_kernels=is_fused).bfloat16(), run_step, learning_rate=learning_rate)
        for is_fused, learning_rate in [(False, 1e-6), (True, 1e-6), (True, 2e-6)]
    )
    assert_same(healthy, golden)
    assert_diverged(faulty, golden, "lr is 2e-06 against 1e-06", kind="update")
