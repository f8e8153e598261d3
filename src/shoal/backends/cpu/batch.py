"""A step's spans as the tables that kernels read."""

from array import array
from collections.abc import Sequence
from functools import cache

import numpy as np

from shoal.backends.common.sizing import PAGE, Capacity
from shoal.backends.contract import (
    Span,
    check_span,
    image_rows,
    position_rows,
    rope_coordinates,
    row_adapters,
    rows_read,
)
from shoal.backends.cpu import memory
from shoal.backends.cpu.adapter_tiles import AdapterTiles
from shoal.backends.cpu.formats import BLOCK, blocks_in
from shoal.backends.cpu.kernels.attention_tasks import QueryChunks
from shoal.backends.cpu.kernels.experts import RoutingTables
from shoal.backends.cpu.kernels.kv_cache import HeadShape, KvCache
from shoal.backends.cpu.kernels.quantise import MAX_GROUP_ROWS, RowLayout, row_layout
from shoal.backends.cpu.kv_pool import KvPool
from shoal.backends.cpu.state_slots import StateSlots
from shoal.checkpoints.blocks import Floats
from shoal.models.primitives import Rope
from shoal.models.spec import Model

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
        self.routing = RoutingTables(chosen, weights, rows, tokens.rows_address, self.layout_address)


class Batch:
    """The inputs of a step, at fixed addresses, so that recorded calls can refer to them."""

    def __init__(self, model: Model, layers: range, capacity: Capacity, threads: int) -> None:
        if capacity.page_size != PAGE:
            raise ValueError(f"the cpu back end's pages hold {PAGE} tokens")
        spec, step_tokens, context = model.spec, capacity.step_tokens, capacity.context
        self.spec, self.layout, self._threads = spec, capacity.layout(model), threads
        self._context = context if spec.causal else min(context, spec.context)  # an encoder has a table of positions
        self.all_rows, self.read_rows = RowCount(step_tokens), RowCount(step_tokens)
        self.expert_rows = cache(ExpertRows)  # layers that are alike share one
        self.tokens, self.read_indices = np.zeros(step_tokens, np.uint32), np.zeros(step_tokens, np.uint32)
        self._row_info = np.zeros(2 * step_tokens, np.uint32)
        self._query_chunks: dict[tuple[HeadShape, int | None, bool], QueryChunks] = {}
        self.pools = {
            index: KvPool(model, layers, capacity, group, index)
            for index, group in enumerate(self.layout.groups)
            if any(layer in layers for layer in group.layers)
        }
        self.states = StateSlots(self.layout.state_slots, step_tokens)
        self._rope_tables: dict[Rope, Floats] = {}
        self._row_ropes: dict[Rope, Floats] = {}
        self._rope_positions = 0
        self._adapters, self._adapter_tiles = len(model.adapters), dict[RowCount, AdapterTiles]()
        self.positions = np.zeros(step_tokens, np.uint32)
        self.picture_rows, self.picture_indices = RowCount(step_tokens), np.zeros(step_tokens, np.uint32)
        self._takes_pictures = spec.pictures is not None and layers.start == 0
        self.pictures = np.zeros((step_tokens * self._takes_pictures, BLOCK * blocks_in(spec.width)), np.float32)

    def share_scratch(self, other: "Batch") -> None:
        """Before recording, take the memory of another stage of an encoder, whose KV is dead once a step ends."""
        self._row_ropes = other._row_ropes
        for pool, others in zip(self.pools.values(), other.pools.values(), strict=False):
            if pool.pages.size == others.pages.size:
                pool.pages = others.pages

    def rope_table(self, rope: Rope) -> int:
        """The address of a table of cosines and sines, which `load` fills as far as a step's positions reach.

        A RoPE with axes has an entry for each of the step's rows instead.
        """
        if rope.axes:
            shape = self.all_rows.capacity, 2, len(rope.frequencies)
            return memory.address(self._row_ropes.setdefault(rope, np.zeros(shape, np.float32)))
        if rope not in self._rope_tables:
            table = memory.allocate(8 * (self._context + _ROPE_CHUNK) * len(rope.frequencies))
            self._rope_tables[rope] = table.view(np.float32).reshape(-1, 2, len(rope.frequencies))
        return memory.address(self._rope_tables[rope])

    def query_chunks(self, heads: HeadShape, window: int | None, *, bidirectional_images: bool) -> QueryChunks:
        if (key := (heads, window, bidirectional_images)) not in self._query_chunks:
            self._query_chunks[key] = QueryChunks(
                heads,
                self.all_rows.capacity,
                self._threads,
                window=window,
                causal=self.spec.causal,
                bidirectional_images=bidirectional_images,
            )
        return self._query_chunks[key]

    def adapter_tiles(self, rows: RowCount) -> AdapterTiles:
        return self._adapter_tiles.setdefault(rows, AdapterTiles(rows.capacity, self._adapters))

    def load_adapters(self, rows: RowCount, adapters: Sequence[int | None]) -> None:
        if tiles := self._adapter_tiles.get(rows):
            tiles.load(adapters)

    def cache(self, layer: int) -> KvCache[int]:
        """The pages that a layer reads, which may be another's."""
        return self.pools[self.layout.group_of(layer)].cache(layer, memory.address(self._row_info))

    def load(self, spans: Sequence[Span]) -> tuple[int, int]:
        """Fill the tables, and return the counts of all rows and of the rows that readouts read.

        Kernels use raw addresses, so everything that becomes an index is checked here.
        """
        table_lengths = [check_span(span, self._context, self.layout) for span in spans]
        tokens, row_info, table_start, longest = array("i"), array("i"), 0, 0
        for span, length in zip(spans, table_lengths, strict=True):
            end = span.start + len(span.tokens)
            for position in range(span.start, end):
                row_info.extend((position, table_start))
            tokens.extend(span.tokens)
            table_start, longest = table_start + length, max(longest, end)
        read = rows_read(spans)
        self.all_rows.set(len(tokens))
        self.read_rows.set(len(read))
        ids = np.frombuffer(tokens, np.uint32)  # as unsigned numbers, negative ones are too large
        if ids.max(initial=0) >= self.spec.vocabulary:
            raise ValueError(f"a token id lies outside 0 to {self.spec.vocabulary - 1}")
        self.tokens[: len(ids)] = ids
        self._row_info[: len(row_info)] = row_info
        self.read_indices[: len(read)] = read
        for pool in self.pools.values():
            pool.load(spans, table_lengths)
        self.states.load(spans)
        if self._adapters:
            self.load_adapters(self.all_rows, row_adapters(spans))
            self.load_adapters(self.read_rows, row_adapters(spans, read_only=True))
        for chunks in self._query_chunks.values():
            chunks.load(spans, len(tokens))
        while self._rope_positions < longest:
            start, self._rope_positions = self._rope_positions, self._rope_positions + _ROPE_CHUNK
            for rope, angles in self._rope_tables.items():
                angles[start : self._rope_positions] = rope.table(start, self._rope_positions)
        for rope, angles in self._row_ropes.items():
            angles[: len(tokens)] = rope.at(rope_coordinates(spans))
        if not self.spec.causal:
            self.positions[: len(tokens)] = position_rows(spans, self.spec)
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
