"""Records the steps of a Hugging Face Trainer: `Trainer(..., callbacks=[RecorderCallback("runs/new")])`."""

from __future__ import annotations

import atexit
import os
from collections.abc import Container, Sequence
from contextlib import ExitStack
from typing import Any

from transformers import TrainerCallback

from .recorder import Recorder


class RecorderCallback(TrainerCallback):  # type: ignore[misc]
    """Takes the options of `Recorder`. Steps have the Trainer's own numbers, from 0."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        steps: Container[int] | None = None,
        modules: str | Sequence[str] | None = None,
        overwrite: bool = False,
        **options: Any,
    ) -> None:
        self._directory = directory
        self._options = {"steps": steps, "modules": modules, "overwrite": overwrite, **options}
        self._recorder: Recorder | None = None
        self._step = ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._abandon_step()
        self._recorder = Recorder(self._directory, objects["model"], objects["optimizer"], **self._options)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._recorder is not None
        self._step.enter_context(self._recorder.step(state.global_step))
        # The Trainer calls no callback when a step raises.
        atexit.register(self._abandon_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        atexit.unregister(self._abandon_step)
        self._step.close()

    def _abandon_step(self) -> None:
        self._step.__exit__(RuntimeError, RuntimeError("the Trainer did not finish the step"), None)
