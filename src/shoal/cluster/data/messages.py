"""What the head and the stages send each other. It is pickled, so only an authenticated connection may carry it."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shoal.backends.contract import Span, SpanResult
from shoal.checkpoints.blocks import Floats
from shoal.cluster.data.channel.connection import frame_of

NodeActor = Any  # Ray's handle of a node's actor

# None into the first stage, hidden states between stages, and results out of the last. A stage that fails sends its
# error's text instead, which the later stages pass on.
Payload = None | Floats | list[SpanResult] | str


class Step(NamedTuple):
    id: int
    spans: Sequence[Span]
    payload: Floats | str | None = None


class Command(NamedTuple):
    """Every stage runs it on its `StageWorker`, in order with the steps, and replies with what it returns."""

    id: int
    run: Callable[[Any], object]


class Reply(NamedTuple):
    id: int  # of a step or a command
    value: Any


class Crash(NamedTuple):
    """A stage's last message, if it can't go on."""

    error: str


Message = Step | Command | Reply | Crash


def pack(message: Message) -> memoryview:
    return frame_of(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


def unpack(data: memoryview) -> Any:
    return pickle.loads(data)
