"""Isolates the recorder's hooks from the job."""

from __future__ import annotations

import functools
import os
import traceback
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from . import compat, compiler_compat
from .trace import Trace


class HasTrace(Protocol):
    @property
    def trace(self) -> Trace: ...


Owner = TypeVar("Owner", bound=HasTrace)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def describe_exception(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    location = f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{location}"


def guarded(
    method: Callable[Concatenate[Owner, Arguments], Result],
) -> Callable[Concatenate[Owner, Arguments], Result | None]:
    """The method runs only while the trace records, unseen by the job's modes. An exception closes the trace."""

    @functools.wraps(method)
    def call_guarded(owner: Owner, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
        trace = owner.trace
        if not trace.is_open or trace.is_paused or compat.is_compiling():
            return None
        try:
            with compat.disable_torch_function(), compat.disable_transforms():
                return method(owner, *args, **kwargs)
        except Exception as error:
            trace.is_open = False
            trace.failure = trace.failure or describe_exception(error)
            return None

    compiler_compat.disable_compilation(call_guarded)
    return call_guarded
