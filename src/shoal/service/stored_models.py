"""The models that a server has on its disk, which of them may be deleted, and whether another would fit."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shoal._errors import DiskError, ModelNotFoundError, RequestError, ShoalError
from shoal.backends.common.sizing import WORKING_BYTES
from shoal.catalog.listing import ModelCard, describe_model, downloaded_cards, hub_file
from shoal.checkpoints.locate import find_local
from shoal.checkpoints.ollama import store
from shoal.checkpoints.remote import hub
from shoal.engine.preview import Preview
from shoal.service.registry import Registry


@dataclass(frozen=True)
class StoredModel:
    name: str
    source: Literal["operator", "cache", "ollama"]
    file: str | None  # see `hub_file`
    card: ModelCard
    size: int  # bytes on the disk
    can_delete: bool


def stored_models(registry: Registry) -> list[StoredModel]:
    """The served and loaded models come first. Others are listed if none is served, or if downloads are allowed."""
    cards = downloaded_cards() if registry.allow_downloads or not registry.served else {}
    loaded = {runner.name: runner.model for runner in registry.runners()}
    named, models = _real_files(_served_paths(registry)), list[StoredModel]()
    for name in dict.fromkeys([*registry.served, *(each for each in loaded if each not in cards), *cards]):
        with suppress(ShoalError, OSError):
            path = loaded[name].path if name in loaded else registry.names.downloaded_path(name)
            card, file = cards.get(name) or describe_model(path), hub_file(path)
            if name in registry.served:
                models.append(StoredModel(name, "operator", file, card, card.size, can_delete=False))
            elif store.is_manifest(path):
                models.append(StoredModel(name, "ollama", file, card, card.size, can_delete=False))
            elif name in loaded or all(each.file != file for each in models):
                size = sum(part.stat().st_size for part in hub.model_files(path))
                can_delete = registry.allow_downloads and name in cards and not _would_delete_any(name, named)
                models.append(StoredModel(name, "cache", file, card, size, can_delete))
    return models


def unfinished_downloads(registry: Registry) -> dict[str, int]:
    """The bytes that interrupted downloads have left, by repository."""
    busy, sizes = _busy_repositories(registry), {}
    for repository, files in hub.unfinished().items():
        with suppress(OSError):
            if repository not in busy:
                sizes[repository] = sum(file.stat().st_size for file in files)
    return sizes


def delete_model(registry: Registry, name: str) -> None:
    """Delete one model from the hub's cache."""
    if name not in hub.cached_models():
        raise ModelNotFoundError(f"{name!r:.200} is not a model in the Hugging Face cache; only those can be deleted")
    if _would_delete_any(name, _real_files(_served_paths(registry))):
        raise RequestError(f"the server was started with {name}'s files; stop it, and use `shoal rm`", "name")
    if name in registry.unloading():
        raise RequestError(f"{name} is still answering, and unloads when it has finished; delete it then", "name")
    if _would_delete_any(name, _real_files(runner.model.path for runner in registry.runners())):
        raise RequestError(f"{name} is loaded; unload it first", "name")
    _refuse_if_busy(registry, hub.repository_of(name))
    try:
        hub.remove_model(name)
    except OSError as error:
        raise DiskError(f"can't delete {name} ({error.strerror}); check the cache's permissions") from None


def delete_unfinished(registry: Registry, repository: str) -> None:
    _refuse_if_busy(registry, repository)
    files = {file.resolve() for file in hub.unfinished().get(repository, ())}
    if files & _real_files(_served_paths(registry)):
        raise RequestError(f"the server was started with {repository}'s files; stop it, and use `shoal rm`", "name")
    if files & _real_files(each.model.path for each in registry.runners()):
        raise RequestError(f"a model of {repository} is loaded; unload it first", "name")  # a node has only its shards
    try:
        hub.remove_unfinished(repository)
    except OSError as error:
        raise DiskError(f"can't delete from {repository} ({error.strerror}); check the cache's permissions") from None
    for pull in registry.pulls.statuses():
        if pull.name.partition(":")[0] == repository:
            registry.pulls.dismiss(pull.name)


def _refuse_if_busy(registry: Registry, repository: str) -> None:
    if repository in _busy_repositories(registry):
        raise RequestError(f"a model of {repository} is downloading or loading; wait for it, or cancel it", "name")


def _busy_repositories(registry: Registry) -> set[str]:
    pulling = [pull.name for pull in registry.pulls.statuses() if pull.phase in ("checking", "downloading")]
    served = registry.names.served
    loading = [served[name].source if name in served else name for name in registry.loading()]
    return {match["repository"] for name in pulling + loading if (match := hub.MODEL_ID.match(name))}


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
        on_device, on_host = runtime.device_memory(), registry.available_memory()
        memory = on_host if on_device is None else max(on_device, on_host if runtime.can_fall_back else 0)
        return Room(memory, 0, runtime.holds_floats)

    def holds(self, needed: int) -> bool:
        """On a cluster, this is an estimate for a pipeline, each of whose stages has its own working memory."""
        return needed + WORKING_BYTES * max(self.nodes - 1, 0) <= self.memory

    def holds_model(self, preview: Preview) -> bool:
        """A preview's own verdict leaves out other nodes, and the memory that idle models would give up."""
        is_on_device = not self.nodes and preview.is_on_device
        return (is_on_device and preview.context is not None) or self.holds(preview.least[1])
