from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from shoal.backends.contract import Span
from shoal.models.parts import Attention, Heads, Norm, Rope
from tests.backends.cpu.support import SPEC, assert_close, reference_ops

HEADS, KV_HEADS, HEAD_SIZE = 6, 2, 24


def as_stored(x, kv_type):
    if kv_type == "f16":
        return x.astype(np.float16).astype(np.float64)
    scale = np.abs(x).max(axis=2, keepdims=True) / 127
    return np.rint(x / scale) * scale


def numpy_attention(query, key, value, attention, causal):
    """One sequence. Keys and values are rounded as the cache holds them."""
    query, key, value = (x.reshape(len(x), -1, HEAD_SIZE) for x in (query, key, value))
    query, key = map(reference_ops().norm, (query, key), (attention.query_norm, attention.key_norm))
    if attention.rope:
        half = len(attention.rope.frequencies)
        rotation = np.exp(1j * np.outer(range(len(query)), attention.rope.frequencies))[:, None]

        def rotated(x):
            pairs = (x[..., :half] + 1j * x[..., half : 2 * half]) * rotation
            return np.concatenate([pairs.real, pairs.imag, x[..., 2 * half :]], axis=2)

        query, key = rotated(query), rotated(key)
    key, value = (as_stored(x, attention.kv_type).repeat(HEADS // KV_HEADS, axis=1) for x in (key, value))
    scores = np.einsum("thd,shd->hts", query, key) * attention.scale
    if causal:
        distance = np.subtract.outer(range(len(query)), range(len(query)))
        scores[:, (distance < 0) | (distance >= (attention.window or len(query)))] = -np.inf
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    return np.einsum("hts,shd->thd", weights / weights.sum(axis=2, keepdims=True), value).reshape(len(query), -1)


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
    columns = np.cumsum([0, HEADS, KV_HEADS, KV_HEADS]) * HEAD_SIZE
    qkv = make.activations(sum(lengths), columns[-1])

    def operator(ops, qkv):
        parts = [replace(qkv, first_column=int(a), width=int(b - a)) for a, b in pairwise(columns)]
        return ops.attention(*parts, attention, layer=0)

    spec, mixer = (
        SPEC if causal else SPEC.as_encoder(),
        Attention(heads=attention, query=None, key=None, value=None, output=None),
    )
    expected = [
        numpy_attention(*np.hsplit(sequence, columns[1:-1]), attention, causal)
        for sequence in np.split(qkv, np.cumsum(lengths)[:-1])
    ]
    # After RoPE, a key on the boundary between two float16 values may round either way.
    assert_close(
        run(operator, qkv, spans=spans, spec=spec, mixer=mixer),
        np.concatenate(expected),
        3e-4 if attention.rope else 1e-5,
    )
