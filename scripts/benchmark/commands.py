"""Times the comparison of saved tensors, `shapes`, and the commands that read a result."""

import math
from pathlib import Path

from .inputs import SCRIPTS, get_size_mb, make_read_floor_command
from .measure import Command, measure_with_limits
from .runner import Runner
from .statistics_dumps import get_large_pair, get_recorded_runs


def benchmark_tensor_dumps(bench: Runner) -> None:
    """compare on 20 MB and 1.5 GB of saved tensors, whole and sharded, against the read floor"""
    for dtype in "float32", "bfloat16":
        small = [bench.inputs.generate("tensors", megabytes=10, dtype=dtype, noise=noise) for noise in (1, 0)]
        with bench.run_case(f"{dtype}, a few tensors", *small):
            floor, measured = bench.measure_interleaved(
                {"read floor": make_read_floor_command(*small), "rankdiff": bench.make_job_command(small)}
            )
            bench.assert_equal("the verdict", bench.read_summary()["verdict"], "same")
            bench.report_metric("time against the floor", measured.seconds / floor.seconds, "x")
        golden = bench.inputs.generate("tensors", megabytes=750, dtype=dtype)
        for tp, at_most in (1, 2), (4, 3):
            target = bench.inputs.generate("tensors", megabytes=750, dtype=dtype, tp=tp, noise=1)
            variant = f"{tp} shards along the last dimension" if tp > 1 else "whole"
            with bench.run_case(f"{dtype}, {variant}", target, golden):
                job = bench.make_job_command([target, golden], "--tp", str(tp), "1")
                floor, measured = bench.measure_interleaved(
                    {"read floor": make_read_floor_command(target, golden), "rankdiff": job}
                )
                summary = bench.read_summary()
                bench.assert_equal("the verdict", summary["verdict"], "same")
                bench.assert_equal("the tensor count", summary["tensors"]["compared"], len(list(golden.rglob("*.pt"))))
                bench.report_metric("time against the floor", measured.seconds / floor.seconds, "x", at_most)
                private_mb = measure_with_limits(job, math.inf, math.inf, interval=0.002).peak_mb
                bench.report_metric("private memory", private_mb, "MB", at_most=500)
                if tp == 1:
                    bench.compare_with_msprobe(measured, ["-tp", target, "-gp", golden], at_least=50)


def benchmark_tensor(bench: Runner) -> None:
    """rankdiff tensor against the read floor, and the same report in NumPy"""
    for power, at_most, at_least in (12, None, None), (26, 8, 15):
        files = [bench.inputs.generate("array", elements=1 << power, noise=noise) for noise in (1, 0)]
        with bench.run_case(f"2^{power} elements of fp32", *files):
            numpy: Command = [bench.inputs.python, SCRIPTS / "numpy_error_report.py", *files]
            floor, numpy_measured, measured = bench.measure_interleaved(
                {
                    "read floor": make_read_floor_command(*files),
                    "NumPy": numpy,
                    "rankdiff": bench.make_command("tensor", *files),
                }
            )
            bench.report_metric("time against the floor", measured.seconds / floor.seconds, "x", at_most)
            bench.report_metric(
                "speed against NumPy", numpy_measured.seconds / measured.seconds, "x", at_least=at_least
            )


def benchmark_shapes(bench: Runner) -> None:
    """shapes on tables of up to a million rows, and on runs"""
    for rows, at_most in (100, None), (1_000_000, 2):
        table = bench.inputs.get_shape_table(rows)
        with bench.run_case(f"a table of {rows:,} rows", table):
            (measured,) = bench.measure_interleaved({"shapes --table": bench.make_command("shapes", "--table", table)})
            if at_most:
                bench.report_metric("time", measured.seconds, "s", at_most)
    for names in ("gpt_1", "gpt_tp2"), ("large_1", "large_tp2_pp4", "large_tp4_pp2"):
        runs = get_recorded_runs(bench, *names)
        with bench.run_case(", ".join(names), *runs):
            command = bench.make_command("shapes", *runs, "--predict", "tp=8")
            floor, measured = bench.measure_interleaved(
                {"parse floor": bench.inputs.make_parse_floor_command(*runs), "shapes --predict": command}
            )
            bench.report_metric("time against the floor", measured.seconds / floor.seconds, "x")


def get_run_pairs(bench: Runner) -> dict[str, list[Path]]:
    return {"small": get_recorded_runs(bench, "gpt_tp2_pp2", "gpt_1"), "large": get_large_pair(bench)}


def create_result(bench: Runner, runs: list[Path]) -> Path:
    """Returns a result file outside the output directory, which is emptied before each command."""
    bench.run(bench.make_job_command(runs))
    return bench.result.replace(bench.output_directory.with_name("kept.h5"))


def benchmark_export(bench: Runner) -> None:
    """each export of a small and a large result"""
    for size, runs in get_run_pairs(bench).items():
        with bench.run_case(f"the result of the {size} pair"):
            result = create_result(bench, runs)
            for variant in "html", "csv", "vis-db", "dump":
                output = bench.output_directory / variant
                with bench.catch_failure():
                    command = bench.make_command("export", result, f"--{variant}", output)
                    (measured,) = bench.measure_interleaved({f"export --{variant}": command})
                    if size == "large" and variant in ("html", "csv"):
                        bench.report_metric("time", measured.seconds, "s", at_most=2)
                    bench.report_metric(
                        "size", get_size_mb(output), "MB", 15 if (size, variant) == ("large", "html") else None
                    )


def benchmark_show(bench: Runner) -> None:
    """show, of the summary and of one node"""
    node = "Module.0.module.decoder.layers.1.mlp.MLP.forward.0"
    for size, runs in get_run_pairs(bench).items():
        with bench.run_case(f"the result of the {size} pair"):
            result = create_result(bench, runs)
            command = bench.make_command("show", result)
            bench.measure_interleaved({"show": command, "show NODE": [*command, node]})


def benchmark_graph_visualize(bench: Runner) -> None:
    """msprobe's own command line, on a run against itself"""
    for name, at_most in ("gpt_tp2_pp2", None), ("large_tp2_pp4", 6):
        (run,) = get_recorded_runs(bench, name)
        with bench.run_case(f"{name} : itself", run, run):
            flags: Command = ["-tp", run, "-gp", run]
            (measured,) = bench.measure_interleaved(
                {"rankdiff": bench.make_command("graph_visualize", *flags, "-o", bench.output_directory)}
            )
            if at_most:
                bench.report_metric("time", measured.seconds, "s", at_most)
            bench.compare_with_msprobe(measured, flags, is_cheap=not at_most)
