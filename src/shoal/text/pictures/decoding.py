"""A picture's file as pixels."""

import io

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 64_000_000

_MAX_ASPECT_RATIO = 100  # the longer side over the shorter
_FORMATS = ("PNG", "JPEG", "WEBP")


class PictureSizeError(Exception):
    pass


def decode(data: bytes) -> Image.Image:
    """Upright RGB, with white behind what is transparent."""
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
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
