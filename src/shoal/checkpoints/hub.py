"""Models on the Hugging Face hub, kept in its standard cache so that other tools share them."""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from shoal._errors import CheckpointError, ModelNotFoundError, first_line
from shoal.checkpoints import gguf_file, safetensors_folder

log = logging.getLogger(__name__)

MODEL_ID = re.compile(r"(?P<repository>\w[\w.-]{0,95}/\w[\w.-]{0,95})(:(?P<tag>\w[\w.-]{0,199}))?", re.ASCII)

SMALL_FILES = (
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
    safetensors_folder.INDEX,
)
_TAG = re.compile(r"(?:^|[-._])((?:I?Q|TQ)\d\w*|B?F(?:16|32))$", re.IGNORECASE | re.ASCII)
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0", "Q4_0")

_arriving: dict[Path, tuple[str, int]] = {}  # the name and size of each file that this process is downloading


def _hub() -> Any:
    """huggingface_hub with its telemetry off. It is imported late, since local files don't need it."""
    import huggingface_hub.constants

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    return huggingface_hub


def _parse(name: str) -> tuple[str, str | None]:
    match = MODEL_ID.fullmatch(name)
    if not match or "--" in name or ".." in name:
        raise ModelNotFoundError(f"{name!r} is not a Hugging Face id; write it as OWNER/NAME or OWNER/NAME:Q4_K_M")
    return match["repository"], match["tag"]


def _repository_folder(repository: str) -> Path:
    return Path(_hub().constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"


def _snapshots(repository: str) -> list[Path]:
    """Cached revisions: the one that `main` names, then the others, newest first."""
    folder = _repository_folder(repository)
    main = (folder / "refs/main").read_text().strip() if (folder / "refs/main").is_file() else None
    return sorted(folder.glob("snapshots/*"), key=lambda path: (path.name != main, -path.stat().st_mtime))


def _gguf_names(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf") if path.is_file()]


def _tag(file: str) -> str:
    stem = gguf_file.stem(file.rpartition("/")[2])
    match = _TAG.search(stem)
    return match[1].upper() if match else stem


def _models(files: Sequence[str]) -> list[str]:
    """The first file of each GGUF model."""
    return sorted({gguf_file.part_names(f)[0] for f in files if f.endswith(".gguf") and "mmproj" not in f.lower()})


def _choose(files: Sequence[str], tag: str | None) -> str | None:
    """The first file of the GGUF model that `tag` names. Where several end in it, the plainest name wins."""
    models = _models(files)
    for wanted in [tag] if tag else _DEFAULT_TAGS:
        ending = re.compile(rf"(^|[-./]){re.escape(wanted.removesuffix('.gguf'))}$", re.IGNORECASE)
        if matches := [file for file in models if _tag(file) == wanted.upper() or ending.search(gguf_file.stem(file))]:
            return min(matches, key=len)
    return models[0] if len(models) == 1 and not tag else None


def find_cached(name: str) -> Path | None:
    """The folder or GGUF file of a model that is wholly downloaded. Uses no network."""
    repository, tag = _parse(name)
    for snapshot in _snapshots(repository):
        needed = ["config.json", "tokenizer.json", *safetensors_folder.weight_files(snapshot)]
        if not tag and all((snapshot / file).is_file() for file in needed):
            return snapshot
        first = _choose(_gguf_names(snapshot), tag)
        if first and all((snapshot / file).is_file() for file in gguf_file.part_names(first)):
            return snapshot / first
    return None


def cached_models() -> dict[str, Path]:
    """Every wholly downloaded model, by the name that loads it."""
    models = {}
    for folder in sorted(Path(_hub().constants.HF_HUB_CACHE).glob("models--*--*")):
        repository = folder.name.removeprefix("models--").replace("--", "/")
        tags = {_tag(file) for snapshot in folder.glob("snapshots/*") for file in _models(_gguf_names(snapshot))}
        for name in [repository, *(f"{repository}:{tag}" for tag in sorted(tags))]:
            try:
                path = find_cached(name)
            except CheckpointError:
                continue
            if path and (name != repository or path.is_dir()):
                models[name] = path
    return models


def model_files(path: Path) -> list[Path]:
    """The files that hold the weights of a folder or a GGUF model."""
    if path.is_dir():
        return [path / name for name in safetensors_folder.weight_files(path)]
    return [path.with_name(name) for name in gguf_file.part_names(path.name)]


def remove(name: str) -> None:
    """Delete a repository from the cache, or only one GGUF model of it when the name has a tag."""
    repository, tag = _parse(name)
    folder = _repository_folder(repository)
    if not folder.is_dir() or (tag and not find_cached(name)):
        raise ModelNotFoundError(f"{name} is not downloaded; `shoal list` shows the models that are")
    if not tag:
        cache = _hub().scan_cache_dir(folder.parent)
        revisions = [
            r.commit_hash for repo in cache.repos if repo.repo_path.name == folder.name for r in repo.revisions
        ]
        cache.delete_revisions(*revisions).execute()
        shutil.rmtree(folder, ignore_errors=True)
    elif path := find_cached(name):
        for link in model_files(path):
            blob = link.resolve()
            link.unlink()
            still_used = any(other.resolve() == blob for other in folder.glob("snapshots/**/*"))
            if not still_used and blob.is_relative_to(folder.resolve()):
                blob.unlink(missing_ok=True)


def download(name: str, *, weights: bool = True) -> Path:
    """Fetch the newest revision of a model and return its folder or GGUF file."""
    repository, tag = _parse(name)
    with _explained(repository, name):
        return _download(repository, tag, weights)


def active_downloads() -> Iterator[tuple[str, int, int]]:
    """Each file on its way: its name, the bytes that are here, and its size."""
    for path, (name, size) in list(_arriving.items()):
        with suppress(OSError):
            yield name, path.stat().st_size, size


def is_cached_path(path: Path) -> bool:
    """Whether a path has the form of a file at the top of a revision in a hub cache, here or on another machine."""
    return len(path.parts) > 3 and path.parts[-3] == "snapshots" and path.parts[-4].startswith("models--")


def in_this_cache(path: Path) -> Path:
    """The place in this machine's cache of a file in another machine's."""
    return Path(_hub().constants.HF_HUB_CACHE, *path.parts[-4:])


def ensure_downloaded(path: Path) -> Path:
    """Download a file of the cache if it isn't there."""
    if not path.exists() and is_cached_path(path):
        repository, revision = _origin(path)
        with _explained(repository, path.name):
            _fetch(repository, path.name, revision)
    return path


def read_start(path: Path, size: int) -> bytes:
    """The first bytes of a file of the cache, from the hub."""
    from huggingface_hub.utils._headers import build_hf_headers
    from huggingface_hub.utils._http import get_session, hf_raise_for_status

    repository, revision = _origin(path)
    url, data = _hub().hf_hub_url(repository, path.name, revision=revision), bytearray()
    headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
    with _explained(repository, path.name), get_session().stream("GET", url, headers=headers, timeout=30) as response:
        hf_raise_for_status(response)
        for piece in response.iter_bytes():
            data += piece
            if len(data) >= size:  # a mirror may send it all
                break
    return bytes(data[:size])


def _origin(path: Path) -> tuple[str, str]:
    return path.parts[-4].removeprefix("models--").replace("--", "/"), path.parts[-2]


@contextmanager
def _explained(repository: str, name: str) -> Iterator[None]:
    import httpx2
    from huggingface_hub import errors

    try:
        yield
    except errors.HfHubHTTPError as error:
        if error.response.status_code in (401, 403, 404):
            raise ModelNotFoundError(
                f"{repository} is neither a local path nor a repository that the hub lets you read; "
                "check the name, and set HF_TOKEN if it is private or gated"
            ) from None
        raise CheckpointError(f"the hub failed to send {name} ({first_line(error)}); try again later") from None
    except errors.OfflineModeIsEnabled:
        raise ModelNotFoundError(f"{name} is not downloaded and HF_HUB_OFFLINE is set; unset it to download") from None
    except (httpx2.HTTPError, OSError) as error:
        raise CheckpointError(f"can't download {name} ({first_line(error)}); run the command again to resume") from None


def _download(repository: str, tag: str | None, weights: bool) -> Path:
    info = _hub().HfApi().model_info(repository, timeout=30)
    files = [sibling.rfilename for sibling in info.siblings or []]
    snapshot = _repository_folder(repository) / "snapshots" / str(info.sha)
    if not tag and {safetensors_folder.SINGLE, safetensors_folder.INDEX} & set(files):
        for file in SMALL_FILES:
            if file in files:
                _hub().hf_hub_download(repository, file, revision=info.sha)
        wanted, path = safetensors_folder.weight_files(snapshot) if weights else [], snapshot
    elif first := _choose(files, tag):
        wanted, path = gguf_file.part_names(first), snapshot / first
    elif tags := sorted({_tag(file) for file in _models(files)}):
        raise ModelNotFoundError(f"{repository} has no {tag or 'default'} file; add one of :{' :'.join(tags)}")
    else:
        raise ModelNotFoundError(f"{repository} has no {'GGUF' if tag else 'safetensors or GGUF'} weights")
    for file in wanted:
        if not (snapshot / file).is_file():
            _fetch(repository, file, info.sha)
    reference = _repository_folder(repository) / "refs/main"
    reference.parent.mkdir(exist_ok=True)
    reference.write_text(info.sha)
    return path


def _fetch(repository: str, file: str, revision: str) -> None:
    _fetch_resumably(repository, file, revision)
    _hub().hf_hub_download(repository, file, revision=revision)  # finds the blob, and links it


def _fetch_resumably(repository: str, file: str, revision: str) -> None:
    """Put a file's blob in the cache. `hf_hub_download` would start from nothing after an interruption."""
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils._headers import build_hf_headers

    url = _hub().hf_hub_url(repository, file, revision=revision)
    remote = _hub().get_hf_file_metadata(url)
    if not re.fullmatch(r"\w+", remote.etag or ""):
        return
    blob = _repository_folder(repository) / "blobs" / remote.etag
    partial = blob.with_name(blob.name + ".incomplete")
    lock = blob.parents[2] / ".locks" / blob.parents[1].name / f"{blob.name}.lock"
    blob.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock):
        if blob.is_file():
            return
        with partial.open("a+b") as out:
            if out.tell() > (remote.size or 0):
                out.truncate(0)
            done = out.seek(0, os.SEEK_END)
            log.info("%s %s from %s", "resuming" if done else "downloading", file, repository)
            _arriving[partial] = f"{repository}/{file}", remote.size or 0
            try:
                headers = build_hf_headers()
                http_get(
                    url, out, resume_size=done, headers=headers, expected_size=remote.size, displayed_filename=file
                )
            finally:
                del _arriving[partial]
            out.seek(0)
            # The etag of a large file is its SHA-256.
            intact = len(remote.etag) != 64 or hashlib.file_digest(out, "sha256").hexdigest() == remote.etag
        if not intact:
            partial.unlink()
            raise CheckpointError(f"{file} arrived damaged and was deleted; run the command again")
        partial.replace(blob)
