"""A cluster's data plane in this process: real stage workers and channels on loopback, with no Ray."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

from shoal.backends import select
from shoal.catalog.downloads import ModelFiles
from shoal.cluster.data.channel import ChannelEndpoint, Credentials
from shoal.cluster.data.executor import ChainExecutor
from shoal.cluster.data.route import Route, StageLinks
from shoal.cluster.data.stage_worker import Assignment, StageWorker
from shoal.cluster.data.transfer import SourceFiles
from shoal.engine.load import load
from shoal.engine.plan import plan_load
from shoal.engine.runner import Runner
from shoal.models.sharding import Shard
from tests.support.serving import wait_until

_CREDENTIALS = Credentials(b"a key for these tests only")
_chain_ids = itertools.count()


def pipeline(*cuts):
    """Each stage's layers and shard, given a model. A stage starts at layer 0 and at each cut."""
    return lambda model: [(range(a, b), None) for a, b in itertools.pairwise([0, *cuts, model.spec.layers])]


def tensor(*shares):
    return lambda model: [(range(model.spec.layers), Shard(rank, shares)) for rank in range(len(shares))]


class LocalChain(ChainExecutor):
    steps_left = float("inf")  # before its last stage is killed

    def __init__(self, model, parts, capacity, runtime, on_change):
        endpoints, files = [ChannelEndpoint("127.0.0.1", _CREDENTIALS) for _ in parts], SourceFiles.of("tiny", model)
        route = Route(next(_chain_ids), [each.address for each in endpoints], is_tensor=parts[0][1] is not None)
        super().__init__(route, capacity.layout(model), 1.0, on_change, capacity.on_disk)
        self.workers = [
            StageWorker(Assignment(route.chain_id, model, layers, runtime.name, capacity, files, shard), runtime, int)
            for layers, shard in parts
        ]
        self.connect(_CREDENTIALS)
        with ThreadPoolExecutor(len(parts)) as pool:
            links = list(pool.map(partial(StageLinks, route), range(len(parts)), endpoints))
        for worker, own, endpoint in zip(self.workers, links, endpoints, strict=True):
            endpoint.close()
            worker.fetch(None).result()
            worker.load(own).result()
        wait_until(lambda: self.is_connected)

    def submit(self, spans):
        self.steps_left -= 1
        if self.steps_left == -1:
            self.kill()
        return super().submit(spans)

    def kill(self):
        self.workers.pop().close().result()

    def close(self):
        self.abort()
        for worker in self.workers:
            worker.close().result()


class LocalCluster:
    """A replica for each split. `resize` has fields of their `Capacity`."""

    def __init__(self, *splits, head_memory=10**9, backend="cpu", **resize):
        self.chains, self.head_memory, self._splits, self._resize = [], head_memory, splits, resize
        self._backend, self._watcher = backend, lambda *_: None

    @contextmanager
    def running(self, path, options):
        self._runtime = select.choose(options.replace(backend=self._backend))
        plan = plan_load("tiny", ModelFiles(path), options, on_cluster=True)
        with closing(Runner("tiny", partial(load, plan, self))) as runner:
            runner.loaded.result()
            yield runner

    def watch(self, watcher):
        self._watcher = watcher
        self._notify()

    def reserve_on_head(self, size):
        return size <= self.head_memory

    def close(self):
        for chain in self.chains:
            chain.close()

    def deploy(self, name, model, sizing):
        capacity = replace(sizing.fit([]), **self._resize)
        self.chains = [LocalChain(model, split(model), capacity, self._runtime, self._notify) for split in self._splits]
        return self, capacity, "here"

    def _notify(self):
        self._watcher([chain for chain in self.chains if not chain.fault], None)
