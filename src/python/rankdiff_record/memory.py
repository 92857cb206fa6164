"""Finds the tensors that share memory with a given one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import compat

Item = TypeVar("Item")


class Span(NamedTuple):
    """The address of a storage, and a range of bytes in it."""

    address: int
    begin: int
    end: int

    def overlaps(self, other: Span) -> bool:
        return self.address == other.address and self.begin < other.end and other.begin < self.end


def get_span(tensor: Tensor) -> Span:
    """The span is empty if `tensor` has no strided memory of its own."""
    local = compat.get_local_tensor(tensor)
    is_opaque = compat.has_python_dispatch(local) or compat.is_transformed(local) or torch.nn.parameter.is_lazy(local)
    if is_opaque or local.layout != torch.strided or local.is_nested or local.numel() == 0:
        return Span(0, 0, 0)
    first, size = local.storage_offset(), local.element_size()
    last = first + sum((length - 1) * stride for length, stride in zip(local.shape, local.stride()))
    return Span(local.untyped_storage().data_ptr(), first * size, (last + 1) * size)


class MemoryIndex(Generic[Item]):
    def __init__(self, items: Iterable[tuple[Tensor, Item]]) -> None:
        self._by_address: dict[int, list[tuple[Span, Item]]] = defaultdict(list)
        for tensor, item in items:
            span = get_span(tensor)
            self._by_address[span.address].append((span, item))

    def find_overlapping(self, tensors: Iterable[Tensor]) -> list[Item]:
        spans = map(get_span, tensors)
        return [
            item for span in spans for other, item in self._by_address.get(span.address, ()) if span.overlaps(other)
        ]
