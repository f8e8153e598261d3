"""The preprocessor that runs a request's pictures through the vision tower."""

from collections import OrderedDict
from collections.abc import Generator, Iterator
from collections.abc import Sequence as Items

import numpy as np

from shoal.backends.tower import VisionTower
from shoal.checkpoints.blocks import Floats
from shoal.engine.requests.choice import Choice
from shoal.text.pictures import Picture

_CACHE_BYTES = 64 << 20  # for recent pictures' embeddings, since a chat sends its pictures again with each turn


class ImageEncoder:
    def __init__(self, tower: VisionTower) -> None:
        self._tower = tower
        self._recent: OrderedDict[bytes, Floats] = OrderedDict()

    def start(self, choices: Items[Choice]) -> Iterator[None] | None:
        return self._encode(choices) if any(choice.pictures for choice in choices) else None

    def _encode(self, choices: Items[Choice]) -> Iterator[None]:
        """Give each choice the embeddings of its pictures. Every `next` takes about one layer's time."""
        found: dict[bytes, Floats] = {}
        for choice in choices:
            for picture in choice.pictures:
                if picture.digest not in found:
                    found[picture.digest] = yield from self._rows(picture)
            choice.set_image_rows([found[picture.digest] for picture in choice.pictures], self._tower.spec.token)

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
