"""The head's end of a chain of stages: it sends each step to the first and awaits the result from the last."""

import itertools
import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from shoal._errors import ShoalError
from shoal.backends.contract import CacheLayout, ExecutorLostError, Span, SpanResult
from shoal.cluster.data.messages import NodeActor, pack_step


class Pipeline:
    """An `Executor` over one or more nodes. The model's thread submits, and any thread may abort."""

    def __init__(
        self, chain_id: int, actors: Sequence[NodeActor], layout: CacheLayout, speed: float, on_lost: Callable[[], None]
    ) -> None:
        self.layout, self.speed, self.depth = layout, speed, len(actors)
        self.is_lost = False
        self._chain_id, self._first, self._last, self._on_lost = chain_id, actors[0], actors[-1], on_lost
        self._step_ids = itertools.count()
        self._in_flight: set[Future[list[SpanResult]]] = set()
        self._lock = threading.Lock()  # a step's future is resolved once: by its result, or by `abort`

    def submit(self, spans: Sequence[Span]) -> Future[list[SpanResult]]:
        future: Future[list[SpanResult]] = Future()
        with self._lock:
            if self.is_lost:
                future.set_exception(ExecutorLostError())
                return future
            self._in_flight.add(future)
        step_id = next(self._step_ids)
        message = pack_step(self._chain_id, step_id, spans, None)
        if self.depth == 1:
            reply = self._first.step.remote(message)
        else:
            self._first.push.remote(message)
            reply = self._last.result.remote(self._chain_id, step_id)
        reply.future().add_done_callback(partial(self._resolve, future))
        return future

    def abort(self) -> None:
        """Fail the steps in flight, and all later ones, with `ExecutorLostError`."""
        with self._lock:
            self.is_lost, in_flight, self._in_flight = True, self._in_flight, set()
        for future in in_flight:
            future.set_exception(ExecutorLostError())

    def _resolve(self, future: Future[list[SpanResult]], reply: Future[bytes]) -> None:
        if reply.exception():
            self.abort()
            return self._on_lost()
        with self._lock:
            if future not in self._in_flight:
                return
            self._in_flight.remove(future)
        if isinstance(result := pickle.loads(reply.result()), str):
            future.set_exception(ShoalError(result))
        else:
            future.set_result(result)
