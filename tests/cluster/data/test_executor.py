"""Pipelines and tensor groups of real stage workers, on loopback in this process."""

import threading
from contextlib import closing
from operator import attrgetter

import pytest

from shoal._errors import ShoalError
from shoal.backends import select
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import ExecutorLostError, SampleReadout, SamplingParams, Span
from shoal.backends.local import LocalExecutor
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model
from shoal.options import ComputeOptions
from tests.support.local_cluster import LocalChain, pipeline, tensor
from tests.support.models import write_folder
from tests.support.serving import wait_until

CAPACITY = Capacity(4, 64, 16)
READOUT = SampleReadout(SamplingParams(temperature=1, logprobs=3), seed=1)
STEPS = [[Span(0, [5, 6, 7], [[0]], READOUT)], [Span(3, [8], [[0]], READOUT), Span(0, [9, 4], [[1]], None)]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_model(open_checkpoint(write_folder(tmp_path_factory.mktemp("three"), num_hidden_layers=3)))


@pytest.fixture(scope="module")
def runtime():
    return select.choose(ComputeOptions(backend="cpu", threads=1))


@pytest.fixture(scope="module")
def expected(model, runtime):
    with closing(LocalExecutor(runtime.open(model, range(3), CAPACITY), model.spec.vocabulary)) as executor:
        return results(executor)


@pytest.fixture(params=[pipeline(1, 2), tensor(2, 1, 1)], ids=["pipeline", "tensor"])
def chain(request, model, runtime):
    with closing(LocalChain(model, request.param(model), CAPACITY, runtime, lambda: None)) as chain:
        yield chain


def results(executor):
    return [future.result(30) for future in [*map(executor.submit, STEPS)]]


def out_of_memory(*_):
    raise MemoryError("out of memory")


def steps_run(worker):
    return worker.status().steps


def test_steps_give_one_stages_results_and_commands_run_in_order_with_them(chain, expected):
    futures = [chain.call(steps_run), chain.submit(STEPS[0]), chain.call(steps_run), chain.submit(STEPS[1])]
    assert [each.result(30) for each in futures] == [[0] * 3, expected[0], [1] * 3, expected[1]]
    assignments = chain.call(attrgetter("assignment.layers", "assignment.shard")).result(30)
    assert assignments == [(each.assignment.layers, each.assignment.shard) for each in chain.workers]


def test_a_step_that_fails_on_any_one_stage_or_on_all_fails_alone(chain, expected, monkeypatch):
    for worker, method in [*((each, "forward") for each in chain.workers), (chain.workers[2], "logits")]:
        with monkeypatch.context() as patch, pytest.raises(ShoalError, match="out of memory"):
            patch.setattr(worker.stage, method, out_of_memory)
            chain.submit(STEPS[0]).result(30)
        assert results(chain) == expected
    with pytest.raises(ShoalError, match="outside"):
        chain.submit([Span(60, [1] * 8, [[0]], READOUT)]).result(30)
    assert results(chain) == expected and not chain.fault


def test_a_stage_that_ends_in_mid_step_is_named_and_fails_no_request(chain):
    reached, released, middle = threading.Event(), threading.Event(), chain.workers[1]
    middle.stage.forward = lambda *_: (reached.set(), released.wait(30), out_of_memory())
    step = chain.submit(STEPS[0])
    assert reached.wait(30)
    closed = chain.workers.pop(1).close()
    released.set()
    assert isinstance(step.exception(30), ExecutorLostError) and chain.fault[0] == 1
    assert isinstance(chain.submit(STEPS[0]).exception(0), ExecutorLostError)
    closed.result(30)


def test_a_broken_link_between_two_stages_is_reported_by_its_two_ends_alone(chain):
    next(connection for peer, connection in chain.workers[1]._links._all if peer == 2).abort()
    step = chain.submit(STEPS[0])
    wait_until(lambda: [worker.broken_peer() for worker in chain.workers] == [None, 2, 1])
    chain.abort()
    assert isinstance(step.exception(30), ExecutorLostError) and not chain.fault


def test_a_command_that_raises_loses_the_chain_and_says_why(chain):
    assert isinstance(chain.call(attrgetter("absent")).exception(30), ExecutorLostError)
    assert "absent" in str(chain.fault[1])
