"""rankdiff.compare and rankdiff.assert_same."""

import copy
import json
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rankdiff
from detection.faults import corrupt_input_gradient, corrupt_output, make_scaling
from rankdiff import program
from training import TOKENS, build_network
from verdicts import PROGRAM, compare_runs


def test_compare_returns_the_programs_summary(record, golden, tmp_path):
    model = build_network()
    corrupt_output(model.layers[1].mlp.gate, torch.relu)
    target = record(model, step_count=2)
    assert rankdiff.compare(target, golden)["first_divergence"] == compare_runs(target, golden).first_divergence
    paths = {"output": tmp_path / "result.h5", "summary": tmp_path / "summary.json"}
    summary = rankdiff.compare(golden, golden, tp=(1, 1), rank_size=1, exact=True, baseline=None, **paths)
    assert summary["verdict"] == "same"
    assert paths["output"].exists() and json.loads(paths["summary"].read_text()) == summary


def test_steps_are_selected_and_an_inconclusive_verdict_is_returned(record, golden):
    target = record(build_network(), step_count=2)
    assert rankdiff.compare(target, golden)["verdict"] == "inconclusive"
    assert rankdiff.compare(target, golden, steps=range(1))["verdict"] == "same"


def test_the_programs_errors_are_raised(golden, tmp_path):
    with pytest.raises(rankdiff.ProgramError, match="absent"):
        rankdiff.compare(tmp_path / "absent", golden)
    with pytest.raises(rankdiff.ProgramError, match="--no-such-option"):
        rankdiff.compare(golden, golden, no_such_option=1)


def test_compare_runs_by_itself_in_a_launchers_task(golden, monkeypatch):
    for name in ("OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"):
        monkeypatch.setenv(name, "3")
    assert rankdiff.compare(golden, golden)["verdict"] == "same"


def test_the_program_is_searched_in_order(tmp_path, monkeypatch):
    package = tmp_path / "lib/python3/dist-packages/rankdiff"
    monkeypatch.setattr(program, "__file__", str(package / "program.py"))
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setenv("RANKDIFF", str(tmp_path / "absent"))
    with pytest.raises(rankdiff.ProgramError, match="RANKDIFF=.*absent"):
        program.find_program()
    monkeypatch.delenv("RANKDIFF")
    with pytest.raises(rankdiff.ProgramError, match="on PATH; install it"):
        program.find_program()
    for directory in (tmp_path / "path", tmp_path / "bin", package):
        directory.mkdir(parents=True)
        (directory / "rankdiff").symlink_to(PROGRAM.resolve())
        assert program.find_program() == str(directory / "rankdiff")
    monkeypatch.setenv("RANKDIFF", str(PROGRAM))
    assert os.path.samefile(program.find_program(), PROGRAM)


def test_assert_same_reports_forward_and_backward_faults(tmp_path):
    reference, model = build_network(), build_network()
    assert rankdiff.assert_same(model, reference, TOKENS, directory=tmp_path)["verdict"] == "same"
    corrupt_input_gradient(model.layers[0].mlp.down, make_scaling(1.5))
    with pytest.raises(AssertionError, match=r"(?s)DIVERGED.*layers\.0\.mlp\.down.*backward"):
        rankdiff.assert_same(model, reference, (TOKENS,), directory=tmp_path)
    assert (tmp_path / "result.h5").exists()
    rankdiff.assert_same(model, reference, TOKENS, backward=False)
    corrupt_output(model.layers[1].mlp.gate, torch.relu)
    with pytest.raises(AssertionError, match=r"module +layers\.1\.mlp\.gate"):
        rankdiff.assert_same(model.requires_grad_(False), reference, {"tokens": TOKENS})


def test_assert_same_leaves_its_arguments_unchanged():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 16))
    reference, inputs = copy.deepcopy(model), torch.randn(24, 16)
    gradient = model[1].weight.grad = torch.ones(32, 16)
    expected = copy.deepcopy([inputs, model.state_dict(), torch.get_rng_state(), gradient])
    rankdiff.assert_same(model, reference, inputs)
    torch.testing.assert_close([inputs, model.state_dict(), torch.get_rng_state(), model[1].weight.grad], expected)
    assert model[1].bias.grad is None


def test_assert_same_casts_inputs_for_a_model_of_another_dtype():
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))
    assert rankdiff.assert_same(model, copy.deepcopy(model).double(), torch.randn(24, 16))["verdict"] == "same"


def test_assert_same_needs_no_other_rank(monkeypatch):
    for name, result in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(dist, name, lambda result=result: result)
    assert rankdiff.assert_same(build_network(), build_network(), TOKENS)["target"]["layout"]["ranks"] == 1
