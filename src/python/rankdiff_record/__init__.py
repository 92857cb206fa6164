"""Records a run for rankdiff: statistics and sketches of each module's tensors, on every rank.

    recorder = Recorder("runs/new", model, optimizer)
    for batch in batches:
        with recorder.step():
            ...

`Recorder` needs PyTorch, and `ArrayRecorder` only NumPy. docs/recording.md describes the options and the files.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["ArrayRecorder", "Recorder"]

if TYPE_CHECKING:
    from .array_recorder import ArrayRecorder
    from .recorder import Recorder
else:
    _MODULE_NAMES = {"ArrayRecorder": ".array_recorder", "Recorder": ".recorder"}

    def __getattr__(name: str) -> type:
        """Imports a recorder on first use, so that only `Recorder` imports PyTorch."""
        if name not in _MODULE_NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULE_NAMES[name], __name__), name)
