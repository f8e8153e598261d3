"""Runs pictures through the vision tower, in slices between steps.

A scheduler asks for a sequence's pictures once it knows where the sequence would start, so those in the prefix cache
are never encoded. It asks again if that prefix is gone by the time the sequence starts or resumes.
"""

from collections import OrderedDict
from collections.abc import Generator, Iterable, Iterator

import numpy as np

from shoal.backends.tower import VisionTower
from shoal.checkpoints.blocks import Floats
from shoal.engine.active_requests import ActiveRequests
from shoal.engine.requests.choice import Choice
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.sequence import Sequence
from shoal.text.pictures.picture import Picture

_CACHE_BYTES = 64 << 20  # for recent pictures' embeddings, which may come again after another prefix


class ImageEncoder:
    def __init__(self, tower: VisionTower, requests: ActiveRequests) -> None:
        self._tower, self._requests = tower, requests
        self._tasks: dict[Sequence, Iterator[None]] = {}
        self._recent: OrderedDict[bytes, Floats] = OrderedDict()

    def take_from(self, schedulers: Iterable[Scheduler]) -> bool:
        """Queue what the schedulers have asked for. False if there is nothing to encode."""
        choices = self._requests.choices
        for scheduler in schedulers:
            for sequence, start in scheduler.unencoded.items():
                if sequence in choices and sequence not in self._tasks:
                    self._tasks[sequence] = self._encode(choices[sequence][1], start)
            scheduler.unencoded.clear()
        return bool(self._tasks)

    def advance(self) -> None:
        """Do about one layer's work for the most urgent sequence."""
        self._tasks = {sequence: task for sequence, task in self._tasks.items() if sequence in self._requests.choices}
        if not self._tasks:
            return
        sequence = min(self._tasks, key=lambda sequence: sequence.group.priority)
        try:
            next(self._tasks[sequence])
        except StopIteration:
            del self._tasks[sequence]
        except Exception as error:
            self._requests.fail(self._requests.choices[sequence][0], error)

    def _encode(self, choice: Choice, start: int) -> Iterator[None]:
        assert choice.pictures
        for each in choice.pictures.placed:
            if each.rows is None and start < each.end:
                each.rows = yield from self._rows(each.picture)
        choice.sequence.unencoded_end = choice.pictures.unencoded_end

    def _rows(self, picture: Picture) -> Generator[None, None, Floats]:
        if (rows := self._recent.pop(picture.digest, None)) is None:
            tiles = []
            for tile in picture.tiles():
                if tile is None:
                    yield
                else:
                    tiles.append((yield from self._tower.encode(tile)))
            rows = np.concatenate(tiles)
        self._recent[picture.digest] = rows
        while sum(each.nbytes for each in self._recent.values()) > _CACHE_BYTES:
            self._recent.popitem(last=False)
        return rows
