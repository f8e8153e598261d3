"""Plans a model's load from its headers: the back end, the parts to load, and the memory that each gets."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from shoal import _host
from shoal._errors import CheckpointError, OutOfMemoryError, RequestError
from shoal._host import format_bytes
from shoal.backends import select
from shoal.backends.common.disk_parts import DISK_PARALLEL, mixtures_in, step_bytes_per_token
from shoal.backends.common.sizing import PAGE, WORKING_BYTES, CacheCost, Capacity, Sizing, pages_for, pool_sizes
from shoal.backends.contract import OnDisk
from shoal.backends.cpu.requirements import with_cpu_formats
from shoal.backends.runtime import Requirements, Runtime
from shoal.catalog.downloads import ModelFiles
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.draft_heads import head_name
from shoal.checkpoints.lora import locate_lora, open_lora
from shoal.engine.card_plan import CardPlanner, DevicePlan, Holding
from shoal.engine.disk_plan import LEAST_BATCH_SPEED, DiskForecast, DiskParts, leaving_room
from shoal.engine.loaded_model import OWN_ADAPTER
from shoal.engine.scheduling.draft_head import kept_rows
from shoal.engine.scheduling.draft_model import CONTEXT, SLOTS, STEP_TOKENS
from shoal.engine.scheduling.drafts import MAX_STEP_DRAFTS
from shoal.engine.scheduling.pacing import max_prompt_tokens
from shoal.models.adapters import with_adapters
from shoal.models.build import build_head, build_model
from shoal.models.kv_precision import with_8_bit_kv
from shoal.models.spec import Model, Sample
from shoal.options import LoadOptions
from shoal.text.chat.template import check_template

DRAFT_CAPACITY = Capacity(SLOTS * pages_for(CONTEXT), CONTEXT, STEP_TOKENS, sequences=SLOTS, window_limit=0)
_DEFAULT_DISK_CACHE = 4_000_000_000  # bytes
_MTP_HEAD_SHARE = 1 / 8


@dataclass(frozen=True)
class DraftPlan:
    """A draft model or a draft head. It runs in this process, on a cluster too."""

    model: Model
    size: int  # bytes of weights and cache
    files: ModelFiles | None = None  # None for the target's own MTP head

    @property
    def name(self) -> str:
        return self.model.draft_head.name if self.model.draft_head else "draft model"


@dataclass(frozen=True)
class LoadPlan:
    """What a load puts where, and in how much memory. Making one reads no weights."""

    name: str
    options: LoadOptions
    checkpoint: Checkpoint
    runtime: Runtime  # this process's
    model: Model  # with its adapters, and its vision tower unless that was dropped
    draft: DraftPlan | None
    mtp_head: DraftPlan | None
    on_cluster: bool  # if so, the cluster's planner places the model's layers, and chooses the capacity
    nodes_may_use_disks: bool = False
    free: int = 0  # bytes, in the host's memory or on the cards
    capacity: Capacity | None = None  # None if the model doesn't fit
    division: DevicePlan | None = None  # set if it fits, and cards hold some or all of it
    lacks_card_memory: bool = False  # with more, more of it would be on the cards

    @property
    def on_disk(self) -> OnDisk | None:
        return self.capacity.on_disk if self.capacity else None

    @property
    def parallel(self) -> int:
        """A larger batch shares each expert that is read among more tokens."""
        has_default = "parallel" not in self.options.given()
        is_streamed = self.on_disk is not None and self.on_disk.expert_share < 1
        return DISK_PARALLEL if has_default and is_streamed else self.options.parallel

    @cached_property
    def forecast(self) -> DiskForecast | None:
        """Set if experts stay on the disk. The first use measures the disk, and takes a second or two."""
        if not (self.on_disk and self.on_disk.expert_share < 1):
            return None
        memory = self.options.capped(self.free) // 2
        return DiskForecast.of(self._disk_parts, self.on_disk, self.runtime, self.parallel, memory)

    @property
    def weight_bytes(self) -> int:
        """In memory. With weights on the disk, it includes what larger steps take."""
        if not self.on_disk:
            return self.needs.weights
        return self.needs.weights - self._disk_parts.saved(self.on_disk) + self._disk_parts.step_bytes(self.on_disk)

    @cached_property
    def needs(self) -> Requirements:
        return self.runtime.requirements(self.model)

    @cached_property
    def sizing(self) -> Sizing:
        return self._sizing_for(self.options.parallel)

    def _sizing_for(self, parallel: int) -> Sizing:
        spec, options = self.model.spec, self.options
        ctx_size = options.ctx_size and min(options.ctx_size, spec.max_context or options.ctx_size)
        step_tokens = parallel + max(self.prompt_tokens + spec.unsplit_tokens, MAX_STEP_DRAFTS)
        on_host = self.draft.size if self.draft and self.runtime.device_memory() is None else 0
        return Sizing(
            spec.context, ctx_size, options.kv_tokens, parallel, step_tokens, on_host, self.nodes_may_use_disks
        )

    @property
    def prompt_tokens(self) -> int:
        """The most in a step, unless experts are on the disk."""
        own = None if self.on_cluster or not self.model.spec.causal else self.runtime.prompt_tokens
        return own or max_prompt_tokens(self.model.spec)

    @property
    def full_step(self) -> int:
        """The prompt tokens that a step may always have. Only a large one gains from copying experts to a card."""
        copies = self.division and self.division.has_host_experts and self.runtime.capabilities.copies_host_experts
        return self.prompt_tokens if copies else self.runtime.full_step

    @cached_property
    def working_bytes(self) -> int:
        further = self.prompt_tokens - max_prompt_tokens(self.model.spec)
        return WORKING_BYTES + (further and further * step_bytes_per_token(self.model))

    @property
    def fixed_bytes(self) -> int:
        """All the memory that it needs but the KV cache, with nothing on the disk."""
        return self.needs.weights + self.working_bytes + (self.draft.size if self.draft else 0)

    @property
    def least_bytes(self) -> int:
        return self.bytes_with(self.sizing.least_tokens)

    @property
    def least_bytes_with_disk(self) -> int:
        return self.least_bytes - (self._disk_parts.most_saved if self._can_use_disk else 0)

    def bytes_with(self, tokens: int) -> int:
        """The memory that it needs to run one sequence of this length."""
        return self.fixed_bytes + self._cache_cost.total(pages_for(tokens), 1)

    @property
    def disk_cache_bytes(self) -> int:
        """On a cluster, this is each node's."""
        if self.options.disk_cache != "auto":
            return self.options.disk_cache
        return _DEFAULT_DISK_CACHE if self.on_cluster or self.runtime.capabilities.disk_cache else 0

    @property
    def uses_mtp_head(self) -> bool:
        """The head gets only memory that the target's KV cache will never need."""
        if not self.mtp_head:
            return False
        if self.on_disk:
            return self._keeps_head_beside_disk
        return self.on_cluster or self.fixed_bytes + self._full_cache_bytes + self.mtp_head.size <= self.free

    @property
    def has_too_slow_a_disk(self) -> bool:
        return self.forecast is not None and self.forecast.in_batch < LEAST_BATCH_SPEED

    def describe_disk(self) -> str | None:
        """What stays on the disk, and the speed to expect."""
        if not self.on_disk:
            return None
        tables = (
            f"{format_bytes(self._disk_parts.table_bytes)} of embeddings stays on the disk, at little cost in speed"
        )
        return self.forecast.describe() if self.forecast else tables

    def parts(self) -> dict[str, int]:
        """The bytes that each part takes at most, under the name that users see."""
        steps = self._disk_parts.step_bytes(self.on_disk) if self.on_disk else 0
        parts = {"weights": self.weight_bytes - steps, "working memory": self.working_bytes + steps}
        if self.capacity:
            parts[f"KV cache of {self.capacity.pages * PAGE:,} tokens"] = self._full_cache_bytes
        drafter = self.mtp_head if self.uses_mtp_head else self.draft
        return parts | ({drafter.name: drafter.size} if drafter else {})

    def placed_parts(self) -> list[Holding]:
        """`parts`, with where each is."""
        if not (self.division and self.capacity):
            return [Holding(name, self.runtime.place, size) for name, size in self.parts().items()]
        cache = f"KV cache of {self.capacity.pages * PAGE:,} tokens"
        return [each._replace(name=cache) if each.name == "KV cache" else each for each in self.division.holdings]

    def fitted(self, host_memory: int, *, may_use_disk: bool = True) -> "LoadPlan":
        """Size the KV cache for this much free memory.

        A model that fits only without its vision tower loses it. One that still doesn't leaves what it can on the disk.
        """
        if cards := self.runtime.cards():
            return self._fitted_on_cards(cards, self.options.capped(host_memory))
        plan = replace(self, free=self.options.capped(host_memory), capacity=None)
        if self.least_bytes <= plan.free:
            stages = [(self._cache_cost, plan.free - self.fixed_bytes)]
            page_size, frees_windows = self.needs.page_size or PAGE, self.needs.frees_windows
            return replace(plan, capacity=self.sizing.fit(stages, page_size=page_size, frees_windows=frees_windows))
        # An accelerator that `auto` chose gives way to the CPU before the model loses its vision tower.
        text_only = self.without_vision() if self.model.vision and not self.runtime.can_fall_back else None
        if text_only and (whole := text_only.fitted(host_memory, may_use_disk=False)).capacity:
            return whole
        if not (may_use_disk and self._can_use_disk):
            return plan
        plan = plan._fitted_with_disk(plan.free if self.options.memory else leaving_room(plan.free))
        if text_only and not plan.capacity and (smaller := text_only.fitted(host_memory)).capacity:
            return smaller
        return plan

    def _fitted_on_cards(self, cards: list[Runtime], host_memory: int) -> "LoadPlan":
        free, cpu = (
            [(card, card.device_memory() or 0) for card in cards],
            select.fall_back(self.options, "beside a card"),
        )
        planner = CardPlanner(
            self.model, self.sizing, free, cpu, self.working_bytes, self.draft.size if self.draft else 0
        )
        division = planner.divide(host_memory)
        if not division and self.model.vision and not self.runtime.can_fall_back:
            text_only = self.without_vision()._fitted_on_cards(cards, host_memory)
            if text_only.capacity:
                return replace(text_only, lacks_card_memory=True)
        return replace(
            self,
            free=sum(size for _, size in free),
            capacity=division.capacity if division else None,
            division=division,
            lacks_card_memory=not division or division.uses_cpu,
        )

    def _fitted_with_disk(self, usable: int) -> "LoadPlan":
        parts, tokens = self._disk_parts, max_prompt_tokens(self.model.spec)
        spare = (
            usable - self.fixed_bytes - (self.mtp_head.size if self.mtp_head and self._keeps_head_beside_disk else 0)
        )
        sizing = self._sizing_for(self.options.parallel if "parallel" in self.options.given() else DISK_PARALLEL)
        capacity = parts.fit_tables(self.sizing, self._cache_cost, spare, tokens)
        return replace(self, capacity=capacity or parts.fit_experts(sizing, self._cache_cost, spare, tokens))

    @property
    def _can_use_disk(self) -> bool:
        return self.runtime.capabilities.weights_on_disk and self.model.spec.generates

    @property
    def _keeps_head_beside_disk(self) -> bool:
        """An MTP head takes its memory from the experts', so it may have only a small part of that."""
        if not self.mtp_head:
            return False
        room = self.free - self.least_bytes + DiskParts(self.model, has_embedding=False).most_saved
        return self.mtp_head.size < room * _MTP_HEAD_SHARE

    @cached_property
    def _disk_parts(self) -> DiskParts:
        has_head = self._keeps_head_beside_disk or (self.draft is not None and self.draft.model.draft_head is not None)
        return DiskParts(self.model, has_embedding=not has_head)

    def without_vision(self) -> "LoadPlan":
        assert self.model.vision
        reason = f"there is no memory for its vision tower's {format_bytes(self.model.vision.size)}"
        return replace(self, model=self.model.text_only(reason))

    def check_fits(self) -> None:
        if self.has_too_slow_a_disk:
            raise OutOfMemoryError(
                f"{self.name} doesn't fit in memory, and its disk is too slow to be of use: {self.describe_disk()}; "
                "move it to a faster disk, or use smaller weights"
            )
        if self.on_cluster or self.capacity:
            return
        least = self.without_vision() if self.model.vision else self
        weights, cache = least.fixed_bytes - least.working_bytes, least.least_bytes - least.fixed_bytes
        is_cpu = self.runtime.capabilities.computes_on_own_threads
        advice = "use smaller weights (Q4_0)" if is_cpu else "use `backend='cpu'` or a smaller model"
        with_disk = least.least_bytes_with_disk
        disk = f", or {format_bytes(with_disk)} with experts on the disk," if mixtures_in(least.model.layers) else ""
        limit = "is free"
        if self.runtime.cards():
            limit = f"is free on {self.runtime.device}, and no division with the CPU fits"
            advice = f"raise `gpu_memory`, {advice}" if self.options.gpu_memory else advice
        elif self.options.memory == self.free:
            limit, advice = "is allowed", f"raise `memory`, {advice}"
        elif with_disk <= self.free:
            limit, advice = "is free, of which a part is left for other programs", f"set `memory`, {advice}"
        raise OutOfMemoryError(
            f"{self.name} needs {format_bytes(least.least_bytes)} ({format_bytes(weights)} of weights, "
            f"{format_bytes(cache)} of KV){disk if self._can_use_disk else ''} and {format_bytes(self.free)} {limit}; "
            f"{advice}, or lower `ctx_size` and `kv_tokens`"
        )

    @property
    def _full_cache_bytes(self) -> int:
        return _cache_bytes(self.model, self.capacity, self.needs.kv_scale) if self.capacity else 0

    @cached_property
    def _cache_cost(self) -> CacheCost:
        layers, needs = range(self.model.spec.layers), self.needs
        return self.sizing.cost(self.model, layers, kv_scale=needs.kv_scale, frees_windows=needs.frees_windows)


def plan_load(
    name: str, files: ModelFiles, options: LoadOptions, *, memory: int | None = None, on_cluster: bool = False
) -> LoadPlan:
    """Plan a load within `memory` bytes of the host, by default those that are free.

    Raises if the model can't run with these options. A model that only lacks memory gets a plan with no capacity.
    """
    if options.chat_template is not None:
        check_template(options.chat_template)
    checkpoint, host_memory = files.open(), _host.free_memory() if memory is None else memory
    draft_files = None if options.draft is None else ModelFiles.find(options.draft)

    def plan_on(runtime: Runtime) -> LoadPlan:
        wants_mtp = options.drafts and not draft_files and runtime.capabilities.draft_heads
        model = build_planned(runtime, checkpoint, options, mtp=wants_mtp)
        own_head, model = model.mtp if model.spec.generates else None, replace(model, mtp=None)
        mtp_head = DraftPlan(own_head, _head_bytes(own_head, model, runtime, on_cluster)) if own_head else None
        draft = plan_draft(draft_files, model, runtime, options, on_cluster=on_cluster) if draft_files else None
        if draft and draft.model.draft_head:
            model = replace(model, taps=draft.model.draft_head.target_taps)
        plan = LoadPlan(name, options, checkpoint, runtime, model, draft, mtp_head, on_cluster)
        return plan if on_cluster or _refusal(plan) else plan.fitted(host_memory)

    plan = plan_on(select.choose(options))
    if plan.runtime.can_fall_back and (reason := _refusal(plan) or _shortage(plan)):
        plan = replace(plan_on(select.fall_back(options, reason)), lacks_card_memory=plan.lacks_card_memory)

    if refusal := _refusal(plan):
        raise CheckpointError(f"{refusal}; use `backend='cpu'`")
    if plan.disk_cache_bytes and not (on_cluster or plan.runtime.capabilities.disk_cache):
        raise RequestError(
            f"the {plan.runtime.name} back end has no disk cache; leave out `disk_cache`, or use `backend='cpu'`",
            "disk_cache",
        )
    return plan


def plan_draft(
    files: ModelFiles, target: Model, runtime: Runtime, options: LoadOptions, *, on_cluster: bool
) -> DraftPlan:
    """Plan the model or the head that `draft` names."""
    checkpoint = files.open()
    if not head_name(checkpoint):
        model = build_planned(runtime, checkpoint, options.replace(adapters={})).text_only("it only drafts")
        if model.spec.generates and target.spec.generates:
            needs = runtime.requirements(model)
            return DraftPlan(model, needs.weights + _cache_bytes(model, DRAFT_CAPACITY, needs.kv_scale), files)
    elif isinstance(target.spec.readout, Sample):
        head = with_cpu_formats(build_head(checkpoint, target, options.quant, options.ctx_size))
        return DraftPlan(head, _head_bytes(head, target, runtime, on_cluster), files)
    raise RequestError(
        f"`draft` {options.draft} and its target must both be models that write text; leave it out", "draft"
    )


def adapter_paths(checkpoint: Checkpoint, options: LoadOptions) -> dict[str, Path]:
    if checkpoint.adapter_file and options.adapters:
        raise RequestError(
            "this Ollama model has an adapter of its own; use its base model with `adapters`", "adapters"
        )
    if checkpoint.adapter_file:
        return {OWN_ADAPTER: checkpoint.adapter_file}
    return {name: locate_lora(source) for name, source in options.adapters.items()}


def build_planned(runtime: Runtime, checkpoint: Checkpoint, options: LoadOptions, *, mtp: bool = False) -> Model:
    """The model as a runtime takes it, with its adapters."""
    quant = options.quant
    if runtime.holds_floats:
        if quant not in (None, "none"):
            raise RequestError(
                f"the {runtime.name} back end holds floats here; leave out `quant`, or use `backend='cpu'`", "quant"
            )
        quant = "none"
    model = with_cpu_formats(build_model(checkpoint, quant, options.ctx_size, mtp=mtp))
    adapters = {name: open_lora(path) for name, path in adapter_paths(checkpoint, options).items()}
    model = with_adapters(model, checkpoint, adapters)
    if options.kv_type != "f16" and model.spec.generates:
        if any(layer.heads and layer.heads.latent_size for layer in model.layers):
            raise RequestError(
                f"{model.spec.architecture}'s latent KV is compressed already; leave out `kv_type`", "kv_type"
            )
        model = with_8_bit_kv(model)
    if model.vision and (refusal := runtime.requirements(model).refusal or runtime.requirements(model.vision).refusal):
        return model.text_only(f"{refusal}; use `backend='cpu'` for pictures")
    return model


def _head_bytes(head: Model, target: Model, runtime: Runtime, on_cluster: bool) -> int:
    """A draft head's weights and KV cache, and the target's rows that its drafter keeps."""
    assert head.draft_head
    if on_cluster and head.draft_head.reads_target_kv:
        raise RequestError(
            f"a {head.draft_head.name} reads its model's KV cache, so it can't draft on a cluster; leave out `draft`",
            "draft",
        )
    if on_cluster:
        weights = runtime.requirements(head).weights
    else:  # it may share its target's embedding and output matrices
        weights = runtime.requirements(replace(target, mtp=head)).weights - runtime.requirements(target).weights
    row_bytes = 4 * target.spec.row_width * (len(head.draft_head.target_taps) or 1)
    return weights + _cache_bytes(head, DRAFT_CAPACITY, 1) + SLOTS * kept_rows(head.draft_head) * row_bytes


def _refusal(plan: LoadPlan) -> str | None:
    """Why this process's back end can't run the parts that it would get."""
    for_draft = plan.runtime.requirements(plan.draft.model).refusal if plan.draft else None
    return for_draft if plan.on_cluster else for_draft or plan.needs.refusal


def _shortage(plan: LoadPlan) -> str | None:
    if plan.on_cluster or plan.capacity:
        return None
    where = f"{plan.runtime.name} on {plan.runtime.device}"
    return f"{where} needs {format_bytes(plan.least_bytes)}, and {format_bytes(plan.free)} is free"


def _cache_bytes(model: Model, capacity: Capacity, kv_scale: int) -> int:
    return sum(entries * size for entries, size in pool_sizes(model, capacity, kv_scale))
