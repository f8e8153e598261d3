"""How a model's spare memory is divided among KV pages and recurrent states."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.backends.contract import SEGMENT, WINDOW_LOOKAHEAD, CacheGroup, CacheLayout, OnDisk
from shoal.models.spec import Model

PAGE = 16  # tokens
WORKING_BYTES = 200 << 20  # activations, logits and the tokenizer

_MIN_CONTEXT = 1024  # a default context shrinks to fit the memory, but not below this
_SLOTS_PER_SEQUENCE = 2  # its live state, and a snapshot


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def window_tokens(window: int) -> int:
    """The most positions that a sliding window's pages cover. Pages are freed only in whole segments."""
    return -(-window // SEGMENT) * SEGMENT + SEGMENT


def _lookahead(model: Model) -> int:
    """`CacheGroup.lookahead`. It must hold a whole image that starts anywhere in the largest page, of 32 tokens."""
    return max(WINDOW_LOOKAHEAD, (-(-model.spec.unsplit_tokens // 32) + 1) * 32)


@dataclass(frozen=True)
class Capacity:
    """What a stage must hold. No step may exceed `step_tokens`, and no sequence `context`."""

    pages: int  # of `PAGE` tokens, for the layers that keep every position
    context: int
    step_tokens: int
    page_size: int = PAGE  # of the pages in spans: the largest size that any stage of the pipeline needs
    sequences: int = 1  # how many sequences' sliding windows and recurrent states fit, running or cached
    window_limit: int = 1 << 30  # a layer whose window is at least this large keeps every position; with 0, all do
    on_disk: OnDisk | None = None

    def layout(self, model: Model) -> CacheLayout:
        pages = -(-self.pages * PAGE // self.page_size)
        groups, lookahead = [], _lookahead(model)
        for window, layers in _layers_by_window(model, self.window_limit).items():
            own = self.sequences * (window_tokens(window) + lookahead) // self.page_size if window else pages
            groups.append(CacheGroup(tuple(layers), window, min(own, pages), lookahead))
        is_recurrent = any(layer.state_size for layer in model.layers)
        return CacheLayout(self.page_size, tuple(groups), _SLOTS_PER_SEQUENCE * self.sequences if is_recurrent else 0)


def _layers_by_window(model: Model, limit: int) -> dict[int | None, list[int]]:
    groups: dict[int | None, list[int]] = {None: []}
    for index, layer in enumerate(model.layers):
        if layer.heads:
            window = layer.heads.window if model.spec.causal else None  # an encoder's span is its whole sequence
            groups.setdefault(window if window and window < limit else None, []).append(index)
    return groups


def page_bytes(model: Model, group_layers: Sequence[int], layers: range) -> int:
    """The size of a page of `PAGE` tokens on the CPU back end, for those of a cache group's layers that a stage has."""
    size = PAGE * sum(heads.kv_bytes for i in group_layers if i in layers and (heads := model.layers[i].heads))
    # Round up to an odd multiple of 4 KB. Otherwise one head's pages would all compete for the same few cache sets.
    return (-(-size // 4096) | 1) * 4096 if size else 0


def state_bytes(model: Model, layers: range) -> int:
    """The size of one slot of recurrent state, for a stage's layers."""
    return 4 * sum(model.layers[index].state_size for index in layers)


def pool_sizes(model: Model, capacity: Capacity, kv_scale: int) -> tuple[tuple[int, int], ...]:
    """(entries, bytes of each) for each cache group of a whole model, and then for its states."""
    layout, layers = capacity.layout(model), range(model.spec.layers)
    scale = kv_scale * layout.page_size // PAGE
    groups = [(group.pages, scale * page_bytes(model, group.layers, layers)) for group in layout.groups]
    return *groups, (layout.state_slots, state_bytes(model, layers))


@dataclass(frozen=True)
class CacheCost:
    """The bytes that a stage needs for each of `Capacity.pages`, and at most for each of `Capacity.sequences`."""

    page: int
    sequence: int

    def total(self, pages: int, sequences: int) -> int:
        return pages * self.page + sequences * self.sequence


@dataclass(frozen=True)
class Sizing:
    """The user's settings for the KV cache. Those that are None are fitted to the free memory."""

    model_context: int  # the context that the model was trained on
    ctx_size: int | None
    kv_tokens: int | None
    parallel: int
    step_tokens: int
    draft_bytes: int = 0  # the memory that a cluster's head must leave for a draft model
    may_use_disk: bool = False  # whether a cluster may leave experts on its nodes' disks

    @property
    def max_context(self) -> int:
        return self.ctx_size or min(self.model_context, self.kv_tokens or self.model_context)

    @property
    def least_tokens(self) -> int:
        return self.kv_tokens or self.ctx_size or min(self.model_context, _MIN_CONTEXT)

    @property
    def least_pages(self) -> int:
        return pages_for(self.least_tokens)

    @property
    def wanted_pages(self) -> int:
        """How many pages must fit in the spare memory for `fit` to give the whole context."""
        return self.least_pages if self.kv_tokens or self.ctx_size else 2 * pages_for(self.model_context)

    def cost(self, model: Model, layers: range, *, kv_scale: int = 1, frees_windows: bool = True) -> CacheCost:
        """The cost of a stage's cache. `kv_scale` and `frees_windows` come from the back end's `Requirements`."""
        groups = _layers_by_window(model, self.max_context if frees_windows else 0)
        page = {window: kv_scale * page_bytes(model, members, layers) for window, members in groups.items()}
        windows = sum(size * pages_for(window_tokens(each) + _lookahead(model)) for each, size in page.items() if each)
        return CacheCost(page[None], windows + _SLOTS_PER_SEQUENCE * state_bytes(model, layers))

    def fit(
        self, stages: Sequence[tuple[CacheCost, int]], *, page_size: int = PAGE, frees_windows: bool = True
    ) -> Capacity:
        """The capacity that fits every stage. Each is given with its spare bytes, enough for `least_pages` at least."""
        spare = min(((free - cost.sequence) // cost.page for cost, free in stages if cost.page), default=1 << 24)
        if self.kv_tokens:
            pages, context = self.least_pages, self.max_context
        else:
            context = self.ctx_size or min(self.model_context, max(self.least_pages, spare // 2) * PAGE)
            one_request = pages_for(context)
            # Cached prefixes eventually fill a pool of any size, so the pool takes only a quarter of the spare memory.
            pages = max(one_request, min(self.parallel * (one_request + 1), spare // 4))
        # Windows and states take at most another quarter, and no more than lets each running request leave one cached.
        affordable = [
            min(free // 4, free - pages * cost.page) // cost.sequence for cost, free in stages if cost.sequence
        ]
        sequences = max(1, min([2 * self.parallel + 4, *affordable]))
        window_limit = self.max_context if frees_windows else 0
        return Capacity(pages, context, self.step_tokens, page_size, sequences, window_limit)
