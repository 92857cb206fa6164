"""Megatron runs that rankdiff_record recorded, in its format 1. None needs a layout flag."""

import shutil

import h5py
import numpy as np
import pytest

from damaged_runs import DATA, assert_rejected, edit_json, run_job, run_job_with_and_without_mpi


def compare_runs(directory, target, golden, *options):
    return run_job(directory, "compare", DATA / target, DATA / golden, *options)


@pytest.mark.parametrize(
    "target, golden, layout",
    [
        ("sketch_tp2_cp2_pp2", "sketch_1", {"tp": 2, "cp": 2, "pp": 2}),
        ("sketch_ep2", "sketch_moe_1", {"dp": 2, "ep": 2}),
        ("sketch_cp2_ep2", "sketch_moe_1", {"cp": 2, "ep": 2}),
        ("sketch_twin", "sketch_tp2_cp2_pp2", {"ranks": 1}),
        # With one layer, Megatron's whole decoder has nearly the weights of Hugging Face's layer.
        ("sketch_twin_moe", "sketch_moe_1", {"ranks": 1}),
    ],
)
def test_healthy_pairs_are_the_same(tmp_path, target, golden, layout):
    summary = run_job_with_and_without_mpi(tmp_path, "compare", DATA / target, DATA / golden).summary
    assert summary["verdict"] == "same" and summary["tensors"]["by_sketches"] > 50
    assert layout.items() <= summary["target"]["layout"].items()


@pytest.mark.parametrize(
    "target, golden, module",
    [
        ("fault_sketch_sign", "sketch_1", "decoder.layers.1.mlp.linear_fc1"),
        ("fault_sketch_rope", "sketch_1", "decoder.layers.0.self_attention"),
        ("fault_sketch_bf16_halves", "sketch_bf16_1", "decoder.layers.1.mlp.linear_fc1"),
        ("fault_sketch_sign", "sketch_twin", "decoder.layers.1.mlp.linear_fc1"),
        ("fault_sketch_cp2_experts", "sketch_moe_1", "decoder.layers.0.mlp.experts.local_experts.0.linear_fc1"),
        ("fault_sketch_twin_tied", "sketch_moe_1", "model.embed_tokens"),
    ],
)
def test_faults_that_statistics_miss_are_named(tmp_path, target, golden, module):
    assert compare_runs(tmp_path, target, golden).summary["first_divergence"]["module"] == module


def read_errors_by_slot(result):
    with h5py.File(result) as file:
        text = file["strings"].asstr()[:]
        slots = file["tensors/slot"][:]
        nodes = file["slots/node"][:][slots]
        names = zip(text[file["nodes/target_name"][:][nodes]], text[file["slots/name"][:][slots]])
        return dict(zip(names, file["tensors/relative_l2"][:]))


def test_sketch_estimate_is_close_to_tensor_error(tmp_path):
    true_errors = read_errors_by_slot(compare_runs(tmp_path, "tensors_bf16_tp2", "tensors_bf16_1", "--tp", 2, 1).result)
    job = compare_runs(tmp_path, "tensors_bf16_tp2", "sketch_bf16_1", "--tp", 2, 1)
    estimated = read_errors_by_slot(job.result)
    ratios = np.array(
        [estimated[slot] / error for slot, error in true_errors.items() if error > 1e-4 and slot in estimated]
    )
    assert job.verdict == "same" and job.summary["left_out"][0] in job.summary["headline"]
    assert len(ratios) > 50 and np.mean((ratios > 1 / 1.5) & (ratios < 1.5)) >= 0.99


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: b"x" + data[1:], lambda data: b""])
def test_corrupt_sketches_are_rejected(tmp_path, damage):
    run = shutil.copytree(DATA / "sketch_1", tmp_path / "run")
    file = run / "step0/rank0/sketches.bin"
    file.write_bytes(damage(file.read_bytes()))
    assert_rejected(compare_runs(tmp_path, run, "sketch_1"), str(file))


def test_newer_format_is_rejected(tmp_path):
    run = shutil.copytree(DATA / "sketch_1", tmp_path / "run")
    edit_json(run / "step0/rank0/dump.json", lambda dump: dump["recorder"].update(version=2))
    job = compare_runs(tmp_path, run, "sketch_1")
    assert_rejected(job, "dump.json", "version 2")
