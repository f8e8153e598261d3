"""A picture's file as pixels, on threads that bound the memory of all the pictures being decoded."""

import io
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps

T = TypeVar("T")

MAX_PIXELS = 64_000_000

_MAX_ASPECT_RATIO = 100  # the longer side over the shorter
_FORMATS = ("PNG", "JPEG", "WEBP")
_SMALL_PIXELS = 4_000_000
_STRIP_PIXELS = 1 << 20

# malloc keeps freed blocks of up to 32 MiB for itself, and Pillow's are 16 MiB by default.
Image.core.set_block_size(64 << 20)  # type: ignore[attr-defined]


class PictureSizeError(Exception):
    pass


def decode_then(data: bytes, use: Callable[[Image.Image], T]) -> Future[T]:
    """Large pictures take turns on one thread, and small ones don't wait for them. `use` must not keep the pixels."""
    with _open(data) as image:
        is_large = image.width * image.height > _SMALL_PIXELS
    return _decoders(os.getpid(), 1 if is_large else 2).submit(lambda: use(decode(data)))


@cache
def _decoders(process: int, threads: int) -> ThreadPoolExecutor:
    """Keyed by the process, as a forked one has none of its parent's threads."""
    return ThreadPoolExecutor(threads, "shoal-pictures")


def decode(data: bytes) -> Image.Image:
    """Upright RGB, with white behind what is transparent."""
    image = _open(data)
    image = image.copy() if image.format == "WEBP" else image  # frees the two canvases that its decoder keeps
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    rgb, rows = Image.new("RGB", image.size), _STRIP_PIXELS // image.width
    for top in range(0, image.height, rows):  # in strips, as each conversion makes a copy
        rgb.paste(_as_rgb(image.crop((0, top, image.width, min(top + rows, image.height)))), (0, top))
    return rgb


def _open(data: bytes) -> Image.Image:
    """Reads only the header."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
    except Image.DecompressionBombError:
        raise PictureSizeError(f"has more than {MAX_PIXELS // 10**6} million pixels; scale it down") from None
    if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
        raise PictureSizeError(
            f"is {image.width} x {image.height}, over {_MAX_ASPECT_RATIO} times as long as wide; crop it"
        )
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
