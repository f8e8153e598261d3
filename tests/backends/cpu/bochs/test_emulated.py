"""The x86 lowerings meet the recorded bits on processors that Bochs emulates. .ci/bochs installs it and runs these."""

import os
from pathlib import Path

import pytest

from shoal.backends.cpu.recorded_bits import RECORDED, computed_bits
from shoal.backends.cpu.threads import KernelCall, ThreadPool
from shoal.jit.compiler import Compiler
from shoal.jit.target import LOWERINGS, Target
from tests.backends.cpu.bochs import machine
from tests.backends.cpu.test_numerics import assert_recorded_bits
from tests.expected.make_bits import CASES

pytestmark = [pytest.mark.slow, pytest.mark.skipif("BOCHS_ROOT" not in os.environ, reason="run .ci/bochs")]

# For each lowering, a processor as LLVM and Bochs name it.
PROCESSORS = {
    "AVX-512 VNNI": ("icelake-client", "corei7_icelake_u"),
    "AVX-VNNI": ("alderlake", "arrow_lake"),
}


def run_calls(v, calls):
    """As `replay` on one thread, with no system call."""
    address = v.variable(calls)
    with v.loop() as break_if:
        call = v.load_struct(address.get(), KernelCall)
        break_if(call.kernel.equals(0))
        v.call(call.kernel, call.arguments, 0, v.load(call.count_address) * call.tasks_per_count)
        address.set(address.get() + 8 * len(KernelCall._fields))


@pytest.fixture(params=PROCESSORS)
def target(request, monkeypatch):
    lowering = request.param
    cpu, model = PROCESSORS[lowering]
    features = ",".join(f"+{name}" for name in sorted(LOWERINGS[lowering][1]))
    target = Target(lowering, "x86_64-unknown-linux-gnu", cpu, features)
    root, function = Path(os.environ["BOCHS_ROOT"]), Compiler(target).address(run_calls)
    monkeypatch.setattr(ThreadPool, "__init__", lambda *_, **__: None)
    monkeypatch.setattr(ThreadPool, "close", lambda _: None)
    monkeypatch.setattr(ThreadPool, "run", lambda _, calls: machine.call(root, model, function, calls))
    return target


@pytest.mark.parametrize("case", CASES)
def test_a_lowering_gives_the_recorded_bits(make, target, case):
    assert_recorded_bits(case, make, target)


@pytest.mark.parametrize("name", RECORDED)
def test_a_lowering_gives_the_recorded_logits_of_whole_models(target, name):
    assert computed_bits(name, target, threads=1) == RECORDED[name]
