"""Dumps in gzip and Zstandard files."""

import gzip
import json
import re
import subprocess

import h5py
import pytest

from damaged_runs import (
    DATA,
    assert_rejected,
    link_run,
    replace_file,
    run_job,
    run_job_with_and_without_mpi,
    run_rankdiff,
)


def compress_zstd(content):
    return subprocess.run(["zstd", "-1"], input=content, capture_output=True, check=True).stdout


COMPRESSORS = {".gz": lambda content: gzip.compress(content, 1), ".zst": compress_zstd}


def compress_file(file, suffix, modify=lambda text: text):
    compressed_file = file.with_name(file.name + suffix)
    text = modify(file.read_bytes())
    # In two members, as parallel compressors write.
    compressed_file.write_bytes(COMPRESSORS[suffix](text[:1000]) + COMPRESSORS[suffix](text[1000:]))
    file.unlink()
    return compressed_file


def read_result_content(job):
    with h5py.File(job.result) as result:
        return job.summary["nodes"], result["slots/status"][:].tolist(), sorted(result["stacks"][:])


@pytest.mark.parametrize(
    "suffix, modify",
    [
        (".gz", lambda text: text),
        (".zst", lambda text: b"\xef\xbb\xbf" + text.replace(b"\n ", b"\n" + b" " * 8)),
        (".zst", lambda text: json.dumps(json.loads(text)).encode()),
        (".gz", lambda text: re.sub(rb"\n   +", b"\n  ", text)),
    ],
    ids=["as written", "oddly indented", "compact", "misleading indentation"],
)
def test_compressed_run_equals_uncompressed_run(tmp_path, suffix, modify):
    run = link_run("gpt8_1", tmp_path / "run")
    assert (run / "step0/rank0/dump.json").stat().st_size > 1e6, "the file must span several parser chunks"
    expected = read_result_content(run_job(tmp_path, "compare", run, DATA / "gpt8_1"))
    for file in list(run.glob("*/*/*.json")):
        compress_file(file, suffix, modify)
    assert read_result_content(run_job(tmp_path, "compare", run, DATA / "gpt8_1")) == expected


def test_formats_can_be_mixed_and_uncompressed_file_takes_precedence(tmp_path):
    run = link_run("stack_tp2", tmp_path / "run")
    compressed_file = compress_file(run / "step0/rank1/dump.json", ".zst")
    compress_file(run / "step0/rank1/stack.json", ".gz")
    (run / "step0/rank0/dump.json.gz").write_text("half written")
    assert run_job_with_and_without_mpi(tmp_path, "compare", run, DATA / "stack_1").verdict == "same"
    assert run_job(tmp_path, "compare", compressed_file, DATA / "stack_tp2/step0/rank1").verdict == "same"
    process = run_rankdiff("merge", run, "-o", compressed_file)
    assert process.returncode == 2 and str(compressed_file) in process.stderr


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_error_names_corrupt_file_and_offset(tmp_path, suffix):
    compressed_file = compress_file(next(link_run("stack_1", tmp_path / "run").glob("*/*/dump.json")), suffix)
    original, middle = compressed_file.read_bytes(), compressed_file.stat().st_size // 2
    for content, offsets in [
        (original[:middle], [middle]),
        (original[:-1], [len(original) - 1]),
        (original[:middle] + bytes(8) + original[middle + 8 :], []),
        (b"", [0]),
        (COMPRESSORS[suffix](b'{\n "data": {\n  "a": {'), [21]),
        (COMPRESSORS[suffix](b'{"data": [1]}'), [9]),
    ]:
        replace_file(compressed_file, content)
        assert_rejected(
            run_job(tmp_path, "merge", tmp_path / "run"), compressed_file, *(f"byte {offset}" for offset in offsets)
        )


def test_decompression_bomb_is_rejected(tmp_path):
    (tmp_path / "dump.json.zst").write_bytes(compress_zstd(b'{\n "data": {') + compress_zstd(b" " * (16 << 20)) * 6)
    job = run_job(tmp_path, "merge", tmp_path)
    assert_rejected(job, "dump.json.zst", "64 MB", 1000)
