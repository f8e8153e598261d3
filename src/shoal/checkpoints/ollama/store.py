"""Finds and opens the models in Ollama's store.

A model's path is that of its manifest, manifests/HOST/NAMESPACE/MODEL/TAG. The manifest lists blobs, which Ollama calls
layers: the weights, and what the Modelfile set. From Ollama 0.40 it lies under manifests-v2, and may instead list a
manifest for each of Ollama's runners.
"""

import json
import os
import re
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from gguf import TokenType

from shoal._errors import CheckpointError
from shoal.checkpoints import gguf_file
from shoal.checkpoints.checkpoint import ChatPreset, Checkpoint
from shoal.checkpoints.ollama.layout import from_ollama_layout

_HOSTS = {"manifests-v2": "ollama.com", "manifests": "registry.ollama.ai"}  # each layout's name for Ollama's registry
_NAMESPACE, _TAG = "library", "latest"
_RUNNERS = ("llamacpp", "ggml")  # those of GGUF files, the best first
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # where Ollama's Linux service keeps its models
_PART = r"\w[\w.-]{0,79}"
_NAME = re.compile(
    rf"(((?P<host>\w[\w.:-]{{0,249}})/)?(?P<namespace>{_PART})/)?(?P<model>{_PART})(:(?P<tag>{_PART}))?", re.ASCII
)
_MEDIA_TYPE = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
# From a Modelfile's parameter to its key under GGUF's general.sampling.
_SAMPLING = {"temperature": "temp", "repeat_penalty": "penalty_repeat"} | {k: k for k in ("top_k", "top_p", "min_p")}
# Parameters for where and how fast a model runs. Shoal's own options decide that, so they are ignored with no warning.
_RUNNER_OPTIONS = {"num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap", "use_mlock"}


def stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(chosen).expanduser()]
    return [Path("~/.ollama/models").expanduser(), _SERVICE_STORE]


def find(name: str) -> Path | None:
    """The manifest of a name such as `gemma3`, `qwen3:8b` or `hf.co/OWNER/NAME:Q4_K_M`, in any letter case."""
    if not (match := _NAME.fullmatch(name)):
        return None
    is_ollamas = not match["host"] or match["host"].lower() in _HOSTS.values()
    for store, layout in product(stores(), _HOSTS):
        paths, host = [store / layout], _HOSTS[layout] if is_ollamas else match["host"]
        for part in host, match["namespace"] or _NAMESPACE, match["model"], match["tag"] or _TAG:
            paths = [child for path in paths for child in _children(path) if child.name.lower() == part.lower()]
        if paths:
            return paths[0]
    return None


def models() -> dict[str, Path]:
    """Each manifest, by the name that `ollama list` gives it."""
    found: dict[str, Path] = {}
    for store, layout in product(stores(), _HOSTS):
        paths = [store / layout]
        for _ in range(4):
            paths = [child for path in paths for child in _children(path)]
        for path in paths:
            if _NAME.fullmatch(name := name_of(path)):
                found.setdefault(name, path)
    return found


def name_of(manifest: Path) -> str:
    host, namespace, model, tag = manifest.parts[-4:]
    if host not in _HOSTS.values():
        return f"{host}/{namespace}/{model}:{tag}"
    return f"{model}:{tag}" if namespace == _NAMESPACE else f"{namespace}/{model}:{tag}"


def is_manifest(path: Path) -> bool:
    return len(path.parts) > 4 and path.parts[-5] in _HOSTS and path.suffix != ".gguf" and path.is_file()


def _children(folder: Path) -> list[Path]:
    """Empty if the folder can't be read, as the service's store can't until the user joins its group."""
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def open_manifest(path: Path) -> Checkpoint:
    name = name_of(path)
    try:
        blobs = _blobs(path)
        if "tensor" in blobs:
            raise CheckpointError(
                f"Ollama's {name} is stored tensor by tensor, for Ollama's MLX runner; "
                "use a GGUF tag of it, or its Hugging Face id"
            )
        if "model" not in blobs:
            raise CheckpointError(f"Ollama's {name} has no weights on this disk; use a tag that isn't a cloud model")
        checkpoint = from_ollama_layout(gguf_file.open_parts(blobs["model"]))
        projectors, adapters = tuple(blobs.get("projector", ())), blobs.get("adapter", [])
        if len(adapters) > 1:
            raise CheckpointError(f"Ollama's {name} has several LoRA adapters; create it again with one")
        adapter = adapters[0] if adapters else None
        return _with_modelfile(replace(checkpoint, path=path, mmproj_files=projectors, adapter_file=adapter), blobs)
    except FileNotFoundError as error:
        raise CheckpointError(f"Ollama's {name} lacks {error.filename}; run `ollama pull {name}` again") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise CheckpointError(f"{path} or a layer of it is damaged; run `ollama pull {name}` again") from None


def _blobs(path: Path) -> dict[str, list[Path]]:
    """The files of a manifest's layers, by their kind. Raises FileNotFoundError if one with weights is missing."""
    blobs: dict[str, list[Path]] = {}

    def blob_of(entry: dict[str, Any]) -> Path:
        if not (digest := _DIGEST.fullmatch(entry["digest"])):
            raise ValueError(entry)
        return path.parents[4] / "blobs" / f"sha256-{digest[1]}"

    manifest = json.loads(path.read_bytes())
    if children := manifest.get("manifests"):  # a pull fetches only one runner's
        ranks = {runner: rank for rank, runner in enumerate(_RUNNERS)}
        best = min(children, key=lambda each: (not blob_of(each).exists(), ranks.get(each.get("runner"), len(ranks))))
        manifest = json.loads(blob_of(best).read_bytes())
    for layer in manifest["layers"] or ():
        blobs.setdefault(layer["mediaType"].removeprefix(_MEDIA_TYPE), []).append(blob_of(layer))
    if (manifest.get("config") or {}).get("digest"):
        blobs["config"] = [blob_of(manifest["config"])]
    for blob in blobs.get("model", ()):
        blob.stat()
    return blobs


def _with_modelfile(checkpoint: Checkpoint, blobs: dict[str, list[Path]]) -> Checkpoint:
    """Add the Modelfile's sampling defaults, stops, system prompt, messages and template."""

    def text(kind: str) -> str:
        return blobs[kind][-1].read_text("utf-8", "replace") if kind in blobs else ""

    options: dict[str, Any] = json.loads(text("params") or "null") or {}
    metadata = dict(checkpoint.metadata)
    metadata |= {f"general.sampling.{key}": options[name] for name, key in _SAMPLING.items() if name in options}
    # A special token adds no text to an answer, so a stop string that spells one must become an EOS token.
    stops = [str(stop) for stop in options.get("stop") or () if stop]
    tokens = zip(metadata.get("tokenizer.ggml.tokens", ()), metadata.get("tokenizer.ggml.token_type", ()), strict=False)
    ends = {token: i for i, (token, kind) in enumerate(tokens) if kind != TokenType.NORMAL and token in stops}
    metadata["tokenizer.ggml.eos_token_ids"] = [*metadata.get("tokenizer.ggml.eos_token_ids", ()), *ends.values()]
    messages = json.loads(text("messages") or "null") or ()
    preset = ChatPreset(
        system=text("system"),
        messages=tuple({"role": each["role"], "content": each["content"]} for each in messages),
        stops=tuple(stop for stop in stops if stop not in ends),
        go_template=text("template") or text("prompt"),
        renderer=str(json.loads(text("config") or "{}").get("renderer") or ""),
        unused=tuple(sorted(options.keys() - {*_SAMPLING, *_RUNNER_OPTIONS, "stop"})),
    )
    return replace(checkpoint, metadata=metadata, preset=preset)
