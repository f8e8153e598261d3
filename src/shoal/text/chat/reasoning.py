"""Follows a reply's reasoning as it is generated, to keep stop strings out of it and to close it at its budget."""

from dataclasses import dataclass

from shoal.text.chat.formats.cursor import Cursor, Parsing
from shoal.text.chat.formats.markers import MarkerSet
from shoal.text.chat.formats.syntax import ReasoningFormat
from shoal.text.tokenizers.detokenizer import partial_match_start
from shoal.text.tokenizers.vocabulary import Vocabulary


@dataclass(frozen=True)
class ReasoningRules:
    format: ReasoningFormat
    is_open: bool  # the prompt has opened it; otherwise the reply may
    budget: int | None = None  # tokens between the markers
    content_starts: tuple[str, ...] = ()


class ReasoningTracker:
    """One choice's place before its answer. It depends only on the tokens so far, never on how steps grouped them."""

    def __init__(self, rules: ReasoningRules, vocabulary: Vocabulary) -> None:
        self._rules, self._vocabulary = rules, vocabulary
        self._cursor = Cursor()
        self._held = ""  # not yet given out; it ends with the cursor's text
        self._is_inside, self._has_closed, self._spent = rules.is_open, False, 0
        self._closing = rules.format.before_end + rules.format.end
        self._tail = ""  # the reasoning's last characters, which may be the start of `_closing`
        self.in_answer = False
        self._steps = self._follow()

    def add(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """Take one token's text. Gives what is now known to come before the answer, and to be part of it."""
        self._spent += self._is_inside
        self._held += text
        self._cursor.text += text
        self._cursor.ended = last
        next(self._steps, None)
        known = len(self._held) - (0 if self._is_inside else len(self._cursor.text))
        before, self._held = self._held[:known], self._held[known:]
        if not self.in_answer:
            return before, ""
        answer, self._held = self._held, ""
        return before, answer

    @property
    def tokens_left(self) -> int | None:
        """How many more tokens can't pass the budget, or None if none can."""
        budget = self._rules.budget
        return None if budget is None or self._has_closed or self.in_answer else max(0, budget - self._spent)

    def forced_token(self) -> int | None:
        """The next token of the end marker, once the budget is spent."""
        if not self._is_inside or self.tokens_left != 0:
            return None
        begun = self._tail[partial_match_start(self._tail, [self._closing, self._rules.format.end]) :]
        rest = (self._closing if self._closing.startswith(begun) else self._rules.format.end)[len(begun) :]
        # SentencePiece puts a space before a text, so the marker is also tried after a line break that takes it.
        for text in (rest, "\n" + rest):
            tokens = self._vocabulary.encode(text, add_special=False)
            for first in range(len(tokens)):
                if b"".join(map(self._vocabulary.piece, tokens[first:])) == rest.encode():
                    return tokens[first]
        return None

    def _follow(self) -> Parsing[None]:
        cursor, start, end = self._cursor, self._rules.format.start, self._rules.format.end
        if not self._is_inside:
            yield from cursor.next_visible()
            spaces = cursor.text[: len(cursor.text) - len(cursor.text.lstrip())]
            self._is_inside = yield from cursor.skip_exactly(spaces + start)
        if self._is_inside:
            while end not in (text := self._tail + cursor.take(len(cursor.text))):
                self._tail = text[-len(self._closing) :]
                yield
            cursor.text, self._is_inside, self._has_closed = text.partition(end)[2], False, True
            yield from cursor.skip_spaces()
        yield from cursor.skip(MarkerSet(self._rules.content_starts))
        self.in_answer = True
