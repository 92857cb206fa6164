"""msprobe's pretty-printed JSON, written for many micro-batches and ranks at once.

The first two axes of every array are the micro-batch and the tensor-parallel rank; an axis of size 1 broadcasts.
Text that varies along them is a Column: an array of strings with only those two axes.
"""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Column = npt.NDArray[Any]
Entry = Mapping[str, object]

RECORD_DEPTH = 5  # the indent of the fields of a tensor that is a direct argument of a call


def make_column(texts: Iterable[str], shape: tuple[int, ...]) -> Column:
    return np.array(list(texts), dtype=object).reshape(shape)


def make_rank_column(values: Iterable[object]) -> Column:
    return make_column(map(json.dumps, values), (1, -1))


def format_statistics(values: Array) -> Column:
    flat = values.reshape(values.shape[0] * values.shape[1], -1)
    statistics = [flat.max(axis=1), flat.min(axis=1)]
    if flat.dtype.kind == "f":
        statistics += [flat.mean(axis=1), np.sqrt(np.square(flat).sum(axis=1))]
    else:
        statistics += [np.full(len(flat), None)] * 2
    # A single call formats all numbers, with unquoted NaN and Infinity as msprobe writes them.
    numbers = iter(json.dumps(np.stack(statistics, axis=1).ravel().tolist())[1:-1].split(", "))
    template = (",\n" + " " * RECORD_DEPTH).join(['"Max": %s', '"Min": %s', '"Mean": %s', '"Norm": %s'])
    return make_column((template % group for group in zip(numbers, numbers, numbers, numbers)), values.shape[:2])


class Tensor:
    """An array with its formatted statistics, which are computed once however often it is recorded."""

    def __init__(self, values: Array, formatted: Column | None = None) -> None:
        self.values = values
        self.statistics = format_statistics(values) if formatted is None else formatted
        self.dtype = f"torch.{values.dtype.name}"
        self.data_name: str | None = None

    def view(self, values: Array) -> "Tensor":
        """Returns a tensor of the same elements in another shape or order, which reuses the statistics."""
        return Tensor(values, self.statistics)


def make_scalar(value: float | bool) -> Entry:
    return {"type": type(value).__name__, "value": value}


def compute_group_id(ranks: Sequence[int]) -> str:
    return f"{zlib.crc32(str(list(ranks)).encode()):08x}"


def make_process_group(groups: Sequence[Sequence[int]]) -> Entry:
    """`groups` has one group per tensor-parallel rank, or a single group for all ranks."""
    members = [make_rank_column(members_at_index) for members_at_index in zip(*groups)]
    return {
        "type": "torch.ProcessGroup",
        "group_ranks": members,
        "group_id": make_rank_column(map(compute_group_id, groups)),
    }


def make_forward_entry(arguments: Sequence[object], outputs: Sequence[object], **keywords: object) -> dict[str, object]:
    return {"input_args": list(arguments), "input_kwargs": keywords, "output": list(outputs)}


class JsonTemplate:
    """A builder for JSON text in which some parts are Columns."""

    def __init__(self) -> None:
        self.parts: list[str | Column] = []
        self.pending: list[str] = []

    def add(self, part: str | Column) -> None:
        if isinstance(part, str):
            self.pending.append(part)
        elif part.size == 1:
            self.pending.append(part.item())
        else:
            self.parts += ["".join(self.pending), part]
            self.pending = []

    def add_member(self, key: Column, value: "JsonTemplate", depth: int) -> None:
        """Adds a comma and one member of an object. `key` includes its quotes."""
        parts: list[str | Column] = [",\n" + " " * depth, key, ": ", *value.parts, *value.pending]
        for part in parts:
            self.add(part)

    def add_value(self, value: object, depth: int) -> "JsonTemplate":
        indent = "\n" + " " * (depth + 1)
        if isinstance(value, np.ndarray):
            self.add(value)
        elif isinstance(value, Tensor):
            self.add_tensor(value, depth)
        elif value and isinstance(value, (dict, list)):
            is_object = isinstance(value, dict)
            for index, item in enumerate(value):
                self.add(("," if index else "{" if is_object else "[") + indent + (f'"{item}": ' if is_object else ""))
                self.add_value(value[item] if is_object else item, depth + 1)
            self.add(indent[:-1] + ("}" if is_object else "]"))
        else:
            self.add(json.dumps(value))
        return self

    def add_tensor(self, tensor: Tensor, depth: int) -> None:
        indent = "\n" + " " * (depth + 1)
        sizes = ",".join(f"{indent} {size}" for size in tensor.values.shape[2:])
        shape = f"[{sizes}{indent}]" if sizes else "[]"
        self.add(f'{{{indent}"type": "torch.Tensor",{indent}"dtype": "{tensor.dtype}",')
        self.add(f'{indent}"shape": {shape},{indent}')
        formatted = tensor.statistics
        if depth + 1 != RECORD_DEPTH:
            formatted = make_column(
                (text.replace("\n" + " " * RECORD_DEPTH, indent) for text in formatted.flat), formatted.shape
            )
        self.add(formatted)
        self.add(f',{indent}"requires_grad": {"true" if tensor.values.dtype.kind == "f" else "false"}')
        if tensor.data_name:
            self.add(f',{indent}"data_name": "{tensor.data_name}"')
        self.add(indent[:-1] + "}")

    def build_table(self, micro_batches: int, ranks: int) -> Column:
        """Joining `table[m, t]` gives the text of micro-batch m on rank t."""
        parts = [*self.parts, "".join(self.pending)]
        table = np.empty((micro_batches, ranks, len(parts)), dtype=object)
        for index, part in enumerate(parts):
            table[:, :, index] = part
        return table


def write_object(path: Path, opening: str, members: Iterator[str], closing: str) -> None:
    with path.open("w", encoding="ascii") as file:
        file.write(opening + next(members).removeprefix(","))
        file.writelines(members)
        file.write(closing)


def write_rank(
    directory: Path, entries: Iterator[str], parents: Iterator[str], stacks: str, task: str = "statistics"
) -> None:
    """`entries` and `parents` yield the members of dump.json's `data` and of construct.json."""
    directory.mkdir(parents=True, exist_ok=True)
    header = json.dumps({"task": task, "level": "mix", "framework": "pytorch", "dump_data_dir": None}, indent=1)
    write_object(directory / "dump.json", header.removesuffix("\n}") + ',\n "data": {', entries, "\n }\n}")
    write_object(directory / "construct.json", "{", parents, "\n}")
    (directory / "stack.json").write_text(stacks, encoding="ascii")


def format_stack_file(names_by_stack: Mapping[tuple[str, ...], Sequence[str]]) -> str:
    """Returns the text of stack.json. The node names in `names_by_stack` include their quotes."""
    separator = ",\n   "
    groups = (
        f' "{index}": [\n  [\n   {separator.join(names)}\n  ],\n'
        f"  [\n   {separator.join(map(json.dumps, frames))}\n  ]\n ]"
        for index, (frames, names) in enumerate(names_by_stack.items())
    )
    return "{\n" + ",\n".join(groups) + "\n}"


def format_frame(file: str, line: int, function: str = "forward") -> str:
    return f"File {file}, line {line}, in {function}, \n ..."
