"""Flattens arguments and results to named tensors and scalars.

PyTorch's pytrees treat every class that was not registered as a leaf: most dataclasses, distributions and caches.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
from collections import deque
from collections.abc import Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from .trace import Value
from .value_format import create_scalar
from .values import create_unmeasured

MAX_DEPTH = 16
MAX_SCALAR_LIST_LENGTH = 8
MAX_TEXT_LENGTH = 256
NUMBER_TYPES = (bool, int, float)
CODE_TYPES = (nn.Module, type, ModuleType, FunctionType, MethodType)

Leaves = list[tuple[str, Tensor | Value]]


def shorten_text(text: str) -> str:
    if len(text) <= MAX_TEXT_LENGTH:
        return text
    return f"{text[:MAX_TEXT_LENGTH]}... ({hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]})"


def convert_array(array: numpy.ndarray[Any, Any]) -> Tensor | Value:
    try:
        return torch.from_numpy(array.copy())
    except (TypeError, ValueError):
        return create_unmeasured(f"a NumPy array of dtype {array.dtype}")


def convert_number_list(items: list[Any] | tuple[Any, ...]) -> Tensor | None:
    """Returns None unless `items` is a rectangular list of more than MAX_SCALAR_LIST_LENGTH numbers."""
    level: list[Any] | tuple[Any, ...] = items
    for _ in range(MAX_DEPTH):
        if not level or not all(isinstance(item, list | tuple) and len(item) == len(level[0]) for item in level):
            break
        level = [inner for item in level for inner in item]
    if len(level) <= MAX_SCALAR_LIST_LENGTH or not all(
        isinstance(item, (*NUMBER_TYPES, numpy.number)) for item in level
    ):
        return None
    array = numpy.array(items)
    return None if array.dtype == object else torch.from_numpy(array)


def list_attributes(instance: object) -> Iterable[tuple[object, object]]:
    names = [name for base in type(instance).__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
    return [*getattr(instance, "__dict__", {}).items(), *((name, getattr(instance, name, None)) for name in names)]


class Flattener:
    def __init__(self, enters_objects: bool) -> None:
        self.leaves: Leaves = []
        self._enters_objects = enters_objects
        self._ancestor_ids: list[int] = []
        self._object_ids: set[int] = set()

    def add_item(self, path: str, item: object, keeps_scalars: bool = True) -> None:
        if isinstance(item, Tensor):
            self.leaves.append((path, item))
        elif item is None:
            return
        elif isinstance(item, enum.Enum | torch.dtype | complex | bytes | str):
            if keeps_scalars:
                self.leaves.append((path, create_scalar(shorten_text(str(item)))))
        elif isinstance(item, NUMBER_TYPES):
            if keeps_scalars:
                self.leaves.append((path, create_scalar(item)))
        elif isinstance(item, numpy.number | numpy.bool_):
            self.add_item(path, item.item(), keeps_scalars)
        elif isinstance(item, numpy.ndarray):
            self.leaves.append((path, convert_array(item)))
        elif isinstance(item, list | tuple) and keeps_scalars and (tensor := convert_number_list(item)) is not None:
            self.leaves.append((path, tensor))
        elif id(item) not in self._ancestor_ids:
            self._add_container(path, item, keeps_scalars)

    def _add_container(self, path: str, item: object, keeps_scalars: bool) -> None:
        children: Iterable[tuple[object, object]]
        if isinstance(item, list | tuple | deque):
            children = enumerate(item)
        elif isinstance(item, Mapping):
            children = item.items()
        elif isinstance(item, CODE_TYPES):
            return
        elif dataclasses.is_dataclass(item):
            children = [(field.name, getattr(item, field.name, None)) for field in dataclasses.fields(item)]
        elif isinstance(item, torch.distributions.Distribution):
            children, keeps_scalars = list_attributes(item), False
        elif self._enters_objects and id(item) not in self._object_ids:
            self._object_ids.add(id(item))
            children, keeps_scalars = list_attributes(item), False
        else:
            return
        if len(self._ancestor_ids) == MAX_DEPTH:
            self.leaves.append((path, create_unmeasured(f"a value nested more than {MAX_DEPTH} levels deep")))
            return
        self._ancestor_ids.append(id(item))
        for key, child in children:
            self.add_item(f"{path}.{key}", child, keeps_scalars)
        self._ancestor_ids.pop()


def flatten_items(items: Iterable[tuple[object, object]], *, enters_objects: bool = False) -> Leaves:
    """With `enters_objects`, the tensors in the attributes of arbitrary objects are leaves too."""
    flattener = Flattener(enters_objects)
    for key, item in items:
        flattener.add_item(str(key), item)
    return flattener.leaves


def flatten_result(result: object, *, enters_objects: bool) -> Leaves:
    is_tuple = isinstance(result, tuple) and convert_number_list(result) is None
    return flatten_items(
        enumerate(result if isinstance(result, tuple) and is_tuple else (result,)), enters_objects=enters_objects
    )
