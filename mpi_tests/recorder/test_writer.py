"""`background`, `flush` and `keep_last`."""

import ctypes
import multiprocessing
import os
import signal
import threading
import weakref

import numpy
import pytest
import torch
import torch.distributed as dist

from models import build_model, compute_loss, run_ranks
from rankdiff_record import Recorder, ring, writer
from traces import NOT_MEASURED, Trace

FORK = multiprocessing.get_context("fork")
TIMEOUT_SECONDS = 60


def list_steps(run, rank=0):
    return sorted(int(path.parts[-3].removeprefix("step")) for path in run.glob(f"step*/rank{rank}/trace.npz"))


def list_slots(trace):
    return [
        (call.kind, call.path, name, value.max, value.square_sum, value.encoding and value.data[:4].tobytes())
        for call in trace.calls
        for name, value in call.slots.items()
    ]


class Job:
    def __init__(self, run, **options):
        self.model = build_model()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.recorder = Recorder(run, self.model, **options)

    def train(self, step_count, loss_factor=1.0):
        for index in range(step_count):
            with self.recorder.step():
                (loss_factor * compute_loss(self.model, index)).backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
        return self


def run_process(function):
    """Returns the exit code."""
    process = FORK.Process(target=function)
    process.start()
    process.join(TIMEOUT_SECONDS)
    process.kill()
    return process.exitcode


def terminate_while_blocked():
    """Blocks the main thread where Python cannot run a signal handler, then sends SIGTERM."""
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
    libc.pthread_mutex_lock(mutex)


@pytest.mark.parametrize(
    "options", [{"background": True}, {"keep_last": 3}, {"background": True, "keep_last": 3}], ids=str
)
def test_deferred_traces_equal_immediate_ones(tmp_path, options):
    for name, each in ("expected", {}), ("actual", options):
        Job(tmp_path / name, **each).train(3).recorder.flush()
    for step in range(3):
        assert list_slots(Trace(tmp_path / "actual", step)) == list_slots(Trace(tmp_path / "expected", step))


def test_background_runs_the_next_step_during_the_write(tmp_path, monkeypatch):
    may_write, savez = threading.Event(), numpy.savez
    monkeypatch.setattr(
        numpy, "savez", lambda *args, **arrays: may_write.wait(TIMEOUT_SECONDS) and savez(*args, **arrays)
    )
    job = Job(tmp_path, background=True).train(1)
    with job.recorder.step():
        compute_loss(job.model)
        assert list_steps(tmp_path) == []
        may_write.set()
    assert 0 in list_steps(tmp_path)
    job.recorder.flush()
    assert list_steps(tmp_path) == [0, 1]


def test_a_background_failure_is_a_warning_in_the_job(tmp_path, monkeypatch):
    monkeypatch.setattr(numpy, "savez", lambda *_, **__: os.write(-1, b""))
    with pytest.warns(UserWarning, match="step0/rank0/trace.npz is incomplete"):
        Job(tmp_path, background=True).train(1).recorder.flush()


def test_the_exit_waits_for_the_background_but_drops_a_healthy_ring(tmp_path):
    def train():
        Job(tmp_path / "ring", keep_last=2).train(2)
        Job(tmp_path / "background", background=True).train(2)

    assert run_process(train) == 0
    assert (list_steps(tmp_path / "ring"), list_steps(tmp_path / "background")) == ([], [0, 1])


def test_a_new_recorder_waits_for_the_earlier_one(tmp_path):
    Job(tmp_path, background=True).train(2)
    Job(tmp_path, overwrite=True).train(1)
    assert list_steps(tmp_path) == [0]


@pytest.mark.parametrize(("keep_last", "error"), [(0, ValueError), (True, TypeError), (2.0, TypeError)])
def test_keep_last_must_be_a_positive_integer(tmp_path, keep_last, error):
    with pytest.raises(error, match="keep_last"):
        Job(tmp_path, keep_last=keep_last)


def test_the_ring_is_bounded_and_flush_writes_each_step_once(tmp_path, monkeypatch):
    references, add_step = [], ring.StepRing.add_step

    def track_step(self, header, arrays):
        references.append(weakref.ref(arrays["data"]))
        add_step(self, header, arrays)

    monkeypatch.setattr(ring.StepRing, "add_step", track_step)
    job = Job(tmp_path, keep_last=2, steps=range(0, 100, 2)).train(9)
    assert [each() is not None for each in references] == [False] * 3 + [True] * 2
    assert list(tmp_path.iterdir()) == []
    job.recorder.flush()
    job.train(2).recorder.flush()
    assert list_steps(tmp_path) == [6, 8, 10] and not (tmp_path / "earlier").exists()


@pytest.mark.parametrize("background", [False, True])
def test_only_the_first_nan_writes_the_ring(tmp_path, caplog, background):
    job = Job(tmp_path, keep_last=3, background=background).train(5).train(1, torch.nan).train(3)
    assert list_steps(tmp_path) == [3, 4, 5]
    assert "steps 3-5" in caplog.text and "input.loss is not finite" in caplog.text
    assert job.model.head.weight.isnan().all()


def test_a_scaler_overflow_is_no_trigger(tmp_path):
    job, scaler = Job(tmp_path, keep_last=2), torch.amp.GradScaler("cpu", init_scale=2.0**100)
    job.model.head.weight.register_hook(lambda gradient: gradient * 2.0**60)
    with job.recorder.step():
        scaler.scale(compute_loss(job.model)).backward()
        scaler.step(job.optimizer)
        scaler.update()
    assert scaler.get_scale() == 2.0**99 and list_steps(tmp_path) == []


def test_an_exception_writes_the_ring(tmp_path):
    job = Job(tmp_path, keep_last=3, background=True).train(4)
    with pytest.raises(MemoryError), job.recorder.step():
        raise MemoryError
    assert list_steps(tmp_path) == [2, 3, 4] and Trace(tmp_path, 4).header["status"] == "raised"


def test_an_unhandled_exception_between_steps_writes_the_ring(tmp_path):
    def train():
        job = Job(tmp_path, keep_last=2).train(3)
        raise OSError(f"the data loader of {job} failed")

    assert run_process(train) == 1 and list_steps(tmp_path) == [1, 2]


@pytest.mark.parametrize("is_device_blocked", [False, True])
def test_sigterm_writes_the_open_step_of_a_blocked_job(tmp_path, is_device_blocked):
    def train():
        job = Job(tmp_path, keep_last=2).train(3)
        if is_device_blocked:
            writer.DEVICE_TIMEOUT_SECONDS, writer.create_encoder = 0.5, lambda _: threading.Event().wait()
        job.model.layers[1].up.register_forward_pre_hook(lambda *_: terminate_while_blocked())
        job.train(1)

    assert run_process(train) == -signal.SIGTERM and list_steps(tmp_path) == [1, 2, 3]
    trace = Trace(tmp_path, 3)
    assert trace.header["status"] == "raised" and "SIGTERM" in trace.header["error"]
    assert [call.path for call in trace.list_calls("forward") if call.flags & 1] == ["", "layers.1", "layers.1.up"]
    assert (trace.get_call("forward", "embed")["output.0"].kind == NOT_MEASURED) == is_device_blocked


def test_the_jobs_own_sigterm_handler_still_decides(tmp_path):
    def train():
        received = []
        signal.signal(signal.SIGTERM, lambda *_: received.append(list_steps(tmp_path)))
        job = Job(tmp_path, keep_last=2).train(3)
        with job.recorder.step():
            loss = compute_loss(job.model)
            signal.raise_signal(signal.SIGTERM)
            loss.backward()
        assert received == [[1, 2, 3]] and job.model.head.weight.grad is not None

    assert run_process(train) == 0 and not (tmp_path / "earlier").exists()


def test_sigterm_in_a_forked_child_does_not_reach_the_job(tmp_path):
    def train():
        job = Job(tmp_path, keep_last=2).train(1)
        assert run_process(lambda: signal.raise_signal(signal.SIGTERM)) == -signal.SIGTERM
        job.train(2)

    assert run_process(train) == 0 and list_steps(tmp_path) == []


@pytest.mark.parametrize("background", [False, True])
def test_one_ranks_trigger_makes_all_ranks_write_the_same_steps(tmp_path, background):
    run = tmp_path / "run"

    def train(rank):
        job = Job(run, keep_last=2, background=background)
        for step in range(9):
            dist.barrier()
            job.train(1, torch.nan if (rank, step) == (1, 4) else 1.0)

    run_ranks(tmp_path, train)
    assert list_steps(run, 0) == list_steps(run, 1) == [3, 4]
    Job(run, overwrite=True)
    assert [path for path in run.rglob("*") if path.is_file()] == []


def test_a_terminated_rank_writes_the_steps_of_the_rank_that_raised(tmp_path):
    run = tmp_path / "run"

    def train(rank):
        job = Job(run, keep_last=3).train(4)
        with job.recorder.step():
            compute_loss(job.model)
            dist.barrier()
            if rank == 1:
                raise MemoryError
            threading.Event().wait()  # Until the launcher sends SIGTERM.

    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="MemoryError"):
        run_ranks(tmp_path, train)
    assert list_steps(run, 0) == list_steps(run, 1) == [2, 3, 4]
