"""Times `compare` and `merge` on statistics dumps, from a few megabytes to a thousand ranks."""

import re
from collections.abc import Sequence
from pathlib import Path

from .inputs import RECORDED_RUNS, get_size_mb
from .measure import Command, Measurement
from .runner import Runner

FAULT_LAYER, FAULT_RANK = 21, 709
MAX_MEMORY_GROWTH = 1.25  # the maximum growth of peak memory for eight times the input


def get_recorded_runs(bench: Runner, *names: str) -> list[Path]:
    return [bench.inputs.get_recorded_run(name) for name in names]


def get_large_pair(bench: Runner) -> list[Path]:
    return get_recorded_runs(bench, "large_tp4_pp2", "large_1")


def make_msprobe_flags(bench: Runner, target: str, golden: str) -> Command:
    tp, pp = ([RECORDED_RUNS[name].get(axis, 1) for name in (target, golden)] for axis in ("tp", "pp"))
    sizes = ["--rank_size", tp[0] * pp[0], tp[1] * pp[1], "--tp", *tp, "--pp", *pp]
    return [
        "-tp",
        bench.inputs.get_recorded_run(target),
        "-gp",
        bench.inputs.get_recorded_run(golden),
        *map(str, sizes),
    ]


def compare_with_parse_floor(
    bench: Runner, runs: Sequence[Path], at_most: float | None = None, verdict: str = "same"
) -> Measurement:
    floor, measured = bench.measure_interleaved(
        {"parse floor": bench.inputs.make_parse_floor_command(*runs), "rankdiff": bench.make_job_command(runs)}
    )
    bench.assert_equal("the verdict", bench.read_summary()["verdict"], verdict)
    bench.report_metric("time against the floor", measured.seconds / floor.seconds, "x", at_most)
    return measured


def report_result_size(bench: Runner, runs: Sequence[Path]) -> None:
    bench.report_metric(
        "result's size against the input's", get_size_mb(bench.result) / get_size_mb(*runs), "x", at_most=0.2
    )


def measure_phases(bench: Runner, runs: Sequence[Path], *process_counts: int) -> list[dict[str, float]]:
    """Returns the `--timings` of each process count, with one thread per process. They exclude start-up."""
    jobs = [bench.make_job_command(runs, "--threads", "1", "--timings", processes=count) for count in process_counts]
    rounds = [[bench.run(job).log for job in jobs] for _ in range(bench.repeats)]
    found = []
    for count, logs in zip(process_counts, zip(*rounds)):
        tables = [{name: float(time) for name, time in re.findall(r"^(\w+) +([\d.]+)", log, re.M)} for log in logs]
        found.append(min(tables, key=lambda table: table["total"]))
        lines = ", ".join(f"{name} {time:.3f}" for name, time in found[-1].items() if time > 0)
        print(f"  {f'mpirun -np {count}' if count else 'one thread'}: {lines} s")
    return found


def report_serial_fraction(bench: Runner, runs: Sequence[Path], at_most: float | None = None) -> float:
    (seconds,) = measure_phases(bench, runs, 0)
    fraction = 100 * seconds["serial"] / seconds["total"]
    bench.report_metric("serial fraction of one thread's time", fraction, "%", at_most)
    return fraction


def benchmark_corpus(bench: Runner) -> None:
    """compare on the recorded pairs, against the parse floor and msprobe; serial fraction; result size"""
    names = "gpt_tp2_pp2", "gpt_1"
    with bench.run_case(" : ".join(names), *get_recorded_runs(bench, *names)):
        measured = compare_with_parse_floor(bench, get_recorded_runs(bench, *names))
        bench.report_metric("time", measured.seconds, "s", at_most=0.1)
        report_serial_fraction(bench, get_recorded_runs(bench, *names))
        bench.compare_with_msprobe(measured, make_msprobe_flags(bench, *names), is_cheap=True)
    names = "deep_bf16_tp4_pp2", "deep_bf16_1"
    with bench.run_case(" : ".join(names), *get_recorded_runs(bench, *names)):
        measured = compare_with_parse_floor(bench, get_recorded_runs(bench, *names), at_most=2)
        report_result_size(bench, get_recorded_runs(bench, *names))
        bench.compare_with_msprobe(measured, make_msprobe_flags(bench, *names), is_cheap=True, at_least=100)
    for names, floors in (("large_tp4_pp2", "large_1"), 1.2), (("large_tp4_pp2", "large_tp2_pp4"), 2.5):
        with bench.run_case(" : ".join(names), *get_recorded_runs(bench, *names)):
            measured = compare_with_parse_floor(bench, get_recorded_runs(bench, *names), at_most=floors)
            report_serial_fraction(bench, get_recorded_runs(bench, *names), at_most=2)
            bench.report_metric("peak memory", measured.peak_mb, "MB", at_most=400)
            report_result_size(bench, get_recorded_runs(bench, *names))
            bench.compare_with_msprobe(measured, make_msprobe_flags(bench, *names))


def benchmark_merge(bench: Runner) -> None:
    """merge of a small and a large run"""
    for name in "gpt_tp2_pp2", "large_tp4_pp2":
        with bench.run_case(name, *get_recorded_runs(bench, name)):
            compare_with_parse_floor(bench, get_recorded_runs(bench, name))


def benchmark_launcher(bench: Runner) -> None:
    """the overhead of mpirun -np 2 on the large pair"""
    runs = get_large_pair(bench)
    with bench.run_case("large_tp4_pp2 : large_1", *runs):
        alone, launched = bench.measure_interleaved(
            {"alone": bench.make_job_command(runs), "mpirun -np 2": bench.make_job_command(runs, processes=2)}
        )
        bench.report_metric("extra time", launched.seconds - alone.seconds, "s", at_most=0.6)


def benchmark_processes(bench: Runner) -> None:
    """two processes against one, one thread each, on 2 GB and on a single rank"""

    def measure_speedup(title: str, runs: Sequence[Path], at_least: float | None = None) -> None:
        with bench.run_case(title, *runs):
            one, two = measure_phases(bench, runs, 1, 2)
            bench.assert_equal("the verdict", bench.read_summary()["verdict"], "same")
            bench.report_metric("speed of two against one", one["total"] / two["total"], "x", at_least=at_least)

    for dp in 1, 8:
        model = {"layers": 32, "micro_batches": 136, "dp": dp}
        runs = [bench.inputs.generate("run", tp=4, pp=2, **model), bench.inputs.generate("run", **model)]
        measure_speedup(f"tp 4, pp 2, dp {dp} : dp {dp}", runs, at_least=1.8)
    measure_speedup("merge of one small rank", get_recorded_runs(bench, "deep_bf16_1"))
    measure_speedup("merge of one large rank", [bench.inputs.generate("run", layers=32, micro_batches=136, dp=1)])


def benchmark_ranks(bench: Runner) -> None:
    """1,024 ranks (tp 8, pp 8, dp 16; over 5 GB) with an injected fault"""
    model = {"layers": 32, "micro_batches": 208}
    fault = f"replica_drift:{FAULT_LAYER}:{FAULT_RANK}"
    target, reference = bench.inputs.generate("run", tp=8, pp=8, dp=16, fault=fault, **model), get_large_pair(bench)
    for dp in 16, 1:
        runs = [target, bench.inputs.generate("run", dp=dp, **model)]
        with bench.run_case(f"tp 8, pp 8, dp 16 : dp {dp}", *runs):
            large, floor, launched, alone = bench.measure_interleaved(
                {
                    "the large pair": bench.make_job_command(reference),
                    "parse floor": bench.inputs.make_parse_floor_command(*runs),
                    "mpirun -np 2": bench.make_job_command(runs, processes=2),
                    "alone": bench.make_job_command(runs),
                }
            )
            found = bench.read_summary()["first_divergence"] or {}
            expected = f"decoder.layers.{FAULT_LAYER}.pre_mlp_layernorm", [FAULT_RANK]
            bench.assert_equal("the first divergence", (found.get("module"), found.get("ranks")), expected)
            bench.report_metric("time against the floor", alone.seconds / floor.seconds, "x")
            per_byte = (alone.seconds / get_size_mb(*runs)) / (large.seconds / get_size_mb(*reference))
            bench.report_metric("time per byte against the large pair's", per_byte, "x", at_most=1.3)
            bench.report_metric("peak memory of a process", max(alone.peak_mb, launched.peak_mb), "MB", at_most=1000)
            report_result_size(bench, runs)
            report_serial_fraction(bench, runs, at_most=report_serial_fraction(bench, reference))


def benchmark_memory(bench: Runner) -> None:
    """peak memory with eight times the replicas, and eight times the steps"""

    def generate_pair(dp: int, steps: int) -> list[Path]:
        model = {"layers": 16, "micro_batches": 8 * dp, "dp": dp, "steps": steps}
        return [bench.inputs.generate("run", tp=2, pp=2, **model), bench.inputs.generate("run", **model)]

    base = generate_pair(dp=4, steps=1)
    for label, runs in {"dp 32": generate_pair(dp=32, steps=1), "8 steps": generate_pair(dp=4, steps=8)}.items():
        with bench.run_case(f"tp 2, pp 2 : unsplit, {label}", *runs):
            small, large = bench.measure_interleaved(
                {"dp 4, 1 step": bench.make_job_command(base), label: bench.make_job_command(runs)}
            )
            bench.assert_equal("the verdict", bench.read_summary()["verdict"], "same")
            bench.report_metric("growth of peak memory", large.peak_mb / small.peak_mb, "x", at_most=MAX_MEMORY_GROWTH)


def benchmark_big_file(bench: Runner) -> None:
    """one rank with a 2 GB dump.json"""
    run = bench.inputs.generate("run", layers=64, micro_batches=400)
    size = get_size_mb(run / "step0" / "rank0" / "dump.json")
    for title, runs in {"merge": [run], "compare with itself": [run, run]}.items():
        with bench.run_case(f"{title}, a dump.json of {size:,.0f} MB", *runs):
            (measured,) = bench.measure_interleaved({"rankdiff": bench.make_job_command(runs)})
            bench.assert_equal("the verdict", bench.read_summary()["verdict"], "same")
            bench.report_metric("cores busy", measured.cores, "", at_least=1.7)
            bench.report_metric(
                "peak memory against dump.json's size", measured.peak_mb / size / len(runs), "x", at_most=1
            )


def benchmark_flat(bench: Runner) -> None:
    """one module with 500,000 calls, a fifth of them unmatched, against a tenth as many"""

    def generate_pair(calls: int) -> list[Path]:
        return [bench.inputs.generate("flat", calls=calls, missing=fraction) for fraction in (0.2, 0)]

    few, many = generate_pair(50_000), generate_pair(500_000)
    with bench.run_case("500,000 calls", *many):
        small, large = bench.measure_interleaved(
            {"50,000 calls": bench.make_job_command(few), "500,000 calls": bench.make_job_command(many)}
        )
        summary = bench.read_summary()
        bench.assert_equal("the verdict", summary["verdict"], "same")
        bench.report_metric("time per call, against 50,000 calls", large.seconds / small.seconds / 10, "x", at_most=1.5)
        bench.report_metric("fraction of the common calls that pass", summary["nodes"]["pass"] / 400_001, "")
