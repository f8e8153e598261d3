"""Replicas that come and go, with real stages in this process."""

from concurrent.futures import Future
from contextlib import closing

import pytest

from shoal import Sampling
from shoal._errors import UnavailableError
from shoal.backends import select
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import ExecutorLostError
from shoal.backends.local import LocalExecutor
from shoal.catalog.downloads import ModelFiles
from shoal.engine.load import load
from shoal.engine.plan import plan_load
from shoal.engine.request import GenerateRequest
from shoal.engine.results import join
from shoal.engine.runner import Runner
from shoal.options import LoadOptions
from tests.support.serving import wait_until
from tests.support.tiny_models.families import write_family

SAMPLING = Sampling(max_tokens=40, seed=1, ignore_eos=True)


class CountingExecutor(LocalExecutor):
    steps_left, tokens = 10**9, 0

    def submit(self, spans):
        self.steps_left -= 1
        if self.steps_left >= 0:
            self.tokens += sum(len(span.tokens) for span in spans)
            return super().submit(spans)
        lost = Future()
        lost.set_exception(ExecutorLostError())
        return lost


class ScriptedCluster:
    def __init__(self, folder):
        options = LoadOptions(threads=1, drafts=False)
        self.runner = Runner(
            "tiny", lambda: load(plan_load("tiny", ModelFiles(folder), options, on_cluster=True), self)
        )
        self.runner.loaded.result()

    def deploy(self, name, model, sizing):
        def replica(pages):
            return CountingExecutor(
                select.choose(LoadOptions(threads=1)).open(model, range(2), Capacity(pages, 1024, 288, sequences=8)),
                260,
            )

        self.a, self.b, self.small = replica(256), replica(256), replica(4)
        return self, Capacity(256, 1024, 288), "here"

    def watch(self, watcher):
        self.tell = watcher
        watcher([self.a, self.b], None)

    def close(self):
        for replica in (self.a, self.b, self.small):
            replica.close()

    def start(self, prompts):
        return self.runner.submit(GenerateRequest(prompts, SAMPLING, streamed=False)).mailbox

    def run(self, prompts):
        return join(self.start(prompts).take())


@pytest.fixture
def replicas(tiny, request, tmp_path):
    replicas = ScriptedCluster(write_family(tmp_path, request.param) if hasattr(request, "param") else tiny)
    with closing(replicas.runner):
        yield replicas


def test_one_requests_prompts_are_shared_out_evenly(replicas):
    replicas.run([[number] * 10 for number in range(16)])
    assert replicas.a.tokens == replicas.b.tokens == 8 * 49


def test_a_conversation_returns_to_the_replica_that_has_its_prefix(replicas):
    histories = [[number] * 200 for number in range(2)]
    replicas.run(histories)
    for history in histories[::-1]:
        assert replicas.run([[*history, 7, 8, 9]])[0].usage.cached_tokens == 192


@pytest.mark.parametrize("replicas", ["mistral", "mistral with a window"], indirect=True)
@pytest.mark.parametrize("steps_left", [0, 1, 17])
def test_answers_wait_while_no_replica_is_left_and_end_the_same_on_the_next(replicas, steps_left):
    prompts = [[number] * 100 for number in range(6)]
    expected = [result.tokens for result in replicas.run(prompts)]
    replicas.a.steps_left, replicas.b.steps_left = steps_left, steps_left + 5
    mailbox = replicas.start(prompts)
    wait_until(lambda: replicas.b.steps_left < 0 and replicas.runner.stats.waiting == 6)
    replicas.a = CountingExecutor(replicas.a.stage, 260)
    replicas.tell([replicas.a], None)
    assert [result.tokens for result in join(mailbox.take())] == expected


def test_a_smaller_pool_ends_answers_sooner_and_an_outage_refuses_them(replicas):
    replicas.tell([replicas.small], None)
    (result,) = replicas.run([[1] * 50])
    assert (len(result.tokens), result.finish_reason) == (14, "length")
    with pytest.raises(UnavailableError, match="hold 64 tokens"):
        replicas.run([[1] * 64])
    replicas.tell([], UnavailableError("2 GB short"))
    with pytest.raises(UnavailableError, match="2 GB short"):
        replicas.run([[1]])
