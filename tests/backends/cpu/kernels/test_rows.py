from dataclasses import replace

import numpy as np
import pytest

from shoal.backends.contract import ImageRows, SampleReadout, SamplingParams, Span
from shoal.backends.packing.formats import FORMATS
from tests.backends.cpu.support import SPEC, assert_close


@pytest.mark.parametrize("format", FORMATS)
def test_an_embedding_is_its_scaled_row_of_the_table(run, make, format):
    table, tokens = make.matrix(format, 70, 512), make.rng.permutation(70).tolist()
    actual = run(lambda ops: ops.embed(table, 3.0), spans=[Span(0, tokens, [range(5)], None)])
    assert_close(actual, table.dense()[tokens] * 3, 1e-6)


def test_image_rows_replace_their_tokens_embeddings(run, make):
    table, image = make.matrix("F32", 9, SPEC.width), make.activations(3, SPEC.width)
    spans = [Span(0, [1, 2], [[0]], None), Span(0, [3, 4, 5, 6, 7], [[1]], None, [ImageRows(1, image)])]
    spec = replace(SPEC, pictures=object())
    np.testing.assert_array_equal(run(lambda ops: ops.look_up(table, 1.0), spans=spans, spec=spec), table.dense()[1:8])
    actual = run(lambda ops: ops.embed(table, 1.0), spans=spans, spec=spec)
    np.testing.assert_array_equal(actual, np.concatenate([table.dense()[1:4], image, table.dense()[7:8]]))


def test_only_the_rows_of_readouts_are_gathered(run, make):
    readouts = SampleReadout(SamplingParams()), None, SampleReadout(SamplingParams(), samples=2)
    spans, x = [Span(0, [0] * 4, [[page]], readout) for page, readout in enumerate(readouts)], make.activations(12, 50)
    np.testing.assert_array_equal(run(lambda ops, x: ops.read_rows(x), x, spans=spans), x[[3, 10, 11]])


def test_mxfp4_is_lossless_at_every_exponent(run, make):
    table = make.matrix("MXFP4", 253, 32)  # 253 and above can overflow float32
    blocks = np.fromfile(table.path, np.uint8).reshape(253, -1)
    blocks[:, 0] = range(253)
    blocks.tofile(table.path)
    actual = run(lambda ops: ops.look_up(table, 1.0), spans=[Span(0, range(253), [range(16)], None)])
    np.testing.assert_array_equal(actual, table.dense())
