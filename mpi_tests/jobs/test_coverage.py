"""Every form of value is compared, and what cannot be measured rules out the verdict `same`."""

import math
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from detection.faults import corrupt_output, make_scaling
from models import Lambda
from training import TOKENS, build_network, build_sgd, run_inference
from verdicts import assert_diverged, assert_same, compare_runs

INPUTS = torch.randn(12, 16, generator=torch.Generator().manual_seed(0))


@dataclass
class Prediction:
    logits: torch.Tensor


class Cache:
    def __init__(self, keys):
        self.layers = [{"keys": keys}]


def swap_two_elements(x):
    """Preserves the minimum, maximum, mean and norm."""
    result = x.clone()
    result[7, 3], result[7, 9] = x[7, 9], x[7, 3]
    return result


OUTPUT_FORMS = {
    "dataclass": Prediction,
    "distribution": lambda x: torch.distributions.Normal(x, 1.0),
    "cache": Cache,
    "sparse": lambda x: x.to_sparse(),
    "complex": lambda x: torch.complex(torch.ones_like(x), x),
    "fp8": lambda x: x.to(torch.float8_e4m3fn),
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.02, 0, torch.qint8),
    "negative infinity": lambda x: x.masked_fill(torch.arange(16) % 4 == 0, -math.inf),
    "long vector": lambda x: torch.cat([torch.ones(100_000), x.flatten()]),
    "long list of tensors": lambda x: list(x.flatten().split(1)),
    "list of floats": lambda x: x.flatten().tolist(),
    "integers": lambda x: (100 * x).long().view(3, 4, 16),
}


def build_wrapper(process_output):
    torch.manual_seed(0)
    linear = nn.Linear(16, 16)
    return Lambda(lambda x: process_output(linear(x)), linear=linear)


@pytest.mark.filterwarnings("ignore:.*quantize.*deprecated")
@pytest.mark.parametrize("form", OUTPUT_FORMS)
def test_two_swapped_elements_are_found_in_any_form_of_output(record, form):
    golden, healthy, faulty = (
        record(build_wrapper(lambda x, edit=edit: OUTPUT_FORMS[form](edit(x))), run_inference, inputs=INPUTS)
        for edit in (torch.clone, torch.clone, swap_two_elements)
    )
    assert_same(healthy, golden)
    assert_diverged(faulty, golden, module="", direction="forward")


def test_an_output_that_cannot_be_measured_rules_out_same(record):
    target, golden = (record(build_wrapper(lambda x: x.to("meta")), run_inference, inputs=INPUTS) for _ in range(2))
    comparison = compare_runs(target, golden)
    assert (comparison.verdict, comparison.exit_status) == ("inconclusive", 2)


def test_a_buffer_that_only_the_step_writes_is_compared(record):
    def record_momentum(momentum):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16, momentum=momentum))
        return record(model, run_inference, inputs=INPUTS)

    golden = record_momentum(0.1)
    assert_same(record_momentum(0.1), golden)
    assert_diverged(record_momentum(0.11), golden, module="1")


def test_a_weight_that_no_called_module_owns_is_compared(record):
    def run_step(model, gradient_factor):
        (model(INPUTS) @ model.projection.weight).square().mean().backward()
        model.projection.weight.grad *= gradient_factor
        build_sgd(model).step()

    def record_factor(gradient_factor):
        model = build_wrapper(torch.tanh)
        model.projection = nn.Linear(16, 16, bias=False)
        return record(model, run_step, gradient_factor=gradient_factor)

    golden = record_factor(1)
    assert_same(record_factor(1), golden)
    assert_diverged(record_factor(1.1), golden, module="projection")


def test_a_sparse_gradient_is_compared(record):
    def run_step(model, sign):
        model.weight.register_hook(lambda gradient: sign * gradient)
        model(TOKENS).square().mean().backward()

    def record_sign(sign):
        torch.manual_seed(0)
        return record(nn.Embedding(96, 16, sparse=True), run_step, sign=sign)

    golden = record_sign(1)
    assert_same(record_sign(1), golden)
    assert_diverged(record_sign(-1), golden, direction="backward")


def test_a_kernel_that_writes_into_its_argument_is_compared(record):
    def record_factor(factor):
        def write_output(x, output):
            output.copy_(x * factor)

        def call_kernel(x):
            model.kernel(x, torch.zeros_like(x))
            return x

        model = build_wrapper(call_kernel)
        model.kernel = Lambda(write_output)
        return record(model, run_inference, inputs=INPUTS)

    golden = record_factor(2)
    assert_same(record_factor(2), golden)
    assert_diverged(record_factor(3), golden, module="kernel")


def test_a_direct_call_of_forward_is_compared(record):
    def record_factor(factor):
        return record(build_wrapper(lambda x: x * factor), lambda model: model.forward(INPUTS))

    golden = record_factor(1)
    assert_same(record_factor(1), golden)
    assert_diverged(record_factor(30), golden, module="", kind="scale")


def test_the_headline_names_a_module_filter(record):
    golden, model = record(build_network(), run_inference, modules="layers.0"), build_network()
    corrupt_output(model.layers[1].mlp, make_scaling(2))
    headline = assert_same(record(model, run_inference, modules="layers.0"), golden).output.splitlines()[1]
    assert "layers.0" in headline
