"""Run ids, step numbers, restarts and retries."""

import errno
import tempfile
import warnings
import zipfile

import pytest
import torch
import torch.distributed as dist

from models import run_ranks
from rankdiff_record import Recorder
from traces import Trace

MODEL = torch.nn.Tanh()


def record_steps(directory, numbers=(None,), **options):
    recorder = Recorder(directory, MODEL, **options)
    for number in numbers:
        with recorder.step(number):
            MODEL(torch.ones(2))
    return recorder


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file())


def test_steps_select_the_files(tmp_path):
    record_steps(tmp_path, [None, None, None, 7, None], steps={1, 8})
    assert list_files(tmp_path) == ["step1/rank0/trace.npz", "step8/rank0/trace.npz"]
    first, last = Trace(tmp_path, 1).header, Trace(tmp_path, 8).header
    assert (last["format"], last["version"], last["step"], last["status"]) == ("rankdiff trace", 2, 8, "complete")
    assert first["run_id"] == last["run_id"]
    with zipfile.ZipFile(tmp_path / "step1/rank0/trace.npz") as archive:
        assert {each.compress_type for each in archive.infolist()} == {zipfile.ZIP_STORED}


def test_a_restart_moves_the_earlier_run(tmp_path):
    earlier_recorder = record_steps(tmp_path, [0, 1])
    run_id = Trace(tmp_path).header["run_id"]
    with pytest.warns(UserWarning, match=f"earlier/{run_id}") as caught:
        record_steps(tmp_path, [1])
    assert len(caught) == 1 and not (tmp_path / "step0").exists()
    assert Trace(tmp_path / "earlier" / run_id, 1).header["run_id"] == run_id != Trace(tmp_path, 1).header["run_id"]
    with pytest.raises(RuntimeError, match="a newer Recorder"), earlier_recorder.step():
        pass


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


FORMAT_1_FILES = {"step3/rank1/dump.json": '{"framework": "rankdiff_record"}', "step3/rank1/sketches.bin": ""}


def test_format_1_and_damaged_traces_are_moved(tmp_path):
    write_files(tmp_path, {**FORMAT_1_FILES, "recorded_rank1": "", "step4/rank0/trace.npz": "PK"})
    with pytest.warns(UserWarning, match="earlier/format1"):
        Recorder(tmp_path, MODEL)
    assert list_files(tmp_path) == [
        "earlier/damaged/step4/rank0/trace.npz",
        *(f"earlier/format1/{name}" for name in FORMAT_1_FILES),
    ]


def test_overwrite_deletes_only_recordings(tmp_path):
    record_steps(tmp_path, [0, 1])
    write_files(
        tmp_path, {**FORMAT_1_FILES, "notes.txt": "", "step1/rank0/notes.txt": "", "step5/rank0/trace.npz.partial": ""}
    )
    for _ in range(2):
        record_steps(tmp_path, overwrite=True)
    assert list_files(tmp_path) == ["notes.txt", "step0/rank0/trace.npz", "step1/rank0/notes.txt"]


@pytest.mark.parametrize("name", ["rank0", "proc123"])
def test_another_tools_dump_is_refused_untouched(tmp_path, name):
    record_steps(tmp_path)
    write_files(tmp_path, {f"step1/{name}/dump.json": '{"framework": "pytorch"}'})
    with pytest.raises(FileExistsError, match=name):
        Recorder(tmp_path, MODEL, overwrite=True)
    assert len(list_files(tmp_path)) == 2


def test_a_read_only_directory_is_refused_by_the_constructor(tmp_path, monkeypatch):
    def refuse(**_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)  # Permissions do not stop root.
    with pytest.raises(OSError, match="Read-only"):
        Recorder(tmp_path, MODEL)


def test_a_retry_keeps_each_attempt_that_raised(tmp_path):
    recorder = Recorder(tmp_path, MODEL)
    for attempt in range(2):
        with pytest.raises(MemoryError), recorder.step(0):
            raise MemoryError(attempt)
    with recorder.step(0):
        MODEL(torch.ones(2))
    assert Trace(tmp_path).header["status"] == "complete"
    assert [Trace(each).header["error"] for each in sorted(tmp_path.glob("earlier/*"))] == [
        "MemoryError: 0",
        "MemoryError: 1",
    ]
    with pytest.warns(UserWarning, match="recorded twice"), recorder.step(0):
        MODEL(torch.ones(2))


def test_ranks_share_a_run_id_and_move_the_ranks_that_are_gone(tmp_path):
    run = tmp_path / "run"

    def record(rank):
        warnings.simplefilter("ignore")
        # The ranks take turns, so a collective in the recorder would deadlock.
        for turn in range(dist.get_world_size()):
            if turn == rank:
                record_steps(run)
            dist.barrier()

    run_ranks(tmp_path, record, 3)
    (earlier_id,) = {Trace(run, 0, rank).header["run_id"] for rank in range(3)}
    run_ranks(tmp_path, record, 2)
    assert Trace(run, 0, 0).header["run_id"] == Trace(run, 0, 1).header["run_id"] != earlier_id
    assert (len(list_files(run / "earlier" / earlier_id)), len(list_files(run / "step0"))) == (3, 2)
