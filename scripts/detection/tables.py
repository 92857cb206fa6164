"""Formats the outcomes of trials as Markdown tables, with a column for each precision."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from .jobs import FAULT_SIZES, Precision
from .trials import SENSITIVITY_KEYS, Trial

CellFormatter = Callable[[Sequence[Trial]], str]


def format_rate(trials: Sequence[Trial], predicate: Callable[[Trial], bool] = lambda trial: trial.is_correct) -> str:
    count = sum(map(predicate, trials))
    return f"{count / len(trials):.0%} ({count}/{len(trials)})"


def format_median_size(trials: Sequence[Trial]) -> str:
    return f"{100 * statistics.median(trial.fault.size for trial in trials if trial.fault):.3g}%"


def format_header(title: str) -> str:
    return f"| {' | '.join([title, *Precision])} |\n{'|---' * (len(Precision) + 1)}|"


def format_row(label: str, trials: Sequence[Trial], format_cell: CellFormatter = format_rate) -> str:
    columns = ([trial for trial in trials if trial.job.precision is precision] for precision in Precision)
    return f"| {' | '.join([label, *(format_cell(column) if column else '-' for column in columns)])} |"


def format_verdict_row(trials: Sequence[Trial], verdict: str) -> str:
    return format_row(f"`{verdict}`", trials, partial(format_rate, predicate=lambda t: t.comparison.verdict == verdict))


def format_tables(trials: Sequence[Trial]) -> Iterator[str]:
    """Yields the lines of the tables of false alarms, of detection, of misses and of the stated sensitivity."""
    healthy = [trial for trial in trials if trial.fault is None]
    faulty = [trial for trial in trials if trial.fault and not trial.has_stated_size]
    yield format_header("Verdict on healthy pairs")
    for verdict in sorted({"same", "diverged", *(trial.comparison.verdict for trial in healthy)}, reverse=True):
        yield format_verdict_row(healthy, verdict)
    yield "\n" + format_header("Faults found at their module")
    for kind, sizes in FAULT_SIZES.items():
        for size in sizes:
            selected = [each for each in faulty if each.fault and (each.fault.kind, each.fault.size) == (kind, size)]
            yield format_row(f"{kind.capitalize()}, {100 * size:g}%", selected)
    missed = [trial for trial in faulty if not trial.is_correct]
    if missed:
        yield "\n" + format_header("Verdict on the other faults")
        for verdict in sorted({trial.comparison.verdict for trial in missed}, reverse=True):
            yield format_verdict_row(missed, verdict)
    yield "\n" + format_header("Stated sensitivity")
    for kind in SENSITIVITY_KEYS:
        selected = [trial for trial in trials if trial.has_stated_size and trial.fault and trial.fault.kind is kind]
        yield format_row(f"{kind.capitalize()}: median", selected, format_median_size)
        yield format_row(f"{kind.capitalize()}: found", selected)
