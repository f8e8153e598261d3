"""shoal show"""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from shoal._errors import CheckpointError, ShoalError
from shoal._host import format_bytes
from shoal.catalog.downloads import model_variants
from shoal.catalog.listing import format_parameters
from shoal.cli import print_json, print_table
from shoal.cli.flags import Flags, JsonFlag, ModelArgument, with_option_flags
from shoal.cli.logs import with_flags
from shoal.engine.preview import Preview, offered_heads, previews
from shoal.options import LoadOptions, ModelOptions


@with_option_flags
def show(loading: Annotated[ModelOptions, Flags()], model: ModelArgument, as_json: JsonFlag = False) -> None:
    """Say what a model can do, and whether it fits here with these flags. It downloads headers, and no weights.

    \b
    shoal show HuggingFaceTB/SmolLM2-1.7B-Instruct
    shoal show OWNER/NAME-GGUF --ctx-size 32768
    """
    options, paths = LoadOptions.taken_from(loading), model_variants(model)
    results = dict(zip(paths, previews(list(paths.values()), options), strict=True))
    runnable = {name: each for name, each in results.items() if isinstance(each, Preview)}
    refused = {name: each for name, each in results.items() if isinstance(each, ShoalError)}
    if len(refused) == len(results) == 1:
        raise next(iter(refused.values()))
    if as_json:
        print_json([{"name": name} | _as_object(each, paths[name], options) for name, each in results.items()])
    elif len(results) == 1:
        ((name, only),) = runnable.items()
        print_table([("model", name), *_facts(only), *_needs(only), *_plan(only), *_heads(paths[name], options)])
    elif runnable:
        _print_repository(model, runnable, lambda name: _heads(paths[name], options))
    for name, error in () if as_json else refused.items():
        print(f"{name} can't run: {with_flags(str(error)).replace(str(paths[name]), 'it')}")
    if not runnable:
        raise CheckpointError(f"none of the files of {model} can run; use another repository")


def _as_object(preview: Preview | ShoalError, path: Path, options: LoadOptions) -> dict[str, object]:
    """Sizes are in bytes."""
    if isinstance(preview, ShoalError):
        return {"error": with_flags(str(preview))}
    return {
        "family": preview.spec.architecture,
        "parameters": preview.parameters,
        "context": preview.spec.context,
        "abilities": preview.abilities,
        "formats": dict(preview.formats),
        "size": preview.size,
        "is_downloaded": preview.is_downloaded,
        "memory": [{"tokens": tokens, "size": size} for tokens, size in dict([preview.least, preview.whole]).items()],
        "free": preview.free,
        "fits": bool(preview.context),
        "context_here": preview.context,
        "disk": preview.disk,
        "plan": [{"part": part, "device": device, "size": size} for part, device, size in preview.parts],
        "drafts": [each.source for each in offered_heads(path, options)],
    }


def _print_repository(
    repository: str, files: dict[str, Preview], heads: Callable[[str], list[tuple[str, str]]]
) -> None:
    """Some repositories hold several models, and then each has its own table."""
    models: dict[tuple[tuple[str, str], ...], list[tuple[str, ...]]] = {}
    for name, each in sorted(files.items(), key=lambda item: item[1].size):
        size = format_bytes(each.size) + (", downloaded" if each.is_downloaded else "")
        fits = f"{'partly on the disk' if each.disk else 'yes'}, {each.context:,} tokens" if each.context else "no"
        row = name.removeprefix(repository), _formats(each, 3), size, format_bytes(each.least[1]), fits
        models.setdefault(tuple(_facts(each)), []).append(row)
    any_file = next(iter(files.values()))
    for facts, rows in models.items():
        free, smallest = f"{format_bytes(any_file.free)} ({any_file.runtime})", repository + rows[0][0]
        print_table([("model", repository), *facts, ("free", free), *heads(smallest)])
        print()
        print_table([("TAG", "FORMATS", "SIZE", f"MEMORY AT {any_file.least[0]:,} TOKENS", "FITS"), *rows])
        print()


def _facts(preview: Preview) -> list[tuple[str, str]]:
    spec = preview.spec
    return [
        ("family", spec.architecture),
        ("parameters", format_parameters(preview.parameters)),
        ("context", f"{spec.context:,} tokens"),
        ("can do", ", ".join(preview.abilities)),
        *([("no pictures", with_flags(spec.vision_refusal))] if spec.vision_refusal else []),
    ]


def _needs(preview: Preview) -> list[tuple[str, str]]:
    memory = [
        f"{format_bytes(size)} with {tokens:,} tokens" for tokens, size in dict([preview.least, preview.whole]).items()
    ]
    free = f"{format_bytes(preview.free)} is free ({preview.runtime})"
    fits = "partly" if preview.disk else "yes, partly on the CPU" if preview.shares_with_cpu else "yes"
    return [
        ("formats", _formats(preview, None)),
        ("size", format_bytes(preview.size) + (", downloaded" if preview.is_downloaded else ", not downloaded")),
        ("memory", ", ".join(memory)),
        ("fits here", f"{fits}, with a context of {preview.context:,}; {free}" if preview.context else f"no; {free}"),
        *_labelled("disk", preview.disk.split("; ") if preview.disk else []),
    ]


def _plan(preview: Preview) -> list[tuple[str, str]]:
    """What a load would put where. The KV cache takes its memory only as it fills."""
    if not preview.context:
        return []
    lines = [f"{format_bytes(size):>8}  {part}, on {device}" for part, device, size in preview.parts]
    return _labelled("plan", lines)


def _heads(path: Path, options: LoadOptions) -> list[tuple[str, str]]:
    offers = offered_heads(path, options)
    lines = [f"--draft {shlex.quote(each.source)}  ({each.name}, {format_bytes(each.size)} more)" for each in offers]
    return _labelled("draft with", lines)


def _labelled(label: str, lines: list[str]) -> list[tuple[str, str]]:
    return [("" if number else label, line) for number, line in enumerate(lines)]


def _formats(preview: Preview, most: int | None) -> str:
    """The formats by their share of the bytes, without the small share that norms have."""
    shares = [(format, size / preview.size) for format, size in preview.formats[:most]]
    return ", ".join(f"{format} {share:.0%}" for format, share in shares if share >= 0.005)
