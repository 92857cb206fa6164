"""Times `compare` on compressed dumps, and with a config of many rules."""

import json
import shutil
from pathlib import Path

from .commands import get_run_pairs
from .inputs import check_call, get_size_mb, list_files
from .runner import Runner

COMPRESSORS = {"gzip": ["gzip"], "zstd": ["zstd", "--quiet", "--rm"]}
CHILDREN = ["input_layernorm", "self_attention", "self_attention.linear_qkv", "mlp", "mlp.linear_fc2"]


def get_compressed_copy(bench: Runner, run: Path, program: str) -> Path:
    def create(copy: Path) -> None:
        shutil.copytree(run, copy)
        check_call([*COMPRESSORS[program], *list_files([copy], "*.json")])

    return bench.inputs.get_cached(f"{run.name}-{program}", create)


def benchmark_compressed(bench: Runner) -> None:
    """compare on dumps in gzip and Zstandard files, against the plain ones"""
    for size, runs in get_run_pairs(bench).items():
        for program in COMPRESSORS:
            copies = [get_compressed_copy(bench, run, program) for run in runs]
            with bench.run_case(f"the {size} pair, plain and after {program}", *runs, *copies):
                plain, measured = bench.measure_interleaved(
                    {"plain": bench.make_job_command(runs), program: bench.make_job_command(copies)}
                )
                bench.assert_equal("the verdict", bench.read_summary()["verdict"], "same")
                bench.report_metric("size against the plain files", get_size_mb(*copies) / get_size_mb(*runs), "x")
                bench.report_metric("time against the plain files", measured.seconds / plain.seconds, "x")


def get_rules_config(bench: Runner, count: int) -> Path:
    """Returns a config with equal numbers of tolerances by path, tolerances by pattern, and ignore rules."""
    paths = [f"layers.{i // len(CHILDREN)}.{CHILDREN[i % len(CHILDREN)]}" for i in range(count // 3)]
    config = {
        "tolerances": [{"module": f"decoder.{path}", "slot": "output.*", "relative": 1e-3} for path in paths]
        + [{"module": f"*.{path}.*", "slot": "parameters_grad.*", "relative": 1e-3} for path in paths],
        "ignore": [{"call": f"Custom.fused_{i}", "slot": "output.1"} for i in range(count // 3)],
    }

    def write(path: Path) -> None:
        path.write_text(json.dumps(config))

    return bench.inputs.get_cached(f"rules-{count}.json", write)


def benchmark_rules(bench: Runner) -> None:
    """compare with 3,000 rules in a config, against none"""
    config = get_rules_config(bench, 3000)
    for size, runs in get_run_pairs(bench).items():
        with bench.run_case(f"the {size} pair", *runs):
            plain, measured = bench.measure_interleaved(
                {
                    "no rules": bench.make_job_command(runs),
                    "rules": bench.make_job_command(runs, "--config", str(config)),
                }
            )
            bench.assert_equal("the verdict", bench.read_summary()["verdict"], "same")
            bench.report_metric(
                "time against no rules", measured.seconds / plain.seconds, "x", 1.1 if size == "large" else None
            )
