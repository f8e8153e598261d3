"""What a job's answers depend on, besides its rows."""

from pathlib import Path
from typing import Any

from shoal.backends import select
from shoal.checkpoints import hub
from shoal.checkpoints.fingerprint import digest
from shoal.engine.hosting.loading import LoadOptions


def identity(path: Path, options: LoadOptions) -> dict[str, Any]:
    """Of a model's folder or GGUF file. Threads, batch and pool sizes change no answer, and so may change."""
    if hub.is_cached_path(path / "config.json" if path.is_dir() else path):
        files = "/".join(
            path.parts[-3 if path.is_dir() else -4 :]
        )  # names the revision, whose weights may be elsewhere
    else:
        settings = [path / name for name in hub.CONFIG_FILES if (path / name).is_file()]
        weights = sorted(path.glob("*.gguf")) if path.is_dir() and not settings else hub.model_files(path)
        files = digest([*settings, *weights])
    return {
        "the model": files,
        "--backend": select.choose(options).name,
        "--quant": options.quant,
        "--ctx-size": options.ctx_size,
        "--chat-template": options.chat_template,
    }
