import threading

import numpy as np
import pytest
from PIL import Image

from shoal.text.pictures import decoding
from tests.support.pictures import encoded


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "WEBP")])
def test_strips_give_the_pixels_of_the_whole_picture(monkeypatch, mode, format):
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 70)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (23, 17, 4), np.uint8)).convert(mode)
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    assert decoding.decode(encoded(image, format, lossless=True)).tobytes() == expected.tobytes()


def test_large_pictures_take_turns_and_a_small_one_does_not_wait(monkeypatch):
    monkeypatch.setattr(decoding, "_SMALL_PIXELS", 100)
    large, small = (encoded(Image.new("RGB", (side, side))) for side in (20, 5))
    release = threading.Event()
    first = decoding.decode_then(large, lambda image: release.wait(20))
    second = decoding.decode_then(large, lambda image: release.is_set())
    assert decoding.decode_then(small, lambda image: image.size).result(20) == (5, 5)
    release.set()
    assert first.result() and second.result()
