import pytest

from tests.backends.cpu.random_tensors import RandomTensors


@pytest.fixture
def make(tmp_path):
    return RandomTensors(tmp_path)
