"""A picture as tiles for the vision encoder, and as placeholder tokens in the prompt."""

import hashlib
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageOps

from shoal._errors import RequestError
from shoal.checkpoints.blocks import Bytes
from shoal.models.spec import PictureSpec

MAX_PIXELS = 64_000_000

_MAX_ASPECT_RATIO = 100  # the longer side over the shorter
_FORMATS = ("PNG", "JPEG", "WEBP")
_IMAGE_BOUNDARY, _GLOBAL_IMAGE = "<fake_token_around_image>", "<global-img>"

Size = tuple[int, int]  # width and height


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
            size = _decode(data).size
        except _PictureSizeError as error:
            raise RequestError(f"{field} {error}", field) from None
        except Exception:  # Pillow's decoders raise many kinds
            raise RequestError(
                f"{field} is damaged, or is not PNG, JPEG or WebP; save it again as one", field
            ) from None
        spec = replace(spec, style="whole") if low_detail and spec.style == "tiles" else spec
        return Picture(data, size, spec, hashlib.blake2b(data, digest_size=20, person=spec.style.encode()).digest())

    @property
    def grid(self) -> Size:
        """Tiles across and down, not counting the global tile that shows the whole picture."""
        if self.spec.style != "tiles":
            return 0, 0
        across, down = (side // self.spec.tile for side in self._sizes()[-1])
        return (across, down) if across * down > 1 else (0, 0)

    @property
    def rows(self) -> int:
        """Rows of embeddings that the picture becomes, which is its number of image tokens in the prompt."""
        return (math.prod(self.grid) + 1) * self.spec.tile_rows

    def placeholder(self, marker: str) -> str:
        """The text that replaces the single image token that the chat template wrote."""
        tile, (across, down) = marker * self.spec.tile_rows, self.grid
        if self.spec.style in ("crop", "stretch"):
            return tile
        lines = [
            "".join(f"{_IMAGE_BOUNDARY}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(across)) + "\n"
            for y in range(down)
        ]
        return "".join(lines) + "\n" * bool(lines) + f"{_IMAGE_BOUNDARY}{_GLOBAL_IMAGE}{tile}{_IMAGE_BOUNDARY}"

    def tiles(self) -> Iterator[Bytes | None]:
        """Each tile as [y][x][colour]. None is yielded before each slow resize, so the caller can do other work."""
        image, side, resample = _decode(self.data), self.spec.tile, Image.Resampling(self.spec.resample)
        for size in self._sizes():
            yield None
            image = image.resize(size, resample)
        for y, x in np.ndindex(self.grid[::-1]):
            yield np.asarray(image.crop((x * side, y * side, (x + 1) * side, (y + 1) * side)))
        if self.spec.style == "crop":
            left, top = ((length - side) // 2 for length in image.size)
            image = image.crop((left, top, left + side, top + side))
        yield np.asarray(image.resize((side, side), resample))

    def _sizes(self) -> list[Size]:
        """The size after each resize, rounded as transformers rounds them."""
        spec, (width, height) = self.spec, self.size
        wide = width >= height
        if spec.style == "stretch":
            return []
        if spec.style == "crop":
            sizes = [(int(spec.edge * max(self.size) / min(self.size)), spec.edge)]
        else:
            shorter = int(spec.edge / (width / height) if wide else spec.edge * (width / height))
            sizes = [(spec.edge, max(shorter + shorter % 2, 1))]
        if spec.style == "tiles":
            (long, short), longer = sizes[0], math.ceil(spec.edge / spec.tile) * spec.tile
            shorter = int(longer / (long / short) if wide else longer * (short / long))
            sizes.append((longer, max(math.ceil(shorter / spec.tile), 1) * spec.tile))
        return sizes if wide else [(short, long) for long, short in sizes]


class _PictureSizeError(Exception):
    pass


def _decode(data: bytes) -> Image.Image:
    """Upright RGB, with white behind what is transparent."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
    except Image.DecompressionBombError:
        raise _PictureSizeError(f"has more than {MAX_PIXELS // 10**6} million pixels; scale it down") from None
    if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
        raise _PictureSizeError(
            f"is {image.width} x {image.height}, over {_MAX_ASPECT_RATIO} times as long as wide; crop it"
        )
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
