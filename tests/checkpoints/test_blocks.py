import numpy as np
import pytest

from shoal.backends.packing.formats import FORMATS
from shoal.checkpoints import blocks


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
@pytest.mark.parametrize("format", sorted(set(FORMATS) - {"MXFP4"}))
def test_nan_is_found_where_the_gguf_package_finds_it(format):
    rows = np.random.default_rng(0).integers(0, 256, (2000, blocks.block_shape(format)[1]), np.uint8)
    values = blocks.dequantise(rows, format)
    found = np.array([blocks.holds_nan(row[None], format) for row in rows])
    is_told = ~np.isinf(values).any(axis=1)  # an infinite scale makes some NaN too
    assert found.any() and np.array_equal(found[is_told], np.isnan(values).any(axis=1)[is_told])


def test_the_types_that_the_gguf_package_cannot_convert():
    block = np.frombuffer(np.float16(0.5).tobytes() + bytes([0b11100100, 1] + [0] * 14), np.uint8)[None]
    assert (2 * blocks.dequantise(block, "Q1_0"))[0, :10].tolist() == [-1, -1, 1, -1, -1, 1, 1, 1, 1, -1]
    assert (2 * blocks.dequantise(block, "Q2_0"))[0, :6].tolist() == [-1, 0, 1, 2, 0, -1]
