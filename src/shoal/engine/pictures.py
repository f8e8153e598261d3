"""A prompt's pictures: where their tokens lie, and running them through the vision tower between steps.

The scheduler asks for a sequence's pictures once it knows where the sequence will start, so pictures in the prefix
cache are never encoded. It asks again if that prefix is evicted before the sequence starts or resumes.
"""

from array import array
from collections import OrderedDict
from collections.abc import Generator, Iterator
from collections.abc import Sequence as Items
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shoal._errors import RequestError
from shoal.backends.contract import ImageRows, Span
from shoal.backends.tower import VisionTower
from shoal.checkpoints.blocks import Floats
from shoal.engine.scheduling.sequence import Sequence
from shoal.models.spec import PictureSpec
from shoal.text.picture import Picture

_CACHE_BYTES = 64 << 20  # for recent pictures' embeddings, which may come again after another prefix


@dataclass
class PlacedPicture:
    picture: Picture
    runs: list[range]  # the positions of its placeholder tokens, between which there may be others
    rows: Floats | None = None  # its embeddings; None until it is encoded

    @property
    def end(self) -> int:
        return self.runs[-1].stop


class PromptPictures:
    """One prompt's pictures. All the prompt's choices share this."""

    def __init__(self, pictures: Items[Picture], prompt: "array[int]", spec: PictureSpec) -> None:
        places = np.flatnonzero(np.asarray(prompt) == spec.token)
        if len(places) != sum(picture.rows for picture in pictures):
            raise RequestError(
                "the prompt has picture tokens with no picture; send each picture as a message", "prompt"
            )
        self.placed: list[PlacedPicture] = []
        for picture in pictures:
            own, places = places[: picture.rows], places[picture.rows :]
            runs = np.split(own, np.flatnonzero(np.diff(own) > 1) + 1)
            self.placed.append(PlacedPicture(picture, [range(run[0], run[-1] + 1) for run in runs]))
        self._spec = spec
        self._coordinates = self._grid_coordinates() if spec.grid_positions else None

    def attach(self, sequence: Sequence, *, keep_whole: bool) -> None:
        """Tell the scheduler where a sequence's pictures lie. With `keep_whole`, no span may end inside one."""
        sequence.pictures = {each.runs[0].start: each.picture.digest for each in self.placed}
        sequence.unencoded_end = self.unencoded_end
        if keep_whole:
            sequence.unsplit = tuple(run for each in self.placed for run in each.runs)

    @property
    def unencoded_end(self) -> int:
        """The position from which on every picture has its rows."""
        return max((each.end for each in self.placed if each.rows is None), default=0)

    def applied_to(self, span: Span) -> Span:
        """Add the embeddings and RoPE coordinates of the picture tokens that a span covers."""
        start, end = span.start, span.start + len(span.tokens)
        images = self._images(start, end) if start < self.placed[-1].end else []
        tokens = span.tokens
        if images and self._spec.lookup_token is not None:
            tokens = [self._spec.lookup_token if token == self._spec.token else token for token in tokens]
        coordinates = None
        if (known := self._coordinates) is not None:
            later = np.arange(max(start, len(known)), end, dtype=np.int32) + (known[-1].max() + 1 - len(known))
            coordinates = np.concatenate([known[start:end], later[:, None].repeat(3, axis=1)])
        return replace(span, tokens=tokens, images=images, coordinates=coordinates)

    def _images(self, start: int, end: int) -> list[ImageRows]:
        images = []
        for each in self.placed:
            row = 0
            for run in each.runs:
                first, last = max(start, run.start), min(end, run.stop)
                if first < last:
                    assert each.rows is not None
                    images.append(ImageRows(first - start, each.rows[row + first - run.start :][: last - first]))
                row += len(run)
        return images

    def _grid_coordinates(self) -> NDArray[np.int32]:
        """RoPE coordinates up to the last picture's end. Text after a picture goes on from its largest coordinate."""
        parts, done, position = [], 0, 0
        for each in self.placed:
            text, (across, down) = each.runs[0].start - done, each.picture.grid
            parts.append(position + np.arange(text)[:, None].repeat(3, axis=1))
            parts.append(position + text + np.indices((1, down, across)).reshape(3, -1).T)
            done, position = each.end, position + text + max(across, down)
        return np.concatenate(parts).astype(np.int32)


class ImageEncoder:
    """Runs the vision tower about one layer at a time, so that other requests' steps go on in between."""

    def __init__(self, tower: VisionTower) -> None:
        self.tasks: dict[Sequence, Iterator[None]] = {}
        self._tower = tower
        self._recent: OrderedDict[bytes, Floats] = OrderedDict()

    def add(self, sequence: Sequence, pictures: PromptPictures, start: int) -> None:
        """Queue the pictures that end after position `start`, unless the sequence is queued already."""
        self.tasks.setdefault(sequence, self._encode(sequence, pictures, start))

    def advance(self, sequence: Sequence) -> None:
        try:
            next(self.tasks[sequence])
        except StopIteration:
            del self.tasks[sequence]

    def _encode(self, sequence: Sequence, pictures: PromptPictures, start: int) -> Iterator[None]:
        for each in pictures.placed:
            if each.rows is None and start < each.end:
                each.rows = yield from self._rows(each.picture, sequence.group.salt)
        sequence.unencoded_end = pictures.unencoded_end

    def _rows(self, picture: Picture, salt: bytes) -> Generator[None, None, Floats]:
        """The prefix cache's salt applies here too, or a quick answer would show that another key sent the picture."""
        if (rows := self._recent.pop(salt + picture.digest, None)) is None:
            tiles = []
            for tile in picture.tiles():
                if tile is None:
                    yield
                else:
                    tiles.append((yield from self._tower.encode(tile)))
            rows = np.concatenate(tiles)
        self._recent[salt + picture.digest] = rows
        while sum(each.nbytes for each in self._recent.values()) > _CACHE_BYTES:
            self._recent.popitem(last=False)
        return rows
