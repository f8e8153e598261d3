"""A tensor split in this process, with a thread for each rank."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shoal.backends.contract import Stage
from shoal.backends.cpu.runtime import start
from shoal.models.sharding import Shard, shard_model


class ThreadCollective:
    """Notes the bytes of each gather in `sizes`."""

    attempt = None

    def __init__(self, rank, barrier, posted):
        self.rank, self.barrier, self.posted, self.sizes = rank, barrier, posted, []
        self.before_gather = None

    def all_gather(self, parts):
        if self.before_gather:
            self.before_gather(parts)
        self.sizes.append(sum(map(len, parts)))
        self.posted[self.rank] = bytes(parts[self.rank])
        self.barrier.wait()
        for part, posted in zip(parts, self.posted, strict=True):
            part[:] = posted
        self.barrier.wait()


class SplitStage(Stage):
    """A stage whose ranks must all give the same bits."""

    def __init__(self, model, shares, capacity, threads=1):
        ranks = range(len(shares))
        barrier, posted = threading.Barrier(len(shares), timeout=60), [None] * len(shares)
        self.models = [shard_model(model, Shard(rank, tuple(shares))) for rank in ranks]
        self.collectives = [ThreadCollective(rank, barrier, posted) for rank in ranks]
        runtime = start(None, threads)
        self.stages = [runtime.open_shard(self.models[rank], capacity, self.collectives[rank]) for rank in ranks]
        self.layout, self._threads = self.stages[0].layout, ThreadPoolExecutor(len(shares))

    def forward(self, spans, hidden):
        return self._on_each(lambda stage: stage.forward(spans, hidden))

    def logits(self, rows, adapters=()):
        return self._on_each(lambda stage: stage.logits(rows, adapters))

    def close(self):
        self._threads.shutdown()
        for stage in self.stages:
            stage.close()

    def _on_each(self, call):
        first, *others = self._threads.map(call, self.stages)
        assert all(np.array_equal(first, other, equal_nan=True) for other in others)
        return first
