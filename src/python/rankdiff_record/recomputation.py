"""Finds the forward call that each recomputation repeats, by the sequence numbers of autograd's nodes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from .trace import Call, CallFlag, CallKind, Module

GRAPH_FLAGS = CallFlag.NON_SMOOTH | CallFlag.SELECTS_BY_VALUE


@dataclass(slots=True)
class Timeline:
    """Module calls in the order in which they began, each with the sequence number of the next node at that time."""

    calls: list[Call] = field(default_factory=list)
    sequence_numbers: list[int] = field(default_factory=list)
    positions: dict[Module | None, list[int]] = field(default_factory=lambda: defaultdict(list))

    def append(self, call: Call, sequence_number: int) -> None:
        self.positions[call.module].append(len(self.calls))
        self.calls.append(call)
        self.sequence_numbers.append(sequence_number)


@dataclass(slots=True, eq=False)
class Region:
    """The calls that one node of a backward pass recomputes.

    Under reentrant checkpointing, that node was created just before the original calls. Otherwise it is one of the
    nodes that the original calls, or the code around them, created.
    """

    node_sequence_number: int
    is_reentrant: bool
    backward_depth: int
    calls: list[Call] = field(default_factory=list)


def find_first_original(region: Region, timeline: Timeline) -> int | None:
    modules = [call.module for call in region.calls]
    starts = timeline.positions[modules[0]]
    numbers, node_number = timeline.sequence_numbers, region.node_sequence_number
    if region.is_reentrant:
        return next((start for start in starts if numbers[start] > node_number), None)
    earlier = [start for start in reversed(starts) if numbers[start] <= node_number]
    # A region may call its first module several times. All of those calls began before the node was created.
    repetition_count = modules.count(modules[0])
    return earlier[min(repetition_count, len(earlier)) - 1] if earlier else next(iter(starts), None)


def link_region(region: Region, timeline: Timeline) -> None:
    position = find_first_original(region, timeline)
    for call in region.calls if position is not None else ():
        match = next((each for each in timeline.positions[call.module] if each >= (position or 0)), None)
        if match is not None:
            position, original = match + 1, timeline.calls[match]
            call.forward_call = original.forward_call if original.kind is CallKind.RECOMPUTATION else original


class RecomputationLinker:
    def __init__(self) -> None:
        self._timelines: dict[int, Timeline] = defaultdict(Timeline)  # By the depth of nested backward passes.
        self._regions: list[Region] = []

    def add_call(self, call: Call, sequence_number: int, region: Region | None) -> None:
        if region is None:
            self._timelines[0].append(call, sequence_number)
            return
        if not region.calls:
            self._regions.append(region)
        region.calls.append(call)
        if region.is_reentrant:
            self._timelines[region.backward_depth].append(call, sequence_number)

    def link_calls(self) -> None:
        forward_timeline = self._timelines[0]
        for region in self._regions:
            link_region(region, self._timelines[max(0, region.backward_depth - 1)])
            for call in region.calls:
                # A module that the backward pass calls outside any checkpoint repeats its latest call.
                call.forward_call = (
                    call.forward_call or forward_timeline.calls[forward_timeline.positions[call.module][-1]]
                )
                call.forward_call.flags |= call.flags & GRAPH_FLAGS
