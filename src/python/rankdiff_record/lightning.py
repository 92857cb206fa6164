"""Records the steps of a Lightning Trainer: `Trainer(callbacks=[RecorderCallback("runs/new")])`."""

from __future__ import annotations

import os
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback

from .recorder import Recorder


class RecorderCallback(Callback):  # type: ignore[misc]
    """Takes the options of `Recorder`. A step holds all accumulated batches, and its number is `global_step`."""

    def __init__(self, directory: str | os.PathLike[str], **options: Any) -> None:
        self._directory, self._options = directory, options
        self._recorder: Recorder | None = None
        self._step = ExitStack()
        self._open_step_number: int | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._recorder = Recorder(self._directory, trainer.strategy.model, **self._options)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        assert self._recorder is not None
        if self._open_step_number is None:
            self._step.enter_context(self._recorder.step(trainer.global_step))
            self._open_step_number = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step != self._open_step_number:
            self._end_step()

    def on_train_end(self, *_: Any) -> None:
        self._end_step()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._end_step(exception)

    def _end_step(self, error: BaseException | None = None) -> None:
        self._open_step_number = None
        self._step.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)
