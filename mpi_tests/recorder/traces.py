"""Reads a trace by docs/trace-format.md, and computes expected values with NumPy. Imports nothing of the recorder."""

import json
import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy
import pytest
import torch

KINDS = "forward recomputation backward gradient loss collective update state shape_inference".split()
OPERATIONS = (
    "send receive all_reduce all_gather reduce_scatter all_to_all broadcast reduce gather scatter barrier".split()
)
TURNS = numpy.array([round(root % 1 * 2**32) for root in (50**0.5, 10**0.5, 3**0.5, (1 + 5**0.5) / 2)])
STATISTICS, ELEMENTS, SKETCHES, SKETCHES_AND_NORMS = range(4)
NOT_MEASURED = 4


@dataclass(eq=False)
class Call:
    index: int
    kind: str
    path: str | None
    segment: int
    stack: str
    flags: int
    parent: "Call | None" = field(repr=False)
    forward_call: "Call | None" = field(repr=False)
    slots: dict = field(default_factory=dict, repr=False)
    collective: SimpleNamespace | None = None

    def __getitem__(self, name):
        return self.slots[name]

    def list_slots(self, role):
        return [name.partition(".")[2] for name in self.slots if name.partition(".")[0] == role]


class Trace:
    def __init__(self, run, step=0, rank=0):
        with numpy.load(run / f"step{step}/rank{rank}/trace.npz") as archive:
            self.arrays = arrays = dict(archive)
        self.header = json.loads(arrays["header"].tobytes())
        strings = [
            each.tobytes().decode() for each in numpy.split(arrays["strings.bytes"], arrays["strings.ends"][:-1])
        ]
        lists = [each.tolist() for each in numpy.split(arrays["lists.items"], arrays["lists.ends"][:-1])]
        assert (strings[0], lists[0]) == ("", [])
        self.modules = self.read_table("modules", path=strings, type=strings)
        self.values = self.read_table(
            "values", text=strings, dtype=strings, storage_dtype=strings, shape=lists, mesh=lists, sources=lists
        )
        for index, value in enumerate(self.values):
            assert all(source < index for source in value.sources)
            value.index, value.data = index, arrays["data"][value.offset :]
        self.calls = []
        for index, row in enumerate(self.read_table("calls", stack=strings)):
            path = self.modules[row.module].path if row.module >= 0 else None
            links = [self.calls[link] if link >= 0 else None for link in (row.parent, row.forward_call)]
            self.calls.append(Call(index, KINDS[row.kind], path, row.segment, row.stack, row.flags, *links))
        assert (numpy.diff(arrays["slots.call"]) >= 0).all()
        for row in self.read_table("slots", name=strings):
            self.calls[row.call].slots[row.name] = self.values[row.value]
        for row in self.read_table("collectives", function=strings, group=lists, operation=OPERATIONS):
            self.calls[row.call].collective = row

    def read_table(self, table, **lookups):
        columns = {
            name.partition(".")[2]: each.tolist() for name, each in self.arrays.items() if name.startswith(table + ".")
        }
        for name, lookup in lookups.items():
            columns[name] = [lookup[index] for index in columns[name]]
        return [SimpleNamespace(**dict(zip(columns, row))) for row in zip(*columns.values(), strict=True)]

    def list_calls(self, kind, path=None):
        return [call for call in self.calls if call.kind == kind and path in (None, call.path)]

    def get_call(self, kind, path=None):
        (call,) = self.list_calls(kind, path)
        return call

    def get_update(self, role, parameter_name, suffix=""):
        """Returns None if the slot is absent."""
        path, _, name = parameter_name.rpartition(".")
        calls = self.list_calls("update", path)
        return calls[0].slots.get(f"{role}.{name}{suffix}") if calls else None


def to_array(tensor):
    return numpy.asarray(tensor.detach().double() if isinstance(tensor, torch.Tensor) else tensor, numpy.float64)


def compute_sketches(rows):
    phases = numpy.arange(rows.shape[1])[:, None] * TURNS % 2**32
    sketches = rows @ numpy.exp(2j * numpy.pi * phases / 2**32)
    return numpy.concatenate([sketches.real, sketches.imag], axis=1)


def read_elements(value, count):
    if value.storage_dtype == "bfloat16":
        return (numpy.frombuffer(value.data, "<u2", count).astype("<u4") << 16).view("<f4")
    return numpy.frombuffer(value.data, value.storage_dtype, count)


def select_piece(value, tensor):
    elements = to_array(tensor).reshape(-1)
    return elements if value.piece_begin < 0 else elements[value.piece_begin : value.piece_end]


def assert_statistics(value, tensor, tolerance=2e-6):
    elements = select_piece(value, tensor)
    scale = tolerance * numpy.abs(elements[elements > -1e30]).max(initial=0)
    assert [value.max, value.min] == pytest.approx([elements.max(), elements.min()], abs=scale)
    assert value.masked_count == (elements < -1e30).sum()
    elements = numpy.where(elements < -1e30, 0, elements)
    assert value.sum == pytest.approx(elements.sum(), abs=tolerance * numpy.abs(elements).sum())
    assert value.square_sum == pytest.approx(numpy.square(elements).sum(), rel=2 * tolerance, abs=0)


def assert_data(value, tensor, tolerance=5e-6):
    """`tensor` is whole, also where `value` is a piece of it."""
    assert value.kind == 0, value.text
    assert value.shape == list(numpy.shape(tensor))
    elements = select_piece(value, tensor)
    elements = numpy.where(elements < -1e30, 0, elements)
    if value.encoding == ELEMENTS:
        assert numpy.abs(read_elements(value, elements.size) - elements).max() <= tolerance * numpy.abs(elements).max()
        return
    assert value.encoding in (SKETCHES, SKETCHES_AND_NORMS)
    column_count = math.prod(value.shape[value.row_dimensions :])
    padding = (value.piece_begin % column_count, -value.piece_end % column_count) if value.piece_begin >= 0 else 0
    rows = numpy.pad(elements, padding).reshape(-1, column_count)
    stored = numpy.frombuffer(value.data, "<f4", len(rows) * (8 if value.encoding == SKETCHES else 9))
    squared_norms = numpy.square(rows).sum(axis=1)
    errors = stored[: len(rows) * 8].reshape(-1, 8) - compute_sketches(rows)
    assert numpy.abs(errors).max() <= tolerance * squared_norms.max() ** 0.5
    if value.encoding == SKETCHES_AND_NORMS:
        assert numpy.abs(stored[len(rows) * 8 :] - squared_norms).max() <= tolerance * squared_norms.max()


def assert_tensor(value, tensor, tolerance=5e-6):
    assert_data(value, tensor, tolerance)
    assert_statistics(value, tensor, tolerance)


def assert_update(value, before, after, tolerance=1e-6):
    assert value.encoding in (ELEMENTS, SKETCHES)
    assert_data(value, to_array(after) - to_array(before), tolerance)
    assert_statistics(value, after, tolerance)
