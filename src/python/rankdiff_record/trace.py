"""One rank's step as typed data. docs/trace-format.md specifies the numbers of the enums."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from .sketch import Measurement


class Status(Enum):
    COMPLETE = "complete"
    RAISED = "raised"
    FAILED = "failed"


class CallKind(IntEnum):
    FORWARD = 0
    RECOMPUTATION = 1
    BACKWARD = 2
    GRADIENT = 3
    LOSS = 4
    COLLECTIVE = 5
    UPDATE = 6
    STATE = 7
    SHAPE_INFERENCE = 8


class CallFlag(IntEnum):
    """Bits of `Call.flags`. Operators on an IntFlag would cost a microsecond each."""

    DID_NOT_RETURN = 1
    NON_SMOOTH = 2
    SELECTS_BY_VALUE = 4
    IN_BACKWARD = 8
    COMPILED = 16


class ValueKind(IntEnum):
    TENSOR = 0
    INTEGER = 1
    REAL = 2
    TEXT = 3
    NOT_MEASURED = 4


class ValueFlag(IntEnum):
    """Bits of `Value.flags`."""

    REQUIRES_GRAD = 1
    DTENSOR = 2
    SHARDED = 4
    PARTIAL_SUM = 8
    PARTIAL_MEAN = 16


class Encoding(IntEnum):
    STATISTICS = 0
    ELEMENTS = 1
    SKETCHES = 2
    SKETCHES_AND_NORMS = 3


class Operation(IntEnum):
    SEND = 0
    RECEIVE = 1
    ALL_REDUCE = 2
    ALL_GATHER = 3
    REDUCE_SCATTER = 4
    ALL_TO_ALL = 5
    BROADCAST = 6
    REDUCE = 7
    GATHER = 8
    SCATTER = 9
    BARRIER = 10


class Reduction(IntEnum):
    SUM = 0
    AVERAGE = 1
    MAX = 2
    MIN = 3
    OTHER = 4


class Piece(NamedTuple):
    """The flattened elements [begin, end) of a parameter of `shape`."""

    shape: tuple[int, ...]
    begin: int
    end: int


@dataclass(slots=True, eq=False)
class Value:
    kind: ValueKind
    text: str = ""
    number: float | Tensor = 0.0  # A tensor is read when the step ends.
    dtype: str = ""
    shape: tuple[int, ...] = ()
    row_dimensions: int = 0
    piece: Piece | None = None
    flags: int = 0
    mesh: tuple[int, ...] = ()
    measurement: Measurement | None = None
    sources: tuple[Value, ...] = ()
    serial: int = field(default_factory=itertools.count().__next__)  # A value's sources have lower serials.


@dataclass(slots=True, eq=False)
class Module:
    path: str
    type_name: str
    parent: Module | None
    chunk: int

    def is_within(self, ancestor: Module | None) -> bool:
        return self is ancestor or (self.parent is not None and self.parent.is_within(ancestor))


class Collective(NamedTuple):
    function: str
    operation: Operation
    reduction: Reduction
    group: tuple[int, ...]
    peer: int


@dataclass(slots=True, eq=False)
class Call:
    kind: CallKind
    module: Module | None = None
    parent: Call | None = None
    forward_call: Call | None = None
    segment: int = 0
    stack: str = ""
    flags: int = 0
    slots: dict[str, Value] = field(default_factory=dict)
    collective: Collective | None = None


@dataclass(slots=True)
class Header:
    run_id: str
    step: int
    rank: int
    world_size: int
    modules: list[str]
    status: Status = Status.COMPLETE
    error: str = ""
    device: str = "cpu"
    matmul: str = "fp32"
    convolution: str = "fp32"
    settings: dict[str, str] = field(default_factory=dict)


@dataclass(eq=False)
class Trace:
    modules: list[Module] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # In the order in which they began.
    segment: int = 0
    is_open: bool = True  # An autograd graph may outlive its step, and its hooks with it.
    is_paused: bool = False
    failure: str = ""  # The recorder's own exception, which closed the trace.

    def add_call(self, call: Call) -> Call:
        call.segment = self.segment
        self.calls.append(call)
        return call
