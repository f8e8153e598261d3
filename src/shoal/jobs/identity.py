"""What a job's answers depend on, besides its rows."""

from pathlib import Path
from typing import Any

from shoal.backends import select
from shoal.checkpoints import hub
from shoal.checkpoints.fingerprint import digest
from shoal.engine.hosting.loading import LoadOptions


def model_identity(path: Path, options: LoadOptions) -> dict[str, Any]:
    """What must stay the same for a job to resume. `path` is the model's folder or GGUF file.

    The keys are stored with the job, and are named in its error messages. Threads, batch size and the KV pool's size
    change no answer, so they are left out.
    """
    if hub.is_cached_path(path / "config.json" if path.is_dir() else path):
        # The path names the revision. On a cluster, this machine may not have the weights to hash.
        files = "/".join(path.parts[-3 if path.is_dir() else -4 :])
    else:
        configs = [path / name for name in hub.CONFIG_FILES if (path / name).is_file()]
        weights = sorted(path.glob("*.gguf")) if path.is_dir() and not configs else hub.model_files(path)
        files = digest([*configs, *weights])
    return {
        "the model": files,
        "--backend": select.choose(options).name,
        "--quant": options.quant,
        "--ctx-size": options.ctx_size,
        "--chat-template": options.chat_template,
    }
