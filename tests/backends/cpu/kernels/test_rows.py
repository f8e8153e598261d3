from dataclasses import replace

import numpy as np
import pytest

from shoal.backends.contract import ImageRows, Readout, SamplingParams, Span
from shoal.backends.cpu.formats import FORMATS
from tests.backends.cpu.support import SPEC, assert_close


@pytest.mark.parametrize("format", FORMATS)
def test_an_embedding_is_its_scaled_row_of_the_table(run, make, format):
    table, tokens = make.matrix(format, 70, 512), make.rng.permutation(70).tolist()
    actual = run(lambda ops: ops.embed(table, 3.0), spans=[Span(0, tokens, [range(5)], None)])
    assert_close(actual, table.dense()[tokens] * 3, 1e-6)


def test_image_rows_replace_their_tokens_embeddings(run, make):
    table, image = make.matrix("F32", 9, SPEC.width), make.activations(3, SPEC.width)
    spans = [Span(0, [1, 2], [[0]], None), Span(0, [3, 4, 5, 6, 7], [[1]], None, [ImageRows(1, image)])]
    actual = run(lambda ops: ops.embed(table, 1.0), spans=spans, spec=replace(SPEC, pictures=object()))
    np.testing.assert_array_equal(actual, np.concatenate([table.dense()[1:4], image, table.dense()[7:8]]))


def test_only_the_rows_of_readouts_are_gathered(run, make):
    readouts = Readout(SamplingParams()), None, Readout(SamplingParams(), samples=2)
    spans, x = [Span(0, [0] * 4, [[page]], readout) for page, readout in enumerate(readouts)], make.activations(12, 50)
    np.testing.assert_array_equal(run(lambda ops, x: ops.read_rows(x), x, spans=spans), x[[3, 10, 11]])
