"""How a model's spare memory is divided among KV pages and recurrent states."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.backends.contract import SEGMENT, WINDOW_LOOKAHEAD, CacheGroup, CacheLayout
from shoal.models.mixers import state_size
from shoal.models.spec import Model

PAGE = 16  # tokens
WORKING_BYTES = 200 << 20  # activations, logits and the tokenizer

_MIN_CONTEXT = 1024  # a default context shrinks to fit the memory, but not below this
_SLOTS_PER_SEQUENCE = 2  # its own state, and a snapshot


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def window_tokens(window: int) -> int:
    """The most positions that a window's pages cover, since they are freed in whole segments."""
    return -(-window // SEGMENT) * SEGMENT + SEGMENT


def _lookahead(model: Model) -> int:
    """Enough for a whole picture that starts anywhere in the largest page, which has 32 tokens."""
    return max(WINDOW_LOOKAHEAD, (-(-model.spec.unsplit_tokens // 32) + 1) * 32)


@dataclass(frozen=True)
class Capacity:
    """What a stage must hold. No step may exceed `step_tokens`, and no sequence `context`."""

    pages: int  # of `PAGE` tokens, for the layers that keep every position
    context: int
    step_tokens: int
    page_size: int = PAGE  # of the pages that spans name, which is the largest that a stage of the pipeline needs
    sequences: int = 1  # whose whole windows and recurrent states fit, running or cached
    window_limit: int = 1 << 30  # layers with a window this large keep every position; 0 if a stage needs all to

    def layout(self, model: Model) -> CacheLayout:
        pages = -(-self.pages * PAGE // self.page_size)
        groups, lookahead = [], _lookahead(model)
        for window, layers in _layers_by_window(model, self.window_limit).items():
            own = self.sequences * (window_tokens(window) + lookahead) // self.page_size if window else pages
            groups.append(CacheGroup(tuple(layers), window, min(own, pages), lookahead))
        is_recurrent = any(state_size(layer.mixer) for layer in model.layers)
        return CacheLayout(self.page_size, tuple(groups), _SLOTS_PER_SEQUENCE * self.sequences * is_recurrent)


def _layers_by_window(model: Model, limit: int) -> dict[int | None, list[int]]:
    groups: dict[int | None, list[int]] = {None: []}
    for index, layer in enumerate(model.layers):
        if layer.heads:
            window = layer.heads.window if model.spec.causal else None  # an encoder's span is its whole sequence
            groups.setdefault(window if window and window < limit else None, []).append(index)
    return groups


def page_bytes(model: Model, group_layers: Sequence[int], layers: range) -> int:
    """One page of `PAGE` tokens on the CPU back end, for those of a cache group's layers that lie in a stage."""
    size = PAGE * sum(heads.kv_bytes for i in group_layers if i in layers and (heads := model.layers[i].heads))
    # An odd number of 4 KB, or one head's pages would all compete for the same few cache sets.
    return size and (-(-size // 4096) | 1) * 4096


def state_bytes(model: Model, layers: range) -> int:
    """One slot, for the layers of a stage."""
    return 4 * sum(state_size(model.layers[index].mixer) for index in layers)


def pool_sizes(model: Model, capacity: Capacity, kv_scale: int) -> tuple[tuple[int, int], ...]:
    """(entries, bytes of each) for each cache group of a whole model, and then for its states."""
    layout, layers = capacity.layout(model), range(model.spec.layers)
    scale = kv_scale * layout.page_size // PAGE
    groups = [(group.pages, scale * page_bytes(model, group.layers, layers)) for group in layout.groups]
    return *groups, (layout.state_slots, state_bytes(model, layers))


@dataclass(frozen=True)
class CacheCost:
    """The bytes that a stage needs for each of a `Capacity`'s pages, and at most for each of its sequences."""

    page: int
    sequence: int

    def total(self, pages: int, sequences: int) -> int:
        return pages * self.page + sequences * self.sequence


@dataclass(frozen=True)
class Sizing:
    """The user's settings for the KV pool. What they left unset is fitted to the free memory."""

    model_context: int  # that it was trained on
    ctx_size: int | None
    kv_tokens: int | None
    parallel: int
    step_tokens: int
    draft_bytes: int = 0  # of a draft model, which a cluster's head must leave room for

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
        """The spare pages from which `fit` gives the whole context."""
        return self.least_pages if self.kv_tokens or self.ctx_size else 2 * pages_for(self.model_context)

    def cost(self, model: Model, layers: range, *, kv_scale: int = 1, frees_windows: bool = True) -> CacheCost:
        """`kv_scale` is the size of the back end's KV over that of a float16 one."""
        groups = _layers_by_window(model, self.max_context * frees_windows)
        page = {window: kv_scale * page_bytes(model, members, layers) for window, members in groups.items()}
        windows = sum(size * pages_for(window_tokens(each) + _lookahead(model)) for each, size in page.items() if each)
        return CacheCost(page[None], windows + _SLOTS_PER_SEQUENCE * state_bytes(model, layers))

    def fit(
        self, stages: Sequence[tuple[CacheCost, int]], *, page_size: int = PAGE, frees_windows: bool = True
    ) -> Capacity:
        """Each stage comes with its spare bytes, which are enough for `least_pages` and one sequence."""
        spare = min(((free - cost.sequence) // cost.page for cost, free in stages if cost.page), default=1 << 24)
        if self.kv_tokens:
            pages, context = self.least_pages, self.max_context
        else:
            context = self.ctx_size or min(self.model_context, max(self.least_pages, spare // 2) * PAGE)
            one_request = pages_for(context)
            # Cached prefixes fill whatever pool there is in the end, so it takes only a quarter of the spare memory.
            pages = max(one_request, min(self.parallel * (one_request + 1), spare // 4))
        # Windows and states take another quarter, which is enough once each running request can leave some cached.
        affordable = [
            min(free // 4, free - pages * cost.page) // cost.sequence for cost, free in stages if cost.sequence
        ]
        sequences = max(1, min([2 * self.parallel + 4, *affordable]))
        return Capacity(pages, context, self.step_tokens, page_size, sequences, self.max_context * frees_windows)
