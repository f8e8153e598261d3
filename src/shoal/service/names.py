"""Which model a name means, and the settings that it runs with."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from shoal._errors import ModelNotFoundError, RequestError, ShoalError
from shoal._host import home
from shoal.checkpoints.locate import downloaded_models, find_downloaded, full_name, hint, served_name
from shoal.checkpoints.ollama import store
from shoal.checkpoints.remote import hub
from shoal.checkpoints.remote.hub_client import hub_location
from shoal.options import LoadOptions

# Clients that must name some model send these.
_PLACEHOLDER_NAMES = ("gpt-", "claude-", "davinci-", "text-davinci-", "text-embedding-")


@dataclass(frozen=True)
class ServedModel:
    """A model that the server was started with."""

    name: str
    source: str  # a path or an id
    options: LoadOptions
    aliases: Sequence[str] = ()
    preload: bool = True  # or else it loads on its first request
    idle_timeout: float | None = None  # seconds; None is the server's


def for_later_models(options: LoadOptions) -> LoadOptions:
    """A server's options, without those that fit only its first model."""
    return options.replace(draft=None, adapters={})


class ModelNames:
    """Resolves names to the served models, of which the first is the default, and then to any that is downloaded."""

    def __init__(self, models: Sequence[str | ServedModel], options: LoadOptions, allow_downloads: bool) -> None:
        self.served: dict[str, ServedModel] = {}
        self._allow_downloads = allow_downloads
        self._files: dict[str, Path | None] = {}  # by name, as `note_file` last found them
        for model in models:
            if isinstance(model, str):
                model = ServedModel(served_name(model), model, for_later_models(options) if self.served else options)
            if (other := self.served.setdefault(model.name, model).source) != model.source:
                raise ShoalError(f"{other} and {model.source} would both be served as {model.name}; rename one")
        self._other_options = for_later_models(options) if self.served else options
        self.aliases: dict[str, str] = {}
        for model in self.served.values():
            for alias in map(_without_latest, model.aliases):
                if not alias.strip():
                    raise ShoalError(f"an alias of {model.name} is empty; give it a name")
                taken = _in_any_case(alias, [*self.served, *self.aliases])
                if taken and (owner := self.aliases.get(taken, taken)) != model.name:
                    raise ShoalError(f"the alias {alias} of {model.name} already names {owner}; choose another")
                if not taken:
                    self.aliases[alias] = model.name
        if options.adapters and not self.served:
            raise ShoalError("`adapters` applies to the first model that is named; name one", "adapters")
        self.adapters: dict[str, str] = {}  # each LoRA adapter's model
        for model in self.served.values():
            for name in model.options.adapters:
                if _find_adapter(name, [*self.served, *self.aliases, *self.adapters]):
                    raise ShoalError(f"an adapter is named {name}, as a model or another adapter is; rename it")
                self.adapters[name] = model.name

    def options(self, name: str) -> LoadOptions:
        return self.served[name].options if name in self.served else self._other_options

    def check_adapter_name(self, model: str, name: str, *, replaces: bool) -> None:
        if model not in self.served:
            raise RequestError(f"adapters go on a model that the server was started with; name {model} there", "model")
        if replaces and self.adapters.get(name) == model:
            return
        if _find_adapter(name, [*self.served, *self.aliases, *self.adapters, "default"]):
            advice = ", or set load_inplace" if self.adapters.get(name) == model else ""
            raise RequestError(
                f"a model or an adapter is named {name!r:.80} already; choose another{advice}", "lora_name"
            )

    def set_adapter(self, model: str, name: str, path: Path | None) -> None:
        """Add an adapter to a served model, or with no path remove it. Other threads may be reading the old tables."""
        served = self.served[model]
        paths = {each: source for each, source in served.options.adapters.items() if each != name}
        options = served.options.replace(adapters=paths | ({name: path} if path else {}))
        self.served[model] = replace(served, options=options)
        others = {each: owner for each, owner in self.adapters.items() if each != name}
        self.adapters = others | ({name: model} if path else {})
        vars(self).pop("_folders", None)

    def resolve(
        self, name: str | None, loaded: Collection[str], default: Callable[[], str | None] = lambda: None
    ) -> str:
        """The model or adapter that a request's name means. The name is never treated as a path. Reads files.

        For no name or a placeholder, `default` may give a better one than the first that is served.
        """
        if adapter := _find_adapter(name or "", self.adapters):
            return adapter
        if name and (name in self.served or name in loaded):
            return name
        name = _without_latest(name or "")
        if known := _in_any_case(name, [*self.served, *self.aliases, *loaded]):
            return self.aliases.get(known, known)
        name = full_name(name)  # with its owner, a name such as gpt-oss-20b is no placeholder
        if known := _in_any_case(name, [*self.served, *loaded]):
            return known
        manifest = store.find(name)  # gpt-oss is a real name there
        is_placeholder = name.startswith(_PLACEHOLDER_NAMES) and "/" not in name and not manifest
        if (name in ("", "default") or is_placeholder) and (first := default() or next(iter(self.served), None)):
            return first
        if not name:
            raise RequestError("model is required, since this server was started with none; see /v1/models", "model")
        # One model has several spellings, and must not load twice.
        is_id = hub.MODEL_ID.fullmatch(name)
        if is_id and (
            same := next((m for m in self.served.values() if hub.id_in(m.source).casefold() == name.casefold()), None)
        ):
            return same.name
        if is_id and (cached := hub.find_cached(name)):
            return hub_location(cached)[0] + name.removeprefix(is_id["repository"])  # in the cache's letter case
        if manifest:
            return next(
                (m.name for m in self.served.values() if store.find(m.source) == manifest), store.name_of(manifest)
            )
        if is_id and self._allow_downloads:
            return name
        served = f"it serves {', '.join(self.served)}" if self.served else "see /v1/models"
        offered = [*self.served, *self.aliases, *self.adapters, *loaded, *(() if self.served else downloaded_models())]
        advice = hint(name, dict.fromkeys(offered)) or f"{served}, or fetch it with `shoal pull`"
        raise ModelNotFoundError(f"model {name!r:.200} is not on this server; {advice}")

    def note_file(self, name: str, loaded: Mapping[str, Path], *, may_ask_hub: bool) -> None:
        """Find the file of a resolved name, and of the names that may share it, for `same_model`. Reads files.

        Only the hub knows whether two names that are not downloaded, such as NAME and NAME:Q4_K_M, mean one file.
        """
        self._files.setdefault(name, None)
        repository = hub.repository_key(name)
        sources = {each: each for each in list(self._files) if hub.repository_key(each) == repository}
        sources |= {model.name: model.source for model in self.served.values()}
        paths = {each: loaded[each] for each in sources if each in loaded}
        for each in sources.keys() - paths.keys():
            with suppress(ShoalError, OSError):
                paths[each] = self.downloaded_path(each)
        absent = {
            each: id for each, id in sources.items() if each not in paths and hub.repository_key(id) == repository
        }
        if may_ask_hub and name in absent and len(absent) > 1:
            with suppress(ShoalError):  # the download will report it
                on_hub = hub.paths_on_hub(list(absent.values()))
                paths |= {each: on_hub[id] for each, id in absent.items() if id in on_hub}
        self._files |= {each: path.resolve() for each, path in paths.items()}

    def same_model(self, name: str, others: Iterable[str]) -> str:
        """The first of `others` that means the same file as `name`, or else `name`. Reads no files."""
        file = self._files.get(name)
        return next((each for each in others if file and self._files.get(each) == file), name)

    def without_paths(self, message: str) -> str:
        """Cut each of the server's paths in a message down to its last part."""
        return self._folders.sub("", message)

    @cached_property
    def _folders(self) -> re.Pattern[str]:
        """Matches a path up to its last separator. Only a folder that is known here may be relative or have spaces."""
        named = [
            Path(source)
            for model in self.served.values()
            for source in (model.source, model.options.draft, *model.options.adapters.values())
            if source and (Path(source).expanduser().exists() or Path(source).is_absolute())
        ]
        known = [home(), Path.home(), hub.cache_folder(), *store.stores(), *(path.parent for path in named)]
        known += Path("/").glob("*")
        forms = {str(form) for path in known for form in (path, path.expanduser().resolve()) if form.name}
        starts = "|".join(map(re.escape, sorted(forms, key=len, reverse=True)))
        return re.compile(rf"(?<![\w/\\.#-])(?:{starts}|[A-Z]:)[/\\](?:[^\s/\\]+[/\\])*")

    def downloaded_path(self, name: str) -> Path:
        """The files of a resolved model, or of an adapter's model. Never downloads them."""
        name = self.adapters.get(name, name)
        source = self.served[name].source if name in self.served else name
        if name in self.served and (path := Path(source).expanduser()).exists():
            return path
        if cached := find_downloaded(source):
            return cached
        raise ModelNotFoundError(f"model {name} is not downloaded; fetch it with `shoal pull`")


def _find_adapter(name: str, known: Iterable[str]) -> str | None:
    """In any letter case, and with or without Ollama's tag."""
    wanted = _without_latest(name).casefold()
    return next((each for each in known if _without_latest(each).casefold() == wanted), None)


def _without_latest(name: str) -> str:
    return re.sub(r"(?i):latest$", "", name)


def _in_any_case(name: str, names: Sequence[str]) -> str | None:
    return name if name in names else next((each for each in names if each.casefold() == name.casefold()), None)
