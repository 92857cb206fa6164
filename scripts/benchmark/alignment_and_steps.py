"""Times `compare` on runs without common module names, and on runs with many steps."""

import re
import shutil
from pathlib import Path

from .runner import Runner
from .statistics_dumps import compare_with_parse_floor

MODULE = re.compile(r'(?<="Module\.)[^"]*?(?=\.(?:forward|backward|parameters_grad))')


def get_renamed_copy(bench: Runner, run: Path) -> Path:
    """Returns a copy of `run` in which every module and class name is reversed."""

    def reverse_names(match: re.Match[str]) -> str:
        return ".".join(word if word.isdigit() else word[::-1] for word in match[0].split("."))

    def write(path: Path) -> None:
        for file in Path(shutil.copytree(run, path)).rglob("*.json"):
            file.write_text(MODULE.sub(reverse_names, file.read_text()))

    return bench.inputs.get_cached(f"renamed-{run.name}", write)


def benchmark_no_names(bench: Runner) -> None:
    """pairing without common names, relative to pairing by name, at 80 and 320 layers"""
    seconds = []
    for layers in 80, 320:
        target, golden = (bench.inputs.generate("run", layers=layers, micro_batches=2, tp=tp) for tp in (2, 1))
        renamed_golden = get_renamed_copy(bench, golden)
        with bench.run_case(f"{layers} layers", target, golden, renamed_golden):
            named, guessed = bench.measure_interleaved(
                {
                    "by name": bench.make_job_command([target, golden]),
                    "no name": bench.make_job_command([target, renamed_golden]),
                }
            )
            bench.assert_equal("the verdict", bench.read_summary()["verdict"], "same")
            bench.report_metric("time relative to pairing by name", guessed.seconds / named.seconds, "x", at_most=2)
            seconds.append(guessed.seconds / layers)
            bench.report_metric("time per layer relative to 80 layers", seconds[-1] / seconds[0], "x", at_most=1.2)


def benchmark_steps(bench: Runner) -> None:
    """jobs of 10 and 200 steps: compare, --exact, and show --drift"""
    for count in 10, 200:
        run = bench.inputs.generate("run", layers=4, micro_batches=2, steps=count)
        with bench.run_case(f"{count} steps", run):
            measured = compare_with_parse_floor(bench, [run, run])
            result = shutil.copy(bench.result, bench.inputs.scratch / "steps.h5")
            exact, drift = bench.measure_interleaved(
                {
                    "--exact": bench.make_job_command([run, run], "--exact"),
                    "show --drift": bench.make_command("show", result, "--drift"),
                }
            )
            bench.report_metric("--exact against the comparison", exact.seconds / measured.seconds, "x")
            bench.report_metric("--drift against the comparison", drift.seconds / measured.seconds, "x")
