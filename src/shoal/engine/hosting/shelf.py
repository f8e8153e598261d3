"""The models that a server has on its disk, and which of them may be deleted."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shoal._errors import DiskError, ModelNotFoundError, RequestError, ShoalError
from shoal.checkpoints.locate import find_local
from shoal.checkpoints.ollama import store
from shoal.checkpoints.remote import hub
from shoal.checkpoints.remote.hub_client import hub_location, is_in_cache
from shoal.engine.hosting import catalog
from shoal.engine.hosting.registry import Registry
from shoal.engine.loaded_model import ModelCard


@dataclass(frozen=True)
class StoredModel:
    name: str
    source: Literal["operator", "cache", "ollama"]
    file: str | None  # see `hub_file`
    card: ModelCard
    size: int  # bytes on the disk
    can_delete: bool


def hub_file(path: Path) -> str | None:
    """What a model's path is in every revision. One model has several names, such as OWNER/NAME and OWNER/NAME:Q8_0."""
    return "/".join(hub_location(path)[::2]) if is_in_cache(path) else None


def stored_models(registry: Registry) -> list[StoredModel]:
    """Those named and loaded come first. The others are listed if none was named, or if downloads are allowed."""
    cards = catalog.downloaded() if registry.allow_downloads or not registry.served else {}
    loaded = {runner.name: runner.model for runner in registry.runners()}
    named, models = _real_files(_operators_paths(registry)), list[StoredModel]()
    for name in dict.fromkeys([*registry.served, *(each for each in loaded if each not in cards), *cards]):
        with suppress(ShoalError, OSError):
            path = loaded[name].path if name in loaded else registry.downloaded_path(name)
            card, file = cards.get(name) or catalog.describe(path), hub_file(path)
            if name in registry.served:
                models.append(StoredModel(name, "operator", file, card, card.size, can_delete=False))
            elif store.is_manifest(path):
                models.append(StoredModel(name, "ollama", file, card, card.size, can_delete=False))
            elif not file:  # an `Engine` has lent it
                models.append(StoredModel(name, "operator", file, card, card.size, can_delete=False))
            elif name in loaded or all(each.file != file for each in models):
                size = sum(part.stat().st_size for part in hub.model_files(path))
                can_delete = registry.allow_downloads and name in cards and not _takes_any(name, named)
                models.append(StoredModel(name, "cache", file, card, size, can_delete))
    return models


def unfinished(registry: Registry) -> dict[str, int]:
    """The bytes that interrupted downloads have left, by repository."""
    busy, sizes = _busy_repositories(registry), {}
    for repository, files in hub.unfinished().items():
        with suppress(OSError):
            if repository not in busy:
                sizes[repository] = sum(file.stat().st_size for file in files)
    return sizes


def delete(registry: Registry, name: str) -> None:
    """Delete one model from the hub's cache."""
    if name not in hub.cached_models():
        raise ModelNotFoundError(f"{name!r:.200} is not a model in the Hugging Face cache; only those can be deleted")
    if _takes_any(name, _real_files(_operators_paths(registry))):
        raise RequestError(f"the server was started with {name}'s files; stop it, and use `shoal rm`", "name")
    if name in registry.unloading():
        raise RequestError(f"{name} is still answering, and unloads when it has finished; delete it then", "name")
    if _takes_any(name, _real_files(runner.model.path for runner in registry.runners())):
        raise RequestError(f"{name} is loaded; unload it first", "name")
    _refuse_if_busy(registry, hub.repository_of(name))
    try:
        hub.remove_only(name)
    except OSError as error:
        raise DiskError(f"can't delete {name} ({error.strerror}); check the cache's permissions") from None


def delete_unfinished(registry: Registry, repository: str) -> None:
    _refuse_if_busy(registry, repository)
    files = {file.resolve() for file in hub.unfinished().get(repository, ())}
    if files & _real_files(_operators_paths(registry)):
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


def _operators_paths(registry: Registry) -> Iterator[Path]:
    """Of the models, drafts and adapters that the server was started with."""
    served = registry.names.served.values()
    sources: list[str | os.PathLike[str] | None] = [model.source for model in served]
    for options in (registry.options, *(model.options for model in served)):
        sources += [options.draft, *options.adapters.values()]
    for source in filter(None, sources):
        with suppress(ShoalError):
            if path := find_local(os.fspath(source)):
                yield path


def _real_files(models: Iterable[Path]) -> set[Path]:
    """With links followed, since any path may lead into the cache."""
    return {file.resolve() for path in models for file in (path.glob("*") if path.is_dir() else hub.model_files(path))}


def _takes_any(name: str, real_files: Collection[Path]) -> bool:
    return bool(real_files) and any(file.resolve() in real_files for file in hub.files_removed_with(name))
