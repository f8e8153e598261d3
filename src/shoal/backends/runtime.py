"""A back end on a device: what it can do, what it needs for a model, and how it opens stages.

Each back end is a package with two entry points:

    requirements.py   `CAPABILITIES` and `requirements(model, device)`. It imports no framework, so a cluster's head can
                      plan for a back end that only another node has installed.
    runtime.py        `start(device, threads)`, which returns a `Runtime`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import ClassVar

from shoal._errors import CheckpointError
from shoal.backends.common.sizing import PAGE, Capacity, pages_for
from shoal.backends.contract import CacheLayout, Collective, KernelRunner, Span, Stage
from shoal.backends.packing.experts import HostExperts
from shoal.backends.tower import VisionTower
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.spec import Model

TORCH_BUILDS = "pytorch.org/get-started/locally"


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a back end can do besides running a stage. Callers ask this, and never test a back end's name or class."""

    same_bits: bool = False  # a token's logits don't depend on what else is in its step
    disk_cache: bool = False  # its KV pages can be saved to the disk and loaded again
    draft_heads: bool = False  # a draft head can share its target's matrices and KV cache
    tensor_split: bool = False
    weights_on_disk: bool = False  # it honours `Capacity.on_disk`
    computes_on_own_threads: bool = False  # so the process's CPU time measures its work
    host_experts: bool = False  # it has `open_beside`
    copies_host_experts: bool = False  # for a long prompt it copies those to its card, one layer at a time
    adapters: bool = False  # LoRA
    quantised_kv: bool = False
    streams: bool = False  # it has `StreamOps`
    thread_count: bool = True  # it honours `threads`

    def refusal(self, model: Model, backend: str) -> str | None:
        """Why a back end with these capabilities can't run a model with the options that it was built with."""
        if model.spec.streams > 1 and not self.streams:
            return f"the {backend} back end can't run {model.spec.architecture}'s residual streams and sparse attention"
        if model.draft_head and not self.draft_heads:
            return f"the {backend} back end has no draft heads ({model.draft_head.name})"
        if model.taps and not self.draft_heads:
            return f"the {backend} back end can't give an EAGLE-3 head its hidden states"
        if model.adapters and not self.adapters:
            return f"the {backend} back end has no LoRA adapters"
        if not self.quantised_kv and any(layer.heads and layer.heads.kv_type != "f16" for layer in model.layers):
            return f"the {backend} back end has no `kv_type='q8_0'`"
        return None


@dataclass(frozen=True)
class Requirements:
    """What a back end needs to run a model, or why it can't. It is worked out without reading any weights."""

    weights: int  # bytes
    tensor_bytes: Callable[[Tensor], int] = field(compare=False)  # what one of the model's tensors adds to that
    kv_scale: int = 1  # the size of its KV cache, relative to one in float16
    page_size: int | None = None  # None takes any
    frees_windows: bool = True  # False if it also reads the pages before a sliding window
    refusal: str | None = None


@dataclass(frozen=True)
class Runtime(ABC):
    name: str
    device: str
    threads: int
    reason: str = ""  # why `auto` chose it
    can_fall_back: bool = False  # `auto` chose this accelerator, so a model that doesn't suit it goes to the CPU
    memory_cap: int | None = None  # the bytes that all models may take on each card
    capabilities: ClassVar[Capabilities]
    full_step: ClassVar[int] = 128  # a step of this many tokens runs at about full speed

    @abstractmethod
    def requirements(self, model: Model) -> Requirements: ...

    @property
    def holds_floats(self) -> bool:
        """Whether it would turn quantised weights back into floats."""
        return False

    def device_memory(self) -> int | None:
        """The device's free bytes, or None if it uses the host's memory."""
        return None

    def shared_bytes(self) -> int:
        """The host's memory that its stages hold on a GPU. The process's resident size may leave that out."""
        return 0

    def cards(self) -> "list[Runtime]":
        """A runtime for each device that has memory of its own, and may get part of a model. The first is this one."""
        return [] if self.device_memory() is None else [self]

    @property
    def prompt_tokens(self) -> int | None:
        """The most in a step, if it gains from more than the usual."""
        return None

    @property
    def outruns_cpu(self) -> bool:
        """Whether it is so surely faster than the CPU back end that `auto` need not time the two."""
        return False

    @property
    def place(self) -> str:
        """Its name, and the device of an accelerator."""
        return self.name if self.capabilities.computes_on_own_threads else f"{self.name} on {self.device}"

    def describe(self) -> str:
        text = self._title()
        if self.device.lower() == "cpu":
            text += f", {self.threads} threads" if self.threads > 1 else ", 1 thread"
        return f"{text} ({self.reason})" if self.reason else text

    def open(self, model: Model, layers: range, capacity: Capacity, shared: Stage | None = None) -> Stage:
        """Load a range of layers.

        The new stage may reuse the threads, buffers and matrices of `shared`, another stage of this runtime. The two
        must then never run at the same time.
        """
        needs = self.requirements(model)
        if needs.refusal:
            raise CheckpointError(f"{needs.refusal}; use `backend='cpu'`", "backend")
        layout = capacity.layout(model)
        if len(layout.groups) > 1 and not needs.frees_windows:
            raise ValueError(f"the {self.name} back end needs a layout that keeps every page")
        own = replace(
            capacity,
            pages=layout.groups[0].pages * capacity.page_size // PAGE,
            page_size=needs.page_size or capacity.page_size,
        )
        with reading_weights():
            stage = self._open(model, layers, own, shared)
        return stage if own.page_size == capacity.page_size else _SmallerPages(stage, layout)

    def open_beside(self, model: Model, layers: range, capacity: Capacity, experts: Mapping[int, HostExperts]) -> Stage:
        """Load a range of layers, without the routed experts of those that are the keys of `experts`."""
        with reading_weights():
            return self._open_beside(model, layers, capacity, experts)

    def open_shard(self, model: Model, capacity: Capacity, collective: Collective) -> Stage:
        """Load one rank of a tensor split from a `ShardedModel`. All ranks must get the same calls, and then agree."""
        with reading_weights():
            return self._open_shard(model, capacity, collective)

    def open_tower(self, model: Model) -> VisionTower | None:
        """Load a model's vision tower, if it has one, as a stage for each layer."""
        if not (model.vision and model.spec.pictures):
            return None
        tower, rows, stages = model.vision, model.vision.spec.context, list[Stage]()
        # Each window starts a page of its own, which may be as large as two.
        capacity = Capacity(
            pages_for(rows) + (2 * (rows // tower.windows.side + 2) if tower.windows else 0), rows, rows
        )
        for index in range(tower.spec.layers):
            stages.append(
                self.open(tower.ending_with(index), range(index, index + 1), capacity, stages[0] if stages else None)
            )
        return VisionTower(stages, model.vision, model.spec.pictures)

    @abstractmethod
    def _open(self, model: Model, layers: range, capacity: Capacity, shared: Stage | None) -> Stage:
        """`capacity` has the page size that this back end needs."""

    def _open_beside(
        self, model: Model, layers: range, capacity: Capacity, experts: Mapping[int, HostExperts]
    ) -> Stage:
        """A back end with the capability `host_experts` overrides this."""
        raise NotImplementedError

    def _open_shard(self, model: Model, capacity: Capacity, collective: Collective) -> Stage:
        """A back end with the capability `tensor_split` overrides this."""
        raise CheckpointError(
            f"the {self.name} back end has no tensor split; use `backend='cpu'`, or another `split`", "split"
        )

    def _title(self) -> str:
        return f"{self.name} on {self.device}"


@contextmanager
def reading_weights() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"can't read {error.filename or 'the weights'}: {error.strerror or error}") from None


class _SmallerPages(Stage):
    """Adapts a stage to a pipeline whose pages are larger than its own. Each large page is a run of small ones.

    It has no `cache_copier`, since the inner stage's would copy small pages.
    """

    def __init__(self, stage: Stage, layout: CacheLayout) -> None:
        self.layout = layout
        self._stage, self._parts = stage, layout.page_size // stage.layout.page_size

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        def subdivided(table: Sequence[int]) -> list[int]:
            return [page * self._parts + part for page in table for part in range(self._parts)]

        return self._stage.forward([replace(span, pages=[*map(subdivided, span.pages)]) for span in spans], hidden)

    def logits(self, rows: Floats, adapters: Sequence[int | None] = ()) -> Floats:
        return self._stage.logits(rows, adapters)

    def set_adapters(self, model: Model) -> None:
        self._stage.set_adapters(model)

    def close(self) -> None:
        self._stage.close()

    @property
    def kernel_runner(self) -> KernelRunner | None:
        return self._stage.kernel_runner
