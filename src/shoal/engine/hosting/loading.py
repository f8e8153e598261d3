"""Loads a model, and decides how much memory it gets."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, get_args

from shoal._errors import RequestError
from shoal._host import format_bytes, free_memory
from shoal.backends.common.sizing import PAGE, WORKING_BYTES, Capacity, Sizing, pool_sizes
from shoal.backends.contract import ClusterExecutors, Executors
from shoal.backends.cpu.stage import with_cpu_formats
from shoal.backends.disk.salt import weight_stamps
from shoal.backends.local import LocalExecutor
from shoal.backends.runtime import Runtime
from shoal.backends.select import Backend, ComputeOptions
from shoal.backends.tower import VisionTower
from shoal.checkpoints.blocks import FLOAT_FORMATS
from shoal.checkpoints.checkpoint import Checkpoint, read_json
from shoal.checkpoints.locate import Check, locate, open_checkpoint
from shoal.checkpoints.lora import lora_digest, open_lora
from shoal.checkpoints.remote import hub
from shoal.checkpoints.tensor import reading_progress
from shoal.cluster.data.transfer import stored_tensors
from shoal.engine.hosting.adapter_loading import adapter_paths
from shoal.engine.hosting.disk_cache import DiskCacheSize, disk_cache_bytes, open_disk_tier, with_disk_tiers
from shoal.engine.hosting.draft_loading import DraftModel, check_draft, draft_bytes, open_draft, open_mtp
from shoal.engine.hosting.fitting import Reserve, all_free_memory, fit, sparing_the_tower, with_fallback
from shoal.engine.loaded_model import LoadedModel, ModelCard
from shoal.engine.requests.options import checked_number
from shoal.engine.scheduling.drafts import MAX_STEP_DRAFTS
from shoal.engine.scheduling.pacing import Pacer, max_prompt_tokens
from shoal.models.adapters import with_adapters
from shoal.models.build import Quant, build_model
from shoal.models.mixers import KvType
from shoal.models.readouts import Sample
from shoal.models.spec import Model, ModelSpec
from shoal.text.chat.template import check_template
from shoal.text.constraints.grammar import GrammarCompiler
from shoal.text.tokenizers.tokenizer import read_vocabulary
from shoal.text.tokenizers.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_Pending = Callable[[], Vocabulary]  # gives it once it has been read

_LIMITS = {"threads": 1024, "ctx_size": 1 << 24, "parallel": 1024, "kv_tokens": 1 << 30}


@dataclass(frozen=True, kw_only=True)
class LoadOptions(ComputeOptions):
    quant: Quant | None = None
    ctx_size: int | None = None
    parallel: int = 32
    kv_tokens: int | None = None
    kv_type: KvType = "f16"
    drafts: bool = True
    draft: str | os.PathLike[str] | None = None  # a draft model
    chat_template: str | None = None  # Jinja
    disk_cache: DiskCacheSize = 0
    adapters: Mapping[str, str | os.PathLike[str]] = field(default_factory=dict, hash=False)  # LoRAs, by name
    sampling_defaults: Mapping[str, float] = field(default_factory=dict, hash=False)  # they beat the checkpoint's

    def __post_init__(self) -> None:
        if self.chat_template is not None:
            check_template(str(self.chat_template))
        choices = {"backend": get_args(Backend), "quant": (*get_args(Quant), None), "kv_type": get_args(KvType)}
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                flag, names = name.replace("_", "-"), ", ".join(filter(None, allowed))
                raise RequestError(f"--{flag} is {getattr(self, name)!r:.40}; use one of {names}", name)
        if self.draft is not None and not (self.drafts and isinstance(self.draft, str | os.PathLike)):
            raise RequestError("--draft takes a model's name or path, and can't go with --no-drafts", "draft")
        if not isinstance(self.adapters, Mapping) or not all(
            isinstance(name, str) and name.strip() and isinstance(source, str | os.PathLike) and source
            for name, source in self.adapters.items()
        ):
            raise RequestError("each adapter needs a name and a path, as in --lora sql=adapters/sql", "adapters")
        if not isinstance(self.device, str | None):
            raise RequestError(f"--device is {self.device!r:.40}; use a name such as cpu, cuda or GPU", "device")
        if self.disk_cache != "auto" and (type(self.disk_cache) is not int or self.disk_cache < 0):
            raise RequestError(f"--disk-cache is {self.disk_cache!r:.40}; use a number of bytes, or 0", "disk_cache")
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
class ModelResources:
    """What the model's own thread holds."""

    model: LoadedModel
    executors: Executors
    new_pacer: Callable[[], Pacer]
    tower: VisionTower | None
    draft: DraftModel | None = None

    def close(self) -> None:
        self.executors.close()
        if self.draft:
            self.draft.executor.close()
        if self.tower:
            self.tower.close()


# Puts a model's weights somewhere. Returns its executors, their capacity, and a description for the log.
# The runtime is this process's own.
Place = Callable[[Model, Sizing, Runtime], tuple[Executors, Capacity, str]]


def place_locally(name: str, options: LoadOptions, reserve: Reserve = all_free_memory) -> Place:
    def place(model: Model, sizing: Sizing, runtime: Runtime) -> tuple[Executors, Capacity, str]:
        capacity = fit(name, model, sizing, runtime, reserve)
        disk_bytes = disk_cache_bytes(options.disk_cache, runtime)
        stamps = weight_stamps(model) if disk_bytes else {}
        layers = range(model.spec.layers)
        with reading_progress(f"loading {name}", model.tensors(layers)):
            stage = runtime.open(model, layers, capacity)
        disk = open_disk_tier(stage, model, disk_bytes, stamps) if disk_bytes else None
        return LocalExecutor(stage, model.spec.vocabulary, disk), capacity, runtime.describe()

    return place


def place_on_cluster(
    options: LoadOptions, deploy: Callable[[Model, Sizing], tuple[ClusterExecutors, Capacity, str]]
) -> Place:
    def place(model: Model, sizing: Sizing, runtime: Runtime) -> tuple[Executors, Capacity, str]:
        if not options.disk_cache:
            return deploy(model, sizing)
        stamps = weight_stamps(model, by_revision=True)
        chains, capacity, where = deploy(model, sizing)
        return with_disk_tiers(chains, model, options.disk_cache, stamps), capacity, where

    return place


def check_locally(name: str, options: LoadOptions, available: Reserve = all_free_memory) -> Check:
    """Refuses what `load` would refuse with `place_locally`, from a model's headers. `available` unloads nothing."""

    def check_on(checkpoint: Checkpoint, runtime: Runtime) -> None:
        disk_cache_bytes(options.disk_cache, runtime)
        model = build_for(runtime, checkpoint, options)
        read_vocabulary(checkpoint)
        sparing_the_tower(model, lambda each: fit(name, each, sizing_for(each.spec, options), runtime, available))

    return lambda checkpoint: with_fallback(options, partial(check_on, checkpoint))


def check_anywhere(checkpoint: Checkpoint, quant: Quant | None = "none") -> None:
    """Refuse what no back end could run in any amount of memory. The CPU's runs every model that can be built."""
    with_cpu_formats(build_model(checkpoint, quant))
    read_vocabulary(checkpoint)


def load(checkpoint: Checkpoint, name: str, options: LoadOptions, place: Place) -> ModelResources:
    # A large vocabulary takes seconds to compile, without the GIL, so the weights load meanwhile. If memory is short it
    # waits until the model is known to fit, since a failed allocation in the tokenizer ends the process.
    with ThreadPoolExecutor(1, "shoal-vocabulary") as pool:
        read = partial(read_vocabulary, checkpoint)
        vocabulary: _Pending = pool.submit(read).result if free_memory() >= WORKING_BYTES else cache(read)
        return with_fallback(options, partial(_load_on, checkpoint, name, options, place, vocabulary))


def build_for(runtime: Runtime, checkpoint: Checkpoint, options: LoadOptions, *, mtp: bool = False) -> Model:
    quant = options.quant
    if runtime.holds_floats:
        if quant not in (None, "none"):
            raise RequestError("the torch back end holds floats here; leave out --quant, or use --backend cpu", "quant")
        quant = "none"
    model = with_cpu_formats(build_model(checkpoint, quant, options.ctx_size, mtp=mtp))
    files = {name: open_lora(path) for name, path in adapter_paths(checkpoint, options.adapters).items()}
    model = with_adapters(model, checkpoint, files)
    if options.kv_type != "f16" and model.spec.generates:
        if any(layer.heads and layer.heads.latent_size for layer in model.layers):
            raise RequestError(
                f"{model.spec.architecture}'s latent KV is compressed already; leave out --kv-type", "kv_type"
            )
        model = model.with_kv_type(options.kv_type)
    if model.vision and (refusal := runtime.prepare(model).refusal or runtime.prepare(model.vision).refusal):
        return model.text_only(f"{refusal}; use --backend cpu for pictures")
    return model


def sizing_for(spec: ModelSpec, options: LoadOptions) -> Sizing:
    ctx_size = options.ctx_size if spec.causal or not options.ctx_size else min(options.ctx_size, spec.context)
    step_tokens = options.parallel + max(max_prompt_tokens(spec) + spec.unsplit_tokens, MAX_STEP_DRAFTS)
    return Sizing(spec.context, ctx_size, options.kv_tokens, options.parallel, step_tokens)


def _load_on(
    checkpoint: Checkpoint, name: str, options: LoadOptions, place: Place, pending: _Pending, runtime: Runtime
) -> ModelResources:
    # Only the CPU back end lets an MTP head share its target's embedding and output matrices.
    wants_mtp = options.drafts and options.draft is None and runtime.name == "cpu"
    began, model = time.perf_counter(), build_for(runtime, checkpoint, options, mtp=wants_mtp)
    head, model = model.mtp if isinstance(model.spec.readout, Sample) else None, replace(model, mtp=None)
    spec, ctx_size = model.spec, options.ctx_size
    if ctx_size and ctx_size > spec.context and not spec.causal:
        log.warning("%s reads at most %s tokens, so that is its context whatever --ctx-size says", name, spec.context)
    elif ctx_size and ctx_size > spec.context:
        log.warning(
            "--ctx-size is above the %s tokens that %s was trained on; answers past that degrade", spec.context, name
        )
    if unused := ", ".join(checkpoint.preset.unused):
        log.warning("%s takes no default for %s from its Modelfile; set that in each request", name, unused)
    paths = adapter_paths(checkpoint, options.adapters)
    digests = {adapter: bytes.fromhex(lora_digest(path)) for adapter, path in paths.items()}
    defaults = _sampling_defaults(checkpoint) | dict(options.sampling_defaults)
    if checkpoint.path.is_dir() and not all(file.exists() for file in hub.model_files(checkpoint.path)):
        pending()  # on a cluster, a tokenizer is refused before any node downloads a shard
    for tensor in stored_tensors(model.vision) if model.vision else ():
        hub.ensure_downloaded(tensor.path)  # on a cluster, the tower stays in this process
    small = _draft_for(model, options, runtime, pending)
    beside = draft_bytes(small, runtime) if small else 0
    model, (executors, capacity, where) = sparing_the_tower(
        model, lambda each: place(each, replace(sizing_for(each.spec, options), draft_bytes=beside), runtime)
    )
    spec = model.spec
    if spec.tower_refusal:
        log.warning("%s runs as text alone, since %s", name, spec.tower_refusal)
    try:
        card = ModelCard.of(model, checkpoint)
        vocabulary = pending().with_config(tower_refusal=spec.tower_refusal)
        if spec.pictures:
            marker = spec.pictures.marker or vocabulary.piece(spec.pictures.token).decode()
            vocabulary = vocabulary.with_config(accepts_images=True, picture_marker=marker)
        if options.chat_template is not None:
            vocabulary = vocabulary.with_config(templates={"default": options.chat_template})
        tower = runtime.open_tower(model)
        draft = open_draft(str(options.draft), small, model, runtime, executors) if small else None
        draft = open_mtp(head, model, capacity, runtime, executors) if head else draft
    except BaseException:
        executors.close()
        raise
    estimate = runtime.prepare(model)
    loaded = LoadedModel(
        path=checkpoint.path,
        card=card,
        vocabulary=vocabulary,
        grammars=GrammarCompiler(vocabulary, spec.vocabulary),
        sampling_defaults=defaults,
        page_size=PAGE,
        pools=pool_sizes(model, capacity, estimate.kv_scale),
        weight_bytes=estimate.weights + (draft.weight_bytes if draft else 0),
        ctx_size=capacity.context,
        kv_tokens=capacity.pages * PAGE,
        parallel=options.parallel,
        threads=runtime.threads,
        adapters=digests,
    )
    quantised = " (quantised at load; see --quant)" * (checkpoint.takes_quant and card.format not in FLOAT_FORMATS)
    log.info(
        "%s",
        f"loaded {name} in {time.perf_counter() - began:.1f} s: {card.format}{quantised}, {format_bytes(model.size)}; "
        f"{where}; context {capacity.context:,}, KV pool {loaded.kv_tokens:,} tokens"
        + "; its MTP head drafts"
        * bool(head and draft),
    )
    return ModelResources(loaded, executors, partial(Pacer, model, loaded.threads, runtime.full_step), tower, draft)


def _draft_for(target: Model, options: LoadOptions, runtime: Runtime, vocabulary: _Pending) -> Model | None:
    if options.draft is None:
        return None

    def checked(checkpoint: Checkpoint) -> Model:
        draft = build_for(runtime, checkpoint, replace(options, adapters={})).text_only("it only drafts")
        check_draft(str(options.draft), checkpoint, draft, target, vocabulary())
        return draft

    def check(checkpoint: Checkpoint) -> None:
        checked(checkpoint)

    return checked(open_checkpoint(locate(options.draft, check=check)))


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
