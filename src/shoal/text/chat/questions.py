"""A question with a fixed set of answers, and the conversation that asks it."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from shoal._errors import RequestError

MAX_LABELS = 255
MAX_LABEL_LENGTH = 1024
_SHORT_INPUT = 1000  # characters

Messages = Sequence[Mapping[str, Any]]
Parts = list[dict[str, Any]]


@dataclass(frozen=True)
class Question:
    labels: Sequence[str]
    instructions: str | Parts = ""  # a message's content
    descriptions: Sequence[str] = ()  # of the labels, where they have one
    follows_input: bool = False  # even a short one

    def __post_init__(self) -> None:
        labels = self.labels
        if isinstance(labels, str) or not all(isinstance(label, str) for label in labels):
            raise RequestError('choices must be a list of texts, such as ["yes", "no"]', "choices")
        if not 2 <= len(labels) <= MAX_LABELS:
            raise RequestError(f"a question takes 2 to {MAX_LABELS} choices, and this has {len(labels):,}", "choices")
        if not all(label.strip() for label in labels):
            raise RequestError('a choice is blank; give it a name, such as "none"', "choices")
        if max(map(len, labels)) > MAX_LABEL_LENGTH:
            raise RequestError(f"a choice has over {MAX_LABEL_LENGTH:,} characters; give it a short name", "choices")
        label, count = Counter(labels).most_common(1)[0]
        if count > 1:
            raise RequestError(f"the choice {label!r:.80} is given {count} times; give each once", "choices")

    def asked_of(self, messages: Messages) -> list[Mapping[str, Any]]:
        """The messages with the question among them.

        It goes before one short text, so that rows share its KV. It follows anything else, so that questions share
        the input's, and the model has it fresh.
        """
        before, after = self._content("below"), self._content("above")
        if not messages or messages[-1].get("role") != "user":
            return [*messages, {"role": "user", "content": after}]
        *earlier, last = messages
        given = _parts(last.get("content"))
        is_alone = all(message.get("role") in ("system", "developer") for message in earlier)
        if is_alone and not self.follows_input and _length(given) <= max(_SHORT_INPUT, _length(before)):
            return [*earlier, {**last, "content": [*before, _text(""), *given]}]
        return [*earlier, {**last, "content": [*given, _text(""), *after]}]

    def _listing(self, place: str) -> str:
        ask = f"Choose one of these labels for the text {place}:"
        if not any(self.descriptions):
            return f"{ask} {', '.join(map(quoted, self.labels))}"
        pairs = zip_longest(map(quoted, self.labels), self.descriptions)
        return "\n".join([ask, *(f"{label}: {description}" if description else label for label, description in pairs)])

    def _content(self, place: str) -> Parts:
        return [*_parts(self.instructions), *_parts(self._listing(place))]


def quoted(label: str) -> str:
    return json.dumps(label, ensure_ascii=False)


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [_text(content)] if content else []


def _length(parts: list[Any]) -> float:
    """In characters. A picture is longer than any text."""
    texts = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
    return sum(len(text) if isinstance(text, str) else float("inf") for text in texts)
