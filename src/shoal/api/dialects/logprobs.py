"""Log probabilities in the two shapes that clients know."""

import codecs
from collections.abc import Sequence
from typing import Any

from shoal.backends.contract import Logprob
from shoal.text.tokenizers.vocabulary import Vocabulary


def token_name(vocabulary: Vocabulary, token: int) -> str:
    """A token's text, or OpenAI's `bytes:` notation if it is not valid UTF-8 by itself."""
    piece = vocabulary.piece(token)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def as_entries(vocabulary: Vocabulary, logprobs: Sequence[Logprob]) -> list[dict[str, Any]]:
    """The shape of chat completions, which llama.cpp and Ollama use too."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        name, piece = token_name(vocabulary, token), vocabulary.piece(token)
        return {"id": token, "token": name, "logprob": logprob, "bytes": list(piece)}

    return [entry(each.token, each.logprob) | {"top_logprobs": [entry(*top) for top in each.top]} for each in logprobs]


class LegacyLogprobs:
    """The parallel lists of /v1/completions' `logprobs`. It tracks the text offset across one choice's chunks."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.offset = 0  # characters
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def columns(self, logprobs: Sequence[Logprob], first: int | None = None) -> dict[str, list[Any]]:
        """`first` is a prompt's first token, which has no probability."""
        vocabulary, unscored = self._vocabulary, [] if first is None else [first]
        tokens, offsets = [*unscored, *(each.token for each in logprobs)], []
        for token in tokens:
            offsets.append(self.offset)
            self.offset += len(self._decoder.decode(vocabulary.piece(token)))
        tops = []
        for each in logprobs:
            tops.append(dict[str, float]())
            for token, logprob in each.top:
                tops[-1].setdefault(token_name(vocabulary, token), logprob)
        return {
            "tokens": [token_name(vocabulary, token) for token in tokens],
            "token_logprobs": [*(None for _ in unscored), *(each.logprob for each in logprobs)],
            "top_logprobs": [*(None for _ in unscored), *tops],
            "text_offset": offsets,
        }
