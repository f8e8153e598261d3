"""The stage on CUDA: weights stay quantised, attention reads the pages in place, and no layer waits for the host."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import torch

from shoal.backends.common.eager.attention import GatheredAttention
from shoal.backends.common.eager.library import Array, Matmul
from shoal.backends.common.eager.stage import EagerStage
from shoal.backends.common.eager.step_inputs import ToDevice
from shoal.backends.common.sizing import Capacity
from shoal.backends.common.step_tables import StepTables
from shoal.backends.contract import SamplingParams, Span
from shoal.backends.torch import paged_attention
from shoal.backends.torch.experts import Dispatch, ExpertLinears, choose_experts
from shoal.backends.torch.graphs import Capture, GraphInputs, Work, graph_size
from shoal.backends.torch.library import TorchLibrary
from shoal.backends.torch.matmul import Weights
from shoal.backends.torch.sampling import draw
from shoal.checkpoints.blocks import FLOAT_FORMATS, Floats
from shoal.checkpoints.tensor import Tensor, constant
from shoal.models.experts import Experts
from shoal.models.forward import head
from shoal.models.mixers import Heads
from shoal.models.spec import Model


class TritonLibrary(TorchLibrary):
    def load_matmul(self, weights: tuple[Tensor, ...]) -> Matmul:
        return super().load_matmul(weights) if weights[0].format in FLOAT_FORMATS else Weights(self, weights)

    def try_kernel(self) -> None:
        """Raises whatever keeps Triton from running here. It builds its launchers with a C compiler, at first use."""
        self.to_host(self.load_matmul((constant(1, 32).quantised("Q8_0"),))(self.to_device(np.ones((1, 32)))))


class _InPlaceAttention(GatheredAttention):
    def __init__(self, library: TorchLibrary, capacity: Capacity, model: Model) -> None:
        super().__init__(library, capacity.layout(model), causal=True)
        entries = capacity.step_tokens * -(-capacity.context // capacity.page_size)
        # Page tables grow from step to step, and must stay where a graph reads them.
        self._pages = cache(lambda group: torch.empty(entries, dtype=torch.int32, device=library.device))

    def close(self) -> None:
        super().close()
        self._pages.cache_clear()

    def _attend(self, query: Array, keys: Array, values: Array, sinks: Array | None, heads: Heads, group: int) -> Array:
        # The kernel is causal.
        if heads.bidirectional_pictures and any(span.images for span in self._inputs.step.spans):
            return super()._attend(query, keys, values, sinks, heads, group)
        shape = paged_attention.constants(heads, self._layout.page_size)
        tokens = shape["ROWS"] // shape["GROUP"]
        pages = self._inputs.get(("pages", group), partial(self._load_pages, group))
        tiles = self._inputs.array(("tiles", group, tokens), partial(paged_attention.tiles_of, group, tokens))
        return paged_attention.attend(query.contiguous(), keys, values, sinks, tiles, pages, heads.scale, shape)

    def _load_pages(self, group: int, step: StepTables, _: ToDevice) -> Array:
        pages = step.groups[group].pages
        return self._pages(group)[: len(pages)].copy_(torch.from_numpy(pages))


class CudaStage(EagerStage):
    """Of a decoder."""

    def __init__(
        self, model: Model, layers: range, capacity: Capacity, library: TritonLibrary, capture: Capture
    ) -> None:
        self._capture, self._graphs = capture, dict[int, tuple[GraphInputs, Work]]()
        self._expert_linears = cache(partial(ExpertLinears, library))
        self._float32 = cache(lambda tensor: library.to_device(tensor.dense().ravel(), float32=True))
        super().__init__(model, layers, capacity, library, _InPlaceAttention(library, capacity, model))

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        size = graph_size(spans, self._capacity.step_tokens)
        if not size or (hidden is not None and len(hidden) != len(spans)):
            return super().forward(spans, hidden)
        # Copies of the last span fill the graph. They write what it writes, where it does.
        rows = np.minimum(np.arange(size), len(spans) - 1)
        step = self._tables([spans[row] for row in rows], None if hidden is None else hidden[rows])
        with self._library.computing():
            if size in self._graphs:
                inputs, replay = self._graphs[size]
                inputs.refill(step)
                return self._library.to_host(replay())[: len(spans)]
            # This run compiles the kernels and makes the inputs, neither of which may happen during a capture.
            inputs = GraphInputs(step, self._library.to_device)
            result = self._library.to_host(self._run(inputs))
            self._graphs[size] = inputs, self._capture(partial(self._run, inputs))
            return result[: len(spans)]

    def sample(self, rows: Floats, params: Sequence[SamplingParams], quantiles: Sequence[float]) -> list[int]:
        with self._library.computing():
            return draw(head(self, self._model, self._library.to_device(rows)).float(), params, quantiles)

    def close(self) -> None:
        self._graphs.clear()
        self._expert_linears.cache_clear()
        self._float32.cache_clear()
        super().close()

    def experts(self, x: Array, logits: Array, experts: Experts, residual: Array | None) -> Array:
        def project(name: str, x: Array) -> Array:
            return self._expert_linears(tuple(getattr(each, name) for each in experts.experts))(x, dispatch)

        chosen, weights = choose_experts(logits, experts.routing, self._float32)
        dispatch, mlp = Dispatch(chosen, len(experts.experts)), experts.experts[0]
        x = x[dispatch.tokens]
        results = project("down", self._activated(project("up", x), project("gate", x) if mlp.gate else None, mlp))
        return self.add(self._library.cast((results[dispatch.rows] * weights[:, :, None]).sum(1)), residual)
