"""python -m rankdiff_record, the detection of models and steps, and the Lightning callback."""

import multiprocessing
import signal
import subprocess
import sys

import lightning
import pytest
import torch
from torch import nn

import rankdiff
import unmodified_script
from rankdiff_record import Recorder
from rankdiff_record.automatic import AutomaticRecorder
from rankdiff_record.lightning import RecorderCallback
from traces import Trace
from unmodified_script import build_model, compute_loss, generate_batch, train_with_accumulation
from verdicts import assert_diverged, assert_same

LAUNCHER = [sys.executable, "-m", "rankdiff_record"]


def record_reference(directory, model, step_count=3):
    recorder, optimizer = Recorder(directory, model), torch.optim.SGD(model.parameters(), 0.1)
    for step in range(step_count):
        with recorder.step():
            optimizer.zero_grad()
            for micro_batch in generate_batch(step).chunk(2):
                (compute_loss(model, micro_batch) / 2).backward()
            optimizer.step()
    return directory


def record_automatically(directory, run_job, step_intervals=None, **options):
    """The hooks are permanent, so the job runs in a forked process."""

    def run_process():
        # The hooks wrap an optimizer class when it is first instantiated, which an earlier test may have done.
        if getattr(torch.optim.SGD.step, "hooked", False):
            torch.optim.SGD.step = torch.optim.SGD.step.__wrapped__
        AutomaticRecorder(str(directory), step_intervals, **options).install_hooks()
        run_job()

    process = multiprocessing.get_context("fork").Process(target=run_process)
    process.start()
    process.join()
    assert process.exitcode == 0
    return directory


def list_steps(directory):
    return sorted(int(path.name.removeprefix("step")) for path in directory.glob("step*"))


def test_a_fault_is_named_under_torchrun(tmp_path, python_environment):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", unmodified_script.__file__, "1.5"]
    run = tmp_path / "run"
    process = subprocess.run(
        [*LAUNCHER, "-o", run, "--steps", "0,2", "--", *command], env=python_environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    messages = [line for line in process.stderr.splitlines() if line.startswith("rankdiff_record")]
    assert len(messages) == 1 and f"on 2 ranks into {run}; a step ends after SGD.step()" in messages[0]
    assert list_steps(run) == [0, 2]
    assert_diverged(run, record_reference(tmp_path / "golden", build_model()), module="2", kind="scale", step=0)
    model = build_model()
    model[2].register_forward_hook(lambda module, args, output: output * 1.5)
    assert rankdiff.compare(run, record_reference(tmp_path / "scaled", model), steps=[0, 2])["verdict"] == "same"


def test_the_command_keeps_its_sitecustomize_and_its_exit_status(tmp_path, python_environment):
    (tmp_path / "sitecustomize.py").write_text("MARKER = 7")
    python_environment["PYTHONPATH"] += f":{tmp_path}"
    script = "import sitecustomize; raise SystemExit(sitecustomize.MARKER)"
    command = [*LAUNCHER, "-o", tmp_path / "run", "--", sys.executable, "-c", script]
    process = subprocess.run(command, env=python_environment, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (7, f"rankdiff_record: no step was recorded in {tmp_path}/run\n")


def test_the_command_receives_signals(tmp_path, python_environment):
    command = [*LAUNCHER, "-o", tmp_path, "--", "sh", "-c", "echo started; read line"]
    with subprocess.Popen(command, env=python_environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"started\n"
        process.terminate()
        assert process.wait() == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-o", "run", "--steps", "3-1", "--", "true"], 2, "not '3-1'"),
        (["-o", "file/run", "--", "true"], 2, "file/run"),
        (["-o", "run", "--", "./absent"], 127, "cannot run ./absent"),
    ],
)
def test_bad_arguments_are_reported(tmp_path, python_environment, arguments, status, message):
    (tmp_path / "file").touch()
    process = subprocess.run(LAUNCHER + arguments, cwd=tmp_path, env=python_environment, capture_output=True, text=True)
    assert process.returncode == status and message in process.stderr


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_steps_hold_their_micro_batches_and_no_evaluation(tmp_path, backend):
    def run_job():
        train_with_accumulation(torch.compile(build_model(), backend=backend) if backend else build_model())

    run = record_automatically(tmp_path / "run", run_job)
    assert_same(run, record_reference(tmp_path / "golden", build_model()))


def test_a_step_ends_after_all_optimizers_and_holds_all_their_models(tmp_path):
    def run_job():
        models = [build_model(), nn.Linear(16, 4)]
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
        for step in range(2):
            compute_loss(models[1], models[0](generate_batch(step))).backward()
            for optimizer in optimizers:
                optimizer.step()

    assert list_steps(record_automatically(tmp_path, run_job)) == [0, 1]
    updated_paths = [call.path for call in Trace(tmp_path, step=1).list_calls("update")]
    assert updated_paths == ["Sequential.0", "Sequential.2", "Linear"]


def test_a_step_that_the_scaler_skips_ends(tmp_path):
    def run_job():
        model, scaler = build_model(), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for factor in (torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale(compute_loss(model, generate_batch(0)) * factor).backward()
            scaler.step(optimizer)
            scaler.update()

    assert list_steps(record_automatically(tmp_path, run_job)) == [0, 1]
    assert [Trace(tmp_path, step).get_update("update", "0.weight") is None for step in (0, 1)] == [True, False]


def test_without_an_optimizer_each_call_is_a_step(tmp_path):
    def run_job():
        model = build_model()
        compute_loss(model, generate_batch(0)).backward()
        with torch.no_grad():
            model(model(generate_batch(1)))

    assert list_steps(record_automatically(tmp_path, run_job)) == [0, 1, 2]
    assert [len(Trace(tmp_path, step).list_calls("loss")) for step in range(3)] == [1, 0, 0]


def test_the_job_goes_on_if_the_recorder_cannot_start(tmp_path, capfd):
    record_automatically(tmp_path, lambda: train_with_accumulation(build_model()), modules=["absent"])
    assert capfd.readouterr().err.count("goes on without recording: ValueError: no module's path matches") == 1
    assert list_steps(tmp_path) == []


class LightningNetwork(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = build_model()

    def forward(self, batch):
        return self.network(batch)

    def training_step(self, batch):
        return compute_loss(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit_lightning_network(callbacks=()):
    features = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, callbacks=list(callbacks), **features
    )
    trainer.fit(LightningNetwork(), iter([each for step in range(3) for each in generate_batch(step).chunk(2)]))


def test_lightning_matches_a_plain_loop_with_and_without_the_callback(tmp_path):
    golden = record_reference(tmp_path / "golden", LightningNetwork())
    assert_same(record_automatically(tmp_path / "automatic", fit_lightning_network), golden)
    fit_lightning_network([RecorderCallback(tmp_path / "callback")])
    assert_same(tmp_path / "callback", golden)
