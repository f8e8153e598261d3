"""A step as checked NumPy tables, for the back ends that hand arrays to another runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Span, check_span, image_rows, rows_read
from shoal.checkpoints import blocks
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.forward import input_width
from shoal.models.spec import Model

Indices = NDArray[np.int32]


class HostTable:
    """An embedding table in the host's memory, in its stored format. A step needs only a few of its rows."""

    def __init__(self, tensor: Tensor) -> None:
        self._format, self._rows = tensor.format, tensor.read_all()

    def take(self, indices: Indices) -> Floats:
        return blocks.dequantise(self._rows[indices], self._format)


@dataclass(frozen=True)
class SpanBucket:
    """Spans with the same number of tokens and a similar context length, which one padded attention can serve."""

    rows: Indices  # [spans, tokens], among the step's
    positions: Indices  # [spans, tokens]
    # [spans, longest]. A shorter span repeats its own last slot: another's might hold NaN, which no mask removes.
    slots: Indices

    def mask(self, window: int | None) -> NDArray[np.bool_]:
        """[spans, tokens, longest]: the causal mask, true where a key is visible."""
        distance = self.positions[:, :, None] - np.arange(self.slots.shape[1])
        return (distance >= 0) & (distance < (window or self.slots.shape[1]))


class StepTables:
    """Everything that becomes an index on the device is checked here."""

    def __init__(
        self, spans: Sequence[Span], hidden: Floats | None, model: Model, layers: range, capacity: Capacity
    ) -> None:
        spec, layout = model.spec, capacity.layout
        context = capacity.context if spec.causal else min(capacity.context, spec.context)
        self.spans, self._page_size = spans, layout.page_size
        self.tables = [np.array(span.pages[: check_span(span, context, layout.page_size)], np.int32) for span in spans]
        self.starts = np.array([span.start for span in spans], np.int32)
        self.firsts = np.cumsum([0, *(len(span.tokens) for span in spans)], dtype=np.int32)  # and the end
        self.tokens = np.array([token for span in spans for token in span.tokens], np.int32)
        self.pages = np.concatenate(self.tables)
        if len(self.tokens) > capacity.step_tokens:
            raise ValueError(f"a step has {len(self.tokens)} rows, and this stage holds {capacity.step_tokens}")
        for values, limit, name in (
            (self.tokens, spec.vocabulary, "token id"),
            (self.pages, layout.pages, "page number"),
        ):
            if not 0 <= values.min() <= values.max() < limit:
                raise ValueError(f"a {name} lies outside 0 to {limit - 1}")
        width = input_width(model, layers)
        if (None if hidden is None else hidden.shape) != (width and (len(self.tokens), width)):
            raise ValueError("this stage needs the previous stage's row for each token")
        offsets = np.repeat(self.starts - self.firsts[:-1], np.diff(self.firsts))
        self.positions: Indices = np.arange(len(self.tokens), dtype=np.int32) + offsets
        read = rows_read(spans)
        self.read = np.array(read or [0], np.int32)  # not every runtime takes an empty array
        self.result_rows = len(read) if spec.causal and layers.stop == spec.layers else len(self.tokens)

    def embed(self, table: HostTable, scale: float) -> Floats:
        x = table.take(self.tokens) * np.float32(scale)
        for first, rows in image_rows(self.spans):
            x[first : first + len(rows)] = rows
        return x

    def slots_of(self, span: int, positions: Indices) -> Indices:
        """Where a span's positions are, in a pool seen as [pages x page size]."""
        return self.tables[span][positions // self._page_size] * self._page_size + positions % self._page_size

    @cached_property
    def slots(self) -> Indices:
        """The KV slot of each token."""
        parts = np.split(self.positions, self.firsts[1:-1])
        return np.concatenate([self.slots_of(span, positions) for span, positions in enumerate(parts)])

    @cached_property
    def page_firsts(self) -> Indices:
        """Where each span's table starts in `pages`, and the end."""
        return np.cumsum([0, *map(len, self.tables)], dtype=np.int32)

    @cached_property
    def buckets(self) -> list[SpanBucket]:
        alike: dict[tuple[int, int], dict[int, int]] = {}
        for index, span in enumerate(self.spans):
            end = span.start + len(span.tokens)
            alike.setdefault((len(span.tokens), max(end, 64).bit_length()), {})[index] = end
        buckets = []
        for (count, _), ends in alike.items():
            rows = np.add.outer(self.firsts[list(ends)], np.arange(count, dtype=np.int32))
            every = np.arange(max(ends.values()), dtype=np.int32)
            slots = np.stack([self.slots_of(index, np.minimum(every, end - 1)) for index, end in ends.items()])
            buckets.append(SpanBucket(rows, self.positions[rows], slots))
        return buckets
