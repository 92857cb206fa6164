"""Records one pipeline stage's calls as msprobe would, and writes them out for each of its ranks in 1F1B order."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path

import numpy as np

from .records import (
    Column,
    Entry,
    JsonTemplate,
    format_frame,
    format_stack_file,
    make_column,
    make_forward_entry,
    write_rank,
)

DISPATCH = tuple(
    format_frame("/opt/python/site-packages/torch/nn/modules/module.py", line, function)
    for line, function in [(1784, "inner"), (1857, "_call_impl"), (1751, "_wrapped_call_impl")]
)
SCHEDULER = "/opt/model/schedules.py"


class Phase(Enum):
    FORWARD = auto()
    BACKWARD = auto()
    FINISH = auto()  # once per step, after the last micro-batch


@dataclass(frozen=True)
class Name:
    """A node's name without its call number, which depends on the schedule."""

    counter: str
    phase: Phase
    index: int  # among the calls of the same counter in one pass
    template: str


@dataclass
class Pass:
    entries: list[tuple[Name, JsonTemplate]] = field(default_factory=list)
    parents: list[tuple[Name, Name | None]] = field(default_factory=list)
    calls: Counter[str] = field(default_factory=Counter)


def schedule_1f1b(micro_batches: int, later_stages: int) -> list[tuple[Phase, int]]:
    warm_up = min(later_stages, micro_batches)
    order = [(Phase.FORWARD, batch) for batch in range(warm_up)]
    for batch in range(micro_batches):
        if batch + warm_up < micro_batches:
            order.append((Phase.FORWARD, batch + warm_up))
        order.append((Phase.BACKWARD, batch))
    return [*order, (Phase.FINISH, 0)]


class Tape:
    def __init__(self) -> None:
        self.phase = Phase.FORWARD
        self.passes = {phase: Pass() for phase in Phase}
        self.stacks: defaultdict[tuple[str, ...], list[Name]] = defaultdict(list)
        self.open_modules: list[Name] = []

    def enter_module(self, path: str, kind: str) -> Name:
        """Opens a module's forward call, which `exit_module` closes."""
        stem = ".".join(filter(None, ["Module.0.module", path, kind]))
        name = self.allocate_name(stem, f"{stem}.forward.%d")
        self.stacks[DISPATCH + self.build_stack(kind)].append(name)
        self.record_parent(name)
        self.open_modules.append(name)
        return name

    def enter_backward(self, forward: Name) -> None:
        name = replace(forward, template=f"{forward.counter}.backward.%d")
        self.record_parent(name)
        self.open_modules.append(name)

    def exit_module(self, entry: Entry) -> None:
        self.record_entry(self.open_modules.pop(), entry)

    def record_api(
        self, api: str, arguments: Sequence[object], outputs: Sequence[object], source: str = "", **keywords: object
    ) -> Name:
        name = self.allocate_name(api, f"{api}.%d.forward")
        self.stacks[((format_frame(source, 1),) if source else ()) + self.build_stack(api)].append(name)
        self.record_parent(name)
        self.record_entry(name, make_forward_entry(arguments, outputs, **keywords))
        return name

    def record_api_backward(self, forward: Name, incoming: Sequence[object], produced: Sequence[object]) -> None:
        name = replace(forward, template=f"{forward.counter}.%d.backward")
        self.record_parent(name)
        self.record_entry(name, {"input": list(incoming), "output": list(produced)})

    def record_parameter_gradients(self, module: Name, entry: Entry) -> None:
        self.record_entry(replace(module, template=f"{module.counter}.parameters_grad.%d"), entry)

    def allocate_name(self, counter: str, template: str) -> Name:
        calls = self.passes[self.phase].calls
        calls[counter] += 1
        return Name(counter, self.phase, calls[counter] - 1, template)

    def record_parent(self, name: Name) -> None:
        self.passes[self.phase].parents.append((name, self.open_modules[-1] if self.open_modules else None))

    def record_entry(self, name: Name, entry: Entry) -> None:
        self.passes[self.phase].entries.append((name, JsonTemplate().add_value(entry, 2)))

    def build_stack(self, callee: str) -> tuple[str, ...]:
        """Returns synthetic frames, innermost first: one file per module class, and one line per callee."""
        frames: list[str] = []
        for module in reversed(self.open_modules):
            kind = module.counter.rpartition(".")[2]
            frames += [format_frame(f"/opt/model/{kind}.py", 10 + zlib.crc32(callee.encode()) % 300), *DISPATCH]
            callee = kind
        return (
            *frames,
            format_frame(SCHEDULER, 100 * self.phase.value, "run_step"),
            format_frame("/opt/train.py", 42, "main"),
        )

    def write(
        self, directories: Sequence[Path], micro_batches: int, later_stages: int, task: str = "statistics"
    ) -> None:
        """Writes a dump into each tensor-parallel rank's directory."""
        order = schedule_1f1b(micro_batches, later_stages)
        names = Numbering(self.passes, order)
        entries: dict[Phase, Column] = {}
        parents: dict[Phase, Column] = {}
        for phase, calls in self.passes.items():
            batches = 1 if phase is Phase.FINISH else micro_batches
            micro_step = make_column(map(str, range(micro_batches - batches, micro_batches)), (-1, 1))
            dump, construct = JsonTemplate(), JsonTemplate()
            for name, entry in calls.entries:
                dump.add_member(names[name], entry, 2)
            for name, parent in calls.parents:
                construct.add_member(
                    names[name], JsonTemplate().add_value([names[parent] if parent else None, micro_step], 1), 1
                )
            entries[phase], parents[phase] = (
                dump.build_table(batches, len(directories)),
                construct.build_table(batches, 1),
            )

        def iterate_in_schedule_order(tables: dict[Phase, Column], rank: int) -> Iterator[str]:
            return ("".join(tables[phase][batch, rank].tolist()) for phase, batch in order)

        tree = [f',\n "megatron_micro_step_number": {micro_batches - 1}', *iterate_in_schedule_order(parents, 0)]
        stacks = format_stack_file(
            {frames: [text for name in group for text in names[name].flat] for frames, group in self.stacks.items()}
        )
        for rank, directory in enumerate(directories):
            write_rank(directory, iterate_in_schedule_order(entries, rank), iter(tree), stacks, task)


class Numbering(dict[Name, Column]):
    """Maps each Name to its quoted, numbered text for every micro-batch."""

    def __init__(self, passes: dict[Phase, Pass], order: Sequence[tuple[Phase, int]]) -> None:
        super().__init__()
        self.passes = passes
        phase_mask = np.array([[phase is other for other in Phase] for phase, _ in order], dtype=int)
        before = phase_mask.cumsum(axis=0) - phase_mask
        self.passes_before = {phase: before[phase_mask[:, index] == 1] for index, phase in enumerate(Phase)}

    def __missing__(self, name: Name) -> Column:
        calls = [self.passes[phase].calls[name.counter] for phase in Phase]
        numbers = self.passes_before[name.phase] @ calls + name.index
        template = f'"{name.template}"'
        self[name] = make_column((template % number for number in numbers.tolist()), (-1, 1))
        return self[name]
