import itertools
import os
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / directory) for directory in ("scripts", "mpi_tests/recorder")]
sys.path.insert(0, str(ROOT / "src/python"))
torch.set_num_threads(1)
pytest.register_assert_rewrite("verdicts")

from training import build_network, record_run, train_step  # noqa: E402


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error:rankdiff_record")


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.fixture
def record(tmp_path):
    """Returns record_run without its first argument: each call records into a new directory."""
    directories = (tmp_path / f"run{index}" for index in itertools.count())
    return lambda *args, **kwargs: record_run(next(directories), *args, **kwargs)


@pytest.fixture(scope="session")
def golden(tmp_path_factory):
    """The default training step of the default network, in fp32."""
    return record_run(tmp_path_factory.mktemp("golden"), build_network(), train_step)


@pytest.fixture
def python_environment():
    """The environment of a subprocess that imports the checkout's packages."""
    return os.environ | {"PYTHONPATH": str(ROOT / "src/python"), "OMP_NUM_THREADS": "1"}
