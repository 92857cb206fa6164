"""Converts a trace to the arrays of recorder format 2, which docs/trace-format.md specifies."""

from __future__ import annotations

import dataclasses
import itertools
import json
import struct
from collections.abc import Hashable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy
from numpy.typing import NDArray

from .trace import Call, Header, Module, Trace, Value, ValueFlag, ValueKind
from .value_format import EncodedValue

FORMAT_NAME = "rankdiff trace"
FORMAT_VERSION = 2
DATA_ALIGNMENT = 8
SAMPLED_BYTE_COUNT = 1024
COLUMNS = {
    "modules": {"path": "<i4", "type": "<i4", "parent": "<i4", "chunk": "<i4"},
    "calls": {
        "kind": "u1",
        "module": "<i4",
        "parent": "<i4",
        "forward_call": "<i4",
        "segment": "<i4",
        "stack": "<i4",
        "flags": "u1",
    },
    "slots": {"call": "<i4", "name": "<i4", "value": "<i4"},
    "values": {
        "kind": "u1",
        "text": "<i4",
        "dtype": "<i4",
        "shape": "<i4",
        "encoding": "u1",
        "storage_dtype": "<i4",
        "offset": "<i8",
        "row_dimensions": "u1",
        "piece_begin": "<i8",
        "piece_end": "<i8",
        "mesh": "<i4",
        "max": "<f8",
        "min": "<f8",
        "sum": "<f8",
        "square_sum": "<f8",
        "masked_count": "<i8",
        "sources": "<i4",
        "flags": "u1",
    },
    "collectives": {
        "call": "<i4",
        "function": "<i4",
        "operation": "u1",
        "reduction": "u1",
        "group": "<i4",
        "peer": "<i4",
    },
}

Arrays = dict[str, NDArray[Any]]
Key = TypeVar("Key", bound=Hashable)


class InternTable(dict[Key, int], Generic[Key]):
    """Gives each new key the next index."""

    def __missing__(self, key: Key) -> int:
        index = self[key] = len(self)
        return index


class DataSection:
    """Stores equal data once. A large model has hundreds of megabytes, so they are not hashed, and copied only once."""

    def __init__(self) -> None:
        self._chunks: list[NDArray[numpy.uint8]] = [numpy.empty(0, "u1")]
        self._size = 0
        self._entries: dict[tuple[int, bytes], list[tuple[int, NDArray[numpy.uint8]]]] = {}

    def add_data(self, array: NDArray[Any], fingerprint: bytes) -> int:
        """Returns the offset. Only data with equal values of `fingerprint` are compared."""
        if array.size == 0:
            return 0
        data = array.view("u1")
        key = (data.size, fingerprint + data[:: data.size // SAMPLED_BYTE_COUNT | 1].tobytes())
        entries = self._entries.setdefault(key, [])
        for offset, other in entries:
            if data.size < SAMPLED_BYTE_COUNT or numpy.array_equal(data, other):
                return offset
        if padding := -self._size % DATA_ALIGNMENT:
            self._chunks.append(numpy.zeros(padding, "u1"))
        offset = self._size + padding
        entries.append((offset, data))
        self._chunks.append(data)
        self._size = offset + data.size
        return offset

    def join_chunks(self) -> NDArray[numpy.uint8]:
        return numpy.concatenate(self._chunks)


class Encoder(Protocol):
    def encode_value(self, value: Value) -> EncodedValue: ...


def list_values(trace: Trace) -> list[Value]:
    return sorted({value for call in trace.calls for value in call.slots.values()}, key=lambda value: value.serial)


class ArchiveBuilder:
    def __init__(self) -> None:
        self._strings: InternTable[str] = InternTable({"": 0})
        self._lists: InternTable[tuple[int, ...]] = InternTable({(): 0})
        self._data = DataSection()
        self._rows: dict[str, list[Sequence[float]]] = {table: [] for table in COLUMNS}

    def _add_values(self, values: list[Value], encoder: Encoder) -> dict[Value, int]:
        """Values with equal contents share the earliest one's row, which requires a gradient if any of them does."""
        strings, lists = self._strings, self._lists
        rows: list[list[float]] = []
        indices: dict[Value, int] = {}
        by_content: dict[object, int] = {}
        for value in values:
            statistics, encoding, storage_dtype, data = encoder.encode_value(value)
            packed_statistics = struct.pack("4dq", *statistics)
            description = (
                value.kind,
                strings[value.text],
                strings[value.dtype],
                lists[value.shape],
                encoding,
                strings[storage_dtype],
                self._data.add_data(data, packed_statistics),
                value.row_dimensions,
                *(value.piece[1:] if value.piece else (-1, -1)),
                lists[value.mesh],
            )
            # Equal statistics alone do not show that two tensors are equal. Packed, NaN equals NaN.
            content = (description, packed_statistics, value.flags | ValueFlag.REQUIRES_GRAD)
            index = by_content.setdefault(
                content if data.size or value.kind is not ValueKind.TENSOR else value, len(rows)
            )
            if index == len(rows):
                sources = tuple(sorted({indices[source] for source in value.sources if source in indices}))
                rows.append([*description, *statistics, lists[sources], value.flags])
            else:
                rows[index][-1] = int(rows[index][-1]) | value.flags
            indices[value] = index
        self._rows["values"].extend(rows)
        return indices

    def add_trace(self, trace: Trace, encoder: Encoder) -> None:
        strings, rows = self._strings, self._rows
        modules: dict[Module | None, int] = {None: -1, **{module: index for index, module in enumerate(trace.modules)}}
        calls: dict[Call | None, int] = {None: -1, **{call: index for index, call in enumerate(trace.calls)}}
        values = self._add_values(list_values(trace), encoder)
        for module in trace.modules:
            rows["modules"].append(
                (strings[module.path], strings[module.type_name], modules[module.parent], module.chunk)
            )
        for index, call in enumerate(trace.calls):
            links = (modules[call.module], calls[call.parent], calls[call.forward_call])
            rows["calls"].append((call.kind, *links, call.segment, strings[call.stack], call.flags))
            rows["slots"].extend([(index, strings[name], values[value]) for name, value in call.slots.items()])
            if call.collective is not None:
                function, operation, reduction, group, peer = call.collective
                rows["collectives"].append((index, strings[function], operation, reduction, self._lists[group], peer))

    def build_arrays(self, header: Header) -> Arrays:
        fields = {
            "format": FORMAT_NAME,
            "version": FORMAT_VERSION,
            **dataclasses.asdict(header),
            "status": header.status.value,
        }
        if not header.error:
            del fields["error"]
        strings = [string.encode(errors="replace") for string in self._strings]
        arrays: Arrays = {
            "header": numpy.frombuffer(json.dumps(fields, ensure_ascii=False).encode(errors="replace"), "u1"),
            "strings.bytes": numpy.frombuffer(b"".join(strings), "u1"),
            "strings.ends": numpy.cumsum([len(string) for string in strings], dtype="<i8"),
            "lists.items": numpy.array(list(itertools.chain.from_iterable(self._lists)), "<i8"),
            "lists.ends": numpy.cumsum([len(items) for items in self._lists], dtype="<i8"),
            "data": self._data.join_chunks(),
        }
        for table, dtypes in COLUMNS.items():
            columns = list(zip(*self._rows[table])) or [()] * len(dtypes)
            for (name, dtype), column in zip(dtypes.items(), columns, strict=True):
                arrays[f"{table}.{name}"] = numpy.array(column, dtype)
        return arrays


def convert_trace(header: Header, trace: Trace, encoder: Encoder) -> Arrays:
    builder = ArchiveBuilder()
    with numpy.errstate(all="ignore"):  # NaN and infinities are data.
        builder.add_trace(trace, encoder)
    return builder.build_arrays(header)
