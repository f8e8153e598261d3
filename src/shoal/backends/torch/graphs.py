"""Replays a small step as CUDA graphs, each of which launches hundreds of kernels in one call.

A graph serves every step of up to its number of rows. Its inputs are padded with zeros, which the kernels take as
nothing to do. Where a step needs the host, as for experts on the CPU, one graph ends and the next begins.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from shoal.backends.common.step_tables import StepTables
from shoal.backends.eager.framework import StepInputs, T, ToDevice

Action = Callable[[], None]

MOST_GRAPH_ROWS = 128
_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, MOST_GRAPH_ROWS)
_LEAST_CONTEXT = 1024


class GraphRecorder(Protocol):
    """Records kernels without running them. One stage's graphs share their working memory."""

    def recording(self) -> AbstractContextManager[None]:
        """A context that must surround `begin` and `end`."""

    def begin(self) -> None: ...

    def end(self) -> Action:
        """The replay of all that was launched since `begin`."""


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    @contextmanager
    def recording(self) -> Iterator[None]:
        torch.cuda.current_stream().synchronize()
        with torch.cuda.stream(self._stream):
            yield

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, "thread_local")  # other models' threads go on using the card meanwhile

    def end(self) -> Action:
        self._graph.capture_end()
        return self._graph.replay


def graph_shape(step: StepTables) -> tuple[int, int] | None:
    """The rows and the longest context of the graph for a step, or None if no graph suits it."""
    if step.rows > MOST_GRAPH_ROWS or any(span.images or span.added_embeddings is not None for span in step.spans):
        return None
    return next(rows for rows in _ROWS if rows >= step.rows), max(_LEAST_CONTEXT, 1 << (step.longest - 1).bit_length())


class GraphInputs(StepInputs):
    """A graph reads its inputs at fixed addresses. This remembers how each was made, to refill it for each step."""

    def __init__(self, step: StepTables, to_device: ToDevice, shape: tuple[int, int]) -> None:
        super().__init__(step, to_device)
        self.rows, self.longest = shape
        self._makers: list[tuple[Callable[[StepTables, ToDevice], object], list[torch.Tensor]]] = []

    def refill(self, step: StepTables) -> None:
        self.step = step
        for make, arrays in self._makers:
            make(step, partial(self._overwrite, iter(arrays)))

    def _make(self, make: Callable[[StepTables, ToDevice], T]) -> T:
        def kept(values: NDArray[Any]) -> torch.Tensor:
            arrays.append(self._to_device(self._padded(values)))
            return arrays[-1]

        arrays: list[torch.Tensor] = []
        self._makers.append((make, arrays))
        return make(self.step, kept)

    def _overwrite(self, arrays: Iterator[torch.Tensor], values: NDArray[Any]) -> torch.Tensor:
        return next(arrays).copy_(torch.from_numpy(self._padded(values)), non_blocking=True)

    def _padded(self, values: NDArray[Any]) -> NDArray[Any]:
        padded = np.zeros((self.rows, *values.shape[1:]), values.dtype)
        padded[: len(values)] = values
        return padded


class StepGraph:
    """The graphs of one shape of step, and the host's work between them."""

    def __init__(self, inputs: GraphInputs, recorder: GraphRecorder) -> None:
        self.inputs, self._recorder = inputs, recorder
        self._actions: list[Action] = []

    def record(self, run: Callable[[], torch.Tensor]) -> None:
        with self._recorder.recording():
            self._recorder.begin()
            try:
                self._result = run()
            finally:
                self._actions.append(self._recorder.end())

    def add_host_work(self, action: Action) -> None:
        """Call this from within `record`."""
        self._actions += [self._recorder.end(), action]
        self._recorder.begin()

    def replay(self, step: StepTables) -> torch.Tensor:
        """The result lasts until the stage's next replay."""
        self.inputs.refill(step)
        for action in self._actions:
            action()
        return self._result
