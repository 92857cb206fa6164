"""A run that is recorded with perturb=True measures how much a model amplifies round-off."""

import pytest
import torch

from detection.faults import corrupt_output, make_scaling
from training import build_network, run_inference
from verdicts import assert_diverged, assert_same, compare_runs


class ChaoticMap(torch.nn.Module):
    def forward(self, x):
        return torch.sin(3000 * x)


def build_chaotic_model(factor=1.0):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), ChaoticMap(), torch.nn.Linear(64, 64))
    corrupt_output(model[2], make_scaling(factor))
    return model


def test_a_noise_run_explains_amplified_round_off_and_hides_no_fault(record):
    inputs = torch.randn(128, 64)

    def record_other_summation(model):
        linear = model[0]
        linear.forward = lambda x: (x.double() @ linear.weight.double().T + linear.bias).float()
        return record(model, run_inference, inputs=inputs)

    golden = record(build_chaotic_model(), run_inference, inputs=inputs)
    baseline = ["--baseline", str(record(build_chaotic_model(), run_inference, inputs=inputs, perturb=True))]
    healthy = record_other_summation(build_chaotic_model())
    assert_diverged(healthy, golden, module="1")
    assert_same(healthy, golden, *baseline)
    comparison = compare_runs(record_other_summation(build_chaotic_model(1.01)), golden, *baseline)
    assert comparison.first_divergence["module"] == "2"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_noise_is_round_off_and_draws_no_random_number(record, dtype):
    models = [build_network().to(dtype) for _ in range(2)]
    golden = record(models[0])
    generator_state = torch.get_rng_state()
    noise_run = record(models[1], perturb=True)
    assert torch.equal(generator_state, torch.get_rng_state())
    assert assert_same(noise_run, golden).summary["first_inexact"]
