"""Copies measurements to the host, and converts them to the statistics and bytes that a trace stores."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from . import compat
from .reference_kernel import STATISTIC_COUNT
from .sketch import Difference, Elements, Measurement, RowSummary, Totals
from .trace import Encoding, Value, ValueKind
from .value_format import MASK_THRESHOLD, SKETCH_WIDTH, EncodedValue, Statistics
from .values import get_dtype_name

# Smaller tensors are concatenated on their device, and transferred together.
MIN_SEPARATE_TRANSFER_BYTES = 1 << 20
MAX_BATCH_ELEMENT_COUNT = 1 << 16


def list_parts(item: object) -> Iterator[Tensor | Elements | RowSummary]:
    if isinstance(item, (RowSummary, Elements, Tensor)):
        yield item
    elif isinstance(item, tuple):
        for child in item:
            yield from list_parts(child)


def convert_to_numpy(tensor: Tensor) -> NDArray[Any]:
    """NumPy has no bfloat16, so that becomes its bits."""
    array: NDArray[Any] = (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
    return array


def copy_to_host(tensor: Tensor) -> NDArray[Any]:
    """PyTorch caches pinned memory, which transfers several times faster than newly mapped pages."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return convert_to_numpy(copy.copy_(tensor))


def copy_all_to_host(tensors: Iterable[Tensor]) -> dict[int, NDArray[Any]]:
    """Returns each tensor's flattened elements by its id. Waits for the devices."""
    distinct_tensors = {id(tensor): tensor for tensor in tensors}
    for device in {tensor.device for tensor in distinct_tensors.values() if not tensor.is_cpu}:
        compat.synchronize_device(device)  # Some were computed on other streams than this one.
    arrays = {}
    small_tensors: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for key, tensor in distinct_tensors.items():
        if tensor.is_cpu:
            arrays[key] = convert_to_numpy(tensor).reshape(-1)
        elif tensor.nbytes >= MIN_SEPARATE_TRANSFER_BYTES:
            arrays[key] = copy_to_host(tensor).reshape(-1)
        else:
            small_tensors[tensor.device, tensor.dtype].append(tensor)
    for group in small_tensors.values():
        joined, offset = copy_to_host(torch.cat([tensor.reshape(-1) for tensor in group])), 0
        for tensor in group:
            arrays[id(tensor)] = joined[offset : (offset := offset + tensor.numel())]
    return arrays


def zip_statistics(*columns: NDArray[Any]) -> Iterator[Statistics]:
    return map(Statistics._make, zip(*(column.tolist() for column in columns)))


def reduce_rows(buffer: NDArray[Any], offsets: list[int], row_count: int) -> Iterator[Statistics]:
    """Returns the statistics of the summaries at `offsets`, which all have `row_count` rows."""
    windows = sliding_window_view(buffer[SKETCH_WIDTH * row_count :], STATISTIC_COUNT * row_count)
    rows = windows[offsets].reshape(-1, STATISTIC_COUNT, row_count)
    square_sums, sums = rows[:, :2].astype("f8").sum(2).T
    masked_counts = rows[:, 4].view(f"i{rows.itemsize}").sum(1, "i8")
    return zip_statistics(rows[:, 2].max(1), rows[:, 3].min(1), sums, square_sums, masked_counts)


def widen_elements(stored: NDArray[Any], dtype: torch.dtype) -> NDArray[numpy.float64]:
    return ((stored.astype("i4") << 16).view("f4") if dtype == torch.bfloat16 else stored).astype("f8")


def reduce_elements(arrays: list[NDArray[Any]], dtype: torch.dtype) -> Iterator[Statistics]:
    """Returns the statistics of `arrays`, which all have one size above 0."""
    batch_size = max(1, MAX_BATCH_ELEMENT_COUNT // arrays[0].size)
    for start in range(0, len(arrays), batch_size):
        numbers = widen_elements(numpy.stack(arrays[start : start + batch_size]), dtype)
        maxima, minima, is_masked = numbers.max(1), numbers.min(1), numbers < MASK_THRESHOLD
        numbers[is_masked] = 0
        yield from zip_statistics(maxima, minima, numbers.sum(1), numpy.square(numbers).sum(1), is_masked.sum(1))


class ValueEncoder:
    def __init__(self, values: Iterable[Value]) -> None:
        """Waits for the devices, and copies the measurements of `values` to the host."""
        self._parts = {id(part): part for value in values for part in list_parts(value.measurement or value.number)}
        self._arrays = copy_all_to_host(part if isinstance(part, Tensor) else part[0] for part in self._parts.values())

    @functools.cached_property
    def _statistics(self) -> dict[int, Statistics]:
        """By the id of the part. Parts of one size are reduced together."""
        statistics: dict[int, Statistics] = {}
        offsets: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
        copies: dict[tuple[torch.dtype, int], dict[int, NDArray[Any]]] = defaultdict(dict)
        for key, part in self._parts.items():
            if isinstance(part, RowSummary):
                offsets[id(part.buffer), part.row_count][key] = part.offset
            elif isinstance(part, Elements) and (array := self._arrays[id(part.elements)]).size:
                copies[part.elements.dtype, array.size][key] = array
        for (buffer_id, row_count), group in offsets.items():
            statistics.update(zip(group, reduce_rows(self._arrays[buffer_id], [*group.values()], row_count)))
        for (dtype, _), arrays in copies.items():
            statistics.update(zip(arrays, reduce_elements([*arrays.values()], dtype)))
        return statistics

    def encode_value(self, value: Value) -> EncodedValue:
        if value.measurement is not None:
            return self._encode_measurement(value.measurement)
        if value.kind not in (ValueKind.INTEGER, ValueKind.REAL):
            return EncodedValue(Statistics())
        number = float(self._arrays[id(value.number)][0] if isinstance(value.number, Tensor) else value.number)
        return EncodedValue(Statistics(number, number))

    def _encode_measurement(self, measurement: Measurement) -> EncodedValue:
        match measurement:
            case RowSummary(buffer, offset, row_count):
                data = self._arrays[id(buffer)][offset : offset + (SKETCH_WIDTH + 1) * row_count]
                statistics = self._statistics[id(measurement)]
                return EncodedValue(statistics, Encoding.SKETCHES_AND_NORMS, "", data.astype("f4", copy=False))
            case Elements():
                return self._encode_elements(measurement)
            case Totals(parts):
                maxima, minima, *sums = numpy.array([self._statistics[id(part)] for part in parts]).T
                total, square_sum, masked_count = (each.sum() for each in sums)
                return EncodedValue(Statistics(maxima.max(), minima.min(), total, square_sum, int(masked_count)))
            case Difference(minuend, subtrahend, after):
                change = self._read_operand(minuend)
                data = (change if subtrahend is None else change - self._read_operand(subtrahend)).astype("f4")
                statistics = self._statistics.get(id(after), Statistics())
                if isinstance(after, Elements):
                    return EncodedValue(statistics, Encoding.ELEMENTS, "float32", data)
                return EncodedValue(statistics, Encoding.SKETCHES, "", data)

    def _read_operand(self, operand: Elements | RowSummary) -> NDArray[Any]:
        """Returns the sketches, or the elements in float64."""
        if isinstance(operand, RowSummary):
            return self._arrays[id(operand.buffer)][operand.offset : operand.offset + SKETCH_WIDTH * operand.row_count]
        return widen_elements(self._arrays[id(operand.elements)], operand.elements.dtype)

    def _encode_elements(self, copy: Elements) -> EncodedValue:
        stored, statistics = self._arrays[id(copy.elements)], self._statistics.get(id(copy), Statistics())
        if statistics.masked_count:
            stored = stored.copy()
            stored[self._read_operand(copy) < MASK_THRESHOLD] = 0
        return EncodedValue(statistics, Encoding.ELEMENTS, get_dtype_name(copy.elements.dtype), stored)
