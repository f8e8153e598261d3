"""A decoder's stage on a card: attention reads the pages in place, and only experts on the CPU wait for the host."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import torch
import triton

from shoal.backends.common.sizing import Capacity
from shoal.backends.common.step_tables import StepTables, key_rope
from shoal.backends.contract import CacheCopier, CacheLayout
from shoal.backends.eager.framework import Array, ToDevice
from shoal.backends.eager.stage import EagerStage
from shoal.backends.packing.experts import HostExperts
from shoal.backends.torch.graphs import MOST_GRAPH_ROWS, GraphInputs, GraphRecorder, StepGraph, graph_shape
from shoal.backends.torch.kernels import attention, recurrent
from shoal.backends.torch.kernels.attention import AttentionShape, HeadInput
from shoal.backends.torch.triton_framework import CardExperts, TritonFramework
from shoal.checkpoints.blocks import Bytes, Floats
from shoal.jit.source_digest import source_digest
from shoal.models.parts import Convolution, DeltaRule, Experts, Heads, Norm, Rope, StateSpace, state_size
from shoal.models.spec import Model

_COPYING_TOKENS = 32  # for each expert. From here on, copying the CPU's experts to the card beats multiplying there.


class _CardCache:
    """A stage's KV pages and recurrent states, and its `CacheCopier`. An entry has a part for each layer in turn."""

    def __init__(self, model: Model, layers: range, layout: CacheLayout, framework: TritonFramework) -> None:
        self._framework, self._pools = framework, list[torch.Tensor]()
        self.parts: dict[int, torch.Tensor] = {}  # by layer: [entries, values]
        for group in layout.groups:
            storing = {
                i: h for i in group.layers if i in layers and (h := model.layers[i].heads) and h.kv_layer is None
            }
            sizes = {i: AttentionShape.of(heads, layout.page_size).page_values for i, heads in storing.items()}
            self._add_pool(group.pages, sizes, framework.precision)
        states = {index: size for index in layers if (size := state_size(model.layers[index].mixer))}
        self._add_pool(layout.state_slots, states, torch.float32)
        self.entry_bytes: Sequence[int] = [pool.shape[1] * pool.itemsize for pool in self._pools]

    @property
    def arithmetic(self) -> str:
        device = self._framework.device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        return f"{name} {self._framework.precision} {torch.__version__} {triton.__version__} {source_digest()}"

    def copy_out(self, pool: int, index: int, data: Bytes) -> None:
        if size := self.entry_bytes[pool]:
            with self._framework.computing():
                torch.from_numpy(data[:size]).copy_(self._pools[pool][index].view(torch.uint8))

    def copy_in(self, pool: int, index: int, data: Bytes) -> None:
        if size := self.entry_bytes[pool]:
            with self._framework.computing():
                self._pools[pool][index].view(torch.uint8).copy_(torch.from_numpy(data[:size]))

    def close(self) -> None:
        self.parts.clear()
        self._pools.clear()

    def _add_pool(self, entries: int, sizes: Mapping[int, int], precision: torch.dtype) -> None:
        self._pools.append(torch.empty(entries, sum(sizes.values()), dtype=precision, device=self._framework.device))
        self.parts |= zip(sizes, self._pools[-1].split(list(sizes.values()), 1) if sizes else (), strict=True)  # type: ignore[no-untyped-call]


class CudaStage(EagerStage):
    def __init__(
        self,
        model: Model,
        layers: range,
        capacity: Capacity,
        framework: TritonFramework,
        recorder: GraphRecorder,
        host_experts: Mapping[int, HostExperts] | None = None,
    ) -> None:
        self._triton, self._recorder, self._graphs = framework, recorder, dict[tuple[int, int], StepGraph]()
        self._recording: StepGraph | None = None
        self._biases: dict[int, list[torch.Tensor | None]] = {}  # of the CPU's experts, by the identity of `Experts`
        with framework.computing():
            self._cache = _CardCache(model, layers, capacity.layout(model), framework)
        self._shape = cache(partial(AttentionShape.of, page=capacity.page_size))
        # Page tables grow from step to step, and must stay where a graph reads them.
        entries = MOST_GRAPH_ROWS * -(-capacity.context // capacity.page_size)
        self._pages = cache(lambda group: torch.empty(entries, dtype=torch.int32, device=framework.device))
        super().__init__(model, layers, capacity, framework, host_experts)

    @property
    def cache_copier(self) -> CacheCopier:
        return self._cache

    def set_adapters(self, model: Model) -> None:
        self._graphs.clear()
        super().set_adapters(model)

    def close(self) -> None:
        self._graphs.clear()
        self._biases.clear()
        self._pages.cache_clear()
        self._cache.close()
        super().close()

    def read_rows(self, x: Array) -> Array:
        return x if isinstance(self._inputs, GraphInputs) else super().read_rows(x)

    def attention(self, query: Array, key: Array | None, value: Array | None, heads: Heads, layer: int) -> Array:
        inputs, shape, group = self._inputs, self._shape(heads), self.layout.group_of(layer)
        pool = self._cache.parts[layer if heads.kv_layer is None else heads.kv_layer]
        norms, ropes = (heads.query_norm, heads.key_norm, heads.value_norm), (heads.rope, key_rope(heads), None)
        slots = inputs.array(("slots", group), lambda step: step.row_slots(group) + 1)
        query = attention.rotate_and_store(
            tuple(map(self._head_input, (query, key, value), norms, ropes)), pool, slots, shape
        )
        tokens, pictures = shape.tile_rows(len(query)) // shape.group, heads.bidirectional_pictures
        tables = (
            inputs.array(("tiles", tokens), partial(attention.tiles_of, tokens)),
            inputs.array(("ends", pictures), partial(attention.ends_of, pictures)),
            inputs.get(("pages", group), partial(self._load_pages, group)),
        )
        longest = inputs.longest if isinstance(inputs, GraphInputs) else inputs.step.longest
        sinks = self._float32(heads.sinks) if heads.sinks else None
        return attention.attend(query, pool, sinks, tables, longest, heads.scale, shape)

    def convolve(self, x: Array, convolution: Convolution, layer: int) -> Array:
        weight, bias = self._float32(convolution.weight), self._float32(convolution.bias) if convolution.bias else None
        runs = self._inputs.array("runs", StepTables.state_runs)
        return recurrent.convolve(x, weight, bias, self._cache.parts[layer], runs, convolution)

    def delta_rule(self, qkv: Array, beta: Array, step: Array, scan: DeltaRule, layer: int) -> Array:
        return self._scan((qkv, step, beta), scan, None, layer)

    def state_space(self, xbc: Array, step: Array, scan: StateSpace, layer: int) -> Array:
        return self._scan((xbc, step, None), scan, self._float32(scan.skip), layer)

    def _scan(self, inputs: tuple[Array, Array, Array], scan: DeltaRule | StateSpace, skip: Array, layer: int) -> Array:
        vectors = self._float32(scan.decay_rate), self._float32(scan.step_bias), skip
        states, runs = (
            self._cache.parts[layer][:, -scan.state_size :],
            self._inputs.array("runs", StepTables.state_runs),
        )
        return recurrent.scan(inputs, vectors, states, runs, recurrent.ScanLayout.of(scan))

    def _head_input(self, x: Array | None, norm: Norm | None, rope: Rope | None) -> HeadInput:
        weight, epsilon = (self._float32(norm.weight), norm.epsilon) if norm else (None, 0.0)
        return HeadInput(x, weight, epsilon, self._rope_table(rope) if rope else None)

    def _load_pages(self, group: int, step: StepTables, _: ToDevice) -> Array:
        pages = torch.from_numpy(step.page_tables(group).pages)
        if len(pages) > len(self._pages(group)):  # it has more spans than any graph
            return pages.to(self._triton.device)
        return self._pages(group)[: len(pages)].copy_(pages, non_blocking=True)

    def _result(self, step: StepTables) -> Array:
        if not (shape := graph_shape(step)):
            return super()._result(step)
        if shape in self._graphs:
            result = self._graphs[shape].replay(step)
        else:
            graph = StepGraph(GraphInputs(step, self._framework.to_device, shape), self._recorder)
            # This run compiles the kernels and makes the inputs, neither of which may happen during a recording.
            result, self._recording = self._run(graph.inputs), graph
            try:
                graph.record(partial(self._run, graph.inputs))
            finally:
                self._recording = None
            self._graphs[shape] = graph
        if step.result_rows == step.rows:
            return result[: step.rows]
        return result[self._framework.to_device(step.read_indices())]

    def _experts_on_host(
        self, x: Array, logits: Array, experts: Experts, on_host: HostExperts, residual: Array | None
    ) -> Array:
        is_short = len(x) * experts.routing.active < _COPYING_TOKENS * len(experts.experts)
        if is_short or isinstance(self._inputs, GraphInputs):
            return super()._experts_on_host(x, logits, experts, on_host, residual)
        if id(experts) not in self._biases:
            self._biases[id(experts)] = self._triton.expert_biases(experts.experts)
        copy = CardExperts(self._triton, experts.experts, on_host.packed, self._biases[id(experts)])
        return copy(x, *self._choose(logits, experts), residual)

    def _on_host(self, x: Array, function: Callable[[Floats], Floats], like: Array) -> Array:
        def compute() -> None:
            rows = min(inputs.step.rows, len(x))  # without a graph's padding
            result[:rows].copy_(torch.from_numpy(function(self._framework.to_host(x[:rows]))), non_blocking=True)

        inputs, result = self._inputs, torch.zeros_like(like, dtype=torch.float32)
        if self._recording:
            self._recording.add_host_work(compute)
        else:
            compute()
        return self._framework.cast(result)
