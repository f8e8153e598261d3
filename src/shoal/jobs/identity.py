"""What a job's answers depend on, besides its rows."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from shoal.backends import select
from shoal.checkpoints import mmproj
from shoal.checkpoints.fingerprint import digest
from shoal.checkpoints.lora import locate_lora, lora_digest
from shoal.checkpoints.remote import hub
from shoal.engine.hosting.loading import LoadOptions
from shoal.jobs.formats.rows import JobError
from shoal.jobs.storage.job_store import RowResult

INPUT = "the input"
# The limits that a retry may change, and the fields of an answer's `usage` that each one bounds.
LIMITS = {"--max-tokens": ("completion_tokens", "output_tokens"), "--ctx-size": ("total_tokens",)}

_MMPROJ = "the mmproj file"


def model_identity(path: Path, options: LoadOptions) -> dict[str, Any]:
    """What must stay the same for a job to resume. `path` is the model's folder or GGUF file.

    The keys are stored with the job, and are named in its error messages. Threads, batch size and the KV pool's size
    change no answer, so they are left out.
    """
    towers = [] if path.is_dir() else mmproj.find(path)  # a folder's are among its own files
    if hub.is_cached_path(path / "config.json" if path.is_dir() else path):
        tower = ", ".join(each.name for each in towers)
        # The path names the revision. On a cluster, this machine may not have the weights to hash.
        files = "/".join(path.parts[-3 if path.is_dir() else -4 :])
    else:
        configs = [path / name for name in hub.CONFIG_FILES if (path / name).is_file()]
        weights = sorted(path.glob("*.gguf")) if path.is_dir() and not configs else hub.model_files(path)
        files, tower = digest([*configs, *weights]), digest(towers)
    adapters = ", ".join(lora_digest(locate_lora(source)) for source in options.adapters.values())
    return {
        "the model": files,
        **({_MMPROJ: tower} if towers else {}),
        "--backend": select.choose(options).name,
        "--quant": options.quant,
        **({"--kv-type": options.kv_type} if options.kv_type != "f16" else {}),
        **({"--lora": adapters} if adapters else {}),
        "--ctx-size": options.ctx_size,
        "--chat-template": options.chat_template,
        **({"the model's default sampling": dict(options.sampling_defaults)} if options.sampling_defaults else {}),
    }


def changed_keys(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A job that began with no mmproj file may gain one, since none of its answers so far is about a picture."""
    keys = [key for key in {**before, **now} if key != _MMPROJ or key in before]
    return [key for key in keys if repr(before.get(key)) != repr(now.get(key))]


def changed_error(changed: list[str], before: Mapping[str, Any]) -> JobError:
    flags = [key for key in changed if key.startswith("--")]
    old_value = "".join(
        f" ({key} was {'not given' if before.get(key) is None else f'{before[key]!r:.80}'})" for key in flags[:1]
    )
    retry = "add --retry-failed to change it for the failed and cut-off rows, " * (set(changed) <= {INPUT, *LIMITS})
    return JobError(
        f"{' and '.join(changed)} changed since this job began{old_value}; put that back to go on, {retry}"
        "or add --restart to answer every row again"
    )


def check_limit(flag: str, before: int | None, now: int | None, results: Iterable[RowResult]) -> None:
    """Raise if a limit is now too low to have given one of the answers."""
    if now is None or (before is not None and now >= before):
        return
    for result in results:
        usage = result.body.get("usage") or {}
        if result.status == 200 and (tokens := max(usage.get(field, 0) for field in LIMITS[flag])) > now:
            raise JobError(
                f"{flag} is {now:,}, and line {result.line} has already used {tokens:,} tokens; raise it, "
                "or add --restart to answer every row again"
            )
