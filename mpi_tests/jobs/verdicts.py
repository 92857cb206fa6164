"""Assertions on the verdict of the program that the environment variable RANKDIFF names."""

import os
import re
from pathlib import Path

from detection.comparison import run_comparison

PROGRAM = Path(os.environ["RANKDIFF"])


def compare_runs(target, golden, *flags):
    comparison = run_comparison(PROGRAM, target, golden, *flags)
    print(comparison.output)
    return comparison


def assert_same(target, golden, *flags):
    comparison = compare_runs(target, golden, *flags)
    assert (comparison.verdict, comparison.exit_status) == ("same", 0)
    return comparison


def assert_diverged(target, golden, explanation="", **expected):
    """`expected` holds fields of the first divergence, and `explanation` is a regular expression."""
    comparison = compare_runs(target, golden)
    assert (comparison.verdict, comparison.exit_status) == ("diverged", 1)
    assert {field: comparison.first_divergence[field] for field in expected} == expected
    assert re.search(explanation, comparison.first_divergence["explanation"])
    return comparison
