"""The models that a server has on its disk, which of them may be deleted, and whether another would fit."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shoal._errors import DiskError, ModelNotFoundError, RequestError, ShoalError
from shoal.backends.common.sizing import WORKING_BYTES
from shoal.catalog.damage import damaged_models
from shoal.catalog.listing import ModelCard, describe_model, downloaded_cards, hub_file
from shoal.checkpoints.locate import find_local, full_name
from shoal.checkpoints.ollama import store
from shoal.checkpoints.remote import hub
from shoal.engine.preview import Preview
from shoal.service.callers import Caller
from shoal.service.registry import Registry


@dataclass(frozen=True)
class StoredModel:
    name: str
    source: Literal["operator", "cache", "ollama"]
    file: str | None  # see `hub_file`
    card: ModelCard
    size: int  # bytes on the disk
    can_delete: bool


@dataclass(frozen=True)
class DamagedModel:
    name: str
    files: list[str]  # the names of those that are damaged
    size: int  # bytes that deleting it would free


def stored_models(registry: Registry) -> list[StoredModel]:
    """The served and loaded models come first. A request may name any of the others too."""
    cards = downloaded_cards()
    loaded = {runner.name: runner.model for runner in registry.runners()}
    named, models = _real_files(_served_paths(registry)), list[StoredModel]()
    for name in dict.fromkeys([*registry.served, *(each for each in loaded if each not in cards), *cards]):
        with suppress(ShoalError, OSError):
            path = loaded[name].path if name in loaded else registry.names.downloaded_path(name)
            card = cards.get(name) or describe_model(path)
            file = hub_file(path)
            if name in registry.served:
                models.append(StoredModel(name, "operator", file, card, card.size, can_delete=False))
            elif store.is_manifest(path):
                models.append(StoredModel(name, "ollama", file, card, card.size, can_delete=False))
            elif name in loaded or all(each.file != file for each in models):
                size = sum(part.stat().st_size for part in hub.model_files(path))
                listed = _listed_name(name)
                can_delete = registry.allow_downloads and bool(listed and not _would_delete_any(listed, named))
                models.append(StoredModel(name, "cache", file, card, size, can_delete))
    return models


def damaged_downloads(registry: Registry) -> list[DamagedModel]:
    """The damaged models in the hub's cache, except those that are being fetched again."""
    busy, models = registry.busy_repositories(), []
    # A cluster's node downloads only its own shards.
    for name, files in damaged_models(downloaded_cards(), needs_all_parts=not registry.cluster).items():
        with suppress(OSError):
            if hub.repository_key(name) not in busy:
                size = sum(file.stat().st_size for file in hub.files_removed_with(name) if file.is_file())
                models.append(DamagedModel(name, [file.name for file in files], size))
    return models


def unfinished_downloads(registry: Registry) -> dict[str, int]:
    """The bytes that interrupted downloads have left, by repository."""
    busy, sizes = registry.busy_repositories(), {}
    for repository, files in hub.unfinished().items():
        with suppress(OSError):
            if hub.repository_key(repository) not in busy:
                sizes[repository] = sum(file.stat().st_size for file in files)
    return sizes


def check_downloads_allowed(caller: Caller, registry: Registry) -> None:
    caller.check_admin("download or delete models")
    if not registry.allow_downloads:
        raise RequestError("this server doesn't download or delete models; start it with `allow_downloads`")


def delete_model(registry: Registry, name: str) -> None:
    """Delete one model from the hub's cache, and unload it if it is idle. A refusal changes nothing."""
    listed = _listed_name(full_name(name))
    if not listed:
        raise ModelNotFoundError(f"{name!r:.200} is not a model in the Hugging Face cache; only those can be deleted")
    _delete(registry, listed, hub.files_removed_with(listed), hub.remove_model)


def delete_unfinished(registry: Registry, repository: str) -> None:
    """A loaded model may be among the files, since a cluster's node has only its own shards."""
    _delete(registry, repository, hub.unfinished().get(repository, []), hub.remove_unfinished)
    for pull in registry.pulls.statuses():
        if hub.repository_key(pull.name) == hub.repository_key(repository):
            registry.pulls.dismiss(pull.name)


def _delete(registry: Registry, name: str, files: Collection[Path], remove: Callable[[str], None]) -> None:
    real_files = {file.resolve() for file in files}
    if real_files & _real_files(_served_paths(registry)):
        raise RequestError(f"the server was started with {name}'s files; stop it, and use `shoal rm`", "name")
    if not all(os.access(file.parent, os.W_OK) for file in files if file.exists()):
        raise DiskError(f"can't delete {name}, whose folder is read-only; check the cache's permissions")
    with registry.deleting(hub.repository_of(name), lambda path: bool(real_files & _real_files([path]))):
        try:
            remove(name)
        except OSError as error:
            raise DiskError(f"can't delete {name} ({error.strerror}); check the cache's permissions") from None


def _listed_name(name: str) -> str | None:
    """The name that deletes only that model. A GGUF model may be loaded under the name of its whole repository."""
    path = hub.find_stored(name) if hub.MODEL_ID.fullmatch(name) else None
    return hub.name_of(path) if path else None


def _served_paths(registry: Registry) -> Iterator[Path]:
    """The paths of the models, drafts and adapters that the server was started with."""
    served = registry.names.served.values()
    sources: list[str | os.PathLike[str] | None] = [model.source for model in served]
    for options in (registry.options, *(model.options for model in served)):
        sources += [options.draft, *options.adapters.values()]
    for source in filter(None, sources):
        with suppress(ShoalError):
            if path := find_local(os.fspath(source)):
                yield path


def _real_files(models: Iterable[Path]) -> set[Path]:
    """The models' files, with links followed, since any path may lead into the cache."""
    return {file.resolve() for path in models for file in (path.glob("*") if path.is_dir() else hub.model_files(path))}


def _would_delete_any(name: str, real_files: Collection[Path]) -> bool:
    return bool(real_files) and any(file.resolve() in real_files for file in hub.files_removed_with(name))


@dataclass(frozen=True)
class Room:
    """The memory that a server could give one more model, if its idle ones were unloaded."""

    memory: int  # bytes
    nodes: int  # 0 without a cluster
    holds_floats: bool  # this machine's back end turns quantised weights into floats

    @staticmethod
    def of(registry: Registry) -> "Room":
        runtime = registry.runtime
        if registry.cluster:
            nodes = registry.cluster.nodes()
            return Room(sum(node.memory for node in nodes), len(nodes), runtime.holds_floats)
        memory = registry.available_memory() + sum(card.device_memory() or 0 for card in runtime.cards())
        return Room(memory, 0, runtime.holds_floats)

    def holds(self, needed: int) -> bool:
        """On a cluster, this is an estimate for a pipeline, each of whose stages has its own working memory."""
        return needed + WORKING_BYTES * max(self.nodes - 1, 0) <= self.memory

    def holds_model(self, preview: Preview) -> bool:
        """A preview's own verdict leaves out other nodes, and the memory that idle models would give up."""
        is_on_device = not self.nodes and preview.is_on_device
        return (is_on_device and preview.context is not None) or self.holds(preview.least_with_disk)
