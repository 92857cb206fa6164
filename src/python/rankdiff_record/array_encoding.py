"""Measures NumPy arrays as the values of a trace."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy
from numpy.typing import NDArray

from .trace import Encoding, Value, ValueKind
from .value_format import (
    MASK_THRESHOLD,
    SKETCH_WIDTH,
    STORABLE_DTYPE_NAMES,
    TURNS,
    EncodedValue,
    Statistics,
    choose_layout,
)

# The number of elements that are converted to float64 at a time, and the most columns of a basis.
BLOCK_SIZE = 1 << 16


def build_basis(first_column: int, column_count: int) -> NDArray[numpy.float64]:
    """Returns [column_count, SKETCH_WIDTH]. Unsigned overflow leaves the low 32 bits of a phase exact."""
    columns = numpy.arange(first_column, first_column + column_count, dtype=numpy.uint64)
    angles = numpy.outer(columns, numpy.array(TURNS, numpy.uint64)).astype(numpy.uint32) * (math.tau / (1 << 32))
    return numpy.hstack([numpy.cos(angles), numpy.sin(angles)])


def split_blocks(rows: NDArray[Any]) -> Iterator[tuple[slice, NDArray[numpy.float64], NDArray[numpy.float64]]]:
    """Yields each block's rows, its elements and the basis of its columns."""
    for first_column in range(0, rows.shape[1], BLOCK_SIZE):
        columns = rows[:, first_column : first_column + BLOCK_SIZE]
        basis, block_row_count = build_basis(first_column, columns.shape[1]), BLOCK_SIZE // columns.shape[1]
        for first_row in range(0, len(rows), block_row_count):
            selection = slice(first_row, first_row + block_row_count)
            yield selection, columns[selection].astype(numpy.float64, order="C"), basis


def mask_elements(numbers: NDArray[numpy.float64]) -> Statistics:
    """Sets the masked elements of `numbers` to 0, and returns its statistics."""
    maximum, minimum, is_masked = numbers.max(), numbers.min(), numbers < MASK_THRESHOLD
    numbers[is_masked] = 0
    return Statistics(maximum, minimum, numbers.sum(), numpy.square(numbers).sum(), int(is_masked.sum()))


def encode_rows(rows: NDArray[Any]) -> EncodedValue:
    sketches, squared_norms = numpy.zeros((len(rows), SKETCH_WIDTH)), numpy.zeros(len(rows))
    block_statistics = []
    for selection, block, basis in split_blocks(rows):
        block_statistics.append(mask_elements(block))
        sketches[selection] += block @ basis
        squared_norms[selection] += numpy.square(block).sum(1)
    maxima, minima, sums, square_sums, masked_counts = numpy.array(block_statistics).T
    statistics = Statistics(maxima.max(), minima.min(), sums.sum(), square_sums.sum(), int(masked_counts.sum()))
    data = numpy.concatenate([sketches.reshape(-1), squared_norms], dtype="<f4")
    return EncodedValue(statistics, Encoding.SKETCHES_AND_NORMS, "", data)


def encode_elements(array: NDArray[Any]) -> EncodedValue:
    dtype = array.dtype.newbyteorder("<") if array.dtype.name in STORABLE_DTYPE_NAMES else numpy.dtype("<f4")
    stored = array.astype(dtype, order="C").reshape(-1)
    numbers = stored.astype(numpy.float64)
    stored[numbers < MASK_THRESHOLD] = 0
    statistics = mask_elements(numbers) if numbers.size else Statistics()
    return EncodedValue(statistics, Encoding.ELEMENTS, dtype.name, stored)


class ArrayEncoder:
    """Encodes each array when it is measured, so the caller may overwrite it afterwards."""

    def __init__(self) -> None:
        self._encoded_values: dict[Value, EncodedValue] = {}

    def measure_array(self, array: NDArray[Any], is_parameter: bool) -> Value:
        if array.dtype.kind == "c":
            array = numpy.ascontiguousarray(array).view(array.real.dtype)
        dtype_name = array.dtype.name
        if dtype_name not in STORABLE_DTYPE_NAMES and not dtype_name.startswith("float8"):
            return Value(ValueKind.NOT_MEASURED, f"an array of dtype {dtype_name}")
        layout = choose_layout(array.shape, dtype_name, is_parameter)
        if len(layout.shape) > array.ndim:
            array = numpy.pad(array, (0, math.prod(layout.shape) - array.size))
        value = Value(ValueKind.TENSOR, dtype=dtype_name, shape=layout.shape, row_dimensions=layout.row_dimensions)
        with numpy.errstate(all="ignore"):  # NaN and infinities are data.
            self._encoded_values[value] = (
                encode_elements(array) if layout.keeps_elements else encode_rows(array.reshape(-1, layout.column_count))
            )
        return value

    def encode_value(self, value: Value) -> EncodedValue:
        return self._encoded_values.get(value) or EncodedValue(Statistics(value.number, value.number))
