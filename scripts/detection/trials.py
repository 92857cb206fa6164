"""Compares a job's healthy and faulty targets with its golden run."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from .comparison import Comparison, run_comparison
from .jobs import Fault, FaultKind, Job, generate_fault, record_golden, record_target

STATED_DETECTION_RATE = 0.9
SIGNIFICANCE_LEVEL = 0.01

# The keys of each kind's size in the summary's `sensitivity`.
SENSITIVITY_KEYS = {
    FaultKind.OUTPUT_FACTOR: ("scale", "forward"),
    FaultKind.GRADIENT_FACTOR: ("scale", "backward"),
    FaultKind.OUTPUT_TOKEN: ("token", "forward"),
    FaultKind.GRADIENT_TOKEN: ("token", "backward"),
}


@dataclass(frozen=True)
class Trial:
    """`has_stated_size` is true if the fault's size is the sensitivity that the healthy pair's summary states."""

    job: Job
    fault: Fault | None
    comparison: Comparison
    has_stated_size: bool = False

    @property
    def is_correct(self) -> bool:
        """A fault counts as found only if the first divergence has its module and its direction."""
        if self.fault is None:
            return self.comparison.verdict == "same"
        divergence = self.comparison.first_divergence
        location = divergence.get("module"), divergence.get("direction")
        return self.comparison.verdict == "diverged" and location == (self.fault.module_path, self.fault.direction)

    def __str__(self) -> str:
        return f"{self.job}\n{self.fault or 'No fault'}\n{self.comparison.output}"


def run_trials(program: Path, job: Job, directory: Path) -> Iterator[Trial]:
    """Yields the healthy pair, one fault of each kind, and one fault at each sensitivity that `same` states."""
    golden = record_golden(job, directory / "golden")

    def run_trial(name: str, fault: Fault | None, has_stated_size: bool = False) -> Trial:
        target = record_target(job, directory / name, fault)
        return Trial(job, fault, run_comparison(program, target, golden), has_stated_size)

    healthy = run_trial("healthy", None)
    yield healthy
    for kind in FaultKind:
        yield run_trial(kind.name.lower(), generate_fault(job, kind))
    sensitivity = healthy.comparison.summary.get("sensitivity") if healthy.is_correct else None
    for kind, (measure, direction) in SENSITIVITY_KEYS.items():
        if sensitivity and (size := sensitivity[measure][direction]):
            yield run_trial(f"stated_{kind.name.lower()}", generate_fault(job, kind, size), has_stated_size=True)


def is_stated_rate_rejected(found_count: int, trial_count: int) -> bool:
    """A one-sided binomial test of STATED_DETECTION_RATE, at SIGNIFICANCE_LEVEL."""
    distribution = torch.distributions.Binomial(trial_count, STATED_DETECTION_RATE)
    return bool(distribution.log_prob(torch.arange(found_count + 1.0)).exp().sum() < SIGNIFICANCE_LEVEL)
