"""A picture in a prompt: its decoded pixels, its tiles for the vision tower, and its placeholder tokens."""

import hashlib
import io
import itertools
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps

from shoal._errors import RequestError
from shoal.checkpoints.blocks import Bytes
from shoal.models.spec import PictureSpec

T = TypeVar("T")
Size = tuple[int, int]  # width and height

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "AVIF", "BMP")
_MAX_PIXELS = 64_000_000
_MAX_ASPECT_RATIO = 100  # the longer side over the shorter
_SMALL_PIXELS = 4_000_000  # larger pictures are decoded one at a time
_STRIP_PIXELS = 1 << 20
_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_POLL_SECONDS = 0.001
_IMAGE_BOUNDARY, _GLOBAL_IMAGE = "<fake_token_around_image>", "<global-img>"

# malloc returns a freed block to the system only if it is over 32 MiB, and Pillow's blocks are 16 MiB by default.
Image.core.set_block_size(64 << 20)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Picture:
    """A validated picture. It stays compressed until the vision tower needs its tiles."""

    data: bytes
    size: Size  # after EXIF rotation
    spec: PictureSpec
    digest: bytes

    @staticmethod
    def read(data: bytes, spec: PictureSpec, field: str, *, low_detail: bool = False) -> "Picture":
        try:
            size = _decoder_for(data).submit(_validated_size, data).result()
        except _PictureSizeError as error:
            raise RequestError(f"{field} {error}", field) from None
        except Exception:  # Pillow's decoders raise many kinds
            raise RequestError(
                f"{field} is damaged, or is not PNG, JPEG, WebP, GIF, AVIF or BMP; "
                "save it again in one of those formats",
                field,
            ) from None
        if low_detail:
            spec = replace(spec, style="whole" if spec.style == "tiles" else spec.style, max_rows=spec.low_detail_rows)
        digest = hashlib.blake2b(f"{spec.style} {resize_steps(size, spec)}".encode(), digest_size=20)
        digest.update(data)
        return Picture(data, size, spec, digest.digest())

    @property
    def grid(self) -> Size:
        """Tiles across and down, not counting the global tile that shows the whole picture."""
        if not (self.spec.style == "tiles" or self.spec.is_grid):
            return 0, 0
        across, down = (side // self.spec.tile for side in resize_steps(self.size, self.spec)[-1])
        return (across, down) if across * down > 1 or self.spec.is_grid else (0, 0)

    @property
    def rows(self) -> int:
        """The number of image tokens that the picture takes in the prompt, each with one row of embeddings."""
        global_tiles = 0 if self.spec.is_grid else 1
        return (math.prod(self.grid) + global_tiles) * self.spec.tile_rows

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
        global_tile = f"{_IMAGE_BOUNDARY}{_GLOBAL_IMAGE}{tile}{_IMAGE_BOUNDARY}"
        return "".join([*lines, "\n", global_tile]) if lines else global_tile

    def tiles(self) -> Iterator[Bytes | None]:
        """The pixels for each pass through the vision tower, as [y][x][colour].

        It yields None while another thread decodes and resizes them, so that the caller can do other work.
        """
        tiles = decode_then(self.data, lambda image: list(self._cut_tiles(image)))
        try:
            while not wait([tiles], _POLL_SECONDS).done:
                yield None
        finally:
            tiles.cancel()
        yield from tiles.result()

    def _cut_tiles(self, image: Image.Image) -> Iterator[Bytes]:
        side, resample = self.spec.tile, Image.Resampling(self.spec.resample)
        for size in resize_steps(self.size, self.spec):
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


def resize_steps(size: Size, spec: PictureSpec) -> list[Size]:
    """The size after each resize of a picture, rounded as transformers rounds it."""
    if spec.is_grid:
        across, down = _grid_shape(size, spec)
        # A very thin picture has its short side rounded up to one tile, so its long side alone can exceed the limit.
        return [(min(across, spec.max_rows) * spec.tile, min(down, spec.max_rows) * spec.tile)]
    width, height = size
    wide = width >= height
    if spec.style == "stretch":
        return []
    if spec.style == "crop":
        sizes = [(int(spec.edge * max(size) / min(size)), spec.edge)]
    else:
        shorter = int(spec.edge / (width / height) if wide else spec.edge * (width / height))
        sizes = [(spec.edge, max(shorter + shorter % 2, 1))]
    if spec.style == "tiles":
        (long, short), longer = sizes[0], math.ceil(spec.edge / spec.tile) * spec.tile
        shorter = int(longer / (long / short) if wide else longer * (short / long))
        sizes.append((longer, max(math.ceil(shorter / spec.tile), 1) * spec.tile))
    return sizes if wide else [(short, long) for long, short in sizes]


def _grid_shape(size: Size, spec: PictureSpec) -> list[int]:
    """Tiles across and down."""
    tile, area, max_area = spec.tile, math.prod(size), spec.max_rows * spec.tile**2
    if spec.style == "fill":
        grid = [math.floor(math.sqrt(max_area / area) * side / tile) for side in size]
        return grid if all(grid) else [side // min(size) for side in size]
    if spec.style == "closest":
        return _closest_grid(size, spec)
    if spec.style == "fit":
        excess = max(max(size) / spec.edge, 1)
        grid = [math.ceil(max(math.floor(side / excess), 1) / tile) for side in size]
    else:
        grid = [round(side / tile) for side in size]
        if math.prod(grid) < spec.min_rows:
            grid = [math.ceil(side * math.sqrt(spec.min_rows * tile**2 / area) / tile) for side in size]
    if math.prod(grid) > spec.max_rows:
        grid = [max(math.floor(side / math.sqrt(area / max_area) / tile), 1) for side in size]
    return grid


def _closest_grid(size: Size, spec: PictureSpec) -> list[int]:
    across, down = (side / spec.tile for side in size)
    if across * down > spec.max_rows:
        aspect = across / down
        down = math.sqrt(spec.max_rows / aspect)
        across = down * aspect
    # A square picture has two best grids. transformers takes the first in the order of such a set.
    grids = set(itertools.product(*((math.floor(each), math.ceil(each)) for each in (down, across))))
    allowed = [grid for grid in grids if 1 <= math.prod(grid) <= spec.max_rows]
    nearest = max(1, round(down)), max(1, round(across))
    return list(min(allowed, key=lambda grid: abs(grid[0] / grid[1] - size[1] / size[0]), default=nearest))[::-1]


class _PictureSizeError(Exception):
    """Its message continues a sentence that starts with the name of the request's field."""


def decode_then(data: bytes, use: Callable[[Image.Image], T]) -> Future[T]:
    """Decode a picture on a worker thread, and pass it to `use`, which must not keep a reference to it."""
    return _decoder_for(data).submit(lambda: use(decode(data)))


def _decoder_for(data: bytes) -> ThreadPoolExecutor:
    """Large pictures share a thread, which bounds their memory. Small ones have two others, and never wait for them."""
    with _open_header(data) as image:
        is_large = image.width * image.height > _SMALL_PIXELS
    return _decoder_pool(os.getpid(), 1 if is_large else 2)


@cache
def _decoder_pool(process: int, threads: int) -> ThreadPoolExecutor:
    """The process id is part of the cache's key, because a forked process has none of its parent's threads."""
    return ThreadPoolExecutor(threads, "shoal-pictures")


def decode(data: bytes) -> Image.Image:
    """The first frame as RGB, rotated by its EXIF orientation, with a white background behind any transparency."""
    image = _open_header(data)
    if image.format == "WEBP":
        image = image.copy()  # frees the two canvases that WebP's decoder keeps
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    rgb, rows = Image.new("RGB", image.size), _STRIP_PIXELS // image.width
    for top in range(0, image.height, rows):  # in strips, as each conversion makes a copy
        rgb.paste(_as_rgb(image.crop((0, top, image.width, min(top + rows, image.height)))), (0, top))
    return rgb


def _validated_size(data: bytes) -> Size:
    """The size that `decode` gives. A JPEG is read to its end, but at an eighth of its size, in under half the time."""
    image = _open_header(data)
    width, height = image.size
    if not image.draft(None, (1, 1)):
        return decode(data).size
    is_sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
    ImageOps.exif_transpose(image, in_place=True)  # which loads it, and fails wherever `decode` would
    return (height, width) if is_sideways else (width, height)


def _open_header(data: bytes) -> Image.Image:
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > _MAX_PIXELS:
            raise Image.DecompressionBombError
    except Image.DecompressionBombError:
        raise _PictureSizeError(f"has more than {_MAX_PIXELS // 10**6} million pixels; scale it down") from None
    if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
        raise _PictureSizeError(
            f"is {image.width} x {image.height}, over {_MAX_ASPECT_RATIO} times as long as wide; crop it"
        )
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
