"""The generator behind scripts/measure_detection.py, and rankdiff's verdicts on a few of its seeds."""

import random

import pytest
import torch

from detection.comparison import Comparison
from detection.faults import add_noise, scale_tensor
from detection.jobs import FAULT_SIZES, Fault, FaultKind, generate_fault, generate_job, record_golden, record_target
from detection.tables import format_tables
from detection.trials import Trial, is_stated_rate_rejected
from verdicts import assert_diverged, assert_same


@pytest.mark.parametrize("seed", range(8))
def test_a_healthy_variant_is_the_same_and_a_large_fault_is_found(tmp_path, seed):
    job, kind = generate_job(seed), random.Random(seed).choice(list(FaultKind))
    fault = generate_fault(job, kind, max(FAULT_SIZES[kind]))
    print(job, fault)
    golden = record_golden(job, tmp_path / "golden")
    assert_same(record_target(job, tmp_path / "healthy"), golden)
    target = record_target(job, tmp_path / "faulty", fault)
    assert_diverged(target, golden, module=fault.module_path, direction=fault.direction)


def test_planted_faults_have_their_size_even_below_one_rounding():
    x = torch.randn(512, 512).bfloat16()
    assert torch.equal(x * 1.001, x)
    slope = (scale_tensor(x, 1.001).double() * x).sum() / x.double().square().sum()
    assert slope.item() == pytest.approx(1.001, abs=5e-5)
    assert ((add_noise(x, 0.25) - x).float().norm() / x.float().norm()).item() == pytest.approx(0.25, rel=0.01)


def test_a_fault_that_is_blamed_on_another_module_does_not_count_as_found():
    def make_trial(module_path):
        summary = {"verdict": "diverged", "first_divergence": {"module": module_path, "direction": "forward"}}
        return Trial(generate_job(1), Fault(FaultKind.OUTPUT_FACTOR, "head", 0.01, 0), Comparison(1, summary, ""))

    lines = list(format_tables([make_trial("head"), make_trial("norm")]))
    assert "| Factor on an output, 1% | - | 50% (1/2) | - | - |" in lines


def test_the_stated_rate_is_rejected_at_the_one_percent_level():
    # For 10 trials at a rate of 0.9, P(at most 6) = 0.0128 and P(at most 5) = 0.0016.
    assert not is_stated_rate_rejected(6, 10)
    assert is_stated_rate_rejected(5, 10)
