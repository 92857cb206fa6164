"""How a trace stores a value, in any framework. docs/trace-format.md specifies it."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from .trace import Encoding, Value, ValueKind

# The angles, in turns of 2^32: the fractional parts of the roots of 50, 10 and 3, and of the golden ratio. None is a
# multiple of another, so no distance between two columns is near a whole turn for all of them.
TURNS = (0x12318008, 0x298B075B, 0xBB67AE86, 0x9E3779B9)
SKETCH_WIDTH = 2 * len(TURNS)
MASK_THRESHOLD = -1e30
MAX_VECTOR_LENGTH = 1 << 20
FOLDED_ROW_LENGTH = 256
MAX_KEPT_INTEGER_COUNT = 1 << 22
# With so few rows, sketches would give too coarse an estimate of an error.
MAX_KEPT_ROW_COUNT = 8
MAX_KEPT_MATRIX_SIZE = 1 << 16
STORABLE_DTYPE_NAMES = frozenset(
    "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint64 uint32 uint16 uint8 bool".split()
)

Scalar = bool | int | float | str


class Layout(NamedTuple):
    shape: tuple[int, ...]
    row_dimensions: int
    column_count: int
    keeps_elements: bool


class Statistics(NamedTuple):
    max: float = 0.0
    min: float = 0.0
    sum: float = 0.0
    square_sum: float = 0.0
    masked_count: int = 0


class EncodedValue(NamedTuple):
    statistics: Statistics
    encoding: Encoding = Encoding.STATISTICS
    storage_dtype: str = ""
    data: NDArray[Any] = numpy.empty(0, "u1")  # A contiguous vector, which may be a view of a measurement.


@functools.lru_cache(maxsize=4096)
def choose_layout(shape: tuple[int, ...], dtype_name: str, is_parameter: bool) -> Layout:
    shape = tuple(shape)
    if len(shape) == 1 and shape[0] > MAX_VECTOR_LENGTH:
        shape = (-(-shape[0] // FOLDED_ROW_LENGTH), FOLDED_ROW_LENGTH)
    row_dimensions = max(0, min(len(shape) - 1, 1 if is_parameter and len(shape) > 3 else 2))
    size, column_count = math.prod(shape), math.prod(shape[row_dimensions:])
    is_small_matrix = row_dimensions == 1 and shape[0] <= MAX_KEPT_ROW_COUNT and size <= MAX_KEPT_MATRIX_SIZE
    is_index = (
        "float" not in dtype_name and size <= MAX_KEPT_INTEGER_COUNT and (dtype_name != "bool" or len(shape) <= 2)
    )
    keeps_elements = row_dimensions == 0 or size == 0 or column_count <= SKETCH_WIDTH or is_small_matrix or is_index
    return Layout(shape, row_dimensions, column_count, keeps_elements)


@functools.lru_cache(maxsize=4096, typed=True)
def create_scalar(scalar: Scalar) -> Value:
    if isinstance(scalar, str):
        return Value(ValueKind.TEXT, scalar)
    if isinstance(scalar, int):
        return (
            Value(ValueKind.INTEGER, number=float(scalar)) if scalar.bit_length() < 1024 else create_scalar(hex(scalar))
        )
    return Value(ValueKind.REAL, number=scalar)
