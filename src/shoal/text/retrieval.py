"""The prompts of embedders and rerankers, cut to fit a context."""

import re
from dataclasses import dataclass
from functools import partial

from shoal._errors import RequestError
from shoal.text.tokenizers.bounded import first_tokens
from shoal.text.tokenizers.escaping import ControlTokens
from shoal.text.tokenizers.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class PairPrompt:
    tokens: list[int]
    is_cut: bool  # to fit the context
    second_text: int = 0  # where the document's token type starts


class EncoderPairs:
    """A query and each document, between the tokenizer's own marks. A text that spells such a mark stays text."""

    def __init__(self, vocabulary: Vocabulary, query: str, context: int) -> None:
        self._vocabulary, self._control = vocabulary, ControlTokens(vocabulary, "")
        self._query = first_tokens(self._encode, query, context)
        self._room = context - sum(map(len, vocabulary.pair_frame))
        if self._room < 2:
            raise RequestError(f"a context of {context} tokens holds no query and document; raise --ctx-size", "model")

    def prompt(self, document: str, limit: int | None) -> PairPrompt:
        """The longer of the two texts is cut first, as in transformers."""
        own, room = first_tokens(self._encode, document, self._room)[:limit], self._room
        half = (room + (len(self._query) > len(own))) // 2
        query = self._query[: max(room - len(own), half)]
        before, between, after = self._vocabulary.pair_frame
        first = [*before, *query, *between]
        return PairPrompt([*first, *own[: room - len(query)], *after], len(self._query) + len(own) > room, len(first))

    def _encode(self, text: str) -> list[int]:
        return self._control.encode(self._control.escape(text), add_special=False)


class DecoderPairs:
    """A template with a query and each document written in. Only the document is cut."""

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
        return PairPrompt(tokens if length == len(tokens) else cut(tokens, length, self._end), wanted > length)

    def _encode(self, document: str) -> list[int]:
        return self._control.encode(self._opening + self._control.escape(document) + self._closing, add_special=False)


def cut(tokens: list[int], length: int, end: list[int]) -> list[int]:
    """The first tokens, and then `end`, which closed the whole."""
    return [*tokens[: max(0, length - len(end))], *end]
