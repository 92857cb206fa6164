"""Times commands, and prints each measurement next to its target."""

import json
import shlex
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .inputs import Inputs, get_size_mb, warm_page_cache
from .measure import BenchmarkError, Command, Measurement, measure_command, measure_with_limits

LABEL_WIDTH = 46
SLOW_ROUND_SECONDS = 20  # repetition stops after two rounds that are slower than this


def print_measurement(label: str, measurement: Measurement) -> None:
    seconds, cores, peak_mb = measurement.seconds, measurement.cores, measurement.peak_mb
    print(f"  {label:<{LABEL_WIDTH}}{seconds:9.3f} s {cores:5.2f} cores {peak_mb:6.0f} MB")


@dataclass
class Runner:
    program: Path
    inputs: Inputs
    output_directory: Path
    repeats: int
    peer_runs: str
    peer_seconds: float
    peer_mb: float
    verbose: bool
    format_1_release: Path | None
    outcomes: Counter[str] = field(default_factory=Counter)

    @property
    def result(self) -> Path:
        return self.output_directory / "result.h5"

    def read_summary(self) -> Any:
        return json.loads((self.output_directory / "summary.json").read_text())

    def make_command(self, *arguments: str | Path, processes: int = 0) -> Command:
        launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", str(processes)] if processes else []
        return [*launcher, self.program, *arguments]

    def make_job_command(self, runs: Sequence[Path], *options: str, processes: int = 0) -> Command:
        """Returns the command for `compare` of two runs, or for `merge` of one."""
        files: Command = ["-o", self.result, "--summary", self.output_directory / "summary.json"]
        subcommand = "compare" if len(runs) == 2 else "merge"
        return self.make_command(subcommand, *runs, *files, "--exit-zero", "--quiet", *options, processes=processes)

    @contextmanager
    def run_case(self, title: str, *inputs: Path) -> Iterator[None]:
        """Loads `inputs` into the page cache. A failure inside the context ends only this case."""
        print(f"\n{title}" + (f" ({get_size_mb(*inputs):,.0f} MB)" if inputs else ""))
        warm_page_cache(inputs)
        with self.catch_failure():
            yield

    @contextmanager
    def catch_failure(self) -> Iterator[None]:
        try:
            yield
        except BenchmarkError as failure:
            self.outcomes["failed"] += 1
            print(f"  FAILED, {failure}")

    def run(self, command: Command) -> Measurement:
        """Empties the output directory first, so that the time excludes deleting earlier outputs."""
        shutil.rmtree(self.output_directory, ignore_errors=True)
        self.output_directory.mkdir()
        return measure_command(command)

    def measure_interleaved(self, commands: Mapping[str, Command]) -> list[Measurement]:
        """Returns each command's best time and highest peak memory.

        The commands are interleaved, so that noise affects all alike. The last command's outputs are kept.
        """
        rounds: list[list[Measurement]] = []
        while len(rounds) < self.repeats:
            rounds.append([self.run(command) for command in commands.values()])
            if (
                sum(
                    sum(measurement.seconds for measurement in measurements) > SLOW_ROUND_SECONDS
                    for measurements in rounds
                )
                == 2
            ):
                break
        actual = []
        for (label, command), measurements in zip(commands.items(), zip(*rounds)):
            best = min(measurements, key=lambda measurement: float(measurement.seconds))
            actual.append(
                Measurement(best.seconds, best.cpu_seconds, max(measurement.peak_mb for measurement in measurements))
            )
            print_measurement(label, actual[-1])
            if self.verbose:
                print(f"    $ {shlex.join(map(str, command[:24]))}{' ...' * (len(command) > 24)}")
        return actual

    def report_metric(
        self, label: str, value: float, unit: str, at_most: float | None = None, at_least: float | None = None
    ) -> None:
        line = f"    {label:<{LABEL_WIDTH - 2}}{value:9.2f} {unit:<6}"
        if at_most is not None:
            line += self.record_outcome(f"at most {at_most:.4g}", value <= at_most)
        if at_least is not None:
            line += self.record_outcome(f"at least {at_least:.4g}", value >= at_least)
        print(line.rstrip())

    def record_outcome(self, target: str, is_met: bool) -> str:
        self.outcomes["met" if is_met else "missed"] += 1
        return f" {target}: {'met' if is_met else 'MISSED'}"

    def assert_equal(self, description: str, actual: object, expected: object) -> None:
        """Fails the case if its result is wrong, because the timing is then meaningless."""
        if actual != expected:
            raise BenchmarkError(f"{description} is {actual}, expected {expected}")

    def compare_with_msprobe(
        self, measured: Measurement, flags: Command, is_cheap: bool = False, at_least: float | None = None
    ) -> None:
        """Runs `msprobe graph_visualize` once, under the time and memory limits."""
        if not shutil.which("msprobe") or self.peer_runs not in (["all", "cheap"] if is_cheap else ["all"]):
            return
        label = "msprobe (memory of all its processes)"
        with tempfile.TemporaryDirectory(dir=self.output_directory) as directory:
            try:
                command: Command = ["msprobe", "graph_visualize", *flags, "-o", directory]
                measurement = measure_with_limits(command, self.peer_seconds, self.peer_mb, interval=0.1)
            except BenchmarkError as failure:
                print(f"  {label:<{LABEL_WIDTH}}{failure}")
                return
        print_measurement(label, measurement)
        self.report_metric("speed against msprobe", measurement.seconds / measured.seconds, "x", at_least=at_least)
