"""Spikes and NaNs in one run: what makes `keep_last` write its ring, and what `rankdiff merge` then reports."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

from models import build_model, compute_loss, run_ranks
from rankdiff_record import Recorder, triggers

ROOT = Path(__file__).parents[2]
FAULT_STEP = 9


def run_rankdiff(*arguments):
    program = os.environ.get("RANKDIFF", ROOT / "build/rankdiff")
    return subprocess.run([program, *arguments], capture_output=True, text=True, check=False)


def merge_run(run):
    process = run_rankdiff("merge", run, "-o", run / "result.h5", "--summary", run / "summary.json")
    assert (run / "summary.json").exists(), process.stderr
    return json.loads((run / "summary.json").read_text())


def train(run, inject_fault, step_count=12, wrap_model=lambda model: model, **options):
    """Calls inject_fault(model) before FAULT_STEP. It may return a hook's handle, or a factor for that step's loss."""
    model = build_model()
    wrapped, optimizer = wrap_model(model), torch.optim.AdamW(model.parameters(), 1e-3)
    recorder, losses = Recorder(run, wrapped, **options), []
    for step in range(step_count):
        with torch.no_grad():
            fault = inject_fault(model) if step == FAULT_STEP else None
        with recorder.step():
            loss = compute_loss(wrapped, step) * (fault if isinstance(fault, float) else 1)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        if hasattr(fault, "remove"):
            fault.remove()
    return losses


def scale_weight(model):
    model.layers[1].down.weight.mul_(50)


def clear_weight(model):
    model.layers[0].up.weight.zero_()


def scale_output(model):
    return model.layers[1].gate.register_forward_hook(lambda module, inputs, output: output * 1e3)


def scale_backward_pass(model):
    """The gradients of `layers.0` and of the embedding jump."""

    def hook_output(module, inputs, output):
        output.register_hook(lambda gradient: gradient * 1e3)

    return model.layers[0].register_forward_hook(hook_output)


@pytest.mark.parametrize(
    ("inject_fault", "module", "slot"),
    [
        (scale_weight, "layers.1.down", "parameters.weight"),
        (clear_weight, "layers.0.up", "parameters.weight"),
        (scale_output, "layers.1.gate", "output.0"),
        (scale_backward_pass, "layers.0.down", "reduced_grad.weight"),
        (lambda _: 20.0, "", "input.loss"),
    ],
)
def test_a_spike_writes_the_ring_and_is_named(tmp_path, inject_fault, module, slot):
    train(tmp_path, inject_fault, keep_last=8)
    summary = merge_run(tmp_path)
    assert sorted(path.name for path in tmp_path.glob("step*")) == [f"step{step}" for step in range(2, 10)]
    divergence = summary["first_divergence"]
    assert (summary["verdict"], divergence["diagnosis"]) == ("diverged", "spike")
    assert (divergence["step"], divergence["module"], divergence["slot"]) == (FAULT_STEP, module, slot)


def test_a_spike_under_ddp_is_named(tmp_path):
    run = tmp_path / "run"
    run_ranks(tmp_path, lambda _: train(run, scale_weight, 10, nn.parallel.DistributedDataParallel))
    divergence = merge_run(run)["first_divergence"]
    assert (divergence["step"], divergence["module"], divergence["ranks"]) == (FAULT_STEP, "layers.1.down", [0, 1])


def poison_token(model):
    def write_nan(module, inputs, output):
        output[1, 7, 3] = torch.nan

    return model.layers[1].up.register_forward_hook(write_nan)


def test_a_nan_is_named_with_its_sample_also_after_a_spike(tmp_path):
    model = build_model()
    recorder = Recorder(tmp_path, model)
    for step in range(7):
        with torch.no_grad(), recorder.step():
            {4: scale_weight, 6: poison_token}.get(step, lambda _: None)(model)
            compute_loss(model, step)
    spike, nan = merge_run(tmp_path)["origins"]
    assert (spike["step"], spike["diagnosis"]) == (4, "spike")
    assert (nan["step"], nan["kind"], nan["module"]) == (6, "non_finite", "layers.1.up")
    assert "sample 1, token 7" in nan["explanation"]


def test_drift_lists_the_history_of_one_run(tmp_path):
    losses = train(tmp_path, scale_weight)
    merge_run(tmp_path)
    table = run_rankdiff("show", tmp_path / "result.h5", "--drift").stdout.split("\n\n")[1]
    lines = {fields[12]: fields[:12] for line in table.splitlines() if (fields := line.split(maxsplit=12))}
    assert [float(cell) for cell in lines["loss"]] == pytest.approx(losses, rel=0.01)
    weight_cells = lines["layers.1.down.weight"]
    assert float(weight_cells[0]) == pytest.approx(build_model().layers[1].down.weight.norm().item(), rel=0.01)
    assert [step for step, cell in enumerate(weight_cells) if cell.endswith("*")] == [FAULT_STEP]


@pytest.mark.parametrize("seed", range(4))
def test_a_warm_up_with_noisy_losses_is_no_spike(tmp_path, seed):
    """Weights start at zero, the rate grows from zero, batches have 1 to 3 samples, and steps are skipped."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 4))
    nn.init.zeros_(model[4].weight)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2) if seed % 2 else torch.optim.SGD(model.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 30) ** (1 + seed // 2))
    teacher, steps = torch.randn(16, 4), {*range(1, 5), *range(40, 80)} if seed == 3 else range(45)
    recorder = Recorder(tmp_path, model, steps=steps, keep_last=100)
    for step in range(max(steps) + 1):
        inputs = torch.randn(1 + step % 3, 16)
        with recorder.step():
            nn.functional.mse_loss(model(inputs), inputs @ teacher).backward()
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
    assert list(tmp_path.iterdir()) == []
    recorder.flush()
    assert merge_run(tmp_path)["verdict"] == "same"


@pytest.mark.parametrize("sigma", [0.01, 0.1, 0.3, 1])
def test_stationary_noise_is_no_spike(sigma):
    generator = random.Random(0)
    for _ in range(20):
        history = triggers.ValueHistory()
        values = [generator.lognormvariate(0, sigma) for _ in range(500)]
        assert not any(history.add_value(step, value, triggers.LOSS_SPIKE) for step, value in enumerate(values))


def test_the_recorder_has_the_default_thresholds():
    thresholds = json.loads((ROOT / "configs/default.json").read_text())["thresholds"]
    for key in "spike_window spike_min_steps weight_spike loss_spike gradient_spike small_elements".split():
        assert getattr(triggers, key.upper()) == thresholds[key]
