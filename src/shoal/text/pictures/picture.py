"""A picture as tiles for the vision encoder, and as placeholder tokens in the prompt."""

import hashlib
import math
from collections.abc import Iterator
from concurrent.futures import wait
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from shoal._errors import RequestError
from shoal.checkpoints.blocks import Bytes
from shoal.models.spec import PictureSpec
from shoal.text.pictures.decoding import PictureSizeError, decode_then
from shoal.text.pictures.sizes import Size, resizes

_IMAGE_BOUNDARY, _GLOBAL_IMAGE = "<fake_token_around_image>", "<global-img>"
_POLL_SECONDS = 0.001


@dataclass(frozen=True)
class Picture:
    """A validated picture. It stays compressed until the vision encoder needs its tiles."""

    data: bytes
    size: Size  # after EXIF rotation
    spec: PictureSpec
    digest: bytes

    @staticmethod
    def read(data: bytes, spec: PictureSpec, field: str, *, low_detail: bool = False) -> "Picture":
        try:
            size = decode_then(data, lambda image: image.size).result()
        except PictureSizeError as error:
            raise RequestError(f"{field} {error}", field) from None
        except Exception:  # Pillow's decoders raise many kinds
            raise RequestError(
                f"{field} is damaged, or is not PNG, JPEG or WebP; save it again as one", field
            ) from None
        spec = replace(spec, style="whole") if low_detail and spec.style == "tiles" else spec
        spec = replace(spec, max_rows=spec.low_detail_rows) if low_detail else spec
        digest = hashlib.blake2b(f"{spec.style} {resizes(size, spec)}".encode(), digest_size=20)
        digest.update(data)
        return Picture(data, size, spec, digest.digest())

    @property
    def grid(self) -> Size:
        """Tiles across and down, not counting the global tile that shows the whole picture."""
        if not (self.spec.style == "tiles" or self.spec.is_grid):
            return 0, 0
        across, down = (side // self.spec.tile for side in resizes(self.size, self.spec)[-1])
        return (across, down) if across * down > 1 or self.spec.is_grid else (0, 0)

    @property
    def rows(self) -> int:
        """Rows of embeddings that the picture becomes, which is its number of image tokens in the prompt."""
        return (math.prod(self.grid) + (not self.spec.is_grid)) * self.spec.tile_rows

    def placeholder(self, token: str) -> str:
        """The text that replaces the marker that the chat template wrote. `token` is the text of `spec.token`."""
        spec, tile, (across, down) = self.spec, token * self.spec.tile_rows, self.grid
        if spec.style not in ("tiles", "whole"):
            inside = spec.line_break.join([tile * across] * down) if spec.is_grid else tile
            return spec.opening + inside + spec.closing
        lines = [
            "".join(f"{_IMAGE_BOUNDARY}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(across)) + "\n"
            for y in range(down)
        ]
        return "".join(lines) + "\n" * bool(lines) + f"{_IMAGE_BOUNDARY}{_GLOBAL_IMAGE}{tile}{_IMAGE_BOUNDARY}"

    def tiles(self) -> Iterator[Bytes | None]:
        """What each pass through the tower reads, as [y][x][colour].

        None is yielded while another thread decodes and resizes, so the caller can do other work.
        """
        tiles = decode_then(self.data, lambda image: list(self._cut(image)))
        try:
            while not wait([tiles], _POLL_SECONDS).done:
                yield None
        finally:
            tiles.cancel()
        yield from tiles.result()

    def _cut(self, image: Image.Image) -> Iterator[Bytes]:
        side, resample = self.spec.tile, Image.Resampling(self.spec.resample)
        for size in resizes(self.size, self.spec):
            image = image.resize(size, resample)
        if self.spec.is_grid:
            yield np.asarray(image)
            return
        for y, x in np.ndindex(self.grid[::-1]):
            yield np.asarray(image.crop((x * side, y * side, (x + 1) * side, (y + 1) * side)))
        if self.spec.style == "crop":
            left, top = ((length - side) // 2 for length in image.size)
            image = image.crop((left, top, left + side, top + side))
        yield np.asarray(image.resize((side, side), resample))
