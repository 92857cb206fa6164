"""Compares runs and models from Python, for notebooks and tests.

    summary = rankdiff.compare("runs/new", "runs/golden")
    rankdiff.assert_same(model, reference_model, example_inputs)

docs/python.md describes the options.
"""

from .assertion import assert_same
from .program import ProgramError, compare

__all__ = ["ProgramError", "assert_same", "compare"]
