"""Reads tensors from the head's files through Ray."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import ray

from shoal.checkpoints.excerpt import Excerpt
from shoal.cluster.data.messages import NodeActor
from shoal.cluster.data.transfer import CHUNK_BYTES, ModelFiles

_CHUNKS_IN_FLIGHT = 4


class HeadFiles:
    """A `TensorSource`. The head hashes an excerpt while it is being read, so `digest` must follow `read`."""

    def __init__(self, head: NodeActor, files: ModelFiles) -> None:
        self._head, self._identities = head, files.identities
        self._digests: dict[Excerpt, Any] = {}

    def read(self, excerpt: Excerpt, start: int) -> Iterator[bytes]:
        self._digests[excerpt] = self._head.digest.remote(excerpt, self._identities.get(excerpt.tensor.path))
        in_flight: deque[Any] = deque()
        for offset in range(start, excerpt.size, CHUNK_BYTES):
            in_flight.append(self._head.read.remote(excerpt, offset))
            if len(in_flight) == _CHUNKS_IN_FLIGHT:
                yield ray.get(in_flight.popleft())
        while in_flight:
            yield ray.get(in_flight.popleft())

    def digest(self, excerpt: Excerpt) -> str:
        return str(ray.get(self._digests.pop(excerpt)))
