import pytest

from tests.backends.cpu.support import TARGETS, OperatorRunner


@pytest.fixture(params=TARGETS, ids=lambda target: target.lowering)
def run(request, make):
    """Runs an operator, in each lowering that this processor has."""
    return OperatorRunner(request.param, make)
