"""Decides which steps are recorded."""

from __future__ import annotations

import contextlib
import operator
import os
import threading
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch

from . import compat
from .directory import RunDirectory, get_rank_and_world_size
from .model import ModelIndex, Models
from .perturbation import perturb_outputs
from .session import Session
from .trace import Header, Status
from .writer import StepWriter, close_earlier_writer

# The hooks of a step are global to the process.
_step_lock = threading.Lock()


class Recorder:
    """Records the steps of a job. Every rank creates one, after `init_process_group` and after the model is wrapped.

    Args:
        directory: The run's directory, the same on every rank. An earlier recording in it moves to `earlier/`.
        model: A module, a list of a pipeline's chunks, or a dict of named models.
        optimizer: Any object with a `step` method. Every `torch.optim.Optimizer` is recorded without it.
        steps: The numbers of the steps to record. The default is all.
        modules: Patterns of module paths, such as `layers.3` or `*.mlp`, each with its descendants. The default is all.
        background: Convert and write each step in a thread, while the next one runs.
        keep_last: Hold this many steps in memory, and write them only on a NaN, a spike, an exception, SIGTERM or
            `flush`. The other ranks then write the same steps.
        perturb: Make a noise run for `--baseline`. This changes the job: it adds round-off to outputs and gradients.
        overwrite: Delete an earlier recording instead of moving it.

    Raises:
        OSError: `directory` cannot be written, or holds another tool's dump.
        TypeError: An argument has the wrong type.
        ValueError: `modules` matches nothing, `keep_last` is not positive, or a compiled model needs PyTorch 2.13.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        model: Models,
        optimizer: Any = None,
        *,
        steps: Container[int] | None = None,
        modules: str | Sequence[str] | None = None,
        background: bool = False,
        keep_last: int | None = None,
        perturb: bool = False,
        overwrite: bool = False,
    ) -> None:
        if torch.__version__ < compat.MIN_TORCH_VERSION:
            raise RuntimeError(
                f"rankdiff_record needs PyTorch {compat.MIN_TORCH_VERSION} or newer, not {torch.__version__}"
            )
        if optimizer is not None and not callable(getattr(optimizer, "step", None)):
            raise TypeError(f"optimizer must have a step method, which {type(optimizer).__name__} lacks")
        if steps is not None and (isinstance(steps, str) or not isinstance(steps, Container)):
            raise TypeError(f"steps must be a container of step numbers, such as range(3), not {steps!r}")
        if keep_last is not None and (isinstance(keep_last, bool) or not isinstance(keep_last, int)):
            raise TypeError(f"keep_last must be a number of steps, not {keep_last!r}")
        if keep_last is not None and keep_last < 1:
            raise ValueError(f"keep_last must be at least 1, but is {keep_last}")
        self._model, self._optimizer, self._steps = model, optimizer, steps
        self._perturbs = perturb
        self._patterns = [modules] if isinstance(modules, str) else list(modules or ())
        entries = ModelIndex(model, self._patterns).entries.values()
        is_empty_selection = modules is not None and not self._patterns
        # A stage of a pipeline may hold none of the selected modules.
        if is_empty_selection or (
            get_rank_and_world_size()[1] == 1 and not any(entry.is_selected for entry in entries)
        ):
            raise ValueError(f"no module's path matches modules={modules!r}")
        self._directory = RunDirectory(directory)
        self._next_number = 0
        close_earlier_writer(self._directory.path)
        self._directory.clear_earlier_runs(overwrite)
        self._writer = StepWriter(self._directory, background, keep_last)
        self._writer.emit_warnings(stacklevel=2)

    @contextlib.contextmanager
    def step(self, number: int | None = None) -> Iterator[None]:
        """Encloses one step: all its micro-batches and the optimizer.

        Its trace is on disk when the block ends, except under `background` or `keep_last`.

        Args:
            number: The step's number, for a resumed job or a retry. The default is one more than the last, from 0.

        Raises:
            RuntimeError: Another step is open in this process, or a newer recorder has taken over the directory.
        """
        number = self._next_number if number is None else operator.index(number)
        if number < 0:
            raise ValueError(f"the step's number must not be negative, but is {number}")
        self._next_number = number + 1
        if self._steps is not None and number not in self._steps:
            with self._add_noise():
                yield
            return
        if self._directory.is_superseded():
            raise RuntimeError(f"a newer Recorder records into {self._directory.path}; give each its own directory")
        if not _step_lock.acquire(blocking=False):
            raise RuntimeError("another step is being recorded in this process; give one Recorder a dict of all models")
        directory = self._directory
        session = Session(Header(directory.run_id, number, directory.rank, directory.world_size, self._patterns))
        self._writer.begin_step(session)
        try:
            session.start(self._model, self._optimizer, self._patterns)
            with self._add_noise():
                yield
        except BaseException as error:
            session.header.status, session.header.error = Status.RAISED, f"{type(error).__name__}: {error}"
            raise
        finally:
            try:
                session.stop(session.header.status is Status.COMPLETE)
            finally:
                _step_lock.release()
            self._writer.end_step(session)
            self._writer.emit_warnings(stacklevel=3)

    def _add_noise(self) -> contextlib.AbstractContextManager[None]:
        return perturb_outputs(ModelIndex(self._model, [])) if self._perturbs else contextlib.nullcontext()

    def flush(self) -> None:
        """Returns when the finished steps are on disk; with `keep_last`, the last ones. It waits for no other rank."""
        self._writer.flush_steps()
        self._writer.emit_warnings(stacklevel=2)
