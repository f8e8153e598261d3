"""Which connections a chain has, and opening them.

In a pipeline, steps go from the head through each stage in turn. In a tensor group the head sends them to every rank,
and the ranks are all connected. Every stage has a connection for its replies to the head.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from shoal.cluster.data.channel.connection import Connection, LinkError
from shoal.cluster.data.channel.endpoint import Address, Endpoint, connect
from shoal.cluster.data.channel.handshake import Credentials
from shoal.cluster.data.channel.mesh import Mesh
from shoal.cluster.data.channel.sender import Sender


@dataclass(frozen=True)
class Route:
    """A stage's *position* is its index here, and in a tensor group its rank."""

    chain_id: int
    addresses: Sequence[Address]
    is_tensor: bool

    @property
    def depth(self) -> int:
        return 1 if self.is_tensor else len(self.addresses)

    def is_fed_by_head(self, position: int) -> bool:
        return self.is_tensor or position == 0

    def dial_from_head(self, position: int, purpose: str, credentials: Credentials) -> Connection:
        with _blaming(position):
            return connect(self.addresses[position], self.name(purpose, position), credentials)

    def name(self, purpose: str, position: int) -> str:
        return f"chain {self.chain_id}: {purpose} {position}"


class StageLinks:
    """One stage's connections. Its links with the head count as links with its own position."""

    def __init__(self, route: Route, position: int, endpoint: Endpoint) -> None:
        """Blocks until the head and the other stages have connected too, or raises `LinkError`."""
        self.position, count = position, len(route.addresses)
        self._all: list[tuple[int, Connection]] = []

        def dial(peer: int, purpose: str) -> Connection:
            with _blaming(peer):
                self._all.append((peer, endpoint.connect(route.addresses[peer], route.name(purpose, peer))))
            return self._all[-1][1]

        def accept(peer: int, purpose: str) -> Connection:
            with _blaming(peer):
                self._all.append((peer, endpoint.accept(route.name(purpose, position))))
            return self._all[-1][1]

        self.mesh: Mesh | None = None
        self.successor: Sender | None = None
        if route.is_tensor:
            later = {rank: dial(rank, f"rank {position} to") for rank in range(position + 1, count)}
            self.mesh = Mesh(position, later | {rank: accept(rank, f"rank {rank} to") for rank in range(position)})
        elif position + 1 < count:
            self.successor = Sender(dial(position + 1, "steps"))
        self.steps = accept(position if route.is_fed_by_head(position) else position - 1, "steps")
        self.replies = Sender(accept(position, "replies"))
        self.gives_results = position == (0 if route.is_tensor else count - 1)

    def broken_peer(self) -> int | None:
        """The position at the other end of a broken link."""
        return next((peer for peer, connection in self._all if connection.is_broken()), None)

    def abort(self) -> None:
        for _, connection in self._all:
            connection.abort()


@contextmanager
def _blaming(position: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LinkError(position, str(error)) from None
