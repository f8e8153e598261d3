import math
from dataclasses import replace

import pytest

from shoal.models.spec import PictureSpec
from shoal.text.pictures.sizes import resizes
from tests.support.tiny_models.grid_towers import manifest

QWEN = PictureSpec(0, "round", 0, 32, 16, 3, (), (), merge=2, min_rows=64, max_rows=1024)
PIXTRAL = PictureSpec(0, "fit", 1540, 28, 14, 3, (), (), merge=2, max_rows=55**2)
GEMMA = PictureSpec(0, "fill", 0, 48, 16, 3, (), (), merge=3, max_rows=280)


def test_pictures_are_scaled_to_the_sizes_that_transformers_gives():
    for size, *expected in manifest("sizes")["sizes"]:
        specs = QWEN, PIXTRAL, GEMMA, replace(GEMMA, max_rows=70)
        assert [list(*resizes(size, spec)) for spec in specs] == expected, size


@pytest.mark.parametrize("limit", [1, 70, 256, 1024])
@pytest.mark.parametrize("spec", [QWEN, PIXTRAL, GEMMA])
def test_no_picture_passes_its_limit_of_tokens_or_vanishes(spec, limit):
    for size, *_ in manifest("sizes")["sizes"]:
        (scaled,) = resizes(size, replace(spec, max_rows=limit))
        assert 1 <= math.prod(scaled) / spec.tile**2 <= limit, size
