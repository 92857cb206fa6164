import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "src/python"))
torch.set_num_threads(1)


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error:rankdiff_record")


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def close_writers():
    """Later tests fork, which is safe only while no writer's thread is running."""
    yield
    from rankdiff_record import writer

    for path in list(writer._open_writers):
        writer.close_earlier_writer(path)
