"""The pictures of one prompt: where they lie, their embeddings, and what they do to a span."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shoal._errors import RequestError
from shoal.backends.contract import ImageRows, Span
from shoal.checkpoints.blocks import Floats
from shoal.models.spec import PictureSpec
from shoal.text.pictures.picture import Picture


@dataclass
class PlacedPicture:
    picture: Picture
    runs: list[range]  # the positions of its placeholder tokens, between which there may be others
    rows: Floats | None = None  # until it is encoded, which a picture in the prefix cache never is

    @property
    def end(self) -> int:
        return self.runs[-1].stop


class PromptPictures:
    """All of the prompt's choices share it."""

    def __init__(self, pictures: Sequence[Picture], prompt: "array[int]", spec: PictureSpec) -> None:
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

    @property
    def digests(self) -> dict[int, bytes]:
        """By the position where each picture starts."""
        return {each.runs[0].start: each.picture.digest for each in self.placed}

    @property
    def unencoded_end(self) -> int:
        """The position from which on every picture has its rows."""
        return max((each.end for each in self.placed if each.rows is None), default=0)

    def applied_to(self, span: Span) -> Span:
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
        """Up to the last picture's end. A picture has one time, and text goes on from its largest coordinate."""
        parts, done, position = [], 0, 0
        for each in self.placed:
            text, (across, down) = each.runs[0].start - done, each.picture.grid
            parts.append(position + np.arange(text)[:, None].repeat(3, axis=1))
            parts.append(position + text + np.indices((1, down, across)).reshape(3, -1).T)
            done, position = each.end, position + text + max(across, down)
        return np.concatenate(parts).astype(np.int32)
