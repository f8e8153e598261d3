"""The stage on CUDA: weights stay quantised, attention reads the pages in place, and no layer waits for the host.

A decode step is a CUDA graph, which launches its hundreds of kernels in one call. Tokens are sampled on the device.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shoal.backends.common.routing import choose_experts
from shoal.backends.common.sizing import Capacity
from shoal.backends.common.step_tables import StepTables
from shoal.backends.contract import DeviceSampler, SamplingParams, Span
from shoal.backends.eager.attention import GatheredAttention
from shoal.backends.eager.framework import Array, Matmul, StepInputs, T, ToDevice
from shoal.backends.eager.stage import EagerStage
from shoal.backends.torch import paged_attention
from shoal.backends.torch.framework import TORCH_ROUTING, TorchFramework
from shoal.backends.torch.matmul import DeviceWeights, Dispatch, ExpertLinears
from shoal.checkpoints.blocks import FLOAT_FORMATS, Floats
from shoal.checkpoints.tensor import Tensor, constant
from shoal.models.forward import head
from shoal.models.parts import Experts, Heads
from shoal.models.spec import Model

Work = Callable[[], torch.Tensor]
Capture = Callable[[Work], Work]  # records some work's kernels without running them, and returns their replay

_MAX_GRAPH_SPANS = 256


class TritonFramework(TorchFramework):
    def load_matmul(self, weights: tuple[Tensor, ...]) -> Matmul:
        return super().load_matmul(weights) if weights[0].format in FLOAT_FORMATS else DeviceWeights(self, weights)

    def try_kernel(self) -> None:
        """Raise whatever keeps Triton from running here. It needs a C compiler, but only when a kernel first runs."""
        self.to_host(self.load_matmul((constant(1, 32).quantised("Q8_0"),))(self.to_device(np.ones((1, 32)))))


class _InPlaceAttention(GatheredAttention):
    def __init__(self, framework: TorchFramework, capacity: Capacity, model: Model) -> None:
        super().__init__(framework, capacity.layout(model), causal=True)
        entries = capacity.step_tokens * -(-capacity.context // capacity.page_size)
        # Page tables grow from step to step, and must stay where a graph reads them.
        self._pages = cache(lambda group: torch.empty(entries, dtype=torch.int32, device=framework.device))

    def close(self) -> None:
        super().close()
        self._pages.cache_clear()

    def _attend(self, query: Array, keys: Array, values: Array, sinks: Array | None, heads: Heads, group: int) -> Array:
        # The Triton kernel has only a causal mask.
        if heads.bidirectional_pictures and any(span.images for span in self._inputs.step.spans):
            return super()._attend(query, keys, values, sinks, heads, group)
        shape = paged_attention.constants(heads, self._layout.page_size)
        tokens = shape["ROWS"] // shape["GROUP"]
        pages = self._inputs.get(("pages", group), partial(self._load_pages, group))
        tiles = self._inputs.array(("tiles", tokens), partial(paged_attention.tiles_of, tokens))
        return paged_attention.attend(query.contiguous(), keys, values, sinks, tiles, pages, heads.scale, shape)

    def _load_pages(self, group: int, step: StepTables, _: ToDevice) -> Array:
        pages = step.page_tables(group).pages
        return self._pages(group)[: len(pages)].copy_(torch.from_numpy(pages))


class CudaStage(EagerStage):
    """A decoder's stage. It is also its own `DeviceSampler`."""

    def __init__(
        self, model: Model, layers: range, capacity: Capacity, framework: TritonFramework, capture: Capture
    ) -> None:
        self._capture, self._graphs = capture, dict[int, tuple[_GraphInputs, Work]]()
        self._expert_linears = cache(partial(ExpertLinears, framework))
        self._float32 = cache(lambda tensor: framework.to_device(tensor.dense().ravel(), float32=True))
        super().__init__(model, layers, capacity, framework, _InPlaceAttention(framework, capacity, model))

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        size = _graph_size(spans, self._limits.step_tokens)
        if not size or (hidden is not None and len(hidden) != len(spans)):
            return super().forward(spans, hidden)
        # Pad the graph with copies of the last span. They write the same values to the same places.
        rows = np.minimum(np.arange(size), len(spans) - 1)
        step = StepTables([spans[row] for row in rows], None if hidden is None else hidden[rows], self._limits)
        with self._framework.computing():
            if size in self._graphs:
                inputs, replay = self._graphs[size]
                inputs.refill(step)
                return self._framework.to_host(replay())[: len(spans)]
            # This run compiles the kernels and makes the inputs, neither of which may happen during a capture.
            inputs = _GraphInputs(step, self._framework.to_device)
            result = self._framework.to_host(self._run(inputs))
            self._graphs[size] = inputs, self._capture(partial(self._run, inputs))
            return result[: len(spans)]

    @property
    def device_sampler(self) -> DeviceSampler:
        return self

    def sample(self, rows: Floats, params: Sequence[SamplingParams], quantiles: Sequence[float]) -> list[int]:
        with self._framework.computing():
            return draw(head(self, self._model, self._framework.to_device(rows)).float(), params, quantiles)

    def close(self) -> None:
        self._graphs.clear()
        self._expert_linears.cache_clear()
        self._float32.cache_clear()
        super().close()

    def experts(self, x: Array, logits: Array, experts: Experts, residual: Array | None) -> Array:
        def project(name: str, x: Array) -> Array:
            return self._expert_linears(tuple(getattr(each, name) for each in experts.experts))(x, dispatch)

        count, mlp = len(experts.experts), experts.experts[0]
        chosen, weights = choose_experts(TORCH_ROUTING, logits.float(), experts.routing, count, self._float32)
        dispatch = Dispatch(chosen, count)
        x = x[dispatch.tokens]
        results = project("down", self._activated(project("up", x), project("gate", x) if mlp.gate else None, mlp))
        return self.add(self._framework.cast((results[dispatch.rows] * weights[:, :, None]).sum(1)), residual)


def _graph_size(spans: Sequence[Span], step_tokens: int) -> int | None:
    """The span count of the graph for a step: a power of two, or a multiple of 16. None if no graph suits the step."""
    count = len(spans)
    size = min(1 << (count - 1).bit_length(), -(-count // 16) * 16, step_tokens)
    return size if 0 < count <= size <= _MAX_GRAPH_SPANS and all(map(_is_decode, spans)) else None


def _is_decode(span: Span) -> bool:
    """Whether a span is a plain decode. All steps with the same number of these have arrays of the same shapes."""
    saves_once = not span.state or len(span.state.saves) == 1
    return (
        len(span.tokens) == 1 and span.readout is not None and span.readout.rows == 1 and saves_once and not span.images
    )


def cuda_capture() -> Capture:
    """A `Capture` for one stage. Its graphs share their working memory, so a result lasts until the next replay."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def capture(work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        # Other models' threads go on using the device meanwhile.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            result = work()

        def replay() -> torch.Tensor:
            graph.replay()
            return result

        return replay

    return capture


class _GraphInputs(StepInputs):
    """A graph reads its inputs at fixed addresses. This remembers how each was made, to refill it for each step."""

    def __init__(self, step: StepTables, to_device: ToDevice) -> None:
        super().__init__(step, to_device)
        self._makers: list[tuple[Callable[[StepTables, ToDevice], object], list[torch.Tensor]]] = []

    def refill(self, step: StepTables) -> None:
        self.step = step
        for make, arrays in self._makers:
            make(step, partial(_overwrite, iter(arrays)))

    def _make(self, make: Callable[[StepTables, ToDevice], T]) -> T:
        def kept(values: NDArray[Any]) -> torch.Tensor:
            arrays.append(self._to_device(values.copy()))
            return arrays[-1]

        arrays: list[torch.Tensor] = []
        self._makers.append((make, arrays))
        return make(self.step, kept)


def _overwrite(arrays: Iterator[torch.Tensor], values: NDArray[Any]) -> torch.Tensor:
    array = next(arrays)
    assert array.shape == values.shape
    return array.copy_(torch.from_numpy(np.require(values, requirements=["C", "W"])))


def draw(logits: torch.Tensor, params: Sequence[SamplingParams], quantiles: Sequence[float]) -> list[int]:
    """Sample as `Sampler` does: top-k, top-p and min-p, and then the inverse CDF in order of token id."""
    peaks, tokens = logits.max(dim=1, keepdim=True)
    size = logits.shape[1]
    if any(each.temperature and each.top_k != 1 for each in params):
        settings = [
            (0 if each.top_k == 1 else each.temperature, min(each.top_k or size, size), each.top_p, each.min_p, point)
            for each, point in zip(params, quantiles, strict=True)
        ]
        temperature, top_k, top_p, cutoff, quantile = logits.new_tensor(settings, dtype=torch.float64).T[..., None]
        weights = ((logits - peaks) / temperature.clamp(min=1e-30).float()).exp()
        if any(each.top_k or each.top_p < 1 for each in params):
            ranked, last = weights.sort(dim=1, descending=True).values, top_k.long() - 1
            mass = ranked.cumsum(dim=1, dtype=torch.float64)
            last = torch.minimum(last, torch.searchsorted(mass, top_p * mass.gather(1, last)))
            cutoff = torch.maximum(cutoff, ranked.gather(1, last))
        mass = weights.where(weights >= cutoff, 0).cumsum(dim=1, dtype=torch.float64)
        drawn = torch.searchsorted(mass, quantile.clamp(max=1 - 1e-12) * mass[:, -1:], right=True)
        tokens = tokens.where(temperature == 0, drawn.clamp(max=size - 1))
    return tokens.where(peaks.isfinite(), -1)[:, 0].tolist()
