"""Runs a draft head: its layers, the bridges that make its states, and the logits of a smaller vocabulary."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shoal._errors import CheckpointError
from shoal.backends.common.sizing import PAGE, Capacity
from shoal.backends.contract import LOGIT_ROWS, KernelRunner, Span, SpanResult, Stage
from shoal.backends.local import LocalExecutor
from shoal.backends.runtime import Runtime
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.checkpoint import reading_files
from shoal.models.spec import Bridge, Dense, DenseHead, Model, TokenSubset


class HeadExecutor(LocalExecutor):
    def __init__(self, runtime: Runtime, model: Model, capacity: Capacity, target: Stage | None) -> None:
        """`target` is the stage of the model that it drafts for, if that is in this process."""
        assert model.draft_head
        self.part = part = model.draft_head
        vocabulary = model.spec.vocabulary
        tokens = _token_ids(part.subset, vocabulary) if part.subset else None
        with ExitStack() as opened:
            stage = opened.enter_context(closing(runtime.open(model, range(model.spec.layers), capacity, target)))

            def open_bridge(bridge: Bridge) -> Stage:
                own = runtime.open(_as_model(bridge, model), range(0), Capacity(1, PAGE, 1), stage)
                return opened.enter_context(closing(own))

            self._from_target, self._from_itself = open_bridge(part.from_target), open_bridge(part.from_itself)
            self._opened = opened.pop_all()
        super().__init__(stage if tokens is None else _WholeVocabulary(stage, tokens, vocabulary), vocabulary)

    def draft(self, spans: Sequence[Span], rows: Sequence[Floats], are_own: Sequence[bool]) -> Future[list[SpanResult]]:
        """Run a step. Each span has a row for each token: the target's, or if `are_own` says so, the head's own."""
        is_own = np.repeat(are_own, [len(each) for each in rows])
        states = np.empty((len(is_own), self.part.state_width), np.float32)
        for bridge, kind in ((self._from_target, False), (self._from_itself, True)):
            if chosen := [each for each, own in zip(rows, are_own, strict=True) if own == kind]:
                given, places = np.concatenate(chosen), np.flatnonzero(is_own == kind)
                for first in range(0, len(given), LOGIT_ROWS):
                    states[places[first : first + LOGIT_ROWS]] = bridge.logits(given[first : first + LOGIT_ROWS])
        return self.submit(spans, states)

    def close(self) -> None:
        self._opened.close()


def _as_model(bridge: Bridge, head: Model) -> Model:
    """A model with no layers, whose stage applies the bridge in `logits`."""
    assert head.draft_head
    width = bridge.linear.weight.columns if bridge.linear else head.draft_head.state_width
    dense = DenseHead((Dense(bridge.linear),) if bridge.linear else ())
    spec = replace(head.spec, layers=0, width=width, streams=1)
    return Model(spec=spec, embedding=head.embedding, layers=(), final_norm=bridge.norm, head=dense)


def _token_ids(subset: TokenSubset, vocabulary: int) -> NDArray[np.int64]:
    path = next(subset.ids.file_tensors()).path
    with reading_files(path):
        stored = subset.ids.read_all().view("<i8").ravel()
    tokens: NDArray[np.int64] = stored + np.arange(len(stored)) if subset.is_relative else stored
    if not 0 <= tokens.min() <= tokens.max() < vocabulary:
        raise CheckpointError(f"{path} has a d2t with tokens outside the vocabulary; download or convert it again")
    return tokens


class _WholeVocabulary(Stage):
    """Puts each of a stage's logits at its token's id, and bans the other tokens.

    So a request's bias and penalties apply as they are, and its random number walks the tokens in the target's order.
    """

    def __init__(self, stage: Stage, tokens: NDArray[np.int64], vocabulary: int) -> None:
        self.layout, self._stage, self._tokens = stage.layout, stage, tokens
        self._logits = np.empty((0, vocabulary), np.float32)

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        return self._stage.forward(spans, hidden)

    def logits(self, rows: Floats, adapters: Sequence[int | None] = ()) -> Floats:
        if len(rows) > len(self._logits):
            self._logits = np.full((len(rows), self._logits.shape[1]), -np.inf, np.float32)
        for whole, own in zip(self._logits, self._stage.logits(rows, adapters), strict=False):
            whole[self._tokens] = own
        return self._logits[: len(rows)]

    def close(self) -> None:
        self._stage.close()

    @property
    def kernel_runner(self) -> KernelRunner | None:
        return self._stage.kernel_runner
