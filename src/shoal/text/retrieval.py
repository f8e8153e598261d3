"""The prompts of rerankers and embedders, truncated to fit the context."""

import re
from dataclasses import dataclass
from functools import partial

from shoal._errors import RequestError
from shoal.text.tokenizers.escaping import ControlTokens
from shoal.text.tokenizers.vocabulary import Vocabulary, first_tokens


@dataclass(frozen=True, slots=True)
class PairPrompt:
    tokens: list[int]
    overflows: bool  # it was truncated to fit the context
    is_cut: bool  # it was truncated, to fit the context or the document's own limit
    second_text: int = 0  # the index of the document's first token, from which the token type is 1


class EncoderPairs:
    """A cross-encoder's prompts, such as [CLS] query [SEP] document [SEP]. Special tokens in the texts are escaped."""

    def __init__(self, vocabulary: Vocabulary, query: str, context: int) -> None:
        self._vocabulary, self._control = vocabulary, ControlTokens(vocabulary, "")
        self._query = first_tokens(self._encode, query, context)
        self._room = context - sum(map(len, vocabulary.pair_frame))
        if self._room < 2:
            raise RequestError(f"a context of {context} tokens has no room for any text; raise `ctx_size`", "model")

    def prompt(self, document: str, limit: int | None) -> PairPrompt:
        """The longer of the two texts is truncated first, as in transformers. `limit` is the document's own."""
        whole, room = first_tokens(self._encode, document, self._room), self._room
        document_tokens = whole[:limit]
        half = (room + 1) // 2 if len(self._query) > len(document_tokens) else room // 2
        query = self._query[: max(room - len(document_tokens), half)]
        before, between, after = self._vocabulary.pair_frame
        first = [*before, *query, *between]
        overflows = len(self._query) + len(document_tokens) > room
        tokens = [*first, *document_tokens[: room - len(query)], *after]
        return PairPrompt(tokens, overflows, overflows or len(document_tokens) < len(whole), len(first))

    def _encode(self, text: str) -> list[int]:
        return self._control.encode(self._control.escape(text), add_special=False)


class DecoderPairs:
    """A decoder reranker's prompts: a template filled with the query and a document. Only the document is truncated."""

    def __init__(self, vocabulary: Vocabulary, template: str, query: str, instruction: str, context: int) -> None:
        self._control, self._context = ControlTokens(vocabulary, template), context
        fields = {"{query}": self._control.escape(query), "{instruction}": self._control.escape(instruction)}
        opening, _, self._closing = template.partition("{document}")
        self._opening = re.sub("{query}|{instruction}", lambda found: fields[found[0]], opening)
        self._end = self._control.encode(self._closing, add_special=False)
        opening_tokens = first_tokens(partial(self._control.encode, add_special=False), self._opening.rstrip(), context)
        self._fixed = len(opening_tokens) + len(self._end)
        if self._fixed >= context:
            raise RequestError(
                f"the query and its template fill the {context:,} tokens that this model reads; shorten it",
                "query",
            )

    def prompt(self, document: str, limit: int | None) -> PairPrompt:
        tokens = first_tokens(self._encode, document, self._context)
        wanted = min(len(tokens), self._fixed + limit) if limit else len(tokens)
        length = min(wanted, self._context)
        is_cut = length < len(tokens)
        return PairPrompt(
            truncate_keeping_end(tokens, length, self._end) if is_cut else tokens, wanted > length, is_cut
        )

    def _encode(self, document: str) -> list[int]:
        return self._control.encode(self._opening + self._control.escape(document) + self._closing, add_special=False)


def truncate_keeping_end(tokens: list[int], length: int, end: list[int]) -> list[int]:
    """Truncate `tokens` to `length`, keeping their closing tokens `end`."""
    return [*tokens[: max(0, length - len(end))], *end]
