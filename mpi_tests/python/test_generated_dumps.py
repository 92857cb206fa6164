"""rankdiff on runs from scripts/generate_dumps.py, whose layouts and faults are known by construction."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

GENERATOR = Path(__file__).parents[2] / "scripts" / "generate_dumps.py"
MODEL = {"layers": 4, "heads": 12, "micro_batches": 6}


def generate_dump(form, output, **options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    subprocess.run([sys.executable, "-B", GENERATOR, form, output, *flags], check=True)
    return output


def compare_runs(target, golden, result, *options, processes=0):
    launcher = ["mpirun", "--oversubscribe", "--allow-run-as-root", "-np", str(processes)] if processes else []
    summary = result.with_suffix(".json")
    command = [os.environ["RANKDIFF"], "compare", target, golden, "-o", result, "--summary", summary, "--exit-zero"]
    subprocess.run([*launcher, *command, *options], check=True, stdin=subprocess.DEVNULL, timeout=120)
    return json.loads(summary.read_text())


def make_random_layout(rng, min_tp=1):
    return {"tp": rng.randint(min_tp, 4), "pp": rng.randint(1, 4), "dp": rng.randint(1, 3)}


def read_datasets(path):
    found = {}

    def visit(name, item):
        if isinstance(item, h5py.Dataset):
            values = np.asarray(item[()])
            found[name] = (item.dtype, item.shape, values.tolist() if values.dtype == object else values.tobytes())

    with h5py.File(path) as file:
        file.visititems(visit)
    return found


def test_files_are_printed_as_msprobe_prints_them(tmp_path):
    files = list(generate_dump("run", tmp_path / "run", tp=2, pp=2, dp=2, layers=2, fault="nan:0:1").rglob("*.json"))
    assert len(files) == 8 * 3
    for file in files:
        text = file.read_text()
        assert json.dumps(json.loads(text), indent=1) == text


@pytest.mark.parametrize("seed", range(5))
def test_any_two_layouts_are_inferred_and_agree(tmp_path, seed):
    rng = random.Random(seed)
    layouts = {"target": make_random_layout(rng), "golden": make_random_layout(rng)}
    steps = rng.randint(1, 2)
    runs = [generate_dump("run", tmp_path / side, seed=seed, steps=steps, **MODEL, **layouts[side]) for side in layouts]
    summary = compare_runs(*runs, tmp_path / "result.h5")
    assert summary["verdict"] == "same"
    assert summary["nodes"]["warning"] == 0
    assert summary["coverage"]["module_slots_judged"] >= 0.95 * summary["coverage"]["module_slots_paired"] > 0
    for side, layout in layouts.items():
        assert {axis: summary[side]["layout"][axis] for axis in layout} == layout


def test_another_seed_diverges(tmp_path):
    runs = [generate_dump("run", tmp_path / str(seed), seed=seed) for seed in (1, 2)]
    assert compare_runs(*runs, tmp_path / "result.h5")["verdict"] == "diverged"


@pytest.mark.parametrize(
    "fault, module, hits_whole_group",
    [
        ("nan", "mlp.linear_fc1", False),
        ("bit_flip", "mlp.linear_fc1", False),
        ("replica_drift", "pre_mlp_layernorm", False),
        ("no_allreduce", "mlp.linear_fc2", True),
        ("norm_eps", "input_layernorm", True),
    ],
)
def test_injected_fault_is_located_by_module_and_rank(tmp_path, fault, module, hits_whole_group):
    rng = random.Random(fault)
    layout = make_random_layout(rng, min_tp=3) | {"pp": 2}
    layer = rng.randrange(4)
    first = (layer // 2 * layout["dp"] + rng.randrange(layout["dp"])) * layout["tp"]
    group = list(range(first, first + layout["tp"]))
    rank = rng.choice(group)
    target = generate_dump("run", tmp_path / "target", fault=f"{fault}:{layer}:{rank}", **MODEL, **layout)
    golden = generate_dump("run", tmp_path / "golden", tp=layout["tp"], **MODEL)
    found = compare_runs(target, golden, tmp_path / "result.h5")["first_divergence"]
    assert (found["module"], found["direction"]) == (f"decoder.layers.{layer}.{module}", "forward")
    assert found["ranks"] == (group if hits_whole_group else [rank])


@pytest.mark.parametrize("form", ["indented", "on one line", "broken near its end"])
def test_parallel_parsing_of_one_rank_equals_serial_parsing(tmp_path, form):
    run = generate_dump("run", tmp_path / "run", layers=8, micro_batches=8)
    file = run / "step0" / "rank0" / "dump.json"
    text = file.read_text()
    assert len(text) > 4e6
    if form != "indented":
        file.write_text(text.replace("\n", "") if form == "on one line" else '"Max": x'.join(text.rsplit('"Max": ', 1)))

    def merge_run(*launcher):
        result = tmp_path / f"{len(launcher)}.h5"
        process = subprocess.run(
            [*launcher, os.environ["RANKDIFF"], "merge", run, "-q", "--timings", "-o", result],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        return process.stderr, result.exists() and read_datasets(result)

    (log, alone), (shared_log, shared) = (
        merge_run(),
        merge_run("mpirun", "--oversubscribe", "--allow-run-as-root", "-np", "3"),
    )
    assert shared == alone
    if form == "broken near its end":
        assert f"{file}: " in log and log in shared_log
    else:
        table = {line.split()[0]: line.split()[1:] for line in shared_log.splitlines()}
        assert (float(table["load"][1]) > 0.3) == (form == "indented")  # megabytes sent
        assert 0 < float(table["serial"][0]) < float(table["total"][0])


def test_process_count_never_changes_the_datasets(tmp_path):
    target = generate_dump("run", tmp_path / "target", tp=2, pp=2, dp=3, steps=2, fault="bit_flip:2:9", **MODEL)
    golden = generate_dump("run", tmp_path / "golden", tp=3, dp=2, steps=2, **MODEL)
    assert compare_runs(target, golden, tmp_path / "alone.h5")["verdict"] == "diverged"
    alone = read_datasets(tmp_path / "alone.h5")
    for processes in 1, 2, 3, 5:
        compare_runs(target, golden, tmp_path / "launched.h5", processes=processes)
        launched = read_datasets(tmp_path / "launched.h5")
        assert [name for name in alone | launched if alone.get(name) != launched.get(name)] == [], processes


def test_only_the_missing_calls_of_a_flat_module_are_unmatched(tmp_path):
    target = generate_dump("flat", tmp_path / "target", calls=2000, missing=0.2)
    golden = generate_dump("flat", tmp_path / "golden", calls=2000)
    summary = compare_runs(target, golden, tmp_path / "result.h5")
    assert summary["verdict"] == "same"
    assert summary["nodes"]["unmatched"] == 400
    assert summary["nodes"]["pass"] >= 0.99 * 1600  # names alone are sometimes ambiguous


@pytest.mark.parametrize("dtype, tensors", [("float32", 2), ("bfloat16", 4)])
def test_sharded_tensors_agree_element_by_element(tmp_path, dtype, tensors):
    target = generate_dump("tensors", tmp_path / "target", megabytes=8, dtype=dtype, tp=4, noise=1)
    golden = generate_dump("tensors", tmp_path / "golden", megabytes=8, dtype=dtype)
    summary = compare_runs(target, golden, tmp_path / "result.h5", "--tp", "4", "1")
    assert summary["verdict"] == "same"
    assert summary["tensors"]["compared"] == tensors
