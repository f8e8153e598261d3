"""Gives each of a model's chains a disk tier, before the engine hears of that chain."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import cast

from shoal._errors import ShoalError
from shoal.backends.contract import ClusterExecutors, Executor, ExecutorLostError, Watcher
from shoal.backends.disk.salt import part_salt
from shoal.cluster.data.disk import node_tier
from shoal.cluster.data.disk.chain_tier import ChainDiskTier
from shoal.cluster.data.executor import ChainExecutor

log = logging.getLogger(__name__)


class WithDiskTiers:
    """A model's `ClusterExecutors`. A chain with a node that is not on the CPU back end runs without a tier."""

    def __init__(self, chains: ClusterExecutors, salt: bytes, cap: int, *, is_demanded: bool) -> None:
        """Blocks until the present chains have their tiers. `salt` is the model's, and `cap` is for each node."""
        self.lacks_tier = False  # some chain can't have one
        self._chains, self._salt, self._cap, self._warns = chains, salt, cap, False
        self._openings: dict[Executor, Future[None]] = {}  # of the chains that are ready, in their order
        self._error: ShoalError | None = None
        self._watcher: Watcher = lambda *_: None
        self._threads = ThreadPoolExecutor(thread_name_prefix="shoal-disk-open")
        self._lock = threading.RLock()  # keeps the watcher's calls in order
        chains.watch(self._change)
        for opening in list(self._openings.values()):
            opening.result()
        self._warns = is_demanded

    def watch(self, watcher: Watcher) -> None:
        with self._lock:
            self._watcher = watcher
            self._notify()

    def reserve_on_head(self, size: int) -> bool:
        return self._chains.reserve_on_head(size)

    def close(self) -> None:
        self._chains.watch(lambda *_: None)
        for chain in cast(list[ChainExecutor], list(self._openings)):
            if chain.disk:
                chain.disk.close()
            chain.abort()  # which ends an opening that waits for a frozen node
        self._chains.close()
        self._threads.shutdown(wait=False)

    def _change(self, ready: Sequence[Executor], error: ShoalError | None) -> None:
        with self._lock:
            new = {each: self._threads.submit(self._open, each) for each in ready if each not in self._openings}
            self._openings, self._error = {each: new.get(each) or self._openings[each] for each in ready}, error
            self._notify()
            for opening in new.values():
                opening.add_done_callback(lambda _: self._notify())

    def _open(self, executor: Executor) -> None:
        chain = cast(ChainExecutor, executor)
        with suppress(ExecutorLostError):
            # A stage's KV depends on the arithmetic of those before it or beside it.
            if all(arithmetic := chain.call(node_tier.arithmetic).result()):
                chain.disk = ChainDiskTier(chain, part_salt(self._salt, arithmetic), self._cap)
                return
            self.lacks_tier = True
            if self._warns:
                log.warning("a replica runs without the disk cache, since a node of it is not on the cpu back end")

    def _notify(self) -> None:
        with self._lock:
            self._watcher([chain for chain, opening in self._openings.items() if opening.done()], self._error)
