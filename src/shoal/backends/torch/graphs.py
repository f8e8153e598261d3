"""Decode steps as CUDA graphs, each of which launches a step's hundreds of kernels in one call."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shoal.backends.common.eager.step_inputs import StepInputs, T, ToDevice
from shoal.backends.common.step_tables import StepTables
from shoal.backends.contract import Span

Work = Callable[[], torch.Tensor]
Capture = Callable[[Work], Work]  # records the device's part of some work without doing it, and gives its replay

_MAX_SPANS = 256


def graph_size(spans: Sequence[Span], step_tokens: int) -> int | None:
    """The spans of the graph that suits a step, if any does: a power of two, or a multiple of 16."""
    count = len(spans)
    size = min(1 << (count - 1).bit_length(), -(-count // 16) * 16, step_tokens)
    return size if 0 < count <= size <= _MAX_SPANS and all(map(_is_decode, spans)) else None


def _is_decode(span: Span) -> bool:
    """The steps that have equally many such spans differ in no array's shape."""
    saves_once = not span.state or len(span.state.saves) == 1
    return (
        len(span.tokens) == 1 and span.readout is not None and span.readout.rows == 1 and saves_once and not span.images
    )


def cuda_capture() -> Capture:
    """For one stage. Its graphs share their working memory, so a result lasts only until the next replay."""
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


class GraphInputs(StepInputs):
    """A graph reads its inputs at fixed addresses. This keeps each one's maker, to overwrite it for later steps."""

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
