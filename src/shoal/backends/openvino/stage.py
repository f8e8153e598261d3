"""OpenVINO's stages. They compile graphs, fill their inputs and hold the KV."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from shoal.backends.common.sizing import Capacity
from shoal.backends.common.step_tables import HostTable, StepLimits, StepTables, key_rope, warm_up
from shoal.backends.contract import LOGIT_ROWS, Span, Stage
from shoal.backends.openvino.graph import PAGE_TABLES, Graph
from shoal.backends.openvino.graph_cache import Device, compiled
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.checkpoint import tensor_stamp
from shoal.checkpoints.tensor import Tensor
from shoal.models.forward import forward, head, input_width
from shoal.models.spec import Model

log = logging.getLogger(__name__)

Inputs = dict[str, NDArray[Any]]

_STATIC_ROWS = (1, 16, 128)  # the row counts that a static decoder's graphs are compiled for
_MIN_PAST = 256
_MASKED_SCORE = -1e4  # added to a masked score; it has to fit in float16


class _RangeError(Exception):
    """A value has overflowed float16."""


class _GraphRequest:
    """A compiled graph, which stages may share, and one stage's own inference request on it."""

    def __init__(self, description: str, device: Device, build: Callable[[], Any]) -> None:
        self._compiled = compiled(description, device, build)
        self.model, self.core = self._compiled.model, self._compiled.core
        self.request, self._is_guarded = self.model.create_infer_request(), device.float16
        self._names = {name for port in self.model.inputs for name in port.names}

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Floats:
        """Run the graph on those of `inputs` that it has. The next call overwrites the result."""
        for name in self._names & inputs.keys():
            self.request.set_tensor(name, ov.Tensor(np.require(inputs[name], requirements="C")))
        self.request.infer(share_outputs=True)
        if self._is_guarded and not self.output("in_range"):
            raise _RangeError
        return self.output("result")

    def output(self, name: str) -> Floats:
        values: Floats = self.request.get_tensor(name).data
        return values


class _GraphStage(Stage):
    def __init__(
        self, model: Model, layers: range, capacity: Capacity, device: Device, *, is_static: bool = False
    ) -> None:
        self._model, self._layers, self._limits = model, layers, StepLimits(model, layers, capacity)
        self.layout = self._limits.layout
        self._device, self._is_static = device, is_static
        self._heads = {index: heads for index in layers if (heads := model.layers[index].heads)}
        ropes = (rope for heads in self._heads.values() for rope in (heads.rope, key_rope(heads)))
        self._ropes = list(dict.fromkeys(filter(None, ropes)))
        tables = [model.embedding, model.positions] if layers.start == 0 else [None, None]
        self._embedding, self._positions = (HostTable(each) if isinstance(each, Tensor) else None for each in tables)
        stage_tensors = set(model.tensors(layers))
        self._description = repr((layers, model.map(lambda each: tensor_stamp(each) if each in stage_tensors else "")))  # type: ignore[arg-type,return-value]
        self._requests: dict[tuple[object, ...], _GraphRequest] = {}
        self._kv_pools: dict[str, Any] = {}
        self._allocate_kv()
        warm_up(self, model, layers)

    @abstractmethod
    def _allocate_kv(self) -> None:
        """Allocate the KV cache. If it exists already, attach it to the newly compiled graphs."""

    @abstractmethod
    def _run(self, step: StepTables, inputs: Inputs) -> Floats:
        """Run the layers. Each of `inputs` has a row for each token."""

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        step = StepTables(spans, hidden, self._limits)
        x = step.embed(self._embedding, self._model.spec.embedding_scale) if self._embedding else hidden
        inputs: Inputs = {"x": np.asarray(x, np.float32)}
        if self._positions:
            inputs["positions"] = self._positions.take(step.position_rows())
        for rope_index, rope in enumerate(self._ropes):
            inputs[f"cos.{rope_index}"], inputs[f"sin.{rope_index}"] = np.split(step.rotations(rope), 2, axis=1)
        return self._without_overflow(lambda: self._run(step, inputs))

    def logits(self, rows: Floats, adapters: Sequence[int | None] = ()) -> Floats:
        def build() -> Any:
            graph = Graph(self._model.spec, (), paged=False, guarded=self._device.float16)
            return graph.finish(head(graph, self._model, graph.input("x", size, rows.shape[1])))

        size = (1 if len(rows) == 1 else LOGIT_ROWS) if self._is_static else -1
        inputs = {"x": _padded(rows, size)}
        return self._without_overflow(lambda: self._request_for(("head", size), build).run(inputs))[: len(rows)]

    def close(self) -> None:
        self._requests.clear()
        self._kv_pools.clear()
        self._embedding = self._positions = None

    def _without_overflow(self, run: Callable[[], Floats]) -> Floats:
        """Call `run`, and if float16 overflows, switch to float32 for good and call it again.

        Earlier steps were in range, so their KV is valid. The second run overwrites what the first one stored.
        """
        try:
            return run()
        except _RangeError:
            log.warning(
                "this model overflows float16 on %s, so it goes on in float32, which is slower", self._device.name
            )
        self._device = replace(self._device, float16=False)
        self._requests.clear()
        self._allocate_kv()
        return run()

    def _layers_request(self, *, paged: bool, rows: int = -1, past: int = -1) -> _GraphRequest:
        def build() -> Any:
            graph = Graph(
                self._model.spec, self._ropes, paged=paged, guarded=self._device.float16, rows=rows, past=past
            )
            given = graph.input("x", rows, width) if (width := input_width(self._model, self._layers)) else None
            return graph.finish(forward(graph, self._model, self._layers, given))

        return self._request_for((paged, rows, past), build)

    def _request_for(self, key: tuple[object, ...], build: Callable[[], Any]) -> _GraphRequest:
        if key not in self._requests:
            self._requests[key] = _GraphRequest(f"{key} {self._description}", self._device, build)
        return self._requests[key]


class PagedStage(_GraphStage):
    """A decoder with dynamic shapes. A whole step is one call, and the pages stay with the device."""

    def _allocate_kv(self) -> None:
        graph_request = self._layers_request(paged=True)
        for port in graph_request.model.inputs:
            if "_cache." in port.any_name:
                shape = [self.layout.groups[0].pages, *(size.get_length() for size in list(port.partial_shape)[1:])]
                if port.any_name in self._kv_pools:
                    pool = self._kv_pools[port.any_name]
                elif self._device.name == "CPU":  # NumPy's zeros are committed as they are used
                    pool = ov.Tensor(np.zeros(shape, port.element_type.to_dtype()), shared_memory=True)
                else:
                    context = graph_request.core.get_default_context(self._device.name)
                    pool = context.create_tensor(port.element_type, ov.Shape(shape), {})
                graph_request.request.set_tensor(port.any_name, pool)
                self._kv_pools[port.any_name] = pool  # the request doesn't keep NumPy's memory alive

    def _run(self, step: StepTables, inputs: Inputs) -> Floats:
        tables = [span.start for span in step.spans], step.first_rows, step.page_tables(0).pages, step.first_entries
        inputs |= {name: np.asarray(table, np.int32) for name, table in zip(PAGE_TABLES, tables, strict=True)}
        inputs |= {"read": step.read_indices(), "max_context_len": np.array(step.longest, np.int32)}
        return self._layers_request(paged=True).run(inputs)[: step.result_rows].copy()


class SpanStage(_GraphStage):
    """An encoder, or a decoder with static shapes. It runs one span at a time, and compiles each size on first use."""

    def _allocate_kv(self) -> None:
        slots = self.layout.groups[0].pages * self.layout.page_size
        if self._model.spec.causal:
            for layer, heads in self._heads.items():
                for name in (f"key.{layer}", f"value.{layer}"):
                    self._kv_pools.setdefault(name, np.zeros((slots, heads.kv_count, heads.size), np.float16))
        self._windows = {heads.window or 0 for heads in self._heads.values()}

    def _run(self, step: StepTables, inputs: Inputs) -> Floats:
        spec, parts = self._model.spec, []
        for first, end in pairwise(step.first_rows):
            max_rows = _STATIC_ROWS[-1] if spec.causal else end - first
            for rows in (slice(start, min(start + max_rows, end)) for start in range(first, end, max_rows)):
                chunk = {name: values[rows] for name, values in inputs.items()}
                parts.append(self._decode(step, rows, chunk) if spec.causal else self._encode(chunk))
        result = np.concatenate(parts)
        return result[step.read] if self._limits.returns_read_rows else result

    def _encode(self, inputs: Inputs) -> Floats:
        count = len(inputs["x"])
        size = min(_bucket(count, 64), self._model.spec.context) if self._is_static else -1
        inputs = {name: _padded(values, size) for name, values in inputs.items()}
        if self._is_static:
            inputs["mask.0"] = _mask(np.tile(np.arange(size) < count, (size, 1)))
        return self._layers_request(paged=False, rows=size).run(inputs)[:count].copy()

    def _decode(self, step: StepTables, rows: slice, inputs: Inputs) -> Floats:
        count, start = len(inputs["x"]), int(step.positions[rows.start])
        size, past = next(size for size in _STATIC_ROWS if size >= count), _bucket(start, _MIN_PAST)
        slots = step.page_tables(0).slots(step.row_tables[rows.start], np.arange(start + count, dtype=np.int32))
        inputs = {name: _padded(values, size) for name, values in inputs.items()}
        inputs |= {f"past_{name}": _padded(pool[slots[:start]], past) for name, pool in self._kv_pools.items()}
        positions = start + np.arange(size)
        distance = positions[:, None] - np.concatenate([np.arange(past), positions])
        distance[:, start:past] = -1
        for window in self._windows:
            inputs[f"mask.{window}"] = _mask((distance >= 0) & (distance < (window or start + size)))
        graph_request = self._layers_request(paged=False, rows=size, past=past)
        result = graph_request.run(inputs)[:count].copy()
        for name, pool in self._kv_pools.items():
            pool[slots[start:]] = graph_request.output(name)[:count]
        return result


def _bucket(size: int, bucket: int) -> int:
    """The smallest of `bucket`, 4 x `bucket`, 16 x `bucket` and so on that holds `size`."""
    while bucket < size:
        bucket *= 4
    return bucket


def _padded(values: NDArray[Any], rows: int) -> Floats:
    padded = np.zeros((max(rows, len(values)), *values.shape[1:]), np.float32)
    padded[: len(values)] = values
    return padded


def _mask(visible: NDArray[np.bool_]) -> Floats:
    return np.where(visible, np.float32(0), np.float32(_MASKED_SCORE))
