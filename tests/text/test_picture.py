import math
import threading
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from shoal.models.spec import PictureSpec
from shoal.text import picture
from shoal.text.picture import resize_steps
from tests.support.pictures import encoded
from tests.support.tiny_models.grid_towers import manifest

QWEN = PictureSpec(0, "round", 0, 32, 16, 3, (), (), merge=2, min_rows=64, max_rows=1024)
PIXTRAL = PictureSpec(0, "fit", 1540, 28, 14, 3, (), (), merge=2, max_rows=55**2)
GEMMA = PictureSpec(0, "fill", 0, 48, 16, 3, (), (), merge=3, max_rows=280)


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "WEBP")])
def test_strips_give_the_pixels_of_the_whole_picture(monkeypatch, mode, format):
    monkeypatch.setattr(picture, "_STRIP_PIXELS", 70)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (23, 17, 4), np.uint8)).convert(mode)
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    assert picture.decode(encoded(image, format, lossless=True)).tobytes() == expected.tobytes()


def test_large_pictures_take_turns_and_a_small_one_does_not_wait(monkeypatch):
    monkeypatch.setattr(picture, "_SMALL_PIXELS", 100)
    large, small = (encoded(Image.new("RGB", (side, side))) for side in (20, 5))
    release = threading.Event()
    first = picture.decode_then(large, lambda image: release.wait(20))
    second = picture.decode_then(large, lambda image: release.is_set())
    assert picture.decode_then(small, lambda image: image.size).result(20) == (5, 5)
    release.set()
    assert first.result() and second.result()


def test_pictures_are_scaled_to_the_sizes_that_transformers_gives():
    for size, *expected in manifest("sizes")["sizes"]:
        specs = QWEN, PIXTRAL, GEMMA, replace(GEMMA, max_rows=70), replace(QWEN, style="closest", tile=28)
        assert [list(*resize_steps(size, spec)) for spec in specs] == expected, size


@pytest.mark.parametrize("limit", [1, 70, 256, 1024])
@pytest.mark.parametrize("spec", [QWEN, PIXTRAL, GEMMA])
def test_no_picture_passes_its_limit_of_tokens_or_vanishes(spec, limit):
    for size, *_ in manifest("sizes")["sizes"]:
        (scaled,) = resize_steps(size, replace(spec, max_rows=limit))
        assert 1 <= math.prod(scaled) / spec.tile**2 <= limit, size
