"""Measures tensors and scalars as the values of a trace."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Concatenate, NamedTuple, ParamSpec

import torch
from torch import Tensor
from torch.nn import functional

from . import compat
from .local_tensors import LocalTensor, NotMeasurableError, to_local_tensor, view_as_real
from .reference_kernel import get_widest_dtype, split_summary
from .sketch import Difference, Elements, RowSummary, compute_totals, summarize_rows
from .trace import Piece, Value, ValueKind
from .value_format import FOLDED_ROW_LENGTH, STORABLE_DTYPE_NAMES, choose_layout

Arguments = ParamSpec("Arguments")


@functools.cache
def get_dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in STORABLE_DTYPE_NAMES and not name.startswith("float8"):
        raise NotMeasurableError(f"a tensor of dtype {name}")
    return name


def create_unmeasured(reason: str) -> Value:
    return Value(ValueKind.NOT_MEASURED, reason)


def measure_or_explain(
    measure: Callable[Concatenate[Tensor, Arguments], Value],
) -> Callable[Concatenate[Tensor, Arguments], Value]:
    """A tensor that cannot be measured gets a value that gives the reason, and the recording goes on."""

    @functools.wraps(measure)
    def call(tensor: Tensor, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        try:
            return measure(tensor, *args, **kwargs)
        except NotMeasurableError as error:
            return create_unmeasured(str(error))
        except (RuntimeError, TypeError, ValueError) as error:
            first_line = str(error).partition("\n")[0]
            return create_unmeasured(f"a {type(tensor).__name__} that raised {type(error).__name__}: {first_line}")

    return call


@measure_or_explain
def create_device_scalar(tensor: Tensor) -> Value:
    """A number that a tensor of one element holds."""
    number = to_local_tensor(tensor).tensor.reshape(())
    kind = ValueKind.REAL if number.is_floating_point() else ValueKind.INTEGER
    return Value(kind, number=number.to(get_widest_dtype(number.device), copy=True))


def summarize_piece(elements: Tensor, begin: int, column_count: int, is_precise: bool) -> RowSummary:
    """Pads the flattened `elements`, which start at index `begin`, to whole rows."""
    padding = (begin % column_count, -(begin + elements.numel()) % column_count)
    if padding == (0, 0):
        return summarize_rows(elements, column_count, is_precise)
    summary = summarize_rows(functional.pad(elements, padding), column_count, is_precise)
    # Only the extrema over all rows are stored, and the padding is no part of them.
    *_, maxima, minima, _ = split_summary(summary.get_tensor())
    minima[:], maxima[:] = torch.aminmax(elements)
    return summary


def measure_local(local: LocalTensor, is_parameter: bool = False, *, is_precise: bool = False) -> Value:
    tensor, flags, mesh, piece = local
    if tensor.is_complex():
        tensor = view_as_real(tensor)
        piece = piece and Piece((*piece.shape[:-1], 2 * math.prod(piece.shape[-1:])), 2 * piece.begin, 2 * piece.end)
    dtype_name = get_dtype_name(tensor.dtype)
    layout = choose_layout(tensor.shape if piece is None else piece.shape, dtype_name, is_parameter)
    if piece is None and len(layout.shape) > tensor.dim():
        tensor = functional.pad(tensor, (0, -tensor.numel() % FOLDED_ROW_LENGTH))
    measurement: Elements | RowSummary
    if layout.keeps_elements:
        storable = tensor if dtype_name in STORABLE_DTYPE_NAMES else tensor.float()
        measurement = Elements(storable.clone(memory_format=torch.contiguous_format))
    elif piece is None:
        measurement = summarize_rows(tensor, layout.column_count, is_precise)
    else:
        measurement = summarize_piece(tensor, piece.begin, layout.column_count, is_precise)
    return Value(
        ValueKind.TENSOR, "", 0.0, dtype_name, layout.shape, layout.row_dimensions, piece, flags, mesh, measurement
    )


@measure_or_explain
def measure_tensor(tensor: Tensor, is_parameter: bool = False) -> Value:
    return measure_local(to_local_tensor(tensor), is_parameter)


@measure_or_explain
def measure_statistics(first: Tensor, others: Sequence[Tensor]) -> Value:
    """Several tensors are measured as one flat tensor."""
    tensors = [to_local_tensor(tensor).tensor for tensor in (first, *others)]
    tensors = [view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors]
    size = sum(tensor.numel() for tensor in tensors)
    return Value(
        ValueKind.TENSOR,
        dtype=get_dtype_name(tensors[0].dtype),
        shape=(size,) if others else tuple(tensors[0].shape),
        row_dimensions=0 if others else max(0, min(tensors[0].dim() - 1, 2)),
        measurement=compute_totals(tensors) if size else None,
    )


def subtract_values(after: Value, before: Value) -> Value:
    """Returns the update that leads from `before` to `after`."""
    old, new = before.measurement, after.measurement
    is_same_layout = (before.shape, before.piece, type(old)) == (after.shape, after.piece, type(new))
    if is_same_layout and isinstance(new, Elements | RowSummary) and isinstance(old, Elements | RowSummary):
        return replace(after, measurement=Difference(new, old, new))
    return create_unmeasured(after.text or before.text or "a parameter whose shape changed")


def are_values_equal(first: Value, second: Value) -> bool:
    """Waits for the device."""
    left, right = first.measurement, second.measurement
    if first is second or first.shape != second.shape:
        return first is second
    if isinstance(left, RowSummary) and isinstance(right, RowSummary):
        return are_tensors_equal(left.get_tensor(), right.get_tensor())
    if isinstance(left, Elements) and isinstance(right, Elements):
        return are_tensors_equal(left.elements, right.elements)
    return left is right and first.text == second.text


def are_tensors_equal(left: Tensor, right: Tensor) -> bool:
    """NaN equals NaN. Waits for the device."""
    if (left.shape, left.dtype, left.device) != (right.shape, right.dtype, right.device):
        return False
    return bool(torch.equal(left, right) or ((left == right) | (left.isnan() & right.isnan())).all())


class CachedValue(NamedTuple):
    reference: weakref.ref[Tensor]
    version: int
    value: Value

    @classmethod
    def create(cls, tensor: Tensor, value: Value) -> CachedValue:
        return cls(weakref.ref(tensor), compat.get_version(tensor), value)

    def is_current(self, tensor: Tensor) -> bool:
        return self.reference() is tensor and self.version == compat.get_version(tensor)


class ValueCache:
    """The latest value of each tensor object, for as long as its version counter stays the same."""

    def __init__(self) -> None:
        self._entries: dict[int, CachedValue] = {}

    def find(self, tensor: Tensor) -> Value | None:
        entry = self._entries.get(id(tensor))
        return entry.value if entry is not None and entry.is_current(tensor) else None

    def store(self, tensor: Tensor, value: Value) -> Value:
        self._entries[id(tensor)] = CachedValue.create(tensor, value)
        return value

    def clear(self) -> None:
        self._entries.clear()
