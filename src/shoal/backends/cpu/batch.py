"""A step's sequences as the tables that kernels read, and the pages that those tables name."""

from array import array
from collections.abc import Sequence

import numpy as np

from shoal.backends.common.sizing import PAGE, page_bytes
from shoal.backends.contract import CacheLayout, Span, check_span, image_rows, rows_read
from shoal.backends.cpu import memory
from shoal.backends.cpu.formats import BLOCK, blocks_in
from shoal.backends.cpu.kernels.attention import tokens_per_task
from shoal.backends.cpu.kernels.experts import Picks
from shoal.backends.cpu.kernels.gemm.quantise import GROUP, Extent, extent
from shoal.backends.cpu.kernels.kv_cache import Cache, Heads
from shoal.checkpoints.blocks import Floats
from shoal.models.spec import ModelSpec, Rope

_ANGLE_ROWS = 256  # positions whose angles are computed together, when the first of them is reached


class Rows:
    """A row count that changes with each step, where kernels can read it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._fields = np.zeros(len(Extent._fields), np.int64)
        self.extent_address = self.rows_address = memory.address(self._fields)
        self.groups_address = self.extent_address + 8 * Extent._fields.index("groups")

    def set(self, rows: int) -> None:
        if rows > self.capacity:
            raise ValueError(f"a step has {rows} rows, and this stage holds {self.capacity}")
        self._fields[:] = extent(rows)


class SortedRows(Rows):
    """A row for each expert of each token. A kernel sets the count, and fills the tables."""

    def __init__(self, tokens: Rows, experts: int, active: int) -> None:
        super().__init__(tokens.capacity * active)
        sizes = [self.capacity] * 3 + [3 * (experts + self.capacity // GROUP), 2 * self.capacity]
        self._tables = [np.zeros(size, np.uint32) for size in sizes]
        chosen, shares, rows, group_table, row_table = map(memory.address, self._tables)
        self._fields[:] = Extent(0, 0, GROUP, group_table, row_table)
        self.picks = Picks(chosen, shares, rows, tokens.rows_address, self.extent_address)


class Batch:
    def __init__(self, spec: ModelSpec, layers: range, layout: CacheLayout, step_tokens: int, context: int) -> None:
        self.spec, self._layers, self._layout = spec, layers, layout
        self._context = context if spec.causal else min(context, spec.context)  # an encoder has a table of positions
        self.heads = Heads(spec.kv_heads, spec.heads // spec.kv_heads, spec.head_size)
        self.all_rows, self.read_rows = Rows(step_tokens), Rows(step_tokens)
        self.tokens, self.read_indices = np.zeros(step_tokens, np.uint32), np.zeros(step_tokens, np.uint32)
        self.runs, self.run_count = np.zeros(3 * step_tokens, np.uint32), np.zeros(1, np.int64)
        self._places = np.zeros(2 * step_tokens, np.uint32)
        self._tables = memory.allocate(4 * step_tokens * -(-context // PAGE)).view(np.uint32)
        self._page_stride = page_bytes(spec, len(layers))
        self._pages = memory.allocate(layout.pages * self._page_stride)
        self._angles: dict[Rope, Floats] = {}
        self._angles_known = 0
        self.positions = np.zeros(step_tokens, np.uint32)
        self.picture_rows, self.picture_indices = Rows(step_tokens), np.zeros(step_tokens, np.uint32)
        self._sees = spec.pictures is not None and layers.start == 0
        self.pictures = np.zeros((step_tokens * self._sees, BLOCK * blocks_in(spec.width)), np.float32)

    def angles(self, rope: Rope) -> int:
        """The address of a table that `load` keeps filled."""
        if rope not in self._angles:
            table = memory.allocate(8 * (self._context + _ANGLE_ROWS) * len(rope.frequencies))
            self._angles[rope] = table.view(np.float32).reshape(-1, 2, len(rope.frequencies))
        return memory.address(self._angles[rope])

    def cache(self, layer: int) -> Cache[int]:
        offset = self._layers.index(layer) * self.heads.kv_heads * 2 * self.heads.key_bytes
        tables, places = memory.address(self._tables), memory.address(self._places)
        return Cache(memory.address(self._pages) + offset, self._page_stride, tables, places)

    def load(self, spans: Sequence[Span]) -> tuple[int, int]:
        """Fill the tables, and return the counts of all rows and of read rows.

        Kernels use raw addresses, so everything that becomes an index is checked here.
        """
        tokens, tables, places, runs = array("i"), array("i"), array("i"), array("i")
        run_length, furthest = tokens_per_task(self.heads), 0
        for span in spans:
            count, pages = len(span.tokens), check_span(span, self._context, PAGE)
            end = span.start + count
            for first in range(0, count, run_length):
                runs.extend((len(tokens) + first, min(run_length, count - first), end))
            for position in range(span.start, end):
                places.extend((position, len(tables)))
            tokens.extend(span.tokens)
            tables.extend(span.pages[:pages])
            furthest = max(furthest, end)
        read = rows_read(spans)
        self.all_rows.set(len(tokens))
        self.read_rows.set(len(read))
        # As unsigned numbers, negative ones are too large.
        for table, values, limit, name in (
            (self.tokens, tokens, self.spec.vocabulary, "token id"),
            (self._tables, tables, self._layout.pages, "page number"),
        ):
            table[: len(values)] = np.frombuffer(values, np.uint32)
            if table[: len(values)].max(initial=0) >= limit:
                raise ValueError(f"a {name} lies outside 0 to {limit - 1}")
        self._places[: len(places)], self.runs[: len(runs)], self.read_indices[: len(read)] = places, runs, read
        self.run_count[0] = len(runs) // 3
        while self._angles_known < furthest:
            start, self._angles_known = self._angles_known, self._angles_known + _ANGLE_ROWS
            for rope, angles in self._angles.items():
                angles[start : self._angles_known] = rope.table(start, self._angles_known)
        if not self.spec.causal:
            self.positions[: len(tokens)] = places[::2]
        if self._sees:
            self._load_pictures(spans)
        return len(tokens), len(read)

    def _load_pictures(self, spans: Sequence[Span]) -> None:
        count = 0
        for first, rows in image_rows(spans):
            self.picture_indices[count : count + len(rows)] = range(first, first + len(rows))
            self.pictures[count : count + len(rows), : self.spec.width] = rows
            count += len(rows)
        self.picture_rows.set(count)
