"""Models on the Hugging Face hub, kept in its standard cache so that other tools share them."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qs, unquote

from shoal._errors import CheckpointError, ModelNotFoundError, ShoalError
from shoal.checkpoints import gguf_file, safetensors_folder
from shoal.checkpoints.checkpoint import read_json
from shoal.checkpoints.draft_heads import head_name_in_config, is_head_file
from shoal.checkpoints.remote import downloads
from shoal.checkpoints.remote.hub_client import (
    client,
    hub_location,
    is_in_cache,
    listings,
    snapshot_of,
    translate_errors,
    with_retries,
)
from shoal.checkpoints.remote.tags import TAG, choose_gguf, gguf_heads, gguf_models, tag_among, tags_of

MODEL_ID = re.compile(rf"(?P<repository>\w[\w.-]{{0,95}}/\w[\w.-]{{0,95}})(:(?P<tag>{TAG}))?", re.ASCII)

_ADDRESS = re.compile(
    r"(https?://)?(www\.)?(hf|huggingface)\.co/(?P<repository>[^/:?#]+/[^/:?#]+)(:(?P<tag>[^/?#]+))?"
    r"(/(?P<page>tree|blob|resolve)/(?P<revision>[^/?#]+)(/(?P<file>[^?#]*))?)?/?(?P<query>[?#].*)?",
    re.IGNORECASE,
)

CONFIG_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
    # An embedder's dense layers, which are a few MB.
    *(f"{number}_Dense/{name}" for number in (2, 3) for name in ("config.json", "model.safetensors")),
    safetensors_folder.INDEX,
)


def could_be_id(name: str) -> bool:
    """Whether a name that is no existing path may be a Hugging Face id. FOLDER/FILE.gguf is taken for a wrong path."""
    return bool(MODEL_ID.fullmatch(name)) and (":" in name or not name.endswith(".gguf"))


def id_in(name: str) -> str:
    """The id in `hf.co/OWNER/NAME[:TAG]`, or in the address of a repository or a file. Else the name itself."""
    if not (match := _ADDRESS.fullmatch(name)):
        return name
    if match["revision"] not in (None, "main"):
        raise ModelNotFoundError(
            f"{name!r:.300} names a revision, and Shoal downloads only main; "
            "fetch it with `hf download --revision`, and give the path"
        )
    shown = parse_qs((match["query"] or "")[1:]).get("show_file_info", [""])[0]
    file, tag = (shown or unquote(match["file"] or "")).rstrip("/").rpartition("/")[2], match["tag"]
    if file.endswith(".gguf"):
        tag = gguf_file.stem(file)
    elif file and match["page"] == "tree":  # a folder that is named after its quantisation
        tag = file
    return f"{match['repository']}:{tag}" if tag and tag.lower() != "latest" else match["repository"]


def repository_of(name: str) -> str:
    """The OWNER/NAME of a Hugging Face id, without any tag. Raises if the name is not an id."""
    return _parse_id(name)[0]


def _parse_id(name: str) -> tuple[str, str | None]:
    match = MODEL_ID.fullmatch(name := id_in(name))
    if not match or "--" in name or ".." in name:
        raise ModelNotFoundError(f"{name!r} is not a Hugging Face id; write it as OWNER/NAME or OWNER/NAME:Q4_K_M")
    return match["repository"], match["tag"]


def cache_folder() -> Path:
    return Path(client().constants.HF_HUB_CACHE)


def repository_key(name: str) -> str | None:
    """What all names in one repository have in common, since the hub ignores letter case. None if it is no id."""
    match = MODEL_ID.match(id_in(name))
    return match["repository"].casefold() if match else None


def _folder_name(repository: str) -> str:
    return f"models--{repository.replace('/', '--')}"


def _repository_folders(repository: str) -> list[Path]:
    """A repository's folders in the cache, this spelling first. Other tools make one for each letter case typed."""
    wanted = _folder_name(repository)
    folders = [folder for folder in cache_folder().glob("models--*") if folder.name.casefold() == wanted.casefold()]
    return sorted(folders, key=lambda folder: (folder.name != wanted, folder.name))


def with_short_paths(message: str, name: str) -> str:
    """Shorten a message about a model, by replacing its snapshot folder's path with its repository's name."""
    repository = repository_of(name)
    snapshots = cache_folder() / _folder_name(repository) / "snapshots"
    return re.sub(re.escape(str(snapshots)) + r"[/\\]\w+", repository, message, flags=re.IGNORECASE)


def _snapshots(repository: str) -> list[Path]:
    """The folders of a repository's cached revisions: the one that `main` names, then the others, newest first."""
    snapshots = []
    for folder in _repository_folders(repository):
        main = (folder / "refs/main").read_text().strip() if (folder / "refs/main").is_file() else None
        snapshots += sorted(folder.glob("snapshots/*"), key=lambda path: (path.name != main, -path.stat().st_mtime))
    return snapshots


def _snapshot_files(folder: Path) -> list[Path]:
    """The files of all revisions in a repository's folder, including links whose blobs are gone."""
    return [Path(parent, name) for parent, _, names in os.walk(folder / "snapshots") for name in names]


def _gguf_names(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf") if not path.is_dir()]


def find_cached(name: str) -> Path | None:
    """The folder or GGUF file of a completely downloaded model, in any letter case. Uses no network.

    A server calls this for each request, so it reads one repository's folder and does not scan the cache.
    """
    repository, tag = _parse_id(name)
    for snapshot in _snapshots(repository):
        if not tag and _has_all(snapshot, ["config.json"]):
            with suppress(CheckpointError):  # a damaged index or config.json
                has_words = _has_all(snapshot, ["tokenizer.json"]) or _is_draft_head(snapshot)
                if has_words and _has_all(snapshot, safetensors_folder.weight_files(snapshot)):
                    return snapshot
        first = choose_gguf([file for file in _gguf_names(snapshot) if (snapshot / file).is_file()], tag)
        if first and _has_all(snapshot, gguf_file.part_names(first)):
            return snapshot / first
    return None


def cached_with_short_name(name: str) -> list[str]:
    """The ids of the downloaded models that are called NAME or NAME:TAG without their owners. -GGUF may be left out."""
    short, colon, tag = name.partition(":")
    if not MODEL_ID.fullmatch(f"owner/{name}"):
        return []
    repositories = [each.name.removeprefix("models--").replace("--", "/") for each in cache_folder().glob("models--*")]
    for wanted in (short.casefold(), f"{short.casefold()}-gguf"):
        ids = {each.casefold(): each + colon + tag for each in repositories if each.casefold().endswith(f"/{wanted}")}
        if found := sorted(each for each in ids.values() if MODEL_ID.fullmatch(each) and find_stored(each)):
            return found
    return []


def _has_all(snapshot: Path, files: Iterable[str]) -> bool:
    return all((snapshot / file).is_file() for file in files)


def _is_draft_head(folder: Path) -> bool:
    """A head needs no tokenizer of its own."""
    return head_name_in_config(read_json(folder / "config.json")) is not None


def find_stored(name: str) -> Path | None:
    """Like `find_cached`, but the model may lack some of its files. With no tag, its safetensors come first."""
    repository, tag = _parse_id(name)
    whole = find_cached(name)
    if whole and (tag or whole.is_dir()):
        return whole
    for snapshot in _snapshots(repository):
        has_config = all(os.path.lexists(snapshot / file) for file in ("config.json", "tokenizer.json"))
        if not tag and has_config and any(snapshot.glob("*.safetensors")):
            return snapshot
        if tag and (first := choose_gguf(_gguf_names(snapshot), tag)):
            return snapshot / first
    return whole


def name_of(path: Path) -> str:
    """The name that means only this folder or GGUF file of the cache."""
    repository, _, file = hub_location(path)
    files = [each for snapshot in _snapshots(repository) for each in _gguf_names(snapshot)]
    return f"{repository}:{tag_among(files, file)}" if file else repository


def stored_paths() -> dict[str, Path]:
    """Every model that has weights in the cache, whole or not, by the name that loads it.

    huggingface_hub's `scan_cache_dir` would leave out all of a repository for one broken link.
    """
    models: dict[str, Path] = {}
    for folder in sorted(cache_folder().glob("models--*")):
        repository = folder.name.removeprefix("models--").replace("--", "/")
        files = [file for snapshot in folder.glob("snapshots/*") for file in _gguf_names(snapshot)]
        tags = sorted({tag_among(files, file) for file in gguf_models(files)})
        for name in [repository, *(f"{repository}:{tag}" for tag in tags)]:
            with suppress(CheckpointError, OSError):  # not an id, or a folder that is being deleted
                path = find_stored(name)
                if path and path.is_relative_to(folder) and (name != repository or path.is_dir()):
                    models[name] = path
    return models


def cached_models() -> dict[str, Path]:
    """Every completely downloaded model, by the name that loads it."""
    models = {}
    for name, path in stored_paths().items():
        with suppress(OSError):
            if find_cached(name) == path:
                models[name] = path
    return models


def model_files(path: Path) -> list[Path]:
    """The files that hold the weights of a folder or a GGUF model."""
    if path.is_dir():
        return [path / name for name in safetensors_folder.weight_files(path)]
    return [path.with_name(name) for name in gguf_file.part_names(path.name)]


def remove(name: str) -> None:
    """Delete a repository from the cache, or only one GGUF model of it when the name has a tag."""
    repository, tag = _parse_id(name)
    folders, path = _repository_folders(repository), find_stored(name)
    if not folders or (tag and not path):
        raise ModelNotFoundError(f"{name} is not downloaded; `shoal list` shows the models that are")
    if tag and path:
        own = model_files(path)
        others = [file for folder in folders for file in _snapshot_files(folder) if gguf_file.is_model(file.name)]
        in_use = {each for file in others if file not in own for each in gguf_file.find_mmproj(file)}
        return _delete_files([*own, *(set(gguf_file.find_mmproj(path)) - in_use)])
    for folder in folders:
        _delete_files(_snapshot_files(folder))
        shutil.rmtree(folder, ignore_errors=True)


def remove_model(name: str) -> None:
    """Like `remove`, but a name with no tag deletes only the safetensors if the repository has GGUF models too."""
    if (path := find_stored(name)) and path.is_dir() and _has_gguf_models(name):
        _delete_files(files_removed_with(name))
    else:
        remove(name)


def files_removed_with(name: str) -> list[Path]:
    """The files that `remove_model` would delete: a model's weights, or everything if the whole repository would go."""
    repository, tag = _parse_id(name)
    path = find_stored(name)
    if path and tag:
        return model_files(path)
    if path and path.is_dir() and _has_gguf_models(name):
        return list(path.glob("*.safetensors*"))  # without reading its index, which may be damaged
    return [file for folder in _repository_folders(repository) for file in _snapshot_files(folder)]


def _has_gguf_models(repository: str) -> bool:
    return any(gguf_models(_gguf_names(snapshot)) for snapshot in _snapshots(repository))


def unfinished() -> dict[str, list[Path]]:
    """The files that interrupted downloads left, by repository: partial blobs, and the shards of incomplete models."""
    left: dict[str, list[Path]] = {}
    for partial in sorted(cache_folder().glob(f"models--*/blobs/*{downloads.PARTIAL_SUFFIX}")):
        left.setdefault(partial.parents[1].name.removeprefix("models--").replace("--", "/"), []).append(partial)
    for repository, files in left.items():
        for snapshot in _snapshots(repository):
            for model in (snapshot, *(snapshot / first for first in gguf_models(_gguf_names(snapshot)))):
                with suppress(CheckpointError):
                    parts = model_files(model)
                    present = [part for part in parts if part.is_file()]
                    if present != parts:
                        files += present
    return left


def remove_unfinished(repository: str) -> None:
    _delete_files(unfinished().get(repository, []))


def discard(paths: Iterable[Path]) -> None:
    """Delete files that seem damaged, with their blobs, so that a download fetches them again.

    One that still has the SHA-256 that its blob is named by stays: it is as the hub sent it, and may suit other tools.
    """
    _delete_files((path for path in paths if not _has_its_digest(path)), keeps_shared=False)


def _has_its_digest(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == _target(path).name


def _delete_files(paths: Iterable[Path], *, keeps_shared: bool = True) -> None:
    """Delete files of the cache, and those of their blobs that no other file uses."""
    files = frozenset(paths)
    folders = {snapshot_of(file).parents[1] for file in files if is_in_cache(file)}
    # A link that someone made by hand may point at their own file, which must stay.
    blobs = {blob for blob in map(_target, files) if blob.parent.parent in folders}
    if keeps_shared:
        blobs -= {_target(file) for folder in folders for file in _snapshot_files(folder) if file not in files}
    nothing = frozenset[Path]()
    client().DeleteCacheStrategy(
        0, frozenset(blobs - files), nothing, nothing, nothing, files=files, cache_dir=cache_folder()
    ).execute()


def _target(file: Path) -> Path:
    """Follows only one link, since a repository's blob may be a link into a store that repositories share."""
    return Path(os.path.normpath(file.parent / file.readlink())) if file.is_symlink() else file


def resolve(name: str) -> Path:
    """The folder or GGUF file that the newest revision of a model has in the cache.

    For a folder, this downloads the configuration and the tokenizer. It downloads no weights.
    """
    repository, tag = _parse_id(name)
    with translate_errors(repository, name):
        return _resolve(repository, tag, *_list_files(repository))


def paths_on_hub(names: Sequence[str]) -> dict[str, Path]:
    """What `resolve` would return for those of one repository's names that exist. It downloads nothing."""
    repository, paths = repository_of(names[0]), {}
    with translate_errors(repository, repository):
        snapshot, files = _list_files(repository)
    for name in names:
        with suppress(ModelNotFoundError):
            paths[name] = _choose(*_parse_id(name), snapshot, files)
    return paths


def resolve_all(name: str) -> dict[str, Path]:
    """Like `resolve`, but a GGUF repository with no tag gives all of its models. The keys are names that load them."""
    repository, tag = _parse_id(name)
    with translate_errors(repository, name):
        snapshot, files = _list_files(repository)
        if tag or _has_safetensors(files) or not gguf_models(files):
            return {name: _resolve(repository, tag, snapshot, files)}
    return {f"{repository}:{tag}": snapshot / file for tag, file in tags_of(files).items()}


def locate_adapter(name: str, peft_files: Sequence[str]) -> Path:
    """The folder or GGUF file of a LoRA adapter, which is downloaded unless it is in the cache."""
    repository, tag = _parse_id(name)
    if not tag:
        for snapshot in _snapshots(repository):
            if all((snapshot / file).is_file() for file in peft_files):
                return snapshot
    if cached := find_cached(name):
        return cached
    with translate_errors(repository, name):
        snapshot, files = _list_files(repository)
        is_peft = not tag and set(peft_files) <= set(files)
        path = snapshot if is_peft else _resolve(repository, tag, snapshot, gguf_models(files))
    downloads.fetch([snapshot / file for file in peft_files] if is_peft else [path])
    return path


def heads_beside(path: Path) -> list[str]:
    """The names of the draft heads in the repository of a model of the cache.

    With no network, those are the ones that are downloaded.
    """
    repository, snapshot = hub_location(path)[0], snapshot_of(path)
    if snapshot not in listings and not path.is_dir():
        with suppress(ShoalError), translate_errors(repository, repository):
            snapshot = _list_files(repository)[0]
    files = listings.get(snapshot) or _gguf_names(snapshot)
    return [f"{repository}:{tag}" for tag in sorted(gguf_heads(files))]


def remote_mmproj(path: Path) -> tuple[Path, ...]:
    """The best mmproj file on the hub for a resolved GGUF model. Empty for a folder, or if the repository has none."""
    if path.is_dir() or is_head_file(path.name):
        return ()
    snapshot = snapshot_of(path)
    return gguf_file.rank_mmproj(path, (snapshot / file for file in listings.get(snapshot, ())))[:1]


def download_weights(path: Path) -> None:
    """Download the missing weights of a model that `resolve` returned."""
    # The mmproj comes first, since a model counts as downloaded once its own files are there.
    downloads.fetch(remote_mmproj(path), model_files(path))
    # refs/main moves last, so that the previous revision stays in use until this one is complete.
    repository, revision, _ = hub_location(path)
    with translate_errors(repository, repository):
        main_ref = cache_folder() / _folder_name(repository) / "refs/main"
        main_ref.parent.mkdir(exist_ok=True)
        main_ref.write_text(revision)


def is_snapshot_file(path: Path) -> bool:
    """Whether a path names a file directly inside a snapshot folder, in this machine's hub cache or another's."""
    return len(path.parts) > 3 and path.parts[-3] == "snapshots" and path.parts[-4].startswith("models--")


def in_this_cache(path: Path) -> Path:
    """Translate the path of a file in another machine's hub cache to this machine's cache."""
    return Path(cache_folder(), *path.parts[-4:])


def ensure_downloaded(path: Path) -> Path:
    """If `path` names a file in the cache that is missing, download just that file."""
    if not path.exists() and is_snapshot_file(path):
        downloads.fetch([path])
    return path


def _list_files(repository: str) -> tuple[Path, list[str]]:
    """The snapshot folder of the newest revision, and the names of its files on the hub."""
    info = with_retries(lambda: client().HfApi().model_info(repository, timeout=30))
    files = [sibling.rfilename for sibling in info.siblings or []]
    # Every letter case of the name shares one folder: the one that has most already, or else the hub's own spelling.
    spelling = info.id if info.id.casefold() == repository.casefold() else repository
    new = cache_folder() / _folder_name(spelling)
    folder = max(_repository_folders(repository), key=lambda each: len(_snapshot_files(each)), default=new)
    snapshot = folder / "snapshots" / str(info.sha)
    listings[snapshot] = files
    return snapshot, files


def _has_safetensors(files: Sequence[str]) -> bool:
    return safetensors_folder.SINGLE in files or safetensors_folder.INDEX in files


def _resolve(repository: str, tag: str | None, snapshot: Path, files: Sequence[str]) -> Path:
    path = _choose(repository, tag, snapshot, files)
    if path == snapshot:
        # Beside a single file of weights, an index may be left over and name shards that aren't there.
        stale = safetensors_folder.INDEX if safetensors_folder.SINGLE in files else None
        for file in CONFIG_FILES:
            if file in files and file != stale:
                client().hf_hub_download(hub_location(snapshot)[0], file, revision=snapshot.name)
    return path


def _choose(repository: str, tag: str | None, snapshot: Path, files: Sequence[str]) -> Path:
    if not tag and _has_safetensors(files):
        return snapshot
    if first := choose_gguf(files, tag):
        return snapshot / first
    if tags := sorted(tags_of(files)) + sorted(gguf_heads(files)):
        raise ModelNotFoundError(f"{repository} has no {tag or 'default'} file; add one of :{' :'.join(tags)}")
    raise ModelNotFoundError(f"{repository} has no {'GGUF' if tag else 'safetensors or GGUF'} weights")
