"""The recorder changes no result, leaves nothing behind, and does not end the job."""

import contextlib
import copy
import errno
import inspect
import io
import threading
from functools import partial

import numpy
import pytest
import torch
from torch import nn
from torch.utils import checkpoint

from models import build_model, compute_loss
from rankdiff_record import Recorder, calls, reference_kernel
from traces import Trace

BLOCK_CALLS = {
    "plain": lambda block, x: block(x),
    "reentrant": partial(checkpoint.checkpoint, use_reentrant=True),
    "not reentrant": partial(checkpoint.checkpoint, use_reentrant=False),
}
if hasattr(checkpoint, "create_selective_checkpoint_contexts"):
    SELECTIVE_CONTEXT = partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    BLOCK_CALLS["selective"] = partial(checkpoint.checkpoint, use_reentrant=False, context_fn=SELECTIVE_CONTEXT)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("style", BLOCK_CALLS)
def test_no_bit_changes_and_no_node_is_added(tmp_path, style, autocast):
    def train(is_recorded):
        model = build_model()
        model.call_block = BLOCK_CALLS[style]
        for block in model.layers:
            block.drop.p, block.act.inplace = 0.3, style != "selective"
        optimizer, first_node = torch.optim.AdamW(model.parameters()), torch.autograd._get_sequence_nr()
        with Recorder(tmp_path, model).step() if is_recorded else contextlib.nullcontext():
            for index in range(2):
                with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                    loss = compute_loss(model, index)
                loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        node_count = torch.tensor(torch.autograd._get_sequence_nr() - first_node)
        return [
            loss,
            torch.get_rng_state(),
            *model.parameters(),
            *(each.grad for each in model.parameters()),
            node_count,
        ]

    for plain, recorded in zip(train(False), train(True)):
        assert torch.equal(plain, recorded)
    assert len(Trace(tmp_path).list_calls("backward", "layers.0")) == 2


def test_attention_keeps_its_fused_kernel(tmp_path):
    model, x = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval(), torch.randn(2, 12, 32)
    with torch.no_grad():
        expected = model(x)
        with Recorder(tmp_path, model).step():
            assert torch.equal(model(x), expected)
    assert [call.path for call in Trace(tmp_path).list_calls("forward")] == [""]


def test_no_hook_reads_a_value_before_the_step_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(reference_kernel, "is_host", lambda _: False)
    model = build_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=True)

    def count_reads(context):
        with contextlib.ExitStack() as step:
            with torch.autograd.profiler.profile() as profile:
                step.enter_context(context)
                compute_loss(model).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
        return sum(event.name in ("aten::item", "aten::equal", "aten::nonzero") for event in profile.function_events)

    count_reads(contextlib.nullcontext())
    assert count_reads(Recorder(tmp_path, model).step()) == count_reads(contextlib.nullcontext())


def get_patched_state(model):
    engine, mode_count = torch.autograd.Variable._execution_engine, torch._C._len_torch_function_stack()
    hook_count = len(model.head._forward_pre_hooks) + len(model.head.weight._backward_hooks or ())
    return nn.Module.__call__, type(model).forward.__code__, torch.amp.GradScaler.scale, engine, mode_count, hook_count


def test_a_step_that_raises_is_marked_and_leaves_no_hook(tmp_path):
    model = build_model()
    model.head.register_forward_pre_hook(lambda *_: 1 / 0)
    state = get_patched_state(model)
    with pytest.raises(ZeroDivisionError), Recorder(tmp_path, model).step():
        compute_loss(model)
    trace = Trace(tmp_path)
    assert trace.header["status"] == "raised" and trace.header["error"].startswith("ZeroDivisionError")
    assert [call.path for call in trace.calls if call.flags & 1] == ["", "head"]
    assert get_patched_state(model) == state


@pytest.mark.filterwarnings("error")
def test_copies_checkpoints_schedulers_and_modes_work_inside_a_step(tmp_path):
    model = build_model()
    optimizer, signature = torch.optim.SGD(model.parameters(), 0.1), inspect.signature(model.forward)
    with Recorder(tmp_path, model, optimizer).step():
        scheduler, duplicate = torch.optim.lr_scheduler.StepLR(optimizer, 1), copy.deepcopy(model)
        assert inspect.signature(model.forward) == signature
        with torch.device("cpu"):
            loss = compute_loss(model)
            loss.backward()
        torch.save([model, optimizer, loss], io.BytesIO())
        compute_loss(duplicate).backward()
        optimizer.step()
        scheduler.step()
    trace = Trace(tmp_path)
    assert len(trace.list_calls("forward", "head")) == len(trace.list_calls("gradient", "head")) == 1
    assert get_patched_state(duplicate) == get_patched_state(model)


def test_a_graph_may_outlive_its_step(tmp_path):
    model = build_model()
    recorder = Recorder(tmp_path, model)
    with recorder.step():
        loss = compute_loss(model)
    with recorder.step():
        (loss + compute_loss(model, 1)).backward()
    assert len(Trace(tmp_path, 1).list_calls("backward", "head")) == 1


def test_lazy_modules_are_recorded(tmp_path):
    model = nn.Sequential(nn.LazyLinear(30), nn.LazyBatchNorm1d())
    with Recorder(tmp_path, model).step():
        model(torch.randn(12, 20)).square().sum().backward()
    assert Trace(tmp_path).get_update("final_grad", "0.weight").shape == [30, 20]


def record_failing_steps(directory, message):
    model = build_model()
    recorder = Recorder(directory, model)
    with pytest.warns(UserWarning, match=message) as warnings:
        for _ in range(2):
            with recorder.step():
                compute_loss(model).backward()
    assert len(warnings) == 1 and model.embed.weight.grad is not None


def test_an_error_in_a_hook_gives_one_warning_and_a_failed_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "flatten_result", lambda *_, **__: [][0])
    record_failing_steps(tmp_path, "IndexError")
    assert Trace(tmp_path, 1).header["status"] == "failed" and "IndexError" in Trace(tmp_path).header["error"]


@pytest.mark.parametrize("free_byte_count", [0, 1000])
def test_a_full_disk_gives_one_warning(tmp_path, monkeypatch, free_byte_count):
    def write_until_full(file, savez=numpy.savez, **arrays):
        if arrays["data"].size >= free_byte_count:
            file.write(b"PK")
            raise OSError(errno.ENOSPC, "No space left on device")
        savez(file, **arrays)

    monkeypatch.setattr(numpy, "savez", write_until_full)
    record_failing_steps(tmp_path, "No space left")
    assert [path.name for path in tmp_path.glob("step0/rank0/*")] == (["trace.npz"] if free_byte_count else [])
    assert not free_byte_count or Trace(tmp_path).header["status"] == "failed"


def test_concurrent_backward_passes_give_a_failed_trace(tmp_path):
    model, other = nn.Linear(2, 2), torch.ones(1, requires_grad=True)
    thread = threading.Thread(target=other.sum().backward)
    with pytest.warns(UserWarning, match="two threads"), Recorder(tmp_path, model).step():
        loss = model(torch.ones(2)).sum()
        loss.register_hook(lambda _: thread.start() or thread.join())
        loss.backward()
    assert other.grad is not None and Trace(tmp_path).header["status"] == "failed"


def test_nested_steps_are_refused(tmp_path):
    model = build_model()
    with Recorder(tmp_path / "outer", model).step():
        with pytest.raises(RuntimeError, match="another step"), Recorder(tmp_path / "inner", model).step():
            pass
        compute_loss(model)
    assert len(Trace(tmp_path / "outer").list_calls("forward", "")) == 1


@pytest.mark.parametrize(
    ("options", "error_type"),
    [
        ({"model": "name"}, TypeError),
        ({"model": []}, TypeError),
        ({"optimizer": object()}, TypeError),
        ({"steps": 3}, TypeError),
        ({"modules": "layer.1"}, ValueError),
        ({"modules": []}, ValueError),
    ],
)
def test_the_constructor_refuses_bad_arguments(tmp_path, options, error_type):
    with pytest.raises(error_type, match=next(iter(options))):
        Recorder(tmp_path / "run", **{"model": build_model(), **options})
    assert not (tmp_path / "run").exists()
