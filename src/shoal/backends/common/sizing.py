"""How much of a model's memory goes to KV pages."""

from dataclasses import dataclass

from shoal.backends.contract import CacheLayout
from shoal.models.spec import ModelSpec

PAGE = 16  # tokens
WORKING_BYTES = 200 << 20  # activations, logits and the tokenizer

_MIN_CONTEXT = 1024  # a default context shrinks to fit the memory, but not below this


def page_bytes(spec: ModelSpec, layers: int) -> int:
    size = layers * spec.kv_heads * 2 * PAGE * spec.head_size * 2
    # An odd number of 4 KB, or one head's pages would all compete for the same few cache sets.
    return (-(-size // 4096) | 1) * 4096


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(frozen=True)
class Capacity:
    """What a stage must hold. No step may exceed `step_tokens`, and no sequence `context`."""

    pages: int  # of `PAGE` tokens
    context: int
    step_tokens: int
    page_size: int = PAGE  # of the pages that spans name, which is the largest that a stage of the chain needs

    @property
    def layout(self) -> CacheLayout:
        return CacheLayout(self.page_size, -(-self.pages * PAGE // self.page_size))


@dataclass(frozen=True)
class Sizing:
    """The user's settings for the KV pool. What they left unset is fitted to the free memory."""

    model_context: int  # that it was trained on
    ctx_size: int | None
    kv_tokens: int | None
    parallel: int
    step_tokens: int

    @property
    def least_pages(self) -> int:
        return pages_for(self.kv_tokens or self.ctx_size or min(self.model_context, _MIN_CONTEXT))

    @property
    def wanted_pages(self) -> int:
        """The `spare` from which `fit` gives the whole context."""
        return self.least_pages if self.kv_tokens or self.ctx_size else 2 * pages_for(self.model_context)

    def fit(self, spare: int) -> Capacity:
        """`spare` is how many pages the memory could hold, `least_pages` or more."""
        if self.kv_tokens:
            return Capacity(
                self.least_pages, self.ctx_size or min(self.model_context, self.kv_tokens), self.step_tokens
            )
        context = self.ctx_size or min(self.model_context, max(self.least_pages, spare // 2) * PAGE)
        one_request = pages_for(context)
        # Cached prefixes fill whatever pool there is in the end, so it takes only a quarter of the spare memory.
        return Capacity(max(one_request, min(self.parallel * (one_request + 1), spare // 4)), context, self.step_tokens)
