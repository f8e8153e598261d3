"""Tracks a reply's reasoning as it is generated, so that stop strings don't apply to it and its budget can end it."""

from dataclasses import dataclass

from shoal.text.chat.markers import Cursor, MarkerSet, Parsing
from shoal.text.chat.syntax import ReasoningFormat
from shoal.text.tokenizers.detokenizer import partial_match_start
from shoal.text.tokenizers.vocabulary import Vocabulary


@dataclass(frozen=True)
class ReasoningRules:
    format: ReasoningFormat
    is_open: bool  # the prompt ends inside the reasoning; otherwise the reply may start it
    budget: int | None = None  # tokens between the markers
    content_starts: tuple[str, ...] = ()


class ReasoningTracker:
    """Tracks one choice until its answer starts. Its state depends only on the tokens, not on their steps."""

    def __init__(self, rules: ReasoningRules, vocabulary: Vocabulary) -> None:
        self._rules, self._vocabulary = rules, vocabulary
        self._cursor = Cursor()
        self._held = ""  # text that `add` has not returned yet; it ends with the cursor's text
        self.is_inside, self._has_closed, self._spent = rules.is_open, False, 0
        self._closing = rules.format.before_end + rules.format.end
        self._tail = ""  # the reasoning's last characters, which may be the start of `_closing`
        self.in_answer = False
        self._steps = self._follow()

    def add(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """Take one token's text. Returns the text now known to precede the answer, and the text known to be in it."""
        if self.is_inside:
            self._spent += 1
        self._held += text
        self._cursor.text += text
        self._cursor.ended = last
        next(self._steps, None)
        known = len(self._held) - (0 if self.is_inside else len(self._cursor.text))
        before, self._held = self._held[:known], self._held[known:]
        if not self.in_answer:
            return before, ""
        answer, self._held = self._held, ""
        return before, answer

    @property
    def tokens_left(self) -> int | None:
        """How many more tokens fit in the budget, or None if no budget applies any more."""
        budget = self._rules.budget
        return None if budget is None or self._has_closed or self.in_answer else max(0, budget - self._spent)

    def forced_token(self) -> int | None:
        """The next token of the end marker, once the budget is spent."""
        if not self.is_inside or self.tokens_left != 0:
            return None
        begun = self._tail[partial_match_start(self._tail, [self._closing, self._rules.format.end]) :]
        rest = (self._closing if self._closing.startswith(begun) else self._rules.format.end)[len(begun) :]
        # SentencePiece adds a space before a text, so also try the marker after a line break, which absorbs that space.
        for text in (rest, "\n" + rest):
            tokens = self._vocabulary.encode(text, add_special=False)
            for first in range(len(tokens)):
                if b"".join(map(self._vocabulary.piece, tokens[first:])) == rest.encode():
                    return tokens[first]
        return None

    def _follow(self) -> Parsing[None]:
        cursor, start, end = self._cursor, self._rules.format.start, self._rules.format.end
        if not self.is_inside:
            yield from cursor.next_visible()
            spaces = cursor.text[: len(cursor.text) - len(cursor.text.lstrip())]
            self.is_inside = yield from cursor.skip_exactly(spaces + start)
        if self.is_inside:
            while end not in (text := self._tail + cursor.take(len(cursor.text))):
                self._tail = text[-len(self._closing) :]
                yield
            cursor.text, self.is_inside, self._has_closed = text.partition(end)[2], False, True
            yield from cursor.skip_spaces()
        yield from cursor.skip(MarkerSet(self._rules.content_starts))
        self.in_answer = True
