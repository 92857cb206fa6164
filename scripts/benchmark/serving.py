"""Times `compare` of an inference engine and a trainer, with saved tensors."""

from pathlib import Path
from subprocess import check_call

from .inputs import SCRIPTS, get_size_mb
from .runner import Runner


def generate_serving_pair(bench: Runner, rows: int, steps: int) -> Path:
    command = [bench.inputs.python, "-B", str(SCRIPTS / "synthetic/serving.py"), str(rows), str(steps)]

    def write(path: Path) -> None:
        check_call([*command, path])

    return bench.inputs.get_cached(f"serving-{rows}-{steps}", write)


def benchmark_tokens(bench: Runner) -> None:
    """an engine against a trainer, paired by token ids, with 16 and 256 decode steps"""
    for rows, steps in (4, 16), (64, 256):
        runs = [generate_serving_pair(bench, rows, steps) / name for name in ("engine", "trainer")]
        with bench.run_case(f"{rows} rows, {steps} decode steps", *runs):
            (measured,) = bench.measure_interleaved({"rankdiff": bench.make_job_command(runs)})
            bench.assert_equal("the verdict", bench.read_summary()["verdict"], "same")
            bench.report_metric("input read", get_size_mb(*runs) / measured.seconds, "MB/s")
