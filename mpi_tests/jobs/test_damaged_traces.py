"""Damage to a trace neither hides a fault nor reads as one."""

import gzip
import shutil

import pytest

from training import build_network, record_run
from verdicts import compare_runs


def find_trace(run, step=0):
    (path,) = (run / f"step{step}/rank0").iterdir()
    return path


def flip_bit(content, fraction):
    result = bytearray(content)
    result[int(len(content) * fraction)] ^= 0x40
    return result


DAMAGES = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-1],
    "zeroed tail": lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
    **{f"bit at {at}": lambda content, at=at: flip_bit(content, at) for at in (0, 0.01, 0.3, 0.6, 0.9)},
}


@pytest.fixture(scope="module")
def two_step_runs(tmp_path_factory):
    return [record_run(tmp_path_factory.mktemp("two_steps"), build_network(), step_count=2) for _ in range(2)]


@pytest.fixture
def target(tmp_path, two_step_runs):
    return shutil.copytree(two_step_runs[0], tmp_path / "target")


def assert_refused(target, golden, path):
    comparison = compare_runs(target, golden)
    assert comparison.exit_status == 2
    assert str(path.relative_to(target)) in comparison.output


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_trace_is_refused_by_name(target, two_step_runs, damage):
    path = find_trace(target)
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert_refused(target, two_step_runs[1], path)


def test_a_missing_trace_is_refused_by_name(target, two_step_runs):
    path = find_trace(target, 1)
    path.unlink()
    assert_refused(target, two_step_runs[1], path.parent)


def test_a_trace_of_another_run_is_refused_by_name(target, two_step_runs):
    shutil.copy(find_trace(two_step_runs[1], 1), find_trace(target, 1))
    assert_refused(target, two_step_runs[1], find_trace(target, 1))


def test_a_compressed_trace_is_refused_by_name(target, two_step_runs):
    path = find_trace(target)
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
    assert_refused(target, two_step_runs[1], path)
