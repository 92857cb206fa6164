"""Failures while rankdiff runs, invalid output paths, and corrupt result files."""

import os
import random
import re
import resource
import shutil
import signal
import subprocess
import time
import zlib
from pathlib import Path

import h5py
import pytest

from damaged_runs import (
    DATA,
    assert_rejected,
    build_command,
    is_sanitized,
    link_run,
    list_rank_directories,
    replace_file,
    run_job,
    run_rankdiff,
)

PREVIOUS_RESULT = "an earlier result"


@pytest.fixture(name="outputs")
def fixture_outputs(tmp_path):
    directory = tmp_path / "outputs"
    directory.mkdir()
    (directory / "result.h5").write_text(PREVIOUS_RESULT)
    return directory


def assert_untouched(outputs, hidden_files=0):
    names = [file.name for file in outputs.iterdir()]
    assert [name for name in names if not name.startswith(".")] == ["result.h5"]
    assert len(names) <= 1 + hidden_files and (outputs / "result.h5").read_text() == PREVIOUS_RESULT


def make_long_job_arguments(directory, outputs):
    """Returns the arguments of a job that runs long enough to be interrupted."""
    run = directory / "long"
    run.mkdir()
    for step in range(500):
        (run / f"step{step}").symlink_to(DATA / "gpt_tp2_pp2/step0")
    return ["compare", run, run, "-q", "-o", outputs / "result.h5", "--summary", outputs / "summary.json"]


def start_until_writing(command, outputs):
    """Returns the started process and the root's PID, which is read from the names of its partial files."""
    job = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    while len(partial := list(outputs.glob(".rankdiff-*.partial"))) < 2 or not any(os.path.getsize(f) for f in partial):
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.01)
    return job, int(partial[0].name.split("-")[1])


@pytest.mark.parametrize(
    "processes, signal_number", [(0, signal.SIGTERM), (0, signal.SIGINT), (0, signal.SIGUSR1), (2, signal.SIGTERM)]
)
def test_signal_preserves_previous_result(tmp_path, outputs, processes, signal_number):
    job, root = start_until_writing(
        build_command(*make_long_job_arguments(tmp_path, outputs), processes=processes), outputs
    )
    os.kill(root, signal_number)
    assert job.communicate(timeout=10)[1].count("rankdiff: ") == 1 and job.returncode == 2
    assert_untouched(outputs)


@pytest.mark.parametrize("processes", [0, 2])
def test_killed_root_leaves_only_hidden_files(tmp_path, outputs, processes):
    job, root = start_until_writing(
        build_command(*make_long_job_arguments(tmp_path, outputs), processes=processes), outputs
    )
    os.kill(root, signal.SIGKILL)
    job.communicate(timeout=10)
    assert job.returncode != 0
    assert_untouched(outputs, hidden_files=2)


def test_killed_worker_ends_the_job(tmp_path, outputs):
    command = build_command(*make_long_job_arguments(tmp_path, outputs), processes=2)
    command[command.index("odls_base_sigkill_timeout") + 1] = "1"  # the default, so that the root can clean up
    job, root = start_until_writing(command, outputs)
    (worker,) = set(map(int, Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split())) - {root}
    os.kill(worker, signal.SIGKILL)
    assert "rankdiff: " in job.communicate(timeout=10)[1] and job.returncode != 0
    assert_untouched(outputs)


def run_limited(limit, arguments, processes):
    command = build_command(*arguments, processes=processes)
    command.insert(command.index(os.environ["RANKDIFF"]), "prlimit")
    command.insert(command.index(os.environ["RANKDIFF"]), limit)
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=100, check=False)


# MPI's own shared memory is a file of over 4 MB.
@pytest.mark.parametrize("processes, size", [(0, 0), (0, 3000), (0, 200_000), (2, 5_000_000)])
def test_full_disk(tmp_path, outputs, processes, size):
    process = run_limited(f"--fsize={size}", make_long_job_arguments(tmp_path, outputs), processes)
    assert process.returncode == 2 and process.stderr.count("result.h5: cannot write: File too large") == 1
    assert "HDF5" not in process.stderr
    assert_untouched(outputs)


@pytest.mark.skipif(is_sanitized(), reason="sanitizers need more address space")
@pytest.mark.parametrize("processes", [0, 2])
def test_running_out_of_memory(tmp_path, outputs, processes):
    limit = f"--data={200 << 20}"
    file = list_rank_directories(link_run("stack_1", tmp_path / "run"))[0] / "dump.json"
    replace_file(file, '{"data": {"a": {"output": [' + "1," * 6_000_000 + "1]}}}")
    process = run_limited(limit, ["merge", tmp_path / "run", "--threads", 1, "-o", outputs / "result.h5"], processes)
    assert process.returncode == 2 and process.stderr.count("rankdiff: out of memory") == 1
    assert_untouched(outputs)


@pytest.mark.parametrize("processes", [0, 2])
def test_output_directory_is_checked_before_inputs(tmp_path, processes):
    process = run_rankdiff("merge", tmp_path / "no run", "-o", tmp_path / "no directory/result.h5", processes=processes)
    assert process.returncode == 2 and process.stderr.count("no directory/result.h5: ") == 1


@pytest.mark.parametrize(
    "outputs",
    [
        ["-o", "run/step0/rank0/dump.json"],
        ["-o", "link"],
        ["-o", "hard link"],
        ["--summary", "run/step0/rank0/../rank1/stack.json"],
        ["-o", "config.json"],
        ["--summary", "./mapping.yaml"],
        ["--summary", "result.h5"],
        ["-o", "twice", "--summary", "run/../twice"],
        ["-o", "run"],
    ],
)
def test_output_may_not_be_an_input_or_another_output(tmp_path, outputs):
    shutil.copytree(DATA / "stack_pp2", tmp_path / "run")
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "mapping.yaml").write_text("A: {b: c}")
    (tmp_path / "link").symlink_to("run/step0/rank1/construct.json")
    os.link(tmp_path / "config.json", tmp_path / "hard link")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    process = run_rankdiff(
        "compare",
        "run",
        DATA / "stack_1",
        "--config",
        "config.json",
        "--layer-mapping",
        "mapping.yaml",
        *outputs,
        cwd=tmp_path,
        processes=2 if outputs == ["-o", "link"] else 0,
    )
    assert process.returncode == 2 and f"{Path(outputs[-1]).name}: " in process.stderr
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}


def test_fifo_input_is_rejected(tmp_path):
    file = list_rank_directories(link_run("stack_1", tmp_path / "run"))[0] / "stack.json"
    file.unlink()
    os.mkfifo(file)
    assert_rejected(run_job(tmp_path, "merge", tmp_path / "run"), file)


@pytest.fixture(scope="module", name="result")
def fixture_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("result")
    return run_job(directory, "compare", DATA / "stack_tp2", DATA / "fault_stack_renamed_eps").result


def run_show_and_export(file):
    def limit_cpu_time():
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    forms = [word for form in ("csv", "html", "vis-db", "dump") for word in (f"--{form}", file.with_suffix(f".{form}"))]
    shutil.rmtree(file.with_suffix(".dump"), ignore_errors=True)
    return [
        run_rankdiff(*arguments, preexec_fn=limit_cpu_time)
        for arguments in (["show", file, "*norm"], ["export", file, *forms])
    ]


def test_truncated_or_foreign_result_is_rejected(tmp_path, result):
    original, file = result.read_bytes(), tmp_path / "damaged.h5"
    h5py.File(file, "w").close()
    for content in (file.read_bytes(), b"", b"{}", original[:100], original[: len(original) // 2], original[:-1]):
        file.write_bytes(content)
        for process in run_show_and_export(file):
            assert process.returncode == 2 and "damaged.h5: " in process.stderr
    assert list(tmp_path.iterdir()) == [file]


def make_column_overwriter(name, value, rows=slice(None)):
    def modify(file):
        file[name][rows] = value

    return modify


def make_column_resizer(name, length):
    def modify(file):
        kind = file.pop(name).dtype
        file.create_dataset(name, (length,), kind, chunks=(1,))

    return modify


def make_summary_editor(old, new):
    def modify(file):
        file["summary"][()] = file["summary"][()].replace(old, new)
        file["summary"].attrs["crc32"] = zlib.crc32(file["summary"][()])

    return modify


CORRUPTIONS = {
    "a newer version": lambda file: file.attrs.modify("format_version", 99),
    "a missing column": lambda file: file.pop("nodes/status"),
    "a short column": make_column_resizer("nodes/status", 3),
    "an endless table": make_column_resizer("nodes/parent", 2**50),
    "a cycle": make_column_overwriter("nodes/parent", 5, 2),
    "a cycle in the golden run": make_column_overwriter("nodes/golden_parent", 2, 2),
    "an unknown status": make_column_overwriter("nodes/status", 200),
    "an unknown string": make_column_overwriter("nodes/module", 10**9),
    "slots past the end": make_column_overwriter("nodes/slot_count", 10**9),
    "a broken summary": make_summary_editor(b'"verdict"', b"verdict"),
    "an impossible layout": make_summary_editor(b'"tp": 2', b'"tp": 0'),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_inconsistent_result_is_rejected(tmp_path, result, corruption):
    file = Path(shutil.copy(result, tmp_path / "damaged.h5"))
    with h5py.File(file, "r+") as opened:
        CORRUPTIONS[corruption](opened)
    for process in run_show_and_export(file):
        assert process.returncode == 2 and "damaged.h5: " in process.stderr


@pytest.mark.parametrize("seed", range(12))
def test_shuffled_columns_do_not_crash_readers(tmp_path, result, seed):
    rng = random.Random(seed)
    file = Path(shutil.copy(result, tmp_path / "damaged.h5"))
    with h5py.File(file, "r+") as opened:
        columns = [
            column
            for table in ("nodes", "slots", "rank_values", "links", "ranks")
            for column in opened[table].values()
            if column.dtype.kind in "iu" and column.size > 0
        ]
        for column in rng.sample(columns, 6):
            values = column[:]
            rng.shuffle(values)
            column[:] = values
    for process in run_show_and_export(file):
        assert process.returncode == 0 or (process.returncode == 2 and process.stderr.startswith("rankdiff: ")), (
            process.stderr
        )


@pytest.fixture(name="known_leaks")
def fixture_known_leaks(tmp_path, monkeypatch):
    """Suppresses the leak inside HDF5 when it rejects metadata with a wrong checksum."""
    (tmp_path / "leaks").write_text("leak:libhdf5\n")
    monkeypatch.setenv("LSAN_OPTIONS", f"suppressions={tmp_path / 'leaks'}:print_suppressions=0")


def assert_refused(directory, content):
    (directory / "damaged.h5").write_bytes(content)
    process = run_rankdiff("export", directory / "damaged.h5", "--csv", directory / "slots.csv")
    assert process.returncode == 2 and "damaged.h5: " in process.stderr
    assert process.stderr.count("\n") == 1 and not (directory / "slots.csv").exists()


@pytest.mark.parametrize("name", ["slots/target_norm", "nodes/status", "nodes/module", "strings", "stacks"])
def test_corrupt_chunk_is_rejected(tmp_path, result, name, known_leaks):
    with h5py.File(result) as file:
        chunk = file[name].id.get_chunk_info(0)
    start, end, original = chunk.byte_offset, chunk.byte_offset + chunk.size, result.read_bytes()
    # Zeros have the Fletcher-32 checksum 0.
    assert_refused(tmp_path, original[:start] + bytes(chunk.size) + original[end:])
    flipped = bytearray(original)
    flipped[(start + end) // 2] ^= 4
    assert_refused(tmp_path, flipped)


@pytest.mark.parametrize("text", [b"\x89HDF", b"format_version", b"crc32", b"basis", b"tokens", b"/strings"])
def test_corrupt_metadata_is_rejected(tmp_path, result, text, known_leaks):
    content = bytearray(result.read_bytes())
    for match in re.finditer(re.escape(text), result.read_bytes()):
        content[match.start() + 1] ^= 1
    assert_refused(tmp_path, content)


def test_modified_summary_fails_checksum(tmp_path, result, known_leaks):
    assert_refused(tmp_path, result.read_bytes().replace(b'"step": 0', b'"step": 1'))


def test_all_data_is_checksummed(result):
    def check_dataset(name, item):
        if isinstance(item, h5py.Dataset):
            is_in_header = item.id.get_create_plist().get_layout() == h5py.h5d.COMPACT
            is_in_header |= "crc32" in item.attrs
            assert item.size == 0 or is_in_header or (item.fletcher32 and item.compression == "gzip"), name

    with h5py.File(result) as file:
        file.visititems(check_dataset)
    # Signatures of the HDF5 structures without a checksum. The only heap stores the file's string attributes.
    assert re.findall(b"GCOL|TREE|SNOD|HEAP", result.read_bytes()) == [b"GCOL"]


def test_no_command_reads_the_heap_that_has_no_checksum(tmp_path, result):
    content = result.read_bytes()
    start = content.index(b"GCOL")
    (tmp_path / "damaged.h5").write_bytes(content[:start] + bytes(64) + content[start + 64 :])
    assert run_rankdiff("show", tmp_path / "damaged.h5").stdout == run_rankdiff("show", result).stdout != ""


# Offsets of the size field of a heap's first object, which HDF5 does not validate.
@pytest.mark.parametrize("offset", range(24, 28))
def test_corrupt_heaps_of_format_1_are_rejected(tmp_path, offset, known_leaks):
    content = bytearray((DATA / "format_1/statistics.h5").read_bytes())
    content[content.rindex(b"GCOL") + offset] ^= 64
    assert_refused(tmp_path, content)
