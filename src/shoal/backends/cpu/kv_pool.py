"""The KV pages of one cache group, and the page tables that a step reads them through."""

from array import array
from collections.abc import Sequence

import numpy as np

from shoal.backends.common.sizing import PAGE, Capacity, page_bytes
from shoal.backends.contract import CacheGroup, Span
from shoal.backends.cpu import memory
from shoal.backends.cpu.kernels.kv_cache import KvCache
from shoal.models.spec import Model


class KvPool:
    """A page holds its tokens' KV for each of the group's layers that lie in the stage, one layer after another."""

    def __init__(self, model: Model, layers: range, capacity: Capacity, group: CacheGroup, index: int) -> None:
        self._group, self._index = group, index
        self._page_stride = page_bytes(model, group.layers, layers)
        self.pages = memory.Pool(group.pages, self._page_stride)
        self._tables = memory.allocate(4 * capacity.step_tokens * -(-capacity.context // PAGE)).view(np.uint32)
        self._offsets: dict[int, int] = {}  # within a page, by layer
        offset = 0
        stored: set[tuple[int | None, int, int, int | None]] = set()
        for layer in group.layers:
            if layer not in layers or not (heads := model.layers[layer].heads):
                continue
            shape = heads.kv_count, heads.size, heads.latent_size
            if heads.kv_layer is None:
                self._offsets[layer], offset = offset, offset + PAGE * heads.kv_bytes
                stored.add((layer, *shape))
            elif (heads.kv_layer, *shape) in stored:
                self._offsets[layer] = self._offsets[heads.kv_layer]
            else:
                raise ValueError(
                    f"layer {layer} reads layer {heads.kv_layer}'s KV, so needs its stage, window and shape"
                )

    def cache(self, layer: int, row_info: int) -> KvCache[int]:
        base = self.pages.address + self._offsets[layer]
        return KvCache(base, self._page_stride, memory.address(self._tables), row_info)

    def load(self, spans: Sequence[Span], lengths: Sequence[int]) -> None:
        """Write `lengths` entries of each span's table, end to end. No kernel reads those before a window."""
        entries = array("i")
        for span, length in zip(spans, lengths, strict=True):
            first = self._group.first_page(span.start, PAGE)
            entries.frombytes(bytes(4 * first))
            entries.extend(span.pages[self._index][first:length])
        numbers = np.frombuffer(entries, np.uint32)  # as unsigned numbers, negative ones are too large
        if (highest := int(numbers.max(initial=0))) >= self._group.pages:
            raise ValueError(f"a page number lies outside 0 to {self._group.pages - 1}")
        self.pages.commit(highest + 1)
        self._tables[: len(numbers)] = numbers
