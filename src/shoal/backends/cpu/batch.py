"""A step's spans as the tables that kernels read, and the KV pages that those tables point to."""

from array import array
from collections.abc import Sequence

import numpy as np

from shoal.backends.common.sizing import PAGE, page_bytes
from shoal.backends.contract import CacheLayout, Span, check_span, image_rows, rows_read
from shoal.backends.cpu import memory
from shoal.backends.cpu.formats import BLOCK, blocks_in
from shoal.backends.cpu.kernels.attention import tokens_per_task
from shoal.backends.cpu.kernels.experts import Routing
from shoal.backends.cpu.kernels.gemm.quantise import MAX_GROUP_ROWS, RowLayout, row_layout
from shoal.backends.cpu.kernels.kv_cache import HeadShape, KvCache
from shoal.checkpoints.blocks import Floats
from shoal.models.primitives import Rope
from shoal.models.spec import ModelSpec

_ROPE_CHUNK = 256  # the RoPE tables are filled on demand, this many positions at a time


class RowCount:
    """A row count that changes with each step, where kernels can read it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._fields = np.zeros(len(RowLayout._fields), np.int64)
        self.layout_address = self.rows_address = memory.address(self._fields)
        self.groups_address = self.layout_address + 8 * RowLayout._fields.index("groups")

    def set(self, rows: int) -> None:
        if rows > self.capacity:
            raise ValueError(f"a step has {rows} rows, and this stage holds {self.capacity}")
        self._fields[:] = row_layout(rows)


class ExpertRows(RowCount):
    """A row for each chosen expert of each token, sorted by expert. A kernel sets the count and fills the tables."""

    def __init__(self, tokens: RowCount, experts: int, active: int) -> None:
        super().__init__(tokens.capacity * active)
        sizes = [self.capacity] * 3 + [3 * (experts + self.capacity // MAX_GROUP_ROWS), 2 * self.capacity]
        self._arrays = [np.zeros(size, np.uint32) for size in sizes]
        chosen, weights, rows, group_table, row_table = map(memory.address, self._arrays)
        self._fields[:] = RowLayout(0, 0, MAX_GROUP_ROWS, group_table, row_table)
        self.routing = Routing(chosen, weights, rows, tokens.rows_address, self.layout_address)


class Batch:
    """The inputs of a step, at fixed addresses, so that recorded calls can refer to them."""

    def __init__(self, spec: ModelSpec, layers: range, layout: CacheLayout, step_tokens: int, context: int) -> None:
        self.spec, self._layers, self._layout = spec, layers, layout
        self._context = context if spec.causal else min(context, spec.context)  # an encoder has a table of positions
        self.heads = HeadShape(spec.kv_heads, spec.heads // spec.kv_heads, spec.head_size)
        self.all_rows, self.read_rows = RowCount(step_tokens), RowCount(step_tokens)
        self.tokens, self.read_indices = np.zeros(step_tokens, np.uint32), np.zeros(step_tokens, np.uint32)
        self.chunks, self.chunk_count = np.zeros(3 * step_tokens, np.uint32), np.zeros(1, np.int64)
        self._row_info = np.zeros(2 * step_tokens, np.uint32)
        self._page_tables = memory.allocate(4 * step_tokens * -(-context // PAGE)).view(np.uint32)
        self._page_stride = page_bytes(spec, len(layers))
        self._pages = memory.allocate(layout.pages * self._page_stride)
        self._rope_tables: dict[Rope, Floats] = {}
        self._rope_positions = 0
        self.positions = np.zeros(step_tokens, np.uint32)
        self.picture_rows, self.picture_indices = RowCount(step_tokens), np.zeros(step_tokens, np.uint32)
        self._takes_pictures = spec.pictures is not None and layers.start == 0
        self.pictures = np.zeros((step_tokens * self._takes_pictures, BLOCK * blocks_in(spec.width)), np.float32)

    def rope_table(self, rope: Rope) -> int:
        """The address of a table of cosines and sines, which `load` fills as far as a step's positions reach."""
        if rope not in self._rope_tables:
            table = memory.allocate(8 * (self._context + _ROPE_CHUNK) * len(rope.frequencies))
            self._rope_tables[rope] = table.view(np.float32).reshape(-1, 2, len(rope.frequencies))
        return memory.address(self._rope_tables[rope])

    def cache(self, layer: int) -> KvCache[int]:
        offset = self._layers.index(layer) * self.heads.kv_heads * 2 * self.heads.key_bytes
        page_tables, row_info = memory.address(self._page_tables), memory.address(self._row_info)
        return KvCache(memory.address(self._pages) + offset, self._page_stride, page_tables, row_info)

    def load(self, spans: Sequence[Span]) -> tuple[int, int]:
        """Fill the tables, and return the counts of all rows and of the rows that readouts read.

        Kernels use raw addresses, so everything that becomes an index is checked here.
        """
        tokens, page_tables, row_info, chunks = array("i"), array("i"), array("i"), array("i")
        chunk_tokens, longest = tokens_per_task(self.heads), 0
        for span in spans:
            count, pages = len(span.tokens), check_span(span, self._context, PAGE)
            end = span.start + count
            for first in range(0, count, chunk_tokens):
                chunks.extend((len(tokens) + first, min(chunk_tokens, count - first), end))
            for position in range(span.start, end):
                row_info.extend((position, len(page_tables)))
            tokens.extend(span.tokens)
            page_tables.extend(span.pages[:pages])
            longest = max(longest, end)
        read = rows_read(spans)
        self.all_rows.set(len(tokens))
        self.read_rows.set(len(read))
        # As unsigned numbers, negative ones are too large.
        for table, values, limit, name in (
            (self.tokens, tokens, self.spec.vocabulary, "token id"),
            (self._page_tables, page_tables, self._layout.pages, "page number"),
        ):
            table[: len(values)] = np.frombuffer(values, np.uint32)
            if table[: len(values)].max(initial=0) >= limit:
                raise ValueError(f"a {name} lies outside 0 to {limit - 1}")
        self._row_info[: len(row_info)] = row_info
        self.read_indices[: len(read)] = read
        self.chunks[: len(chunks)] = chunks
        self.chunk_count[0] = len(chunks) // 3
        while self._rope_positions < longest:
            start, self._rope_positions = self._rope_positions, self._rope_positions + _ROPE_CHUNK
            for rope, angles in self._rope_tables.items():
                angles[start : self._rope_positions] = rope.table(start, self._rope_positions)
        if not self.spec.causal:
            self.positions[: len(tokens)] = row_info[::2]
        if self._takes_pictures:
            self._load_pictures(spans)
        return len(tokens), len(read)

    def _load_pictures(self, spans: Sequence[Span]) -> None:
        count = 0
        for first, rows in image_rows(spans):
            self.picture_indices[count : count + len(rows)] = range(first, first + len(rows))
            self.pictures[count : count + len(rows), : self.spec.width] = rows
            count += len(rows)
        self.picture_rows.set(count)
