"""Records the calls of any framework, from the arrays that the caller passes."""

from __future__ import annotations

import contextlib
import operator
import os
import platform
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy

from .archive import convert_trace
from .array_encoding import ArrayEncoder
from .directory import RunDirectory, ignore_process_group
from .trace import Call, CallKind, Header, Module, Status, Trace, Value
from .value_format import create_scalar

DEFAULT_TYPE_NAME = "Module"

Arguments = Sequence[Any] | Mapping[str, Any]


def flatten_arguments(path: str, item: object) -> Iterator[tuple[str, object]]:
    if isinstance(item, Mapping | list | tuple):
        for key, child in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from flatten_arguments(f"{path}.{key}", child)
    elif item is not None:
        yield path, item


class ArrayStep:
    """Builds a step's call tree from calls that arrive in the order in which they returned."""

    def __init__(self) -> None:
        self.encoder = ArrayEncoder()
        self._modules: dict[str, Module] = {}
        self._subtrees: list[list[Call]] = []  # Each call without a parent, followed by its descendants.

    def get_or_create_module(self, path: str) -> Module:
        if path not in self._modules:
            parent = self.get_or_create_module(path.rpartition(".")[0]) if path else None
            self._modules[path] = Module(path, DEFAULT_TYPE_NAME, parent, 0)
        return self._modules[path]

    def measure_slots(self, role: str, arguments: Arguments) -> dict[str, Value]:
        slots = {}
        for name, item in flatten_arguments(role, arguments):
            if isinstance(item, bool | int | float | str) and not isinstance(item, numpy.generic):
                slots[name] = create_scalar(item)
            else:
                slots[name] = self.encoder.measure_array(numpy.asarray(item), role == "parameters")
        return slots

    def add_call(self, module: Module, slots: dict[str, Value]) -> None:
        """The directly preceding calls of descendants of `module` become the call's children."""
        call = Call(CallKind.FORWARD, module, slots=slots)
        descendants: list[Call] = []
        while self._subtrees:
            child = self._subtrees[-1][0]
            if child.module is None or child.module is module or not child.module.is_within(module):
                break
            child.parent = call
            descendants[:0] = self._subtrees.pop()
        self._subtrees.append([call, *descendants])

    def build_trace(self) -> Trace:
        return Trace(list(self._modules.values()), [call for subtree in self._subtrees for call in subtree])


class ArrayRecorder:
    """Records forward passes as a run of one rank. It needs only NumPy.

    Args:
        directory: The run's directory. An earlier recording in it moves to `earlier/`.
        overwrite: Delete an earlier recording instead of moving it.

    Raises:
        OSError: `directory` cannot be written, or holds another tool's dump.
    """

    def __init__(self, directory: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        with ignore_process_group():
            self._directory = RunDirectory(directory)
        self._directory.clear_earlier_runs(overwrite)
        self._next_number = 0
        self._step: ArrayStep | None = None

    @contextlib.contextmanager
    def step(self, number: int | None = None) -> Iterator[None]:
        """Encloses one step, whose trace is on disk when the block ends. `number` defaults to the last one plus 1."""
        number = self._next_number if number is None else operator.index(number)
        if number < 0:
            raise ValueError(f"the step's number must not be negative, but is {number}")
        if self._step is not None:
            raise RuntimeError("another step of this ArrayRecorder is open")
        if self._directory.is_superseded():
            raise RuntimeError(f"a newer recorder records into {self._directory.path}; give each its own directory")
        self._next_number = number + 1
        settings = {"python": platform.python_version(), "numpy": numpy.__version__}
        header = Header(self._directory.run_id, number, 0, 1, [], settings=settings)
        step = self._step = ArrayStep()
        try:
            yield
        except BaseException as error:
            header.status, header.error = Status.RAISED, f"{type(error).__name__}: {error}"
            raise
        finally:
            self._step = None
            try:
                self._directory.write_trace(number, convert_trace(header, step.build_trace(), step.encoder))
            except OSError as error:
                path = self._directory.get_trace_path(number)
                warnings.warn(f"rankdiff_record: cannot write {path}, and the job goes on: {error}", stacklevel=3)

    def record_call(
        self,
        path: str,
        *,
        inputs: Arguments = (),
        outputs: Arguments = (),
        parameters: Mapping[str, Any] | None = None,
        type_name: str | None = None,
    ) -> None:
        """Records a module's call after it has returned, and so after the calls inside it.

        Args:
            path: The module's path, such as `layers.0.mlp`. It is empty for the model.
            inputs: A list or dict, nested or not, of scalars and of arrays that `numpy.asarray` accepts.
            outputs: As `inputs`.
            parameters: The module's own weights by name.
            type_name: The module's class name.

        Raises:
            RuntimeError: No step is open.
            TypeError: `path` is no string, or `inputs`, `outputs` or `parameters` is no list, tuple or dict.
        """
        if self._step is None:
            raise RuntimeError("record_call must be called inside `with recorder.step()`")
        if not isinstance(path, str):
            raise TypeError(f"path must be a string, not {type(path).__name__}")
        slots: dict[str, Value] = {}
        for keyword, role, arguments in (
            ("inputs", "input", inputs),
            ("parameters", "parameters", {} if parameters is None else parameters),
            ("outputs", "output", outputs),
        ):
            if not isinstance(arguments, Mapping | list | tuple):
                raise TypeError(f"{keyword} must be a list, a tuple or a dict, not {type(arguments).__name__}")
            slots |= self._step.measure_slots(role, arguments)
        module = self._step.get_or_create_module(path)
        module.type_name = type_name or module.type_name
        self._step.add_call(module, slots)
