"""Standard output and standard error that are closed, full, or a broken pipe."""

import json
import os
import subprocess

import pytest

from damaged_runs import DATA, build_command

RUNS = [DATA / "stack_tp2", DATA / "stack_1"]
TENSOR = DATA / "tensor_files/readable/float32.pt"


def run_with_redirections(redirections, directory, *arguments, **options):
    return subprocess.run(
        ["sh", "-c", f'exec "$@" {redirections}', "sh", *build_command(*arguments)],
        cwd=directory,
        stderr=subprocess.PIPE,
        text=True,
        timeout=100,
        check=False,
        **options,
    )


@pytest.mark.parametrize("closed", [">&-", "2>&-", ">&- 2>&-", "<&- >&- 2>&-"])
def test_closed_streams_do_not_corrupt_output_files(tmp_path, closed):
    arguments = ["compare", *RUNS, "--summary", "summary.json", "--timings"]
    assert run_with_redirections(closed, tmp_path, *arguments).returncode == 0
    assert json.loads((tmp_path / "summary.json").read_text())["verdict"] == "same"
    assert (tmp_path / "result.h5").read_bytes().startswith(b"\x89HDF")


@pytest.mark.parametrize(
    "arguments",
    [["compare", *RUNS, "-q", "-o"], ["shapes", *RUNS, "--json"], ["tensor", TENSOR, TENSOR, "--summary"]],
    ids=lambda arguments: arguments[0],
)
def test_full_standard_output_preserves_previous_file(tmp_path, arguments):
    (tmp_path / "output").write_text("earlier")
    process = run_with_redirections(">/dev/full", tmp_path, *arguments, "output")
    assert process.returncode == 2 and process.stderr.endswith(
        "standard output: cannot write: No space left on device\n"
    )
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_result_is_written_despite_broken_pipe(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert run_with_redirections("2>&1", tmp_path, "compare", *RUNS, stdout=pipe).returncode == 0
    assert [file.name for file in tmp_path.iterdir()] == ["result.h5"]
