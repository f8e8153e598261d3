"""The models of one server: which names exist, which are loaded, and which is unloaded when memory is short."""

import gc
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from shoal import _host
from shoal._errors import (
    BusyError,
    ModelNotFoundError,
    OutOfMemoryError,
    RequestError,
    ShoalError,
    first_line,
    spell_settings,
)
from shoal.backends import select
from shoal.backends.runtime import Runtime
from shoal.catalog.downloads import ModelFiles, Pulls
from shoal.catalog.listing import ModelCard, describe_model, downloaded_cards
from shoal.checkpoints.locate import find_downloaded
from shoal.checkpoints.remote import hub
from shoal.engine.load import ModelResources, download_model, load
from shoal.engine.plan import LoadPlan, plan_load
from shoal.engine.request import Purpose, purpose_of
from shoal.engine.runner import Runner
from shoal.options import SERVER_FLAGS, LoadOptions, ServerOptions
from shoal.service.adapter_folder import AdapterFolder
from shoal.service.callers import Caller
from shoal.service.names import ModelNames, ServedModel

if TYPE_CHECKING:
    from shoal.cluster.control.head import Head

log = logging.getLogger(__name__)

_RELOAD_SECONDS = 0.5
_IDLE_CHECK_SECONDS = 0.5
_SETTLE_SECONDS = 0.2  # for the last request to let go of its model


@dataclass(eq=False)
class _HostedModel:
    idle_timeout: float  # seconds
    runner: Runner = field(init=False)
    users: int = 0  # open leases
    requests: Counter[str] = field(default_factory=Counter)  # the users that are not jobs, by key name
    used_at: float = field(default_factory=time.monotonic)
    reserved: int = 0  # bytes promised to it while it loads
    is_unloading: bool = False  # once it has no users

    def seconds_left(self) -> float:
        return self.idle_timeout if self.users else max(0, self.used_at + self.idle_timeout - time.monotonic())

    def uncommitted_bytes(self) -> int:
        """Memory that it may yet touch, which the system still counts as free."""
        if not self.runner.is_ready:
            return self.reserved
        if (model := self.runner.model).bytes_beside_cards is not None:
            return 0
        return sum(entries * size for entries, size in model.pools) - model.cache_bytes(self.runner.stats.touched)


@dataclass(frozen=True)
class Lease:
    """Keeps a model loaded until it is closed."""

    runner: Runner
    adapter: str | None
    close: Callable[[], None] = lambda: None

    @property
    def name(self) -> str:
        """The name that was asked for: the adapter's, or else the model's."""
        return self.adapter or self.runner.name


class Models(Protocol):
    """Where a service gets its models: from a `Registry`, or from the one that an `Engine` has loaded."""

    def resolve(self, name: str | None, caller: Caller, purpose: Purpose = "generate") -> str: ...

    def lease(self, name: str, key_name: str = "", *, is_background: bool = False) -> Lease: ...

    def without_paths(self, message: str) -> str:
        """A message as a caller may read it."""

    def options_of(self, name: str) -> LoadOptions:
        """The options that a resolved model runs with."""

    def concurrency(self, name: str) -> int:
        """How many requests in flight keep the batch of each of a model's replicas full."""


class Registry:
    """Loads models as they are leased, and unloads them when they are idle or their memory is needed.

    The lock guards only the table. Nothing is read, loaded or waited for under it.
    """

    def __init__(
        self,
        models: Sequence[str | ServedModel],
        options: LoadOptions,
        *,
        allow_downloads: bool = False,
        max_queue: int = ServerOptions.model_fields["max_queue"].default,
        idle_timeout: float = math.inf,
        adapter_dir: Path | None = None,
    ) -> None:
        self.cluster: Head | None = None  # None runs models in this process; set before the first lease
        self.names = ModelNames(models, options, allow_downloads)
        self.adapters = AdapterFolder(adapter_dir, self.names)
        self._idle_timeout = idle_timeout
        self._idle_watcher: threading.Thread | None = None
        self.options, self.allow_downloads, self._max_queue = options, allow_downloads, max_queue
        self._entries: dict[str, _HostedModel] = {}
        self.pulls = Pulls()
        self._to_download: set[str] = set()  # the absent models that a caller who may download has asked for
        self._deleting = threading.Lock()  # held while files are deleted; a load or a download starts only after that
        self.recovering: set[Runner] = set()  # crashed, and not replaced yet
        self._closed = threading.Event()
        self._lock = threading.Lock()

    @property
    def served(self) -> list[str]:
        """The models that the server was started with."""
        return list(self.names.served)

    def runners(self) -> list[Runner]:
        """The runners of the models that are loaded."""
        return [entry.runner for entry in list(self._entries.values()) if entry.runner.is_ready]

    def loading(self) -> list[str]:
        return [name for name, entry in list(self._entries.items()) if not entry.runner.loaded.done()]

    def cards(self) -> dict[str, ModelCard]:
        """Every model that a request may name: those served and loaded, their aliases, and the rest. Reads files."""
        cards = dict(self._own_cards())
        names = self.names.aliases | self.names.adapters
        cards |= {alias: cards[name] for alias, name in names.items() if name in cards}
        served = {path for name in self.served if (path := self._real_path(name))}
        others = downloaded_cards().items()
        return cards | {
            name: card for name, card in others if name not in cards and self._real_path(name) not in served
        }

    def resolve(self, name: str | None, caller: Caller, purpose: Purpose = "generate") -> str:
        name = self.names.resolve(name, known := list(self._entries), partial(self._first_for, purpose))
        if name in (*known, *self.served, *self.names.adapters):
            return name
        if not self.is_downloaded(name):
            if not (self.allow_downloads and caller.may_download):
                raise ModelNotFoundError(f"{name} is not on this server; download it, or choose another model")
            caller.check_admin("download a model")
            self._to_download.add(name)
        self._note_file(name)
        return name

    def without_paths(self, message: str) -> str:
        return self.names.without_paths(message)

    def for_client(self, message: str) -> str:
        """A message that a client gets as part of an answer, and not as an error."""
        return self.without_paths(spell_settings(message, SERVER_FLAGS))

    def options_of(self, name: str) -> LoadOptions:
        return self.names.options(self._hosted_name(name))

    def concurrency(self, name: str) -> int:
        nodes = len(self.cluster.nodes()) if self.cluster else 1
        return self._parallel(self._hosted_name(name)) * (max(nodes, 1) + 1)

    def is_downloaded(self, name: str) -> bool:
        try:
            return bool(self.names.downloaded_path(name))
        except ModelNotFoundError:
            return False

    @cached_property
    def runtime(self) -> Runtime:
        """The back end that the server's options choose. Looking for devices is too slow for every poll."""
        return select.choose(self.options)

    @property
    def is_in_use(self) -> bool:
        """Whether any loaded model has users, and so may give its memory back later."""
        return any(entry.users and entry.runner.is_ready for entry in list(self._entries.values()))

    def seconds_left(self, name: str) -> float:
        """Seconds until a model unloads, if no more requests come. The count starts when its last request ends."""
        entry = self._entries.get(name)
        return entry.seconds_left() if entry else 0

    def set_idle_timeout(self, name: str, seconds: float) -> None:
        """The timeout holds until the model unloads, or it is set again."""
        if entry := self._entries.get(name):
            entry.idle_timeout = seconds

    def lease(self, name: str, key_name: str = "", *, is_background: bool = False) -> Lease:
        """Keep a resolved model loaded. If it is neither loaded nor loading, its load starts now.

        Each key has a queue of its own. Work in the background is in none.
        """
        base = self.names.adapters.get(name)  # read once, since an admin may be unloading it
        adapter = name if base else None
        with self._lock:
            name = base or self._hosted_name(name)
            entry = self._entries.get(name)
            if entry is None or entry.runner.ended:
                own = self.names.served[name].idle_timeout if name in self.names.served else None
                entry = _HostedModel(self._idle_timeout if own is None else own)
                entry.runner = Runner(name, partial(self._load, name, entry), partial(self._recover, entry))
                self._entries[name] = entry
            if entry.requests[key_name] >= self._parallel(name) + self._max_queue and not is_background:
                raise BusyError(f"the queue for {name} is full; try again shortly, or raise `max_queue`")
            entry.users += 1
            entry.requests[key_name] += not is_background
            return Lease(entry.runner, adapter, partial(self._release, entry, key_name, is_background))

    def set_unloading(self, name: str, is_unloading: bool) -> bool:
        """Unload a model as soon as no request uses it, or cancel that. False if it isn't loaded."""
        with self._lock:
            entry = self._entries.get(self._hosted_name(name))
            if not entry:
                return False
            entry.is_unloading = is_unloading
            if is_unloading and not entry.users:
                self._drop(entry)
            return True

    def unloading(self) -> dict[str, tuple[int, int]]:
        """The models that wait to unload, each with its open requests and its open rows of batch jobs."""
        with self._lock:
            return {
                name: (each.requests.total(), each.users - each.requests.total())
                for name, each in self._entries.items()
                if each.is_unloading
            }

    def available_memory(self, loading: _HostedModel | None = None) -> int:
        """The bytes of this machine that a further model could get, once the idle ones had made room."""
        free = _host.free_memory()
        with self._lock:
            free = self._free_for(loading, free)
            return free + sum(entry.runner.model.max_bytes for entry in self._idle())

    def pull(self, name: str) -> Future[ModelFiles]:
        """Start to download all of a model, unless its headers show that it couldn't load."""
        hub.repository_of(name)
        self._note_file(name)
        return self._start_pull(name, whole=True)

    def busy_repositories(self) -> set[str | None]:
        """The `repository_key` of each model that is downloading or loading."""
        # A download comes before its load, so in this order none is missed as it moves on.
        pulling = [pull.name for pull in self.pulls.statuses() if pull.phase in ("checking", "downloading")]
        served = self.names.served
        loading = [served[name].source if name in served else name for name in self.loading()]
        return set(map(hub.repository_key, pulling + loading))

    @contextmanager
    def deleting(self, repository: str, is_affected: Callable[[Path], bool]) -> Iterator[None]:
        """Unload the models whose paths are affected, and hold back loads and downloads while the caller deletes.

        Raises, and changes nothing, if one of those models is in use, or the repository is downloading or loading.
        """
        key = hub.repository_key(repository)
        with self._deleting:
            if key in self.busy_repositories():
                raise RequestError(
                    f"a model of {repository} is downloading or loading; wait for it, or cancel it", "name"
                )
            ready = [entry for entry in list(self._entries.values()) if entry.runner.is_ready]
            affected = [entry for entry in ready if is_affected(entry.runner.model.path)]
            with self._lock:
                if used := next((entry for entry in affected if entry.users), None):
                    raise RequestError(f"{used.runner.name} is still answering; delete it when it has finished", "name")
                for entry in affected:
                    self._drop(entry)
            for entry in affected:
                entry.runner.close()  # waits until its files are closed
            self._to_download -= {name for name in list(self._to_download) if hub.repository_key(name) == key}
            yield

    def close(self) -> None:
        self._closed.set()
        self.pulls.close()
        for entry in list(self._entries.values()):
            entry.runner.close(wait=entry.runner.is_ready)

    def _own_cards(self) -> Iterator[tuple[str, ModelCard]]:
        """Of the models that are served, and then of any others that are loaded."""
        loaded = {runner.name: runner.model.card for runner in self.runners()}
        for name in dict.fromkeys([*self.served, *loaded]):
            with suppress(ShoalError, OSError):
                yield name, loaded.get(name) or describe_model(self.names.downloaded_path(name))

    def _real_path(self, name: str) -> Path | None:
        try:
            return self.names.downloaded_path(name).resolve()
        except (ShoalError, OSError):
            return None

    def _first_for(self, purpose: Purpose) -> str | None:
        """The first model that can answer. The choice doesn't depend on what is loaded, or vectors would be mixed."""
        first = self._entries.get(next(iter(self.served), ""))
        if first and not first.runner.loaded.done() and not self.is_downloaded(first.runner.name):
            return None
        for name, card in self._own_cards():
            if name in self.served and purpose_of(card.spec) == purpose:
                return name
        if purpose == "generate":
            return None
        return next(
            (name for name, card in sorted(downloaded_cards().items()) if purpose_of(card.spec) == purpose), None
        )

    def _parallel(self, name: str) -> int:
        """A load may choose a larger batch than the options' default."""
        entry = self._entries.get(name)
        return entry.runner.model.parallel if entry and entry.runner.is_ready else self.names.options(name).parallel

    def _note_file(self, name: str) -> None:
        loaded = {runner.name: runner.model.path for runner in self.runners()}
        self.names.note_file(name, loaded, may_ask_hub=self.allow_downloads)

    def _hosted_name(self, name: str) -> str:
        """The name under which a resolved model, or an adapter's, is loaded. One file has several, and loads once."""
        name = self.names.adapters.get(name, name)
        hosted = [*self.names.served, *list(self._entries)]
        return name if name in hosted else self.names.same_model(name, hosted)

    def _start_pull(self, name: str, *, whole: bool = False) -> Future[ModelFiles]:
        def download() -> ModelFiles:
            self._await_deletion()
            return self._download(name, ModelFiles.newest(name), whole=whole)

        return self.pulls.start(self.names.same_model(name, self.pulls.running()), download)

    def _await_deletion(self) -> None:
        """A load or a download starts with this, so a deletion either sees that it is listed, or has ended."""
        with self._lock:  # `lease` holds it until the load is listed
            pass
        with self._deleting:
            pass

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
        """Runs on the model's thread. Idle models stay until the download ends, since it may take hours or fail."""
        self._await_deletion()
        if name in self.names.served:
            files = self._download(name, ModelFiles.find(self.names.served[name].source))
        elif name in self._to_download and not find_downloaded(name):  # a request's name is an id, and never a path
            files = self._start_pull(name).result()
        else:
            files = ModelFiles(self.names.downloaded_path(name))
        options, memory = self.names.options(name), self.available_memory(entry)
        plan = plan_load(name, files, options, memory=memory, on_cluster=bool(self.cluster))
        if self.cluster:
            return self._load_on_cluster(plan)
        while plan.lacks_card_memory and self._unload_from_cards():
            plan = plan_load(name, files, options, memory=self.available_memory(entry))
        plan.check_fits()
        if plan.division:
            self._make_room(entry, plan.division.host_bytes, plan.division.host_bytes)
        else:
            plan = plan.fitted(self._make_room(entry, plan.least_bytes, plan.least_bytes_with_disk))
        return load(plan)

    def _unload_from_cards(self) -> bool:
        """Unload the idle model on a card that was used least recently. False if there is none."""
        with self._lock:
            if not (idle := [each for each in self._idle() if each.runner.model.bytes_beside_cards is not None]):
                return False
            self._drop(idle[0])
        _await_unloading(idle[0])
        return True

    def _download(self, name: str, files: ModelFiles, *, whole: bool = False) -> ModelFiles:
        options, memory = self.names.options(name), self.available_memory()
        return download_model(name, files, options, memory=memory, on_cluster=bool(self.cluster), whole=whole)

    def _load_on_cluster(self, plan: LoadPlan) -> ModelResources:
        """Only the cluster's planner knows what fits, so each refusal unloads a model or drops the vision tower.

        Experts may stay on the nodes' disks once no idle model is left to unload.
        """
        while True:
            with self._lock:
                plan = replace(plan, nodes_may_use_disks=not self._idle())
            try:
                return load(plan, self.cluster)
            except OutOfMemoryError:
                with self._lock:
                    if idle := self._idle():
                        self._drop(idle[0])
                if idle:
                    _await_unloading(idle[0])
                elif plan.model.vision:
                    plan = plan.without_vision()
                else:
                    raise

    def _idle(self) -> list[_HostedModel]:
        """The loaded models with no users, least recently used first."""
        idle = [entry for entry in self._entries.values() if not entry.users and entry.runner.is_ready]
        return sorted(idle, key=lambda entry: entry.used_at)

    def _release(self, entry: _HostedModel, key_name: str, is_background: bool) -> None:
        with self._lock:
            entry.users, entry.used_at = entry.users - 1, time.monotonic()
            entry.requests[key_name] -= not is_background
            is_unwanted = entry.is_unloading or entry.idle_timeout == 0 or entry.runner.ended
            if is_unwanted and not entry.users:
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
        threading.Thread(target=_give_back_memory, args=([entry.runner],), name="shoal-unload", daemon=True).start()

    def _free_for(self, own: _HostedModel | None, free: int) -> int:
        """The system's free bytes, less those that other models may yet touch, within `memory`. It needs the lock."""
        others = [each for each in self._entries.values() if each is not own and not each.runner.ended]
        free -= sum(each.uncommitted_bytes() for each in others)
        if self.options.memory:
            taken = sum(each.runner.model.max_bytes if each.runner.is_ready else each.reserved for each in others)
            free = min(free, int(self.options.memory) - taken)
        return max(0, free)

    def _make_room(self, loading: _HostedModel, needed: int, least: int) -> int:
        """Unload idle models until `needed` bytes are free, reserve those for `loading`, and return what is free.

        It can run in `least`, with weights on the disk. No model is unloaded if even that is out of reach.
        """
        while True:
            free = _host.free_memory()
            with self._lock:
                free, idle = self._free_for(loading, free), self._idle()
                too_little = free + sum(entry.runner.model.max_bytes for entry in idle) < least
                if free >= needed or not idle or too_little:
                    loading.reserved = min(needed, free) if least < needed else needed
                    return free
                self._drop(idle[0])
            _await_unloading(idle[0])


def _await_unloading(entry: _HostedModel) -> None:
    log.info("unloading %s to make room", entry.runner.name)
    entry.runner.close()


def _give_back_memory(runners: list[Runner]) -> None:
    """A model's tokenizer and tables are in cycles of references, and the allocator would keep what those free."""
    runners.pop().close()
    time.sleep(_SETTLE_SECONDS)
    gc.collect()
    _host.trim_memory()
