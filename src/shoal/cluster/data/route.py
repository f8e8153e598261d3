"""The connections of a chain, and the messages that they carry. A chain is one pipeline, tensor group or replica.

In a pipeline, steps go from the head through each stage in turn. In a tensor group the head sends them to every rank,
and the ranks are all connected. Every stage has a connection for its replies to the head.

Messages are pickled, so only an authenticated connection may carry them.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from shoal.backends.contract import Span
from shoal.checkpoints.blocks import Floats
from shoal.cluster.data.channel import (
    Address,
    ChannelEndpoint,
    Connection,
    Credentials,
    FrameSender,
    LinkError,
    connect,
    frame_of,
)
from shoal.cluster.data.mesh import Mesh


class Step(NamedTuple):
    id: int
    spans: Sequence[Span]
    # None for the first stage, and then hidden states. A stage that fails sends its error's text instead, which the
    # later stages pass on.
    payload: Floats | str | None = None


class Command(NamedTuple):
    """Every stage runs it on its `StageWorker`, in order with the steps, and replies with what it returns."""

    id: int
    run: Callable[[Any], object]


class StageReply(NamedTuple):
    id: int  # of a step or a command
    value: Any


class StageCrash(NamedTuple):
    """The last message of a stage that can't continue."""

    error: str


def pack(message: Step | Command | StageReply | StageCrash) -> memoryview:
    return frame_of(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


def unpack(data: memoryview) -> Any:
    return pickle.loads(data)


@dataclass(frozen=True)
class Route:
    """Where a chain's stages are. A stage's *position* is its index here, which in a tensor group is its rank."""

    chain_id: int
    addresses: Sequence[Address]
    is_tensor: bool

    @property
    def depth(self) -> int:
        return 1 if self.is_tensor else len(self.addresses)

    def is_fed_by_head(self, position: int) -> bool:
        return self.is_tensor or position == 0

    def dial_from_head(self, position: int, purpose: str, credentials: Credentials) -> Connection:
        with _as_link_error(position):
            return connect(self.addresses[position], self.name(purpose, position), credentials)

    def name(self, purpose: str, position: int) -> str:
        return f"chain {self.chain_id}: {purpose} {position}"


class StageLinks:
    """One stage's connections. In errors, a connection to the head has the stage's own position as its peer."""

    def __init__(self, route: Route, position: int, endpoint: ChannelEndpoint) -> None:
        """Blocks until the head and the other stages have connected too, or raises `LinkError`."""
        self.position, count = position, len(route.addresses)
        self._all: list[tuple[int, Connection]] = []

        def dial(peer: int, purpose: str) -> Connection:
            with _as_link_error(peer):
                self._all.append((peer, endpoint.connect(route.addresses[peer], route.name(purpose, peer))))
            return self._all[-1][1]

        def accept(peer: int, purpose: str) -> Connection:
            with _as_link_error(peer):
                self._all.append((peer, endpoint.accept(route.name(purpose, position))))
            return self._all[-1][1]

        self.mesh: Mesh | None = None
        self.successor: FrameSender | None = None
        if route.is_tensor:
            later = {rank: dial(rank, f"rank {position} to") for rank in range(position + 1, count)}
            self.mesh = Mesh(position, later | {rank: accept(rank, f"rank {rank} to") for rank in range(position)})
        elif position + 1 < count:
            self.successor = FrameSender(dial(position + 1, "steps"))
        self.steps = accept(position if route.is_fed_by_head(position) else position - 1, "steps")
        self.replies = FrameSender(accept(position, "replies"))
        self.gives_results = position == (0 if route.is_tensor else count - 1)

    def broken_peer(self) -> int | None:
        """The position at the other end of a broken link."""
        return next((peer for peer, connection in self._all if connection.is_broken()), None)

    def abort(self) -> None:
        for _, connection in self._all:
            connection.abort()


@contextmanager
def _as_link_error(position: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LinkError(position, str(error)) from None
