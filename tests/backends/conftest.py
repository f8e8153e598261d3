import hashlib

import pytest

from shoal.jit import compiler
from tests.backends.cpu.random_tensors import RandomTensors


@pytest.fixture(scope="session", autouse=True)
def _compile_equal_ir_once():
    """A processor's lowerings emit the same IR for most kernels, and so would get the same machine code."""
    compile_ir, compiled = compiler._object_file, {}

    def once(target, ir):
        if (key := (target.triple, target.cpu, target.features, hashlib.sha256(ir.encode()).digest())) not in compiled:
            compiled[key] = compile_ir(target, ir)
        return compiled[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "_object_file", once)
        yield


@pytest.fixture
def make(tmp_path):
    return RandomTensors(tmp_path)
