"""A step as checked NumPy tables, for the back ends that hand arrays to another runtime."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import (
    CacheLayout,
    Span,
    Stage,
    StateUse,
    check_span,
    image_rows,
    position_rows,
    rope_coordinates,
    rows_read,
)
from shoal.checkpoints import blocks
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.forward import head_width, input_width
from shoal.models.primitives import Rope
from shoal.models.spec import Model

Indices = NDArray[np.int32]


class HostTable:
    """An embedding table in the host's memory, in its stored format. A step needs only a few of its rows."""

    def __init__(self, tensor: Tensor) -> None:
        self._format, self._rows = tensor.format, tensor.read_all()

    def take(self, indices: Indices) -> Floats:
        return blocks.dequantise(self._rows[indices], self._format)


class PageTables:
    """The page tables of a step's spans in one cache group, end to end."""

    def __init__(self, step: "StepTables", lengths: Sequence[int], index: int, layout: CacheLayout) -> None:
        self.group, self._page_size = layout.groups[index], layout.page_size
        self.firsts: Indices = np.cumsum([0, *lengths], dtype=np.int32)  # of each span's table, and the end
        self.pages: Indices = np.zeros(self.firsts[-1], np.int32)  # with 0 for those that are gone
        for span, first, length in zip(step.spans, self.firsts.tolist(), lengths, strict=False):
            gone = self.group.first_page(span.start, layout.page_size)
            self.pages[first + gone : first + length] = span.pages[index][gone:length]
        _check_range(self.pages, self.group.pages, "page number")
        self.slot_count = (int(self.pages.max()) + 1) * layout.page_size  # the step uses no slot from this one on
        self.slots = self.slots_of(np.repeat(np.arange(len(lengths)), np.diff(step.firsts)), step.positions)

    def slots_of(self, spans: int | NDArray[np.integer], positions: Indices) -> Indices:
        """Where spans' positions are, in a pool seen as [pages x page size]."""
        pages, offsets = np.divmod(positions, self._page_size)
        slots: Indices = self.pages[self.firsts[spans] + pages] * self._page_size + offsets
        return slots


class StepTables:
    """Everything that becomes an index on the device is checked here."""

    def __init__(
        self,
        spans: Sequence[Span],
        hidden: Floats | None,
        model: Model,
        layers: range,
        capacity: Capacity,
        layout: CacheLayout,
    ) -> None:
        spec, self.spans, self.hidden = model.spec, spans, hidden
        context = capacity.context if spec.causal else min(capacity.context, spec.context)
        lengths = [check_span(span, context, layout) for span in spans]
        self.starts = np.array([span.start for span in spans], np.int32)
        self.firsts = np.cumsum([0, *(len(span.tokens) for span in spans)], dtype=np.int32)  # and the end
        self.tokens = np.array([token for span in spans for token in span.tokens], np.int32)
        if len(self.tokens) > capacity.step_tokens:
            raise ValueError(f"a step has {len(self.tokens)} rows, and this stage holds {capacity.step_tokens}")
        _check_range(self.tokens, spec.vocabulary, "token id")
        width = input_width(model, layers)
        if (None if hidden is None else hidden.shape) != (width and (len(self.tokens), width)):
            raise ValueError("this stage needs the previous stage's row for each token")
        offsets = np.repeat(self.starts - self.firsts[:-1], np.diff(self.firsts))
        self.positions: Indices = np.arange(len(self.tokens), dtype=np.int32) + offsets
        self.position_rows = np.array(position_rows(spans, spec) if model.positions else [], np.int32)
        self.groups = [PageTables(self, lengths, index, layout) for index in range(len(layout.groups))]
        read = rows_read(spans)
        self.read = np.array(read or [0], np.int32)  # not every runtime takes an empty array
        self.result_rows = len(read) if spec.causal and layers.stop == spec.layers else len(self.tokens)

    def rotations(self, rope: Rope) -> Floats:
        """As `Rope.at`, for each token."""
        return rope.at(rope_coordinates(self.spans) if rope.axes else self.positions)

    def embed(self, table: HostTable, scale: float) -> Floats:
        x = table.take(self.tokens) * np.float32(scale)
        for first, rows in image_rows(self.spans):
            x[first : first + len(rows)] = rows
        return x


def warm_up(stage: Stage, model: Model, layers: range) -> None:
    """One token's step brings every weight to the device, so that a fault shows at load."""
    state = StateUse(None, [(1, 0)]) if stage.layout.state_slots else None
    span, width = Span(0, [0], [[0]] * len(stage.layout.groups), None, state=state), input_width(model, layers)
    stage.forward([span], np.zeros((1, width), np.float32) if width else None)
    if layers.stop == model.spec.layers and (width := head_width(model)):
        stage.logits(np.zeros((1, width), np.float32))


def _check_range(values: Indices, limit: int, name: str) -> None:
    if not 0 <= values.min() <= values.max() < limit:
        raise ValueError(f"a {name} lies outside 0 to {limit - 1}")
