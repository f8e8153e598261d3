"""Log probabilities in the dialects' two shapes, matched to the text that the client gets."""

import codecs
import unicodedata
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

from shoal.backends.contract import Logprob
from shoal.engine.request import GenerateRequest
from shoal.service.call import ParsedChunk
from shoal.text.chat.replies import TextDelta
from shoal.text.tokenizers.detokenizer import Detokenizer
from shoal.text.tokenizers.vocabulary import Vocabulary

Entry = dict[str, Any]

_MAX_SKIPPED = 256  # characters of a prompt that may lie between two tokens


def token_name(vocabulary: Vocabulary, token: int, *, as_id: bool = False) -> str:
    """A token's text, or OpenAI's `bytes:` notation if it is not valid UTF-8 by itself. `as_id` is vLLM's notation."""
    if as_id:
        return f"token_id:{token}"
    piece = vocabulary.piece(token)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def as_entry(vocabulary: Vocabulary, scored: Logprob, *, as_ids: bool = False) -> Entry:
    """A log probability in the shape of chat completions, which llama.cpp and Ollama use too."""

    def entry(token: int, logprob: float) -> Entry:
        name, piece = token_name(vocabulary, token, as_id=as_ids), vocabulary.piece(token)
        return {"id": token, "token": name, "logprob": logprob, "bytes": list(piece)}

    return entry(scored.token, scored.logprob) | {"top_logprobs": [entry(*top) for top in scored.top]}


def ranked_entries(vocabulary: Vocabulary, prompt: Sequence[Logprob]) -> list[dict[str, Entry] | None]:
    """vLLM's `prompt_logprobs`: for each token but the first, its own entry and then the likeliest, by id."""

    def entries(scored: Logprob) -> dict[str, Entry]:
        ranked = [(scored.token, scored.logprob, scored.rank), *((*top, at) for at, top in enumerate(scored.top, 1))]
        return {
            str(token): {"logprob": logprob, "rank": rank, "decoded_token": token_name(vocabulary, token)}
            for token, logprob, rank in ranked
        }

    return [None, *map(entries, prompt)]


@dataclass(frozen=True, slots=True)
class _PlacedToken:
    scored: Logprob
    text: str  # the characters that it completes
    start: int
    end: int  # counts a character that it only begins


class ContentLogprobs:
    """The entries that spell one choice's content, across its chunks.

    They leave out the end token, a stop string, the reasoning and the tool calls. A token that is only partly in the
    content keeps its id and its log probability, and has only that part as its text. With `is_whole`, every
    token has an entry, since a trainer pairs them with the answer's ids.
    """

    def __init__(
        self, vocabulary: Vocabulary, request: GenerateRequest, *, as_ids: bool = False, is_whole: bool = False
    ) -> None:
        self._vocabulary, self._length, self._as_ids, self._is_whole = vocabulary, 0, as_ids, is_whole
        starts_text = request.starts_text and not request.constraint
        self._text = Detokenizer(vocabulary, starts_text=starts_text, kept=request.shown_tokens(vocabulary))
        self._waiting: deque[_PlacedToken] = deque()  # tokens whose text is not all parsed yet
        self._content: deque[range] = deque()  # the content's positions in the reply, from the first of those tokens on

    def add(self, parsed: ParsedChunk) -> list[Entry]:
        """The entries that this chunk settles."""
        if self._is_whole:
            return [as_entry(self._vocabulary, each, as_ids=self._as_ids) for each in parsed.chunk.logprobs]
        for scored in parsed.chunk.logprobs:
            text = self._text.decode(scored.token)
            start, self._length = self._length, self._length + len(text)
            if not self._text.hides(scored.token):
                self._waiting.append(_PlacedToken(scored, text, start, self._length + self._text.is_inside_character))
        if not self._waiting:
            return []
        deltas = (event for event in parsed.events if isinstance(event, TextDelta) and event.kind == "content")
        self._content += (range(delta.end - len(delta.text), delta.end) for delta in deltas)
        entries: list[Entry] = []
        while self._waiting and (parsed.chunk.finish_reason or self._waiting[0].end <= parsed.consumed):
            entries += self._entry(self._waiting.popleft())
        return entries

    def _entry(self, token: _PlacedToken) -> Iterator[Entry]:
        """The token's entry, if any of it is content."""
        while self._content and self._content[0].stop <= token.start:
            self._content.popleft()
        inside = [at - token.start for at in range(token.start, token.end) if self._is_content(at)]
        if not inside:
            return
        entry, piece = as_entry(self._vocabulary, token.scored), self._vocabulary.piece(token.scored.token)
        if piece.removeprefix(b" ") == token.text.encode().removeprefix(b" "):  # it has whole characters only
            text = "".join(token.text[at] for at in inside)
            entry |= {"token": text, "bytes": list(text.encode())}
        yield entry

    def _is_content(self, position: int) -> bool:
        return position in next((run for run in self._content if run.stop > position), ())


class LegacyLogprobs:
    """The parallel lists of /v1/completions' `logprobs`, for one choice.

    Each `text_offset` is a position in the prompt followed by its completion. A token that is not in that text, such as
    BOS or the end token, takes no room. It is listed all the same, since lm-eval counts on one entry for each token.
    """

    def __init__(
        self, vocabulary: Vocabulary, prompt: str, *, shown: Collection[int] = (), as_ids: bool = False
    ) -> None:
        self._vocabulary, self._prompt, self._name = vocabulary, prompt, partial(token_name, vocabulary, as_id=as_ids)
        self._text, self._offset = Detokenizer(vocabulary, kept=shown), len(prompt)

    def of_prompt(self, tokens: Sequence[int], logprobs: Sequence[Logprob]) -> dict[str, list[Any]]:
        """The first token has no probability."""
        first = {"tokens": self._name(tokens[0]), "token_logprobs": None, "top_logprobs": None}
        columns = {name: [first[name], *values] for name, values in self._columns(logprobs).items()}
        return columns | {"text_offset": token_offsets(self._vocabulary, tokens, self._prompt)}

    def of_completion(self, logprobs: Sequence[Logprob]) -> dict[str, list[Any]]:
        """Call it for each chunk in turn."""
        lengths = (len(self._text.decode(each.token)) for each in logprobs)
        *offsets, self._offset = accumulate(lengths, initial=self._offset)
        return self._columns(logprobs) | {"text_offset": offsets}

    def _columns(self, logprobs: Sequence[Logprob]) -> dict[str, list[Any]]:
        tops = []
        for each in logprobs:
            tops.append(dict[str, float]())
            for token, logprob in each.top:
                tops[-1].setdefault(self._name(token), logprob)
        return {
            "tokens": [self._name(each.token) for each in logprobs],
            "token_logprobs": [each.logprob for each in logprobs],
            "top_logprobs": tops,
        }


def token_offsets(vocabulary: Vocabulary, tokens: Sequence[int], text: str) -> list[int]:
    """Where each token starts in the text that it was made from. `tokenizers` 1.x no longer says.

    The tokens don't quite spell the text. A tokenizer may add special tokens and a space, drop whitespace and unknown
    characters, and normalise Unicode. Both sides are compared in decomposed form, which normalising doesn't change.
    """
    characters = [unicodedata.normalize("NFKD", character) for character in text]
    whole, ends = "".join(characters), list(accumulate(map(len, characters)))
    decoder, position, offsets = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0, []
    for token in tokens:
        piece = unicodedata.normalize("NFKD", decoder.decode(vocabulary.piece(token)))
        start, position = _locate(piece, whole, position, is_special=token in vocabulary.hidden)
        offsets.append(bisect_right(ends, start))
    return offsets


def _locate(piece: str, text: str, position: int, *, is_special: bool) -> tuple[int, int]:
    """The start and the end of a token's text, at or soon after `position`. One that isn't there takes no room."""
    if text.startswith(piece, position):
        return position, position + len(piece)
    bare = piece.removeprefix(" ")
    found = text.find(bare, position, position + len(bare) + _MAX_SKIPPED)
    if found < 0 or (is_special and text[position:found].strip()):
        return position, position
    has_its_space = found > position and text.startswith(piece, found - 1)
    return found - has_its_space, found + len(bare)
