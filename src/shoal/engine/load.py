"""Carries out a `LoadPlan`: downloads a model, and puts its weights on this machine or on a cluster."""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from shoal._errors import RequestError, ShoalError
from shoal._host import format_bytes, free_memory
from shoal.backends.common.sizing import PAGE, Capacity, pool_sizes
from shoal.backends.contract import ClusterExecutors, Executors, OnDisk, Watcher
from shoal.backends.disk.folder import cache_folder
from shoal.backends.disk.salt import SaltMaker, arithmetic_of
from shoal.backends.disk.store import EntryStore
from shoal.backends.disk.tier import StageDiskTier
from shoal.backends.divided import DividedStage
from shoal.backends.local import LocalExecutor
from shoal.backends.tower import VisionTower
from shoal.catalog.downloads import ModelFiles
from shoal.catalog.listing import ModelCard
from shoal.checkpoints.blocks import FLOAT_FORMATS
from shoal.checkpoints.checkpoint import Checkpoint, read_json
from shoal.checkpoints.remote import hub
from shoal.checkpoints.tensor import bypassing_page_cache, files_of, reading_progress
from shoal.cluster.data.transfer import stored_tensors
from shoal.engine.adapters import LoadedAdapter
from shoal.engine.drafting import checked_draft, open_drafter
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.plan import LoadPlan, adapter_paths, plan_load
from shoal.engine.provenance import Provenance, weights_name
from shoal.engine.scheduling.draft_head import HeadDrafter
from shoal.engine.scheduling.drafts import Drafter
from shoal.engine.scheduling.pacing import Pacer
from shoal.models.spec import Model
from shoal.options import LoadOptions
from shoal.options.sampling import checked_number
from shoal.text.chat import template_pool
from shoal.text.constraints.matcher import GrammarCompiler
from shoal.text.tokenizers.tokenizer import read_vocabulary
from shoal.text.tokenizers.vocabulary import Vocabulary

if TYPE_CHECKING:
    from shoal.cluster.control.head import Head

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelResources:
    """What the model's own thread holds."""

    model: LoadedModel
    executors: Executors
    new_pacer: Callable[[OnDisk | None], Pacer]
    tower: VisionTower | None
    drafter: Drafter
    close: Callable[[], None]
    plan: LoadPlan
    set_adapters: Callable[[Model], None]  # as `Stage.set_adapters`, wherever the model runs


def download_model(
    name: str,
    files: ModelFiles,
    options: LoadOptions,
    *,
    memory: int | None = None,
    on_cluster: bool = False,
    whole: bool = False,
) -> ModelFiles:
    """Download any weights that are missing, unless the model's headers show that it couldn't load.

    A cluster's nodes download their own safetensors shards, so those are left on the hub, unless `whole` is set.
    """
    if files.is_complete or (on_cluster and files.path.is_dir() and not whole):
        return files
    plan = plan_load(name, files, options, memory=memory, on_cluster=on_cluster)
    plan.check_fits()
    read_vocabulary(plan.checkpoint)
    return files.download()


def load_alone(name: str, source: str | os.PathLike[str], options: LoadOptions) -> ModelResources:
    """Download and load a model that may use all of this machine's free memory."""
    return load(plan_load(name, download_model(name, ModelFiles.find(source), options), options))


def load(plan: LoadPlan, cluster: "Head | None" = None, *, earlier: LoadedModel | None = None) -> ModelResources:
    """`earlier` is the same model with other weights. It gives all that doesn't depend on those, and the provenance."""
    plan.check_fits()
    began, model, runtime = time.perf_counter(), plan.model, plan.runtime
    if not earlier:
        _log_warnings(plan)
    paths = adapter_paths(plan.checkpoint, plan.options).items()
    adapters = {name: LoadedAdapter.of(model, slot, path) for slot, (name, path) in enumerate(paths)}
    defaults = earlier.sampling_defaults if earlier else _sampling_defaults(plan.checkpoint)
    weights = earlier.provenance.weights if earlier else weights_name(plan.checkpoint)

    with ThreadPoolExecutor(1, "shoal-vocabulary") as pool, ExitStack() as opened, ExitStack() as loading:
        # A large vocabulary takes seconds to compile, without the GIL, so the weights load meanwhile.
        reading = pool.submit(lambda: earlier.vocabulary if earlier else read_vocabulary(plan.checkpoint))
        loading.enter_context(bypassing_page_cache(_files_to_read_directly(plan)))
        if model.spec.generates:
            template_pool.start_worker()
        if plan.draft and not earlier:
            plan = replace(plan, draft=checked_draft(plan, plan.draft, reading.result()))
        if cluster:
            reading.result()  # a bad tokenizer is refused before any node downloads a shard
            for tensor in stored_tensors(model.vision) if model.vision else ():  # the tower stays in this process
                hub.ensure_downloaded(tensor.path)
        salts = _salt_maker(plan)
        with salts.hashing_reads() if salts else nullcontext():
            if tower := runtime.open_tower(model):
                opened.callback(tower.close)
            placed = _place_on_cluster(plan, cluster, salts) if cluster else _place_locally(plan, salts)
        executors, capacity, where = placed
        if cluster:
            executors = _Redeployable(executors, plan, cluster, capacity)
        opened.callback(executors.close)
        vocabulary = _configured(reading.result(), plan)
        drafter, draft_bytes = open_drafter(plan, executors, opened)
        card, heads = ModelCard.of(model, plan.checkpoint), [layer.heads for layer in model.layers if layer.heads]
        loaded = LoadedModel(
            path=plan.checkpoint.path,
            card=card,
            vocabulary=vocabulary,
            grammars=earlier.grammars if earlier else GrammarCompiler(vocabulary, model.spec.vocabulary),
            sampling_defaults={**defaults, **plan.options.sampling_defaults},
            page_size=PAGE,
            pools=pool_sizes(model, capacity, plan.needs.kv_scale),
            weight_bytes=plan.weight_bytes + draft_bytes,
            ctx_size=capacity.context,
            kv_tokens=capacity.pages * PAGE,
            parallel=plan.parallel,
            threads=runtime.threads,
            provenance=Provenance(weights, card.format, plan.options.kv_type, "cluster" if cluster else runtime.name),
            adapters=adapters,
            has_new_weights=earlier is not None,
            bytes_beside_cards=plan.division.host_bytes if plan.division else None,
            place=where,
            window=max((each.reach or 0 for each in heads), default=0),
            sees_past_window=not heads or any(each.window is None for each in heads),
            has_same_bits=runtime.capabilities.same_bits,
            truncate_inputs=plan.options.truncate_inputs,
        )
        close = opened.pop_all().close

    is_quantised_here = plan.checkpoint.takes_quant and card.format not in FLOAT_FORMATS
    format = f"{card.format} (quantised at load; see `quant`)" if is_quantised_here else card.format
    facts = [
        f"loaded {plan.name} in {time.perf_counter() - began:.1f} s: {format}, {format_bytes(model.size)}",
        where,
        f"context {capacity.context:,}, KV pool {loaded.kv_tokens:,} tokens",
        *([f"its {drafter.name} drafts"] if isinstance(drafter, HeadDrafter) else []),
        *filter(None, [plan.describe_disk()]),
    ]
    log.info("%s", "; ".join(facts))
    new_pacer = partial(Pacer, model, runtime.threads, plan.full_step, prompt_tokens=plan.prompt_tokens)
    assert isinstance(executors, LocalExecutor | _Redeployable)
    return ModelResources(loaded, executors, new_pacer, tower, drafter, close, plan, executors.set_adapters)


class _Redeployable:
    """A model's `ClusterExecutors`. For other adapters it is placed anew, and requests go on from their tokens."""

    def __init__(self, executors: Executors, plan: LoadPlan, cluster: "Head", capacity: Capacity) -> None:
        self._executors, self._cluster, self._reserved = executors, cluster, 0
        self._plan = replace(plan, options=plan.options.replace(ctx_size=capacity.context))
        self._watcher: Watcher = lambda executors, error: None

    def watch(self, watcher: Watcher) -> None:
        current, self._watcher = self._executors, watcher
        current.watch(lambda ready, error: watcher(ready, error) if current is self._executors else None)

    def reserve_on_head(self, size: int) -> bool:
        if is_reserved := cast(ClusterExecutors, self._executors).reserve_on_head(size):
            self._reserved = size
        return is_reserved

    def close(self) -> None:
        self._executors.close()

    def set_adapters(self, model: Model) -> None:
        self.close()
        self._watcher([], None)
        try:
            self._place(replace(self._plan, model=model))
        except ShoalError:
            self._place(self._plan)
            raise

    def _place(self, plan: LoadPlan) -> None:
        self._executors, self._plan = _place_on_cluster(plan, self._cluster, _salt_maker(plan))[0], plan
        self.reserve_on_head(self._reserved)
        self.watch(self._watcher)


def _log_warnings(plan: LoadPlan) -> None:
    name, spec, ctx_size = plan.name, plan.model.spec, plan.options.ctx_size or 0
    if spec.max_context and ctx_size > spec.max_context:
        log.warning("%s reads at most %s tokens, so that is its context whatever `ctx_size` says", name, spec.context)
    elif ctx_size > spec.context:
        log.warning(
            "`ctx_size` is above the %s tokens that %s was trained on; answers past that degrade", spec.context, name
        )
    if unused := ", ".join(plan.checkpoint.preset.unused):
        log.warning("%s takes no default for %s from its Modelfile; set that in each request", name, unused)
    if spec.vision_refusal:
        log.warning("%s runs as text alone, since %s", name, spec.vision_refusal)
    if plan.mtp_head and not plan.uses_mtp_head:
        size = format_bytes(plan.mtp_head.size)
        log.warning("the MTP head is left out, since it needs %s that the KV cache may use", size)


def _files_to_read_directly(plan: LoadPlan) -> list[Path]:
    """The page cache makes the next start quicker, but only if it has room, and may take it."""
    free = free_memory() if plan.division else plan.free
    if not (plan.options.memory or plan.on_disk or 0 < free < 2 * plan.needs.weights):
        return []
    return files_of([*plan.model.tensors(), *(plan.draft.model.tensors() if plan.draft else ())])


def _salt_maker(plan: LoadPlan) -> SaltMaker | None:
    if not (plan.disk_cache_bytes and plan.model.spec.causal):  # an encoder reuses no prefixes
        return None
    return SaltMaker(
        plan.model, cache_folder(plan.disk_cache_bytes), by_revision=plan.on_cluster, by_stamp=bool(plan.on_disk)
    )


def _place_locally(plan: LoadPlan, salts: SaltMaker | None) -> tuple[Executors, Capacity, str]:
    """Returns the executors, their capacity, and where they are, for the log."""
    assert plan.capacity
    model, layers, disk = plan.model, range(plan.model.spec.layers), None
    division = plan.division if plan.division and plan.division.is_divided else None
    on_disk = plan.on_disk and replace(plan.on_disk, sweep_seconds=plan.forecast.sweep_seconds if plan.forecast else 0)
    with reading_progress(f"loading {plan.name}", model.tensors(layers), plan.forecast.size if plan.forecast else 0):
        stage = (
            DividedStage(model, division.places, plan.capacity)
            if division
            else plan.runtime.open(model, layers, plan.capacity)
        )
    if salts and (arithmetic := arithmetic_of(stage)) and (salt := _disk_cache_salt(salts, arithmetic)):
        disk = StageDiskTier(stage, EntryStore(cache_folder(plan.disk_cache_bytes), salt))
    where = f"{plan.runtime.describe()}; {division.describe()}" if division else plan.runtime.describe()
    return LocalExecutor(stage, model.spec.vocabulary, disk, on_disk), plan.capacity, where


def _place_on_cluster(plan: LoadPlan, cluster: "Head", salts: SaltMaker | None) -> tuple[Executors, Capacity, str]:
    from shoal.cluster.data.disk_tier import DiskCachedExecutors  # one machine starts sooner without it

    chains, capacity, where = cluster.deploy(plan.name, plan.model, plan.sizing)
    if not (salts and (salt := _disk_cache_salt(salts, "cluster"))):
        return chains, capacity, where
    is_demanded = plan.options.disk_cache != "auto"
    cached = DiskCachedExecutors(chains, salt, plan.disk_cache_bytes, is_demanded=is_demanded)
    if is_demanded and cached.lacks_tier:
        cached.close()
        raise RequestError(
            "a node's back end has no disk cache; leave out `disk_cache`, or use `backend='cpu'` on every node",
            "disk_cache",
        )
    return cached, capacity, where


def _disk_cache_salt(salts: SaltMaker, arithmetic: str) -> bytes | None:
    if not (salt := salts.salt(arithmetic)):
        log.warning("the model's files changed while it loaded, so it runs without the disk cache")
    return salt


def _configured(vocabulary: Vocabulary, plan: LoadPlan) -> Vocabulary:
    """Tell the vocabulary whether the model reads pictures, and which chat template to use."""
    spec = plan.model.spec
    vocabulary = vocabulary.with_config(vision_refusal=spec.vision_refusal)
    if spec.pictures:
        marker = spec.pictures.marker or vocabulary.piece(spec.pictures.token).decode()
        vocabulary = vocabulary.with_config(accepts_images=True, picture_marker=marker)
    if plan.options.chat_template is not None:
        vocabulary = vocabulary.with_config(templates={"default": plan.options.chat_template})
    return vocabulary


def _sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """The checkpoint's own sampling defaults, without any that is out of range."""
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
