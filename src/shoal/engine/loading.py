"""Loads a model, and decides how much memory it gets."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from shoal import _host
from shoal._errors import CheckpointError, OutOfMemoryError, RequestError
from shoal._host import format_bytes
from shoal.backends.contract import Executor
from shoal.backends.cpu.batch import page_bytes
from shoal.backends.cpu.kernels.cache import PAGE
from shoal.backends.cpu.stage import CpuStage, with_cpu_formats
from shoal.backends.local import LocalExecutor
from shoal.checkpoints.checkpoint import Checkpoint, read_json
from shoal.checkpoints.locate import open_checkpoint
from shoal.engine.catalog import Card
from shoal.engine.drafts import STEP_DRAFTS
from shoal.engine.options import checked_number
from shoal.engine.pacing import PROMPT_TOKENS, Pacer
from shoal.models.families import Quant, build_model
from shoal.models.spec import Model
from shoal.text.grammar import Grammars
from shoal.text.tokenizer import read_vocabulary
from shoal.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

Backend = Literal["auto", "cpu"]

_WORKING_BYTES = 200 << 20  # activations, logits and the tokenizer
_LEAST_CONTEXT = 1024  # a default context shrinks to fit the memory, but not below this
_LIMITS = {"threads": 1024, "ctx_size": 1 << 24, "parallel": 1024, "kv_tokens": 1 << 30}


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    backend: Backend = "auto"
    quant: Quant | None = None
    threads: int | None = None
    ctx_size: int | None = None
    parallel: int = 32
    kv_tokens: int | None = None
    drafts: bool = True

    def __post_init__(self) -> None:
        for name, allowed in (("backend", get_args(Backend)), ("quant", (*get_args(Quant), None))):
            if getattr(self, name) not in allowed:
                names = ", ".join(filter(None, allowed))
                raise RequestError(f"--{name} is {getattr(self, name)!r:.40}; use one of {names}", name)
        for name, highest in _LIMITS.items():
            value = getattr(self, name)
            if (value is not None or name == "parallel") and (type(value) is not int or not 1 <= value <= highest):
                flag = name.replace("_", "-")
                raise RequestError(f"--{flag} is {value!r:.40}; use an integer from 1 to {highest:,}", name)
        if self.ctx_size and self.kv_tokens and self.kv_tokens < self.ctx_size:
            raise RequestError(
                f"--kv-tokens is {self.kv_tokens:,}, too few for one request of --ctx-size {self.ctx_size:,}; "
                "raise the first or lower the second",
                "kv_tokens",
            )


@dataclass(frozen=True)
class LoadedModel:
    """What any thread may know of a loaded model."""

    card: Card
    vocabulary: Vocabulary
    grammars: Grammars
    sampling_defaults: Mapping[str, Any]
    page_size: int
    page_bytes: int
    ctx_size: int
    kv_tokens: int
    parallel: int
    threads: int

    @property
    def most_bytes(self) -> int:
        """The memory that it takes with every page in use."""
        return self.card.size + _WORKING_BYTES + self.kv_tokens // self.page_size * self.page_bytes


# Called with the least that a model needs. Makes room if it can, and returns the bytes that the model may take.
Reserve = Callable[[int], int]


def load(path: Path, name: str, options: LoadOptions, reserve: Reserve) -> tuple[LoadedModel, Executor, Pacer]:
    began = time.perf_counter()
    checkpoint = open_checkpoint(path)
    model = with_cpu_formats(build_model(checkpoint, options.quant))
    vocabulary, spec = read_vocabulary(checkpoint), model.spec
    ctx_size, pages = plan_memory(model, name, options, reserve)
    threads = options.threads or _host.usable_cores()
    step_tokens = options.parallel + max(PROMPT_TOKENS, STEP_DRAFTS)
    try:
        stage = CpuStage(
            model, range(spec.layers), pages=pages, context=ctx_size, step_tokens=step_tokens, threads=threads
        )
    except OSError as error:
        raise CheckpointError(f"can't read {error.filename or path}: {error.strerror or error}") from None
    loaded = LoadedModel(
        card=Card.of(model, checkpoint),
        vocabulary=vocabulary,
        grammars=Grammars(vocabulary, spec.vocabulary),
        sampling_defaults=_sampling_defaults(checkpoint),
        page_size=PAGE,
        page_bytes=page_bytes(spec, spec.layers),
        ctx_size=ctx_size,
        kv_tokens=pages * PAGE,
        parallel=options.parallel,
        threads=threads,
    )
    executor = LocalExecutor(stage, spec.vocabulary)
    quantised = checkpoint.kind == "safetensors" and options.quant != "none"
    log.info(
        "loaded %s in %.1f s: %s%s, %s; %s on %d thread%s; context %s, KV pool %s tokens",
        *(
            name,
            time.perf_counter() - began,
            loaded.card.format,
            " (quantised at load; see --quant)" if quantised else "",
        ),
        *(format_bytes(model.size), stage.target.lowering, threads, "s" * (threads > 1)),
        *(f"{ctx_size:,}", f"{loaded.kv_tokens:,}"),
    )
    return loaded, executor, Pacer(model, threads)


def plan_memory(model: Model, name: str, options: LoadOptions, reserve: Reserve) -> tuple[int, int]:
    """The context size and the page count. What the user left open is fitted to the free memory."""
    spec = model.spec
    if options.ctx_size and options.ctx_size > spec.context:
        log.warning(
            "--ctx-size is above the %s tokens that %s was trained on; answers past that degrade", spec.context, name
        )
    page = page_bytes(spec, spec.layers)
    least = -(-(options.kv_tokens or options.ctx_size or min(spec.context, _LEAST_CONTEXT)) // PAGE)
    needed = model.size + _WORKING_BYTES + least * page
    free = reserve(needed)
    if needed > free:
        raise OutOfMemoryError(
            f"{name} needs {format_bytes(needed)} ({format_bytes(model.size)} of weights, {format_bytes(least * page)} "
            f"of KV) and {format_bytes(free)} is free; use smaller weights (Q4_0), or lower --ctx-size and --kv-tokens"
        )
    if options.kv_tokens:
        return options.ctx_size or min(spec.context, options.kv_tokens), least
    spare = (free - model.size - _WORKING_BYTES) // page
    ctx_size = options.ctx_size or min(spec.context, max(least, spare // 2) * PAGE)
    one_request = -(-ctx_size // PAGE)
    # Cached prefixes fill whatever pool there is in the end, so most of the memory is left alone.
    return ctx_size, max(one_request, min(options.parallel * (one_request + 1), spare // 4))


def _sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """The checkpoint's own, leaving out any that is out of range."""
    names = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
    names["repetition_penalty"] = "penalty_repeat"
    if checkpoint.kind == "gguf":
        stored = {name: checkpoint.metadata.get(f"general.sampling.{key}") for name, key in names.items()}
    else:
        stored = read_json(checkpoint.path / "generation_config.json", required=False)
    defaults = {}
    for name in names:
        with suppress(RequestError):
            if (value := checked_number(name, stored.get(name))) is not None:
                defaults[name] = value
    return defaults
