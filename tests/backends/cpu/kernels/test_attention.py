from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from shoal.backends.contract import Span
from shoal.models.parts import Attention, Heads, Norm, Rope
from tests.backends.cpu.support import SPEC, assert_close, reference_ops

HEADS, KV_HEADS, HEAD_SIZE = 6, 2, 24
COLUMNS = np.cumsum([0, HEADS, KV_HEADS, KV_HEADS]) * HEAD_SIZE
TOLERANCES = {"f16": 6e-4, "q8_0": 5e-2}  # from exact attention


def numpy_attention(query, key, value, attention, causal):
    """One sequence."""
    query, key, value = (x.reshape(len(x), -1, HEAD_SIZE) for x in (query, key, value))
    query, key = map(reference_ops().norm, (query, key), (attention.query_norm, attention.key_norm))
    if attention.rope:
        half = len(attention.rope.frequencies)
        rotation = np.exp(1j * np.outer(range(len(query)), attention.rope.frequencies))[:, None]

        def rotated(x):
            pairs = (x[..., :half] + 1j * x[..., half : 2 * half]) * rotation
            return np.concatenate([pairs.real, pairs.imag, x[..., 2 * half :]], axis=2)

        query, key = rotated(query), rotated(key)
    key, value = (x.astype(np.float64).repeat(HEADS // KV_HEADS, axis=1) for x in (key, value))
    scores = np.einsum("thd,shd->hts", query, key) * attention.scale
    if causal:
        distance = np.subtract.outer(range(len(query)), range(len(query)))
        scores[:, (distance < 0) | (distance >= (attention.window or len(query)))] = -np.inf
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    return np.einsum("hts,shd->thd", weights / weights.sum(axis=2, keepdims=True), value).reshape(len(query), -1)


def actual_and_expected(run, heads, qkv, spans, causal=True):
    def operator(ops, qkv):
        parts = [replace(qkv, first_column=int(a), width=int(b - a)) for a, b in pairwise(COLUMNS)]
        return ops.attention(*parts, heads, layer=0)

    mixer = Attention(heads=heads, query=None, key=None, value=None, output=None)
    sequences = np.split(qkv, np.cumsum([len(span.tokens) for span in spans])[:-1])
    expected = [numpy_attention(*np.hsplit(sequence, COLUMNS[1:-1]), heads, causal) for sequence in sequences]
    return run(operator, qkv, spans=spans, spec=SPEC if causal else SPEC.as_encoder(), mixer=mixer), np.vstack(expected)


@pytest.mark.parametrize("kind", ["causal with RoPE", "window with norms and partial RoPE", "bidirectional", "q8_0"])
def test_attention_over_scattered_pages_matches(run, make, kind):
    frequencies, causal = tuple(2.0**-index for index in range(HEAD_SIZE // 2)), kind != "bidirectional"
    norms = {name: Norm(make.vector(HEAD_SIZE), 0.1) for name in ("query_norm", "key_norm")}
    plain = Heads(count=HEADS, kv_count=KV_HEADS, size=HEAD_SIZE, scale=0.3)
    attention = {
        "causal with RoPE": replace(plain, rope=Rope(frequencies)),
        "window with norms and partial RoPE": replace(plain, rope=Rope(frequencies[:5]), window=40, **norms),
        "bidirectional": plain,
        "q8_0": replace(plain, rope=Rope(frequencies[:5]), window=150, kv_type="q8_0"),
    }[kind]
    lengths, pages = [1, 200, 2, 19], make.rng.permutation(128).reshape(4, -1).tolist()
    spans = [Span(0, [0] * length, [own_pages], None) for length, own_pages in zip(lengths, pages, strict=True)]
    qkv = make.activations(sum(lengths), COLUMNS[-1])
    assert_close(*actual_and_expected(run, attention, qkv, spans, causal), TOLERANCES[attention.kv_type])


def test_keys_with_a_few_channels_100_times_the_rest_stay_exact(run, make):
    heads = Heads(count=HEADS, kv_count=KV_HEADS, size=HEAD_SIZE, scale=0.3)
    qkv = make.rng.standard_normal((200, COLUMNS[-1]), np.float32)
    qkv[:, COLUMNS[1] + 3 : COLUMNS[2] : HEAD_SIZE // 2] += 100  # as from Qwen2's biases
    assert_close(*actual_and_expected(run, heads, qkv, [Span(0, [0] * 200, [range(13)], None)]), 4e-3)


@pytest.mark.parametrize("kv_type", TOLERANCES)
@pytest.mark.parametrize("value", [-1.0, 0.0, 3e6])
def test_the_largest_sums_do_not_overflow(run, kv_type, value):
    """Every code is as large as it can be, and has the same sign."""
    heads = Heads(count=HEADS, kv_count=KV_HEADS, size=HEAD_SIZE, scale=0.3, kv_type=kv_type)
    qkv = np.full((300, COLUMNS[-1]), -1, np.float32)
    qkv[:, COLUMNS[2] :] = value
    qkv[0, COLUMNS[1] :] = 0  # outweighed, unless the other scores have wrapped around
    actual, expected = actual_and_expected(run, heads, qkv, [Span(0, [0] * 300, [range(19)], None)])
    assert np.allclose(actual, expected, rtol=TOLERANCES[kv_type] / 2)


@pytest.mark.parametrize("column", COLUMNS[:3], ids=["query", "key", "value"])
def test_a_nan_reaches_the_rows_that_see_it_and_no_others(run, make, column):
    heads = Heads(count=HEADS, kv_count=KV_HEADS, size=HEAD_SIZE, scale=0.3, window=20)
    qkv = make.activations(60, COLUMNS[-1])
    qkv[11, column] = np.nan
    actual, _ = actual_and_expected(run, heads, qkv, [Span(0, [0] * 60, [range(4)], None)])
    assert np.flatnonzero(np.isnan(actual).any(axis=1)).tolist() == list(range(11, 31 if column else 12))
