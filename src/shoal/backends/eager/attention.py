"""A stage's KV pages, and attention over copies that are gathered from them."""

from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from shoal.backends.common.step_tables import Indices, StepTables, visible_ends
from shoal.backends.contract import CacheLayout
from shoal.backends.eager.framework import Array, Framework, RowPool, StepInputs, ToDevice
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import Heads

_MAX_SCORES = 1 << 27  # in one call, since a framework that has no fused kernel for a shape holds them all in memory


@dataclass(frozen=True)
class _SpanBucket:
    """Spans with the same number of tokens and a similar number of keys, which one padded attention can serve."""

    rows: Array  # [spans, tokens], as indices of the step's rows
    # [spans, keys]. A shorter span repeats its own last slot. Any other slot might hold NaN, which no mask removes.
    slots: Array
    # [spans, 1, tokens, keys], true where a key is visible. With a position bias it has floats to add, for each head.
    mask: Array | None


class GatheredAttention:
    def __init__(self, framework: Framework, layout: CacheLayout, *, causal: bool) -> None:
        self._framework, self._layout, self._causal = framework, layout, causal
        self._pools: dict[int, list[RowPool]] = {}  # by layer: keys and any values, as [slots, heads, size]
        self._on_host = cache(Tensor.dense)

    def begin(self, inputs: StepInputs) -> None:
        self._inputs = inputs

    def close(self) -> None:
        self._pools.clear()

    def __call__(
        self, query: Array, key: Array | None, value: Array | None, sinks: Array | None, heads: Heads, layer: int
    ) -> Array:
        """Store and attend. The arrays are [tokens, heads, size], after any norms and RoPE."""
        group = self._layout.group_of(layer)
        if self._causal:
            if key is not None:
                self._store([key] if value is None else [key, value], group, layer)
            pools = self._pools[layer if heads.kv_layer is None else heads.kv_layer]
            key, value = (pool.rows(self._slots_used(group)) for pool in (pools[0], pools[-1]))
        return self._attend(query, key, value, sinks, heads, group)

    def _store(self, parts: list[Array], group: int, layer: int) -> None:
        if layer not in self._pools:
            count = self._layout.groups[group].pages * self._layout.page_size
            self._pools[layer] = [self._framework.new_pool((count, *part.shape[1:])) for part in parts]
        slots = self._inputs.array(("slots", group), lambda step: step.row_slots(group))
        for pool, part in zip(self._pools[layer], parts, strict=True):
            pool.rows(self._slots_used(group))
            pool.write(slots, part)

    def _slots_used(self, group: int) -> int:
        return self._inputs.step.page_tables(group).pages_used * self._layout.page_size

    def _attend(self, query: Array, keys: Array, values: Array, sinks: Array | None, heads: Heads, group: int) -> Array:
        """In a decoder, `keys` and `values` are the layer's pools. In an encoder they are the step's own rows."""
        buckets, order = self._inputs.get(
            ("buckets", group, heads.window, heads.position_bias, heads.bidirectional_pictures),
            partial(self._buckets, group, heads),
        )
        concatenate, parts = self._framework.xp.concatenate, []
        for bucket in buckets:
            own, key = query[bucket.rows].swapaxes(1, 2), keys[bucket.slots].swapaxes(1, 2)
            value = key[..., -heads.latent_size :] if heads.latent_size else values[bucket.slots].swapaxes(1, 2)
            spans, _, tokens, _ = own.shape
            most, runs = max(1, _MAX_SCORES // (spans * heads.count * key.shape[2])), []
            for run in (slice(first, first + most) for first in range(0, tokens, most)):
                mask = None if bucket.mask is None else bucket.mask[:, :, run]
                runs.append(self._framework.attend(own[:, :, run], key, value, heads.scale, mask, sinks))
            attended = runs[0] if len(runs) == 1 else concatenate(runs, 2)
            parts.append(attended.swapaxes(1, 2).reshape(spans * tokens, heads.count, -1))
        return parts[0] if len(parts) == 1 else concatenate(parts, 0)[order]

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
        self, group: int, heads: Heads, step: StepTables, to_device: ToDevice
    ) -> tuple[list[_SpanBucket], Array]:
        """The step's buckets, and the permutation that puts their results back in the order of the rows."""
        tables, window, first_rows = step.page_tables(group), heads.window, np.array(step.first_rows, np.int32)
        starts, counts = step.positions[first_rows[:-1]], np.diff(first_rows)
        ends = starts + counts
        lows: Indices = np.maximum(starts + 1 - window, 0) if window else np.zeros_like(ends)
        alike: dict[tuple[int, int], list[int]] = {}
        for span, (count, seen) in enumerate(zip(counts.tolist(), (ends - lows).tolist(), strict=True)):
            alike.setdefault((count, max(seen, 64).bit_length()), []).append(span)
        buckets, every_row = [], []
        for (count, _), spans in alike.items():
            rows = np.add.outer(first_rows[spans], np.arange(count, dtype=np.int32))
            every_row.append(rows.ravel())
            if not self._causal:
                buckets.append(_SpanBucket(to_device(rows), to_device(rows), self._encoder_mask(heads, count)))
                continue
            seen = np.add.outer(lows[spans], np.arange((ends - lows)[spans].max(), dtype=np.int32))
            slots = tables.slots(step.row_tables[rows[:, :1]], np.minimum(seen, ends[spans, None] - 1))
            distance = step.positions[rows][:, :, None] - seen[:, None]
            limits = [visible_ends(step.spans[i], bidirectional_images=heads.bidirectional_pictures) for i in spans]
            mask = seen[:, None] < np.array(limits)[:, :, None]
            mask = mask & (distance < window) if window else mask
            on_device = None if mask.all() else to_device(mask[:, None])
            buckets.append(_SpanBucket(to_device(rows), to_device(slots), on_device))
        return buckets, to_device(np.argsort(np.concatenate(every_row)))
