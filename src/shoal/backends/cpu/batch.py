"""A stage's KV pages and recurrent states, and the tables that tell its kernels about each step.

Recorded calls refer to all of these by address, so they never move. `Batch.load` overwrites the tables for each step.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from shoal.backends.common import memory
from shoal.backends.common.sizing import PAGE, Capacity, page_bytes
from shoal.backends.common.step_tables import (
    ENTRY_LENGTH,
    PageTables,
    StepLimits,
    StepTables,
    added_embeddings,
    image_rows,
    read_row_adapters,
    row_adapters,
)
from shoal.backends.contract import CacheGroup, CacheLayout, Span
from shoal.backends.cpu.kernels.attention_tasks import QueryChunks, query_families
from shoal.backends.cpu.kernels.experts import RoutingTables
from shoal.backends.cpu.kernels.kv_cache import HeadShape, KvCache
from shoal.backends.cpu.kernels.quantise import MAX_GROUP_ROWS, RowLayout
from shoal.backends.cpu.kernels.recurrent import StatePool
from shoal.backends.cpu.lora import AdapterTiles
from shoal.backends.cpu.program import RowCount
from shoal.backends.packing.formats import BLOCK, blocks_in
from shoal.checkpoints.blocks import Bytes, Floats
from shoal.models.parts import Heads, NgramTable, Rope
from shoal.models.spec import Model

_GROUPS = RowLayout._fields.index("groups")
_ROPE_CHUNK = 256  # the RoPE tables are filled on demand, this many positions at a time


class Batch:
    """The recorder asks it for the addresses of tables. Each step then fills in the tables that were asked for."""

    def __init__(
        self, model: Model, layers: range, capacity: Capacity, threads: int, target: "Batch | None" = None
    ) -> None:
        """With `target`, the model is a draft head whose layers read the KV pages of that stage, and write none."""
        if capacity.page_size != PAGE:
            raise ValueError(f"the cpu back end's pages hold {PAGE} tokens")
        layout = _borrowed_layout(model, target.layout) if target else None
        self._limits, self._threads = StepLimits(model, layers, capacity, layout), threads
        self.layout: CacheLayout = self._limits.layout
        self.spec, self.context, rows = model.spec, self._limits.context, capacity.step_tokens

        self.all_rows, self.read_rows = RowCount(rows), RowCount(rows)
        self.tokens, self.read_indices, self.position_rows = np.zeros((3, rows), np.int32)
        # `KvCache.row_info`, for all rows and for those that are read
        self._row_info = {each: np.zeros((rows, 2), np.int32) for each in (self.all_rows, self.read_rows)}
        self.expert_rows = cache(ExpertRows)  # layers of the same shape share one

        self.pools: dict[int, KvPool] = {
            i: KvPool(model, layers, capacity, self.layout.groups[i], target.pools[i] if target else None)
            for i in self._limits.groups
        }
        self.states = StateSlots(self.layout.state_slots, rows)
        # By the rows that have queries and whether pictures are bidirectional, and then by the heads and the window.
        self._query_chunks: dict[tuple[RowCount, bool], dict[tuple[HeadShape, int | None], QueryChunks]] = {}

        self._ropes_by_position: dict[Rope, Floats] = {}
        self._ropes_by_row: dict[tuple[Rope, bool], Floats] = {}  # True for the rows that are read
        self._rope_positions = 0  # how far the tables by position are filled

        self._ngrams: list[NgramLookup] = []
        self.adapters, self._adapter_tiles = 0, dict[RowCount, AdapterTiles]()
        self.added_embeddings = AddedEmbeddings(rows, self.spec.width)

        self._takes_images = self.spec.pictures is not None and layers.start == 0
        self.image_rows, self.image_indices = RowCount(rows), np.zeros(rows, np.int32)
        parts = 1 + self.spec.deep_layers, BLOCK * blocks_in(self.spec.width)
        self.images = np.zeros((rows if self._takes_images else 0, *parts), np.float32)

    def share_scratch(self, other: "Batch") -> None:
        """Use the memory of another stage of an encoder, which keeps no KV between steps. Call it before recording."""
        self._ropes_by_row = other._ropes_by_row
        for pool, others in zip(self.pools.values(), other.pools.values(), strict=False):
            if pool.pages.size == others.pages.size:
                pool.pages = others.pages

    def kv_cache(self, layer: int, rows: RowCount) -> KvCache[int]:
        """The pages that a layer reads, which may be another layer's."""
        return self.pools[self.layout.group_of(layer)].kv_cache(layer, memory.address(self._row_info[rows]))

    def rope_table(self, rope: Rope, rows: RowCount) -> int:
        """The address of a table of cosines and sines. It is indexed by position, or by row if the RoPE has axes."""
        if rope.axes:
            shape = self.all_rows.capacity, 2, len(rope.frequencies)
            key = rope, rows is self.read_rows
            return memory.address(self._ropes_by_row.setdefault(key, np.zeros(shape, np.float32)))
        if rope not in self._ropes_by_position:
            table = memory.allocate(8 * (self._limits.context + _ROPE_CHUNK) * len(rope.frequencies))
            self._ropes_by_position[rope] = table.view(np.float32).reshape(-1, 2, len(rope.frequencies))
        return memory.address(self._ropes_by_position[rope])

    def query_chunks(self, heads: Heads, rows: RowCount) -> QueryChunks:
        shape, tables = HeadShape.of(heads), self._query_chunks.setdefault((rows, heads.bidirectional_pictures), {})
        if (shape, heads.window) not in tables:
            tables[shape, heads.window] = QueryChunks(shape, rows.capacity, self._threads, heads.window)
        return tables[shape, heads.window]

    def ngram_lookup(self, ngrams: NgramTable) -> "NgramLookup":
        self._ngrams.append(NgramLookup(ngrams, self.states, self.all_rows.capacity))
        return self._ngrams[-1]

    def adapter_tiles(self, rows: RowCount) -> AdapterTiles:
        return self._adapter_tiles.setdefault(rows, AdapterTiles(rows.capacity))

    def entry_parts(self, pool: int, index: int) -> list[Bytes]:
        """The memory of one KV page or state slot, numbered as in `CacheEntry`."""
        if pool == len(self.layout.groups):
            return self.states.parts(index)
        return [self.pools[pool].pages.entry(index)] if pool in self.pools else []

    def load(self, spans: Sequence[Span], hidden: Floats | None = None) -> StepTables:
        """Check a step, and fill in the tables for it."""
        step = StepTables(spans, hidden, self._limits)
        rows = step.rows
        self.all_rows.set(rows)
        self.read_rows.set(len(step.read))
        self.tokens[:rows] = step.tokens
        self.read_indices[: len(step.read)] = step.read
        info = self._row_info[self.all_rows]
        info[:rows, 0], info[:rows, 1] = step.positions, step.row_tables
        self._row_info[self.read_rows][: len(step.read)] = info[self.read_indices[: len(step.read)]]
        for group, pool in self.pools.items():
            pool.load(step.page_tables(group))
        self.states.load(step)
        for lookup in self._ngrams:
            lookup.load(step)
        self._load_queries(spans)
        self._load_ropes(step)
        if self.adapters:
            self.added_embeddings.load(spans)
            self.load_adapters(self.all_rows, row_adapters(spans))
            self.load_adapters(self.read_rows, read_row_adapters(spans))
        if not self.spec.causal:
            self.position_rows[:rows] = step.position_rows()
        if self._takes_images:
            self._load_images(spans)
        return step

    def load_adapters(self, rows: RowCount, adapters: Sequence[int | None]) -> None:
        if tiles := self._adapter_tiles.get(rows):
            tiles.load(adapters, self.adapters)

    def _load_queries(self, spans: Sequence[Span]) -> None:
        for (rows, bidirectional), tables in self._query_chunks.items():
            if rows is self.all_rows:
                counts = [len(span.tokens) for span in spans]
            else:
                counts = [span.readout.rows if span.readout else 0 for span in spans]
            families = query_families(spans, counts, causal=self.spec.causal, bidirectional_images=bidirectional)
            for chunks in tables.values():
                chunks.load(families)

    def _load_ropes(self, step: StepTables) -> None:
        while self._rope_positions < step.longest:
            start, self._rope_positions = self._rope_positions, self._rope_positions + _ROPE_CHUNK
            for rope, table in self._ropes_by_position.items():
                table[start : self._rope_positions] = rope.table(start, self._rope_positions)
        for (rope, is_read), table in self._ropes_by_row.items():
            rotations = step.rotations(rope)[step.read if is_read else slice(None)]
            table[: len(rotations)] = rotations

    def _load_images(self, spans: Sequence[Span]) -> None:
        count = 0
        for first, rows in image_rows(spans):
            self.image_indices[count : count + len(rows)] = range(first, first + len(rows))
            self.images[count : count + len(rows), :, : self.spec.width] = rows.reshape(len(rows), -1, self.spec.width)
            count += len(rows)
        self.image_rows.set(count)


def _borrowed_layout(model: Model, layout: CacheLayout) -> CacheLayout:
    """A target's cache groups, each with the draft head's layers that read it, and their window."""
    groups = []
    for group in layout.groups:
        readers = {i: h for i, layer in enumerate(model.layers) if (h := layer.heads) and h.kv_layer in group.layers}
        window = max(heads.window or 0 for heads in readers.values()) if readers and group.window else group.window
        groups.append(replace(group, layers=tuple(readers), window=window))
    return CacheLayout(layout.page_size, tuple(groups))


class AddedEmbeddings:
    """The `added_embeddings` of a step's spans, and the rows that they go to."""

    def __init__(self, capacity: int, width: int) -> None:
        self.count, self.indices = RowCount(capacity), np.zeros(capacity, np.int32)
        self.rows = memory.allocate(4 * capacity * BLOCK * blocks_in(width)).view(np.float32).reshape(capacity, -1)

    def load(self, spans: Sequence[Span]) -> None:
        count = 0
        for first, rows in added_embeddings(spans):
            self.indices[count : count + len(rows)] = range(first, first + len(rows))
            self.rows[count : count + len(rows), : rows.shape[1]] = rows
            count += len(rows)
        self.count.set(count)


class ExpertRows(RowCount):
    """A row for each chosen expert of each token, sorted by expert. A kernel sets the count and fills the tables."""

    def __init__(self, tokens: RowCount, experts: int, active: int) -> None:
        super().__init__(tokens.capacity * active)
        self.tokens = tokens
        sizes = [self.capacity] * 3 + [3 * (experts + self.capacity // MAX_GROUP_ROWS), 2 * self.capacity]
        self._arrays = [np.zeros(size, np.uint32) for size in sizes]
        chosen, weights, rows, group_table, row_table = map(memory.address, self._arrays)
        self._fields[:] = RowLayout(0, 0, MAX_GROUP_ROWS, group_table, row_table)
        self.routing = RoutingTables(chosen, weights, rows, tokens.rows_address, self.layout_address)
        self._groups = self._arrays[3].view(np.int32).reshape(-1, 3)

    @property
    def groups(self) -> NDArray[np.int32]:
        """Each group's first row, its row count and its expert. Setting them limits a matmul to those groups."""
        return self._groups[: self._fields[_GROUPS]]

    @groups.setter
    def groups(self, groups: NDArray[np.int32]) -> None:
        self._groups[: len(groups)], self._fields[_GROUPS] = groups, len(groups)


class KvPool:
    """The KV pages of one cache group, and the step's page tables.

    A page holds its tokens' KV for each of the group's layers in this stage, one layer after another.
    """

    def __init__(
        self, model: Model, layers: range, capacity: Capacity, group: CacheGroup, target: "KvPool | None" = None
    ) -> None:
        """With `target`, it has that pool's pages, and page tables of its own."""
        self._page_stride: int = target._page_stride if target else page_bytes(model, group.layers, layers)
        self.pages: memory.EntryPool = target.pages if target else memory.EntryPool(group.pages, self._page_stride)
        self._tables = memory.allocate(4 * capacity.step_tokens * -(-capacity.context // PAGE)).view(np.int32)
        self._offsets: dict[int, int] = {}  # within a page, by layer
        self._stored: dict[tuple[object, ...], int] = {}  # the offsets of the layers that store KV, by layer and shape
        offset, readable = 0, target._stored if target else self._stored
        for layer in group.layers:
            if layer not in layers or not (heads := model.layers[layer].heads):
                continue
            shape = heads.kv_count, heads.size, heads.latent_size, heads.kv_type
            if heads.kv_layer is None:
                # An encoder needs a layer's KV only during that layer, so all use one place, which stays in the cache.
                self._offsets[layer] = self._stored[layer, *shape] = offset if model.spec.causal else 0
                offset += PAGE * heads.kv_bytes
            elif (heads.kv_layer, *shape) in readable:
                self._offsets[layer] = readable[heads.kv_layer, *shape]
            else:
                raise ValueError(
                    f"layer {layer} reads layer {heads.kv_layer}'s KV, so both need the same stage, window and shape"
                )

    def kv_cache(self, layer: int, row_info: int) -> KvCache[int]:
        base = self.pages.address + self._offsets[layer]
        return KvCache(base, self._page_stride, memory.address(self._tables), row_info)

    def load(self, tables: PageTables) -> None:
        self.pages.commit(tables.pages_used)
        self._tables[: len(tables.pages)] = tables.pages


class StateSlots:
    """A stage's recurrent states, and the table of the slots that each of a step's spans uses."""

    def __init__(self, slots: int, max_spans: int) -> None:
        self._slots = slots
        self._table, self._span_count = np.zeros((max_spans, ENTRY_LENGTH), np.int32), np.zeros(1, np.int64)
        self.span_count_address = memory.address(self._span_count)
        self._pools: list[memory.EntryPool] = []

    def reserve(self, size: int) -> StatePool[int]:
        """Add `size` bytes to each slot, for one operator of one layer."""
        return StatePool(self.new_pool(size).address, size, memory.address(self._table))

    def new_pool(self, size: int) -> memory.EntryPool:
        self._pools.append(memory.EntryPool(self._slots, size))
        return self._pools[-1]

    def parts(self, slot: int) -> list[Bytes]:
        """A slot's memory, for each operator."""
        return [pool.entry(slot) for pool in self._pools]

    def load(self, step: StepTables) -> None:
        if not self._pools:
            return
        used = step.slots_used()
        for pool in self._pools:
            pool.commit(used)
        self._table[: len(step.spans)], self._span_count[0] = step.state_runs(), len(step.spans)


class NgramLookup:
    """The rows of an n-gram table that a step reads. Each sequence's last tokens are part of its recurrent state."""

    def __init__(self, ngrams: NgramTable, states: StateSlots, tokens: int) -> None:
        self._ngrams, self._histories = ngrams, states.new_pool(4 * ngrams.history)
        self.count = RowCount(tokens * len(ngrams.sizes))
        self.indices = np.zeros(self.count.capacity, np.int32)  # as [token][head]

    def load(self, step: StepTables) -> None:
        ngrams, size = self._ngrams, self._ngrams.history
        histories = self._histories.first(step.slots_used()).view(np.int32).reshape(-1, size)
        tokens, places, saved = list[int](), list[int](), dict[int, list[int]]()
        for span in step.spans:
            assert span.state
            first, source = len(tokens), span.state.source
            tokens += [ngrams.boundary] * size if source is None else histories[source].tolist()
            tokens += span.tokens
            places += range(first + size, len(tokens))
            saved |= {slot: tokens[first + count : first + count + size] for count, slot in span.state.saves}
        for slot, history in saved.items():
            histories[slot] = history
        rows = ngrams.rows(np.array(tokens, np.int64)[np.array(places)[:, None] - np.arange(size + 1)])
        self.count.set(rows.size)
        self.indices[: rows.size] = rows.ravel()
