"""Finds models in Ollama's store. A model's path is that of its manifest: manifests/HOST/NAMESPACE/MODEL/TAG."""

import os
import re
from pathlib import Path

_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # of the user that Ollama's Linux installer makes
_PART = r"\w[\w.-]{0,79}"
_NAME = re.compile(
    rf"(((?P<host>\w[\w.:-]{{0,249}})/)?(?P<namespace>{_PART})/)?(?P<model>{_PART})(:(?P<tag>{_PART}))?", re.ASCII
)


def stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(chosen).expanduser()]
    return [Path("~/.ollama/models").expanduser(), _SERVICE_STORE]


def find(name: str) -> Path | None:
    """The manifest of a name such as `gemma3`, `qwen3:8b` or `hf.co/OWNER/NAME:Q4_K_M`, in any letter case."""
    if not (match := _NAME.fullmatch(name)):
        return None
    parts = match["host"] or _HOST, match["namespace"] or _NAMESPACE, match["model"], match["tag"] or _TAG
    for store in stores():
        paths = [store / "manifests"]
        for part in parts:
            paths = [child for path in paths for child in _children(path) if child.name.lower() == part.lower()]
        if paths:
            return paths[0]
    return None


def models() -> dict[str, Path]:
    """Each manifest, by the name that `ollama list` gives it."""
    found: dict[str, Path] = {}
    for store in stores():
        paths = [store / "manifests"]
        for _ in range(4):
            paths = [child for path in paths for child in _children(path)]
        for path in paths:
            if _NAME.fullmatch(name := name_of(path)):
                found.setdefault(name, path)
    return found


def name_of(manifest: Path) -> str:
    host, namespace, model, tag = manifest.parts[-4:]
    owner = f"{host}/{namespace}/" if host != _HOST else f"{namespace}/" * (namespace != _NAMESPACE)
    return f"{owner}{model}:{tag}"


def is_manifest(path: Path) -> bool:
    return len(path.parts) > 4 and path.parts[-5] == "manifests" and path.suffix != ".gguf" and path.is_file()


def _children(folder: Path) -> list[Path]:
    """None where this user may not look, as in the service's store before they join its group."""
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []
