"""Asserts that two PyTorch models agree on an example."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .program import RunPath, find_program, run_comparison

if TYPE_CHECKING:
    from torch import nn


def assert_same(
    model: nn.Module,
    reference_model: nn.Module,
    example_inputs: Any,
    *,
    backward: bool = True,
    directory: RunPath | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Records one call of each model, compares the two runs, and returns the summary.

    The inputs, the models' gradients and buffers, and the random generators are left unchanged.

    Args:
        model: The model under test.
        reference_model: The trusted model, with equal weights.
        example_inputs: A tuple of positional arguments, a mapping of keyword arguments, or one argument.
        backward: Also propagate a random gradient from the outputs, if both models have trainable parameters.
        directory: Keep the runs, as `target` and `golden`, and `result.h5` there. Earlier recordings are replaced.
        options: As for `compare`.

    Raises:
        AssertionError: The verdict is not `same`. The message is the program's output.
        ProgramError: The program is missing, or has rejected an option.
    """
    __tracebackhide__ = True  # pytest shows the caller's frame instead.
    from .example_step import record_models  # It imports PyTorch, which `compare` does not need.

    find_program()
    with tempfile.TemporaryDirectory(prefix="rankdiff-") as temporary_directory:
        root = Path(directory or temporary_directory)
        target, golden = root / "target", root / "golden"
        record_models({target: model, golden: reference_model}, example_inputs, backward)
        summary, text = run_comparison(target, golden, {"output": root / "result.h5", **options})
    if summary["verdict"] != "same":
        raise AssertionError(text.strip())
    return summary
