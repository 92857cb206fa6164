"""Benchmarks `compare` on one job that was recorded in both of the recorder's formats. Requires PyTorch."""

import sys
from pathlib import Path

from .inputs import SCRIPTS, check_call, get_size_mb
from .runner import Runner


def record_runs(bench: Runner, version: int, package_directory: Path) -> list[Path]:
    """Returns the cached target and golden run of the rankdiff_record in `package_directory`."""
    script = Path(__file__).with_name("pipeline_step.py")
    directory = bench.inputs.get_cached(
        f"pipeline_step-format_{version}",
        lambda path: check_call(["env", f"PYTHONPATH={package_directory}", sys.executable, "-B", script, path]),
    )
    return [directory / "target", directory / "golden"]


def benchmark_formats(bench: Runner) -> None:
    """two traces of 32 layers, tp 2, pp 2 and 8 micro-batches; with --format-1-release, against that format"""
    runs = record_runs(bench, 2, SCRIPTS.parent / "src/python")
    release = bench.format_1_release
    old_runs = record_runs(bench, 1, release / "scripts") if release else []
    with bench.run_case("one step with AdamW", *runs, *old_runs):
        commands = {}
        if release:
            commands["format 1"] = bench.make_job_command(old_runs)
            commands["format 1, by its own release"] = [release / "build/rankdiff", *commands["format 1"][1:]]
        commands["format 2"] = bench.make_job_command(runs)
        *old_measurements, measurement = bench.measure_interleaved(commands)
        bench.assert_equal("the verdict", bench.read_summary()["verdict"], "same")
        bench.report_metric("size of one run", get_size_mb(runs[0]), "MB")
        if release:
            imported, released = (each.seconds / measurement.seconds for each in old_measurements)
            bench.report_metric("speed against format 1", imported, "x")
            bench.report_metric("speed against format 1 and its release", released, "x", at_least=3)
            bench.report_metric("size against format 1", get_size_mb(*runs) / get_size_mb(*old_runs), "x", at_most=1)
