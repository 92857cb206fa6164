"""Decides whether a step makes `keep_last` write its ring: a value that is not finite, or a spike."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy

from .archive import Arrays
from .trace import CallKind, ValueKind

# The defaults of `thresholds` in configs/default.json. docs/many-steps.md specifies the test.
SPIKE_WINDOW = 32
SPIKE_MIN_STEPS = 3
WEIGHT_SPIKE = 3
LOSS_SPIKE = 3
GRADIENT_SPIKE = 5
SMALL_ELEMENTS = 16

# Other slots may be uninitialized buffers, or are results of these.
FORWARD_ROLES = ("output.", "parameters.", "update.", "optimizer_state.", "input.loss")
GRADIENT_ROLES = ("parameters_grad.", "reduced_grad.", "final_grad.")


class ValueHistory:
    def __init__(self) -> None:
        self._steps: deque[int] = deque(maxlen=SPIKE_WINDOW)
        self._values: deque[float] = deque(maxlen=SPIKE_WINDOW)

    def add_value(self, step: int, value: float, factor: float, *, tests_drop: bool = False) -> bool:
        """Returns True if `value` is a spike."""
        if not math.isfinite(value):
            return False
        steps, values = self._steps, self._values
        if len(steps) >= SPIKE_MIN_STEPS and step - steps[-1] > (steps[-1] - steps[0]) // 2:
            steps.clear()
            values.clear()
        is_spike = False
        if len(steps) >= SPIKE_MIN_STEPS and (minimum := min(values)) > 0:
            maximum = max(values)
            # The reciprocal of the margin underflows to 0 where the margin itself would raise OverflowError.
            ratio = (minimum / maximum) ** (SPIKE_WINDOW / len(values)) / factor
            is_spike = value * ratio > maximum or (tests_drop and value < minimum * ratio)
        steps.append(step)
        values.append(value)
        return is_spike


class Slot(NamedTuple):
    name: str
    call: int
    module_path: str
    chunk: int
    element_count: int
    max: float
    square_sum: float


class SlotTable:
    """Looks up the slots of a converted trace."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        text, ends = arrays["strings.bytes"].tobytes(), arrays["strings.ends"].tolist()
        self._strings = [text[begin:end].decode() for begin, end in zip([0, *ends], ends)]
        items, ends = arrays["lists.items"].tolist(), arrays["lists.ends"].tolist()
        self._element_counts = [math.prod(items[begin:end]) for begin, end in zip([0, *ends], ends)]
        self._call_kinds = arrays["calls.kind"][arrays["slots.call"]]

    def has_dtype(self, name: str) -> bool:
        return name in self._strings and self._strings.index(name) in self._arrays["values.dtype"]

    def find_slots(self, *prefixes: str, is_non_finite: bool = False) -> Iterator[Slot]:
        """Yields the measured slots whose names begin with one of `prefixes`, except those of collectives."""
        arrays = self._arrays
        names, values = arrays["slots.name"], arrays["slots.value"]
        is_selected = numpy.array([string.startswith(prefixes) for string in self._strings])[names]
        is_selected &= (self._call_kinds != CallKind.COLLECTIVE) & (self._call_kinds != CallKind.BACKWARD)
        is_selected &= arrays["values.kind"][values] != ValueKind.NOT_MEASURED
        if is_non_finite:  # -inf is a mask.
            is_selected &= ~(arrays["values.max"][values] < math.inf)
        for name, call, value in zip(*(each[is_selected].tolist() for each in (names, arrays["slots.call"], values))):
            module = arrays["calls.module"][call]
            yield Slot(
                self._strings[name],
                call,
                self._strings[arrays["modules.path"][module]] if module >= 0 else "",
                int(arrays["modules.chunk"][module]) if module >= 0 else 0,
                self._element_counts[arrays["values.shape"][value]],
                float(arrays["values.max"][value]),
                float(arrays["values.square_sum"][value]),
            )


def describe_slot(slot: Slot) -> str:
    return f"{slot.name} of {slot.module_path}" if slot.module_path else slot.name


class TriggerDetector:
    def __init__(self) -> None:
        self._weight_histories: dict[tuple[int, str, str], ValueHistory] = defaultdict(ValueHistory)
        self._loss_history, self._gradient_history = ValueHistory(), ValueHistory()
        self._was_finite = True

    def check_step(self, step: int, arrays: Arrays) -> str | None:
        """Returns the reason to write the ring. Of consecutive steps that are not finite, only the first has one."""
        table = SlotTable(arrays)
        loss_scales = {slot.call: slot.max for slot in table.find_slots("settings.loss_scale")}
        # Dynamic loss scaling overflows the gradients on purpose, and skips that update.
        roles = FORWARD_ROLES if loss_scales or table.has_dtype("float16") else FORWARD_ROLES + GRADIENT_ROLES
        non_finite = next(table.find_slots(*roles, is_non_finite=True), None)
        was_finite, self._was_finite = self._was_finite, non_finite is None
        if non_finite is not None:
            return f"{describe_slot(non_finite)} is not finite" if was_finite else None
        spikes = list(self._find_spikes(step, table, loss_scales))  # Each history needs this step's value.
        return f"{spikes[0]} jumps against its history" if spikes else None

    def _find_spikes(self, step: int, table: SlotTable, loss_scales: dict[int, float]) -> Iterator[str]:
        weights = {(slot.chunk, slot.module_path, slot.name): slot for slot in table.find_slots("parameters.")}
        for key, slot in weights.items():
            if slot.element_count > SMALL_ELEMENTS:
                norm = math.sqrt(slot.square_sum)
                if self._weight_histories[key].add_value(step, norm, WEIGHT_SPIKE, tests_drop=True):
                    yield describe_slot(slot)
        losses = [slot for slot in table.find_slots("input.loss") if slot.element_count == 1]
        loss = sum(slot.max / (loss_scales.get(slot.call) or 1) for slot in losses)
        if losses and self._loss_history.add_value(step, loss, LOSS_SPIKE):
            yield "the loss"
        gradients = list(table.find_slots("reduced_grad.")) or list(table.find_slots("final_grad."))
        norm = math.sqrt(sum(slot.square_sum for slot in gradients))
        if gradients and self._gradient_history.add_value(step, norm, GRADIENT_SPIKE):
            yield "the total gradient norm"
