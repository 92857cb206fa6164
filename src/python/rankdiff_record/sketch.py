"""Reduces a dense tensor to statistics and sketches on its own device, without waiting for that device."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from . import compat
from .kernels import find_plan, launch_kernel
from .reference_kernel import DEVICE_CHUNK_SIZE, SUMMARY_WIDTH, get_widest_dtype, write_reference_summary

# The summaries of many tensors share one allocation, and one transfer to the host.
BUFFER_SIZE_BYTES = 1 << 23


class Elements(NamedTuple):
    """A copy of the tensor. Its statistics are computed when the step ends."""

    elements: Tensor


class RowSummary(NamedTuple):
    """The summary that `reference_kernel` specifies, at `offset` in the vector `buffer`."""

    buffer: Tensor
    offset: int
    row_count: int

    def get_tensor(self) -> Tensor:
        return self.buffer[self.offset : self.offset + SUMMARY_WIDTH * self.row_count]


class Totals(NamedTuple):
    """Statistics only: those of all rows of `parts`."""

    parts: tuple[RowSummary, ...]


class Difference(NamedTuple):
    """A weight's update is `minuend` minus `subtrahend`, if there is one. `after` gives the statistics."""

    minuend: Elements | RowSummary
    subtrahend: Elements | RowSummary | None
    after: Elements | RowSummary


Measurement = Elements | Totals | RowSummary | Difference


def get_device(measurement: Measurement) -> torch.device:
    item: object = measurement
    while isinstance(item, tuple):
        item = item[0]
    assert isinstance(item, Tensor)
    return item.device


class SummaryAllocator(threading.local):
    """Keeps one open buffer for each stream and dtype. Only its summaries keep a buffer alive."""

    def __init__(self) -> None:
        self._open_buffers: dict[object, tuple[weakref.ref[Tensor], int]] = {}

    def allocate_summary(self, device: torch.device, stream: int, dtype: torch.dtype, row_count: int) -> RowSummary:
        key, size = (device, stream, dtype), SUMMARY_WIDTH * row_count
        capacity = BUFFER_SIZE_BYTES // dtype.itemsize
        # A CUDA graph may write only to memory from its own pool.
        if size > capacity // 4 or (stream and torch.cuda.is_current_stream_capturing()):
            return RowSummary(torch.empty(size, dtype=dtype, device=device), 0, row_count)
        reference, offset = self._open_buffers.get(key, (None, 0))
        buffer = None if reference is None or offset + size > capacity else reference()
        if buffer is None:
            # PyTorch refuses to write to an inference tensor once inference mode has ended.
            with torch.inference_mode(False):
                buffer, offset = torch.empty(capacity, dtype=dtype, device=device), 0
        self._open_buffers[key] = (weakref.ref(buffer), offset + size)
        return RowSummary(buffer, offset, row_count)


_allocator = SummaryAllocator()


def summarize_rows(tensor: Tensor, column_count: int, is_precise: bool = False) -> RowSummary:
    """`tensor` has at least one row. With `is_precise` the sums are float64, if the device has it."""
    device, dtype, row_count = tensor.device, tensor.dtype, tensor.numel() // column_count
    summary_dtype = get_widest_dtype(device) if is_precise or dtype == torch.float64 else torch.float32
    plan = find_plan(device, dtype, summary_dtype, column_count)
    if plan is None:
        buffer = torch.empty(SUMMARY_WIDTH * row_count, dtype=summary_dtype, device=device)
        write_reference_summary(tensor.detach().reshape(row_count, column_count), buffer)
        return RowSummary(buffer, 0, row_count)
    stream = compat.get_raw_stream(device.index) if tensor.is_cuda else 0
    summary = _allocator.allocate_summary(device, stream, summary_dtype, row_count)
    address = summary.buffer.data_ptr() + summary.offset * summary_dtype.itemsize
    launch_kernel(plan, tensor, column_count, address, stream)
    return summary


def compute_totals(tensors: Iterable[Tensor]) -> Totals:
    """`tensors` are on one device, and hold at least one element."""
    chunks = (chunk for tensor in tensors if tensor.numel() for chunk in tensor.reshape(-1).split(DEVICE_CHUNK_SIZE))
    return Totals(tuple(summarize_rows(chunk, chunk.numel(), not chunk.is_floating_point()) for chunk in chunks))
