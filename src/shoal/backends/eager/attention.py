"""A stage's KV pages, and attention over copies that are gathered from them.

A framework's attention needs each sequence's keys in one array. Gathering those at each step would copy the whole
context for each token, so the copies of decoding sequences are kept, with room to grow, while the same ones go on.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from shoal.backends.common.step_tables import Indices, StepTables, visible_ends
from shoal.backends.contract import CacheLayout
from shoal.backends.eager.framework import Array, Framework, RowPool, StepInputs, ToDevice
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import Heads

_MAX_SCORES = 1 << 27  # in one call, since a framework that has no fused kernel for a shape holds them all in memory
_DECODE_TOKENS = 16  # in a span: a token and its drafts
_HEADROOM = 256  # positions


@dataclass
class _KeptCopy:
    """The KV of a bucket's sequences, with what the last step's spans were."""

    firsts: Indices  # the position of each sequence's first column
    columns: int
    starts: Indices
    ends: Indices
    pages: list[Indices]
    arrays: dict[int, Array] = field(
        default_factory=dict
    )  # by layer: [keys and any values, spans, heads, columns, size]

    def is_continued_by(self, starts: Indices, ends: Indices, lows: Indices, pages: list[Indices], size: int) -> bool:
        """Whether spans go on from the last step's, in the same pages of `size` tokens. Drafts may be rejected."""
        if len(starts) != len(self.starts) or (ends - self.firsts).max() > self.columns:
            return False
        read = map(slice, lows // size, -(-starts // size))
        return bool(((self.starts < starts) & (starts <= self.ends)).all()) and all(
            np.array_equal(old[part], new[part]) for old, new, part in zip(self.pages, pages, read, strict=True)
        )


@dataclass(frozen=True)
class _SpanBucket:
    """Spans with about the same numbers of tokens and of keys, which one padded attention can serve."""

    shape: tuple[int, int]  # spans and tokens
    rows: Array | None  # in that shape, as indices of the step's rows; None if it is all of them in order
    # [spans, 1, tokens, keys], true where a key is visible. With a position bias it has floats to add, for each head.
    mask: Array | None
    # [spans, keys]. A shorter span repeats its own last slot. Any other slot might hold NaN, which no mask removes.
    slots: Array | None = None
    copy: _KeptCopy | None = None
    columns: slice = field(default_factory=lambda: slice(None))  # of the copy, those that some span sees
    additions: tuple[Array | None, Array, Array] | None = None  # to the copy: the step's rows, their spans and columns


class GatheredAttention:
    def __init__(self, framework: Framework, layout: CacheLayout, *, causal: bool) -> None:
        self._framework, self._layout, self._causal = framework, layout, causal
        self._pools: dict[int, RowPool] = {}  # by layer: [slots, keys and any values, heads, size]
        self._copies: dict[Hashable, list[_KeptCopy]] = {}
        self._on_host = cache(Tensor.dense)

    def begin(self, inputs: StepInputs) -> None:
        self._inputs, self._last_copies, self._copies = inputs, self._copies, {}
        self._stored: dict[int, Array] = {}  # the step's own KV, by layer

    def close(self) -> None:
        for held in (self._pools, self._copies, self._last_copies, self._stored):
            held.clear()

    def __call__(
        self, query: Array, key: Array | None, value: Array | None, sinks: Array | None, heads: Heads, layer: int
    ) -> Array:
        """Store and attend. The arrays are [tokens, heads, size], after any norms and RoPE."""
        group, concatenate, parts = self._layout.group_of(layer), self._framework.xp.concatenate, []
        if self._causal and key is not None:
            both = key if value is None else concatenate([key, value], 1)
            self._store(both.reshape(len(key), -1, *key.shape[1:]), group, layer)
        kind = "buckets", group, heads.window, heads.position_bias, heads.bidirectional_pictures
        buckets, order = self._inputs.get(kind, partial(self._buckets, kind, group, heads))
        for bucket in buckets:
            (spans, tokens), own = bucket.shape, _by_span(query, bucket)
            if self._causal:
                keys, values = self._context(bucket, group, layer if heads.kv_layer is None else heads.kv_layer)
            else:
                keys, values = _by_span(key, bucket), _by_span(value, bucket)
            values = keys[..., -heads.latent_size :] if heads.latent_size else values
            most, runs = max(1, _MAX_SCORES // (spans * heads.count * keys.shape[2])), []
            for run in (slice(first, first + most) for first in range(0, tokens, most)):
                mask = None if bucket.mask is None else bucket.mask[:, :, run]
                if heads.score_cap:
                    runs.append(self._with_capped_scores(own[:, :, run], keys, values, heads, mask))
                else:
                    runs.append(self._framework.attend(own[:, :, run], keys, values, heads.scale, mask, sinks))
            attended = runs[0] if len(runs) == 1 else concatenate(runs, 2)
            parts.append((attended.swapaxes(1, 2) if tokens > 1 else attended).reshape(spans * tokens, -1))
        whole = parts[0] if len(parts) == 1 else concatenate(parts, 0)
        return whole if order is None else whole[order]

    def _with_capped_scores(self, query: Array, keys: Array, values: Array, heads: Heads, mask: Array | None) -> Array:
        """No framework's own attention has a cap."""
        assert heads.score_cap and not (heads.sinks or heads.position_bias)
        xp, cast, (spans, _, tokens, size) = self._framework.xp, self._framework.cast, query.shape
        grouped = cast(query, float32=True).reshape(spans, heads.kv_count, -1, tokens, size)
        scores = grouped @ cast(keys, float32=True).swapaxes(2, 3)[:, :, None]
        scores = heads.score_cap * xp.tanh(scores * (heads.scale / heads.score_cap))
        weights = self._framework.routing.softmax(scores if mask is None else xp.where(mask[:, None], scores, -np.inf))
        return (cast(weights) @ values[:, :, None]).reshape(spans, heads.count, tokens, -1)

    def _store(self, kv: Array, group: int, layer: int) -> None:
        if layer not in self._pools:
            count = self._layout.groups[group].pages * self._layout.page_size
            self._pools[layer] = self._framework.new_pool((count, *kv.shape[1:]))
        self._pool_rows(group, layer)
        self._pools[layer].write(self._inputs.array(("slots", group), lambda step: step.row_slots(group)), kv)
        self._stored[layer] = kv

    def _pool_rows(self, group: int, layer: int) -> Array:
        return self._pools[layer].rows(self._inputs.step.page_tables(group).pages_used * self._layout.page_size)

    def _context(self, bucket: _SpanBucket, group: int, layer: int) -> tuple[Array, Array]:
        """A bucket's keys and values, as [spans, heads, keys, size]."""
        if bucket.copy and bucket.additions:
            (rows, spans, columns), kv = bucket.additions, bucket.copy.arrays[layer]
            kv[:, spans, :, columns] = self._stored[layer] if rows is None else self._stored[layer][rows]
        else:
            kv = self._framework.xp.moveaxis(self._pool_rows(group, layer)[bucket.slots], 2, 0).swapaxes(2, 3)
            if bucket.copy:
                kv = bucket.copy.arrays[layer] = self._framework.contiguous(kv)
        return kv[0, :, :, bucket.columns], kv[-1, :, :, bucket.columns]

    def _encoder_mask(self, heads: Heads, count: int) -> Array | None:
        bias, window = heads.position_bias, heads.window or count
        if not bias and window >= count:
            return None
        ahead = np.arange(count) - np.arange(count)[:, None]
        mask = (abs(ahead) < window)[None]
        if bias:
            mask = np.where(mask, self._on_host(bias)[:, bias.columns // 2 + ahead], np.float32(-np.inf))
        return self._framework.to_device(mask[None])

    def _buckets(
        self, kind: Hashable, group: int, heads: Heads, step: StepTables, to_device: ToDevice
    ) -> tuple[list[_SpanBucket], Array | None]:
        """The step's buckets, and the indices that put their results back in the order of the rows, if they aren't."""
        first_rows = np.array(step.first_rows, np.int32)
        starts, counts = step.positions[first_rows[:-1]], np.diff(first_rows)
        lows: Indices = np.maximum(starts + 1 - heads.window, 0) if heads.window else np.zeros_like(starts)
        alike: dict[tuple[int, int], list[int]] = {}  # by the count of tokens, which is 0 for a decode
        for span, (start, count, low) in enumerate(zip(starts.tolist(), counts.tolist(), lows.tolist(), strict=True)):
            is_decode = self._causal and start > 0 and count <= _DECODE_TOKENS
            alike.setdefault((0 if is_decode else count, max(start + count - low, 64).bit_length()), []).append(span)
        buckets, every_row, earlier = [], [], self._last_copies.pop(kind, [])
        for (count, _), spans in alike.items():
            # A span with fewer drafts than another repeats its last row.
            within = np.minimum(np.arange(counts[spans].max(), dtype=np.int32), counts[spans, None] - 1)
            rows = first_rows[spans, None] + within
            every_row.append(rows.ravel())
            bucket = _SpanBucket(rows.shape, _unless_all(rows, step, to_device), None)
            if not self._causal:
                buckets.append(replace(bucket, mask=self._encoder_mask(heads, count)))
                continue
            context = _Contexts(step, group, spans, lows[spans], starts[spans], starts[spans] + counts[spans])
            copy = None if count else self._copy_for(context, earlier, self._copies.setdefault(kind, []))
            buckets.append(context.completed(bucket, rows, heads, copy, to_device))
        places = np.concatenate(every_row)
        is_in_order = np.array_equal(places, np.arange(step.rows))
        return buckets, None if is_in_order else to_device(np.unique(places, return_index=True)[1])

    def _copy_for(self, spans: "_Contexts", earlier: list[_KeptCopy], kept: list[_KeptCopy]) -> _KeptCopy | None:
        """The last step's copy, or an empty one. Together they get no more memory than the pool has."""
        size, bounds, pages = self._layout.page_size, (spans.starts, spans.ends), spans.pages()
        room = self._layout.groups[spans.group].pages * size - sum(len(each.ends) * each.columns for each in kept)
        room, needed = room // len(pages), int((spans.ends - spans.lows).max())
        for index, old in enumerate(earlier):
            if old.columns <= room and old.is_continued_by(*bounds, spans.lows, pages, size):
                kept.append(_KeptCopy(old.firsts, old.columns, *bounds, pages, earlier.pop(index).arrays))
                return kept[-1]
        if needed >= room:
            return None
        kept.append(_KeptCopy(spans.lows, min(needed + _HEADROOM, room), *bounds, pages))
        return kept[-1]


@dataclass(frozen=True)
class _Contexts:
    """The positions that some spans of a decoder read, from `lows` on, and those that they write."""

    step: StepTables
    group: int
    spans: list[int]
    lows: Indices
    starts: Indices
    ends: Indices

    def pages(self) -> list[Indices]:
        pages, firsts = self.step.page_tables(self.group).pages, self.step.first_entries
        return [pages[firsts[span] : firsts[span + 1]] for span in self.spans]

    def completed(
        self, bucket: _SpanBucket, rows: Indices, heads: Heads, copy: _KeptCopy | None, to_device: ToDevice
    ) -> _SpanBucket:
        """The bucket with its mask, and with where its keys come from."""
        step, firsts = self.step, copy.firsts if copy else self.lows
        columns = slice(int((self.lows - firsts).min()), int((self.ends - firsts).max()))
        bucket = replace(bucket, copy=copy, columns=columns)
        if rows.size > 1:
            seen = (firsts[:, None] + np.arange(columns.start, columns.stop, dtype=np.int32))[:, None]
            pictures = heads.bidirectional_pictures
            ends = np.concatenate([visible_ends(span, bidirectional_images=pictures) for span in step.spans])
            mask = seen < ends[rows][:, :, None]
            mask = mask & (seen > step.positions[rows][:, :, None] - heads.window) if heads.window else mask
            bucket = bucket if mask.all() else replace(bucket, mask=to_device(mask[:, None]))
        if copy and copy.arrays:
            own, places = np.unique(rows, return_index=True)
            spans = (places // rows.shape[1]).astype(np.int32)
            added = _unless_all(own, step, to_device), to_device(spans), to_device(step.positions[own] - firsts[spans])
            return replace(bucket, additions=added)
        positions = firsts[:, None] + np.arange(copy.columns if copy else columns.stop, dtype=np.int32)
        tables, known = step.row_tables[rows[:, :1]], np.minimum(positions, self.ends[:, None] - 1).astype(np.int32)
        return replace(bucket, slots=to_device(step.page_tables(self.group).slots(tables, known)))


def _unless_all(rows: Indices, step: StepTables, to_device: ToDevice) -> Array | None:
    return None if np.array_equal(rows.ravel(), np.arange(step.rows)) else to_device(rows)


def _by_span(x: Array, bucket: _SpanBucket) -> Array:
    """A bucket's rows of [tokens, heads, size], as [spans, heads, tokens, size]."""
    (spans, tokens), (_, heads, size) = bucket.shape, x.shape
    if bucket.rows is None and tokens == 1:
        return x.reshape(spans, heads, 1, size)
    return (x.reshape(spans, tokens, heads, size) if bucket.rows is None else x[bucket.rows]).swapaxes(1, 2)
