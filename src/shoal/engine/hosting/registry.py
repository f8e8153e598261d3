"""The models of one server: which names exist, which are loaded, and which is unloaded when memory is short."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from shoal import _host
from shoal._errors import BusyError, OutOfMemoryError, RequestError, ShoalError, UnavailableError, first_line
from shoal.backends.common.sizing import Capacity, Sizing
from shoal.backends.contract import ClusterExecutors
from shoal.checkpoints.locate import Check, download, find_downloaded, locate, open_checkpoint
from shoal.engine.hosting import catalog, loading
from shoal.engine.hosting.adapter_names import adapter_bases, find_adapter
from shoal.engine.hosting.loading import LoadOptions, ModelResources
from shoal.engine.hosting.names import ModelNames, ServedModel
from shoal.engine.hosting.pulls import Pulls
from shoal.engine.hosting.runner import Runner
from shoal.engine.loaded_model import ModelCard
from shoal.models.spec import Model

if TYPE_CHECKING:
    from shoal.cluster.control.head import Head

log = logging.getLogger(__name__)

MAX_QUEUE = 1024
_MAX_WAITING_CHOICES = 65536
_RELOAD_SECONDS = 0.5
_IDLE_CHECK_SECONDS = 0.5


@dataclass(eq=False)
class _HostedModel:
    idle_timeout: float  # seconds
    runner: Runner = field(init=False)
    users: int = 0  # open leases
    background: int = 0  # users that are batch jobs, which don't count against --max-queue
    used_at: float = field(default_factory=time.monotonic)
    reserved: int = 0  # bytes promised to it while it loads
    is_borrowed: bool = False  # its owner closes it, and it is never loaded again
    is_unloading: bool = False  # once it has no users

    def seconds_left(self) -> float:
        return self.idle_timeout if self.users else max(0, self.used_at + self.idle_timeout - time.monotonic())

    def uncommitted_bytes(self) -> int:
        """Memory that it may yet touch, which the system still counts as free."""
        if not self.runner.is_ready:
            return self.reserved
        model = self.runner.model
        return sum(entries * size for entries, size in model.pools) - model.cache_bytes(self.runner.stats.touched)


class Lease:
    """Keeps a model loaded until it is closed."""

    def __init__(self, registry: "Registry", entry: _HostedModel, is_background: bool, adapter: str | None) -> None:
        self.runner, self.adapter = entry.runner, adapter
        self.name = adapter or entry.runner.name  # what was asked for
        self._registry, self._entry, self._is_background = registry, entry, is_background

    def set_idle_timeout(self, seconds: float) -> None:
        """It holds until the model unloads, or it is set again."""
        self._entry.idle_timeout = seconds

    def close(self) -> None:
        self._registry._release(self._entry, self._is_background)


class Registry:
    """The lock guards only the table. Nothing is read, loaded or waited for under it."""

    def __init__(
        self,
        models: Sequence[str | ServedModel],
        options: LoadOptions,
        *,
        allow_downloads: bool = False,
        max_queue: int = MAX_QUEUE,
        idle_timeout: float = math.inf,
    ) -> None:
        self.cluster: Head | None = None  # None runs models in this process; set before the first lease
        self.names = ModelNames(models, options, allow_downloads)
        self.adapters = adapter_bases(self.names, options)
        self._idle_timeout = idle_timeout
        self._idle_watcher: threading.Thread | None = None
        self.options, self.allow_downloads, self._max_queue = options, allow_downloads, max_queue
        self._entries: dict[str, _HostedModel] = {}
        self.pulls = Pulls()
        self.recovering: set[Runner] = set()  # crashed, and not replaced yet
        self._closed = threading.Event()
        self._lock = threading.Lock()

    @property
    def served(self) -> list[str]:
        """The models that the operator named."""
        return list(self.names.served)

    def runners(self) -> list[Runner]:
        """Those that are loaded."""
        return [entry.runner for entry in list(self._entries.values()) if entry.runner.is_ready]

    def loading(self) -> list[str]:
        return [name for name, entry in list(self._entries.items()) if not entry.runner.loaded.done()]

    def cards(self) -> dict[str, ModelCard]:
        """The models to offer: those named and loaded, or with none named, all that are downloaded. Reads files."""
        cards = {} if self.served else catalog.downloaded()
        for name in self.served:
            with suppress(ShoalError, OSError):
                cards[name] = catalog.describe(self.downloaded_path(name))
        cards |= {runner.name: runner.model.card for runner in self.runners()}
        return cards | {
            alias: cards[name] for alias, name in (self.names.aliases | self.adapters).items() if name in cards
        }

    def resolve(self, name: str | None) -> str:
        return find_adapter(name, self.adapters) or self.names.resolve(name, list(self._entries))

    def downloaded_path(self, name: str) -> Path:
        return self.names.downloaded_path(self.adapters.get(name, name))

    def seconds_left(self, name: str) -> float:
        """Until a model unloads, if no more requests come. The count starts when its last request ends."""
        entry = self._entries.get(name)
        return entry.seconds_left() if entry else 0

    def borrow(self, runner: Runner) -> None:
        """Serve a model that is loaded already, and that its owner will close."""
        entry = self._entries[runner.name] = _HostedModel(math.inf, is_borrowed=True)
        entry.runner = runner

    def lease(self, name: str, *, is_background: bool = False) -> Lease:
        """Start loading a resolved model, unless it is loaded or on its way."""
        name, adapter = (self.adapters[name], name) if name in self.adapters else (name, None)
        options = self.names.options(name)
        with self._lock:
            entry = self._entries.get(name)
            if entry and entry.is_borrowed and entry.runner.ended:
                raise UnavailableError(f"{name} has been closed")
            if entry is None or entry.runner.ended:
                own = self.names.served[name].idle_timeout if name in self.names.served else None
                entry = _HostedModel(self._idle_timeout if own is None else own)
                entry.runner = Runner(name, options, partial(self._load, name, entry), partial(self._recover, entry))
                self._entries[name] = entry
            is_full = entry.users - entry.background >= options.parallel + self._max_queue
            if (is_full and not is_background) or entry.runner.stats.waiting > _MAX_WAITING_CHOICES:
                raise BusyError(f"the queue for {name} is full; try again shortly, or raise --max-queue")
            entry.users, entry.background = entry.users + 1, entry.background + is_background
            return Lease(self, entry, is_background, adapter)

    def set_unloading(self, name: str, is_unloading: bool) -> None:
        """Unload a model as soon as no request uses it, or take that back."""
        with self._lock:
            entry = self._entries.get(self.adapters.get(name, name))
            if not entry:
                return
            if entry.is_borrowed and is_unloading:
                raise RequestError(f"{name} belongs to the program that runs this server; close its Engine there")
            entry.is_unloading = is_unloading
            if is_unloading and not entry.users:
                self._drop(entry)

    def unloading(self) -> dict[str, tuple[int, int]]:
        """The models that wait to unload, each with its open requests and its open rows of batch jobs."""
        entries = list(self._entries.items())
        return {name: (each.users - each.background, each.background) for name, each in entries if each.is_unloading}

    def available_memory(self) -> int:
        """The bytes of this machine that a further model could get, once the idle ones had made room."""
        return self._available(None, 0)

    def pull(self, name: str) -> None:
        """Start to download all of a model, unless its headers show that it couldn't load."""
        self.pulls.start(name, partial(download, name, check=self._check(name, None)))

    def close(self) -> None:
        self._closed.set()
        self.pulls.close()
        for entry in list(self._entries.values()):
            entry.runner.close(wait=entry.runner.is_ready)

    def _recover(self, entry: _HostedModel) -> None:
        def reload() -> None:
            entry.runner.close()  # waits for its memory
            pause = _RELOAD_SECONDS
            while not self._closed.wait(pause):
                try:
                    with closing(self.lease(entry.runner.name, is_background=True)) as lease:
                        lease.runner.loaded.result()
                    break
                except Exception as error:
                    log.error("%s can't load again, and will be tried again: %s", entry.runner.name, first_line(error))
                    pause = min(4 * pause, 60)
            self.recovering.discard(entry.runner)

        self.recovering.add(entry.runner)
        threading.Thread(target=reload, name="shoal-reload", daemon=True).start()

    def _load(self, name: str, entry: _HostedModel) -> ModelResources:
        """Runs on the model's thread. On a cluster, each node downloads only the weights that it needs."""
        is_local, options = self.cluster is None, self.names.options(name)
        check = self._check(name, entry)
        if name in self.names.served:
            path = locate(self.names.served[name].source, weights=is_local, check=check)
        elif self.allow_downloads and not find_downloaded(name):
            path = self.pulls.start(name, partial(download, name, weights=is_local, check=check)).result()
        else:
            path = self.downloaded_path(name)
        place = (
            loading.place_locally(name, options, partial(self._reserve, entry))
            if is_local
            else loading.place_on_cluster(options, partial(self._deploy, name))
        )
        return loading.load(open_checkpoint(path, partial=not is_local), name, options, place)

    def _check(self, name: str, entry: _HostedModel | None) -> Check:
        options = self.names.options(name)
        if self.cluster:
            return partial(loading.check_anywhere, quant=options.quant)
        return loading.check_locally(name, options, partial(self._available, entry))

    def _deploy(self, name: str, model: Model, sizing: Sizing) -> tuple[ClusterExecutors, Capacity, str]:
        assert self.cluster
        while True:
            try:
                return self.cluster.deploy(name, model, sizing)
            except OutOfMemoryError:
                with self._lock:
                    if not (idle := self._idle()):
                        raise
                    self._drop(idle[0])
                _await_unloading(idle[0])

    def _idle(self) -> list[_HostedModel]:
        """Least recently used first."""
        idle = [entry for entry in self._entries.values() if not entry.users and entry.runner.is_ready]
        return sorted(idle, key=lambda entry: entry.used_at)

    def _release(self, entry: _HostedModel, is_background: bool) -> None:
        with self._lock:
            entry.users, entry.used_at = entry.users - 1, time.monotonic()
            entry.background -= is_background
            is_unwanted = entry.is_unloading or entry.idle_timeout == 0 or entry.runner.ended
            if is_unwanted and not (entry.users or entry.is_borrowed):
                self._drop(entry)
            elif entry.idle_timeout < math.inf and not self._idle_watcher:
                self._idle_watcher = threading.Thread(target=self._unload_expired, name="shoal-idle", daemon=True)
                self._idle_watcher.start()

    def _unload_expired(self) -> None:
        while not self._closed.wait(_IDLE_CHECK_SECONDS):
            with self._lock:
                expired = [entry for entry in self._idle() if not entry.seconds_left()]
                for entry in expired:
                    self._drop(entry)
            for entry in expired:
                log.info("unloading %s, which has been idle for %g s", entry.runner.name, entry.idle_timeout)

    def _drop(self, entry: _HostedModel) -> None:
        if self._entries.get(entry.runner.name) is entry:
            del self._entries[entry.runner.name]
        entry.runner.close(wait=False)

    def _promised_to_others(self, own: _HostedModel | None) -> int:
        """Bytes that the system counts as free. Call it under the lock."""
        return sum(
            each.uncommitted_bytes() for each in self._entries.values() if each is not own and not each.runner.ended
        )

    def _available(self, entry_to_load: _HostedModel | None, needed: int) -> int:
        """What `_reserve` could get. Idle models stay, since a download comes first and may take hours or fail."""
        free = _host.free_memory()
        with self._lock:
            free = max(0, free - self._promised_to_others(entry_to_load))
            return free + sum(entry.runner.model.max_bytes for entry in self._idle())

    def _reserve(self, entry_to_load: _HostedModel, needed: int) -> int:
        """Runs on the loading model's thread, and unloads idle models until it fits."""
        while True:
            free = _host.free_memory()
            with self._lock:
                free = max(0, free - self._promised_to_others(entry_to_load))
                idle = self._idle()
                if free >= needed or not idle or free + sum(entry.runner.model.max_bytes for entry in idle) < needed:
                    entry_to_load.reserved = needed
                    return free
                self._drop(idle[0])
            _await_unloading(idle[0])


def _await_unloading(entry: _HostedModel) -> None:
    log.info("unloading %s to make room", entry.runner.name)
    entry.runner.close()
