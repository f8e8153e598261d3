"""An opened checkpoint, before any family interprets it: its metadata, lazy tensors, JSON files and fingerprints."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from shoal import _host
from shoal._errors import CheckpointError, first_line
from shoal._progress import ByteProgress
from shoal.checkpoints.blocks import JOINED_FORMATS
from shoal.checkpoints.direct import FileStamp, aligned, open_direct, read_direct, room_for
from shoal.checkpoints.tensor import Tensor

_KEPT_DIGEST_BYTES, _HASHED_BYTES = 64 << 20, 16 << 20


@dataclass(frozen=True)
class ChatPreset:
    """What an Ollama Modelfile adds to a model's chats."""

    system: str = ""  # the system prompt, for a chat that has none
    messages: tuple[Mapping[str, str], ...] = ()  # go before every chat
    stops: tuple[str, ...] = ()  # stop strings, for a request that has none
    go_template: str = ""
    renderer: str = ""  # the name of a chat format that Ollama writes in code
    unused: tuple[str, ...] = ()  # the names of the Modelfile's parameters that Shoal doesn't apply

    def opening(self, *, has_system: bool) -> list[Mapping[str, str]]:
        """The messages that go before a chat's own."""
        system = [{"role": "system", "content": self.system}] if self.system and not has_system else []
        return [*system, *self.messages]


@dataclass(frozen=True)
class Checkpoint:
    kind: Literal["safetensors", "gguf"]
    path: Path  # the folder, the first GGUF file, or Ollama's manifest
    metadata: Mapping[str, Any]  # config.json, or the GGUF keys
    tensors: Mapping[str, Tensor]
    mmproj_files: tuple[Path, ...] = ()  # candidates for a GGUF model's vision tower, the likeliest first
    has_ollama_vision_tower: bool = False  # the file holds one in Ollama's own layout, which Shoal can't run
    preset: ChatPreset = field(default_factory=ChatPreset)
    adapter_file: Path | None = None  # an Ollama model's own LoRA, which applies to every request

    @property
    def takes_quant(self) -> bool:
        """Whether `quant` applies. GGUF files and already quantised safetensors keep their formats."""
        return self.kind != "gguf" and {each.format for each in self.tensors.values()}.isdisjoint(JOINED_FORMATS)


@contextmanager
def reading_files(path: Path) -> Iterator[None]:
    """Turn an OSError, raised while reading the checkpoint at `path`, into a CheckpointError."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"can't read {error.filename or path}: {error.strerror or error}") from None


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """A JSON object from one of a checkpoint's files; empty if the file is optional and absent."""
    value = _parse(path) if required or path.is_file() else {}
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} does not hold a JSON object; download or copy it again")
    return value


def read_json_list(path: Path) -> list[dict[str, Any]]:
    value = _parse(path)
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise CheckpointError(f"{path} does not hold a list of JSON objects; download or copy it again")
    return value


def _parse(path: Path) -> Any:
    if not path.is_file():
        if path.name == "config.json":
            raise CheckpointError(f"{path.parent} has no {path.name}; give a Hugging Face model folder or a .gguf file")
        raise CheckpointError(f"{path.parent} has no {path.name}; fetch it with `shoal pull`")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({first_line(error)}); download or copy it again") from None


def tensor_stamp(tensor: Tensor) -> str:
    """A string that changes when a tensor's files are rewritten or moved. It only calls stat on them."""
    files = [(each.path.resolve(), each.path.stat(), each.offset) for each in tensor.file_tensors()]
    places = [(str(path), status.st_size, status.st_mtime_ns, offset) for path, status, offset in files]
    return repr((tensor.name, tensor.format, tensor.shape, places))


def files_digest(paths: Iterable[Path]) -> str:
    """A SHA-256 of the files' contents, whatever their paths. Jobs store it, so it must not change."""
    return hashlib.sha256(b"".join(map(_file_digest, paths))).hexdigest()


def _file_digest(path: Path) -> bytes:
    """A large file is read once, without the page cache. Its digest is then kept in SHOAL_HOME, under its stamp."""
    if (stamp := FileStamp.of(path)).size < _KEPT_DIGEST_BYTES:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    name = hashlib.sha256(ascii((path.resolve(), *stamp)).encode()).hexdigest()
    kept, sha256 = _host.home() / "digests" / "1" / name, hashlib.sha256()  # the 1 is the version of the format
    with suppress(OSError):
        if len(digest := kept.read_bytes()) == sha256.digest_size:
            return digest
    room = aligned(room_for(_HASHED_BYTES))
    with ByteProgress(f"identifying {path.name}", stamp.size) as progress, open_direct(path) as file:
        for offset in range(0, stamp.size, _HASHED_BYTES):
            sha256.update(piece := read_direct(file, offset, _HASHED_BYTES, room).data)
            progress.advance(len(piece))
    with suppress(OSError):
        if FileStamp.of(path) == stamp:
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_bytes(sha256.digest())
    return sha256.digest()
