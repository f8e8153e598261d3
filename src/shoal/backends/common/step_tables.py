"""Checks a step's spans, and flattens them into tables with an entry for each token. Every back end starts here.

A step's *rows* are its spans' tokens, end to end.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import MAX_SAVES, CacheLayout, PoolReadout, Span, Stage, StateUse, check_span
from shoal.checkpoints import blocks
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.forward import head_width, input_width
from shoal.models.parts import Heads, Rope
from shoal.models.spec import Classify, Model, ModelSpec

Indices = NDArray[np.int32]

NO_SLOT = -1
ENTRY_LENGTH = 3 + 2 * (MAX_SAVES + 1)  # of `StepTables.state_runs`


class StepLimits:
    """What the steps of one stage must fit."""

    def __init__(self, model: Model, layers: range, capacity: Capacity, layout: CacheLayout | None = None) -> None:
        self.spec = spec = model.spec
        self.layout = layout or capacity.layout(model)
        self.step_tokens = capacity.step_tokens
        # An encoder has a table of positions.
        self.context = min(capacity.context, spec.max_context or capacity.context)
        self.input_width = input_width(model, layers)
        self.returns_read_rows = not spec.outputs_every_row and layers.stop == spec.layers
        # The cache groups that have a layer in this stage
        self.groups = [index for index, group in enumerate(self.layout.groups) if set(group.layers) & set(layers)]


class StepTables:
    """One step. Kernels trust their indices, so everything that becomes one is checked here, or raises ValueError."""

    def __init__(self, spans: Sequence[Span], hidden: Floats | None, limits: StepLimits) -> None:
        self.spans, self.hidden, self.limits = spans, hidden, limits
        tokens, positions, row_tables = array("i"), array("i"), array("i")
        self.first_rows = [0]  # of each span, followed by the number of rows
        self.first_entries = [0]  # where each span's page table starts in `PageTables.pages`, followed by its length
        self.longest = 0  # the end position of the longest sequence
        for span in spans:
            entries, count = check_span(span, limits.context, limits.layout), len(span.tokens)
            tokens.extend(span.tokens)
            positions.extend(range(span.start, span.start + count))
            row_tables.extend([self.first_entries[-1]] * count)
            self.first_rows.append(len(tokens))
            self.first_entries.append(self.first_entries[-1] + entries)
            self.longest = max(self.longest, span.start + count)
        self.rows = len(tokens)
        if self.rows > limits.step_tokens:
            raise ValueError(f"a step has {self.rows} rows, and this stage holds {limits.step_tokens}")
        self.tokens, self.positions = _indices(tokens), _indices(positions)
        self.row_tables = _indices(row_tables)  # for each row, its span's item of `first_entries`
        _checked_maximum(self.tokens, limits.spec.vocabulary, "token id")
        expected_shape = (self.rows, limits.input_width) if limits.input_width else None
        if (None if hidden is None else hidden.shape) != expected_shape:
            raise ValueError("this stage needs the previous stage's row for each token")
        self.read = rows_read(spans)
        self.result_rows = len(self.read) if limits.returns_read_rows else self.rows
        self._page_tables = {group: PageTables(self, group) for group in limits.groups}

    def page_tables(self, group: int) -> "PageTables":
        return self._page_tables.get(group) or PageTables(self, group)

    def row_slots(self, group: int) -> Indices:
        """Where each row's KV goes in a cache group's pool."""
        return self.page_tables(group).slots(self.row_tables, self.positions)

    def read_indices(self) -> Indices:
        """`read` as an array. It is never empty, since not every framework takes an empty index."""
        return np.array(self.read or [0], np.int32)

    def position_rows(self) -> Indices:
        return np.array(position_rows(self.spans, self.limits.spec), np.int32)

    def rotations(self, rope: Rope) -> Floats:
        """`Rope.at` for each row."""
        return rope.at(rope_coordinates(self.spans) if rope.axes else self.positions)

    def state_runs(self) -> Indices:
        """For each span: its first row, its source slot, its number of runs, and each run's end row and saved slot.

        As a source `NO_SLOT` means zeros, and otherwise it means no save.
        """
        table = array("i")
        for span, first in zip(self.spans, self.first_rows, strict=False):
            assert span.state
            runs, source = [*span.state.saves], span.state.source
            if not runs or runs[-1][0] < len(span.tokens):
                runs.append((len(span.tokens), NO_SLOT))
            table.extend((first, NO_SLOT if source is None else source, len(runs)))
            for count, slot in runs:
                table.extend((first + count, slot))
            table.frombytes(bytes(4 * (-len(table) % ENTRY_LENGTH)))
        return _indices(table).reshape(-1, ENTRY_LENGTH)

    def slots_used(self) -> int:
        """One more than the highest slot of recurrent state that the step uses."""
        uses = [span.state for span in self.spans if span.state]
        return 1 + max(
            (slot for use in uses for slot in (use.source or 0, *(slot for _, slot in use.saves))), default=0
        )

    def embed(self, table: "HostTable", scale: float) -> Floats:
        x = table.take(self.tokens) * np.float32(scale)
        for first, rows in image_rows(self.spans):
            x[first : first + len(rows)] = rows
        return x


class PageTables:
    """The page tables of a step's spans in one cache group, end to end. A page that a window has freed is 0."""

    def __init__(self, step: StepTables, index: int) -> None:
        layout, firsts = step.limits.layout, step.first_entries
        group, self._page_size = layout.groups[index], layout.page_size
        pages = array("i")
        for span, first, end in zip(step.spans, firsts, firsts[1:], strict=False):
            freed = group.first_page(span.start, self._page_size)
            pages.frombytes(bytes(4 * freed))
            pages.extend(span.pages[index][freed : end - first])
        self.pages = _indices(pages)
        # The step uses no page from this one on.
        self.pages_used = _checked_maximum(self.pages, group.pages, "page number") + 1

    def slots(self, tables: int | Indices, positions: Indices) -> Indices:
        """Where positions are in the pool, seen as [pages x page size]. `tables` are items of `first_entries`."""
        pages, offsets = np.divmod(positions, self._page_size)
        slots: Indices = self.pages[tables + pages] * self._page_size + offsets
        return slots


def _indices(values: "array[int]") -> Indices:
    return np.frombuffer(values, np.int32)


def _checked_maximum(values: Indices, limit: int, name: str) -> int:
    highest = int(np.maximum.reduce(values.view(np.uint32), initial=0))  # as unsigned, a negative number is too large
    if highest >= limit:
        raise ValueError(f"a {name} lies outside 0 to {limit - 1}")
    return highest


def rows_read(spans: Sequence[Span]) -> list[int]:
    """The indices of the rows that readouts read."""
    rows: list[int] = []
    end = 0
    for span in spans:
        end += len(span.tokens)
        if span.readout:
            rows += range(end - span.readout.rows, end)
    return rows


def row_adapters(spans: Sequence[Span]) -> list[int | None]:
    """The adapter of each row."""
    return [span.adapter for span in spans for _ in span.tokens]


def read_row_adapters(spans: Sequence[Span]) -> list[int | None]:
    """The adapter of each row that a readout reads."""
    return [span.adapter for span in spans if span.readout for _ in range(span.readout.rows)]


def position_rows(spans: Sequence[Span], spec: ModelSpec) -> list[int]:
    """Each token's row in a table of learned positions. The rows for token type 1 start at `spec.context`."""
    has_types, rows = isinstance(spec.readout, Classify) and spec.readout.has_token_types, list[int]()
    for span in spans:
        end = second = span.start + len(span.tokens)
        if has_types and isinstance(span.readout, PoolReadout) and span.start < span.readout.second_text < end:
            second = span.readout.second_text
        rows += [*range(span.start, second), *range(spec.context + second, spec.context + end)]
    return rows


def rope_coordinates(spans: Sequence[Span]) -> Indices:
    """Each row's coordinates for a RoPE with axes, as [rows, 3]."""
    positions = [position for span in spans for position in range(span.start, span.start + len(span.tokens))]
    coordinates, first = np.array(positions, np.int32)[:, None].repeat(3, axis=1), 0
    for span in spans:
        if span.coordinates is not None:
            coordinates[first : first + len(span.tokens)] = span.coordinates
        first += len(span.tokens)
    return coordinates


def key_rope(heads: Heads) -> Rope | None:
    """The RoPE of the keys. `heads.rope` is that of the queries, whose scale may also grow with the position."""
    return replace(heads.rope, growth=None) if heads.rope and heads.rope.growth else heads.rope


def image_rows(spans: Sequence[Span]) -> Iterator[tuple[int, Floats]]:
    """For each image, the index of its first row and its embeddings."""
    first = 0
    for span in spans:
        for image in span.images:
            yield first + image.offset, image.rows
        first += len(span.tokens)


def added_embeddings(spans: Sequence[Span]) -> Iterator[tuple[int, Floats]]:
    """For each span that has them, the index of its first row and its `added_embeddings`."""
    first = 0
    for span in spans:
        if span.added_embeddings is not None:
            yield first, span.added_embeddings
        first += len(span.tokens)


def visible_ends(span: Span, *, bidirectional_images: bool) -> list[int]:
    """For each token of a decoder's span, the position after the last one that it attends to."""
    ends = list(range(span.start + 1, span.start + len(span.tokens) + 1))
    if bidirectional_images:
        for image in span.images:
            stop = image.offset + len(image.rows)
            ends[image.offset : stop] = [span.start + stop] * len(image.rows)
    return ends


class HostTable:
    """An embedding table in the host's memory, in its stored format. A step needs only a few of its rows."""

    def __init__(self, tensor: Tensor) -> None:
        self._format, self._rows = tensor.format, tensor.read_all()

    def take(self, indices: Indices) -> Floats:
        return blocks.dequantise(self._rows[indices], self._format)


def warm_up(stage: Stage, model: Model, layers: range) -> None:
    """Run a step of one token. It brings every weight to the device, so that any fault shows while loading."""
    state = StateUse(None, [(1, 0)]) if stage.layout.state_slots else None
    span, width = Span(0, [0], [[0]] * len(stage.layout.groups), None, state=state), input_width(model, layers)
    stage.forward([span], np.zeros((1, width), np.float32) if width else None)
    if layers.stop == model.spec.layers and (width := head_width(model)):
        stage.logits(np.zeros((1, width), np.float32))
